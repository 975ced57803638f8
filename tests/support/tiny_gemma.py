"""A small Gemma 4 with random weights: a mixture if it is given n_experts."""

from dataclasses import dataclass

import numpy as np

from tests.support.tiny import Tensor, TinyModel


@dataclass
class TinyGemma(TinyModel):
    """Every third layer, from the second on, has no window and one KV head of twice the size."""

    architecture: str = "gemma4"
    n_layers: int | None = 3
    tied: bool = True
    rope_base: float = 1e6
    rope_freqs: bool = True
    keys_as_values: bool = True  # in the layers without a window

    def has_window(self, layer):
        return layer % 3 != 1

    def heads(self, layer):
        """(KV heads, their size)"""
        return (self.n_kv_heads, self.head_size) if self.has_window(layer) else (1, self.n_turned())

    def n_turned(self):
        return 2 * self.head_size

    def _own_keys(self):
        layers = range(self.n_layers)
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return super()._own_keys() | {
            **dict.fromkeys(sizes, 2 * self.head_size),
            **{f"{key}_swa": self.head_size for key in sizes},
            "attention.head_count_kv": [self.heads(layer)[0] for layer in layers],
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [self.has_window(layer) for layer in layers],
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "rope.freq_base_swa": 1e3,
            "final_logit_softcapping": 3.0,  # low enough for random logits to feel it
            "feed_forward_length": self._dense_width(),
            "expert_feed_forward_length": self.ffn if self.n_experts else None,
        }

    def _dense_width(self):
        return 3 * self.ffn if self.n_experts else self.ffn

    def _layer_shapes(self, layer):
        n_kv_heads, size = self.heads(layer)
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        shapes = self._network_shapes(self._dense_width()) | {
            "attn_q": (self.n_heads * size, self.hidden),
            "attn_k": (n_kv_heads * size, self.hidden),
            "attn_output": (self.hidden, self.n_heads * size),
            "attn_q_norm": (size,),
            "attn_k_norm": (size,),
            "layer_output_scale": (1,),
        }
        if self.has_window(layer) or not self.keys_as_values:
            shapes["attn_v"] = shapes["attn_k"]
        if self.n_experts:
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
            shapes |= self._network_shapes(self.ffn, "_exps", [self.n_experts])
            shapes["ffn_gate_inp"] = (self.n_experts, self.hidden)
            shapes["ffn_down_exps.scale"] = (self.n_experts,)
        return shapes | dict.fromkeys(norms, (self.hidden,))

    def _tensor(self, name, shape):
        if name == "rope_freqs":  # which stop three quarters of the pairs
            return Tensor.encode(np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30))
        factors = {
            "attn_q_norm": 1.5 * shape[0] ** -0.5,  # nothing else scales the scores
            "ffn_gate_inp.scale": self.hidden**0.5,
            "ffn_down_exps.scale": 1,
            "layer_output_scale": 0.6,
        }
        factor = factors.get(name.split(".", 2)[-1])
        if factor is None:
            return super()._tensor(name, shape)
        return Tensor.encode(factor * super()._tensor(f"{name}_norm", shape).data)
