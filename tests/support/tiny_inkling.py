"""A small Inkling 2 with random weights: looped if its architecture is inkling2_loop."""

from dataclasses import dataclass

import numpy as np

from tests.support.tiny import N_TAPS, Tensor, TinyModel

INPUTS = ("q", "k", "v", "ffn")  # of a layer, in the order of their messages' queries
N_TERMS, EXTENT, RANK, N_PADDING = 12, 40, 16, 24


def counting_visits(tensors, looped):
    """With the loop's tensors as Unsloth's files have them, which count a layer for each visit."""
    renamed = {
        name.replace("loop_q_", "loop_attn_")
        .replace("loop_ffn_", "loop_mlp_")
        .replace("_ctrl", ""): t
        for name, t in tensors.items()
    }
    queries = [renamed.pop(f"blk.{layer}.loop_msg_query.weight").data for layer in looped]
    for name, inputs in {"loop_res_query": ("q", "ffn"), "loop_kv_res_query": ("k", "v")}.items():
        rows = [own[INPUTS.index(role)] for own in queries for role in inputs]
        renamed[f"{name}.weight"] = Tensor(np.array(rows), "F32")
    return renamed


@dataclass
class TinyInkling(TinyModel):
    """Every third layer has no window, and half as many heads of twice the size."""

    architecture: str = "inkling2"
    n_layers: int | None = 3
    n_experts: int | None = 4
    joined: tuple = ("ffn_gate_up_exps",)
    group_size: int = 2
    first_full: int = 2  # the first layer without a window
    loop: tuple = (1, 3, 3)  # its first layer, the one after its last, and its rounds

    def has_window(self, layer):
        return layer % 3 != self.first_full

    def heads(self, layer):
        """(query heads, KV heads, their size)"""
        factor = 1 if self.has_window(layer) else 2
        return self.n_heads // factor, self.n_kv_heads // factor, self.head_size * factor

    def looped(self):
        return range(*self.loop[:2]) if self.architecture == "inkling2_loop" else range(0)

    def _own_keys(self):
        layers, sizes = range(self.n_layers), ("attention.key_length", "attention.value_length")
        keys = super()._own_keys() | {
            **dict.fromkeys(sizes, 2 * self.head_size),
            **{f"{key}_swa": self.head_size for key in sizes},
            "attention.head_count": [self.heads(layer)[0] for layer in layers],
            "attention.head_count_kv": [self.heads(layer)[1] for layer in layers],
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [self.has_window(layer) for layer in layers],
            "attention.relative_length": N_TERMS,
            "attention.relative_extent": EXTENT,
            # Random heads and values fall on both sides of these limits.
            "attention.qk_clip": 0.7 * self.head_size**0.5,
            "attention.relative_clip": N_TERMS**0.5,
            "activation.situ_beta": 1.5,
            "activation.situ_linear_beta": 2.5,
            "final_logit_softcapping": 3.0,
            "attention.log_scale_floor": 20,
            "attention.log_scale_alpha": 0.6,
            "attn_res.block_size": self.group_size,
            "shortconv.l_cache": N_TAPS,
            "expert_feed_forward_length": self.ffn,
            "expert_weights_scale": 2.5,
            "vocab_size": self.n_vocab + N_PADDING,
            "vocab_size_unpadded": self.n_vocab,
            "rope.dimension_count": 0,
            "rope.freq_base": None,
        }
        names = "loop.start", "loop.end", "loop.count", "loop.gate_rank"
        return keys | (dict(zip(names, (*self.loop, RANK), strict=True)) if self.looped() else {})

    def _layer_shapes(self, layer):
        (n_heads, n_kv_heads, size), hidden = self.heads(layer), self.hidden
        has_window = self.has_window(layer)
        shapes = self._network_shapes(self.ffn, "_exps", [self.n_experts]) | {
            **dict.fromkeys(("attn_q", "attn_gate"), (n_heads * size, hidden)),
            **dict.fromkeys(("attn_k", "attn_v"), (n_kv_heads * size, hidden)),
            **dict.fromkeys(("attn_k_conv", "attn_v_conv"), (n_kv_heads * size, N_TAPS)),
            **dict.fromkeys(("attn_post_conv", "ffn_post_conv"), (hidden, N_TAPS)),
            **dict.fromkeys(("ffn_res_query", "ffn_norm"), (hidden,)),
            "attn_output": (hidden, n_heads * size),
            "attn_q_clip": (n_heads, size),
            "attn_sink_proj": (n_heads, hidden),
            "attn_rel": (n_heads * N_TERMS, hidden),
            "attn_rel_bias": (self.window if has_window else EXTENT, N_TERMS),
            "attn_rel_clip": (n_heads, N_TERMS),
            "ffn_gate_inp": (self.n_experts, hidden),
            "exp_probs_b.bias": (self.n_experts,),
        }
        if has_window:
            shapes["attn_norm"] = (hidden,)
        else:
            shapes |= {f"attn_{role}_inp_norm": (hidden,) for role in "qkv"}
            shapes |= {f"attn_{role}_conv_proj": (n_kv_heads * N_TAPS, hidden) for role in "kv"}
        if layer > 0:
            shapes["attn_res_query"] = (1 if has_window else 3, hidden)
        if layer in self.looped():
            shapes["loop_msg_query"] = (len(INPUTS), hidden)
            gates = {"down": (RANK, 2 * hidden), "gain": (hidden, RANK), "forget": (hidden, RANK)}
            shapes |= {f"loop_{i}_ctrl_{role}": gates[role] for i in INPUTS for role in gates}
        return shapes

    def _shapes(self):
        for name, shape in super()._shapes():
            is_table = name in ("token_embd", "output")
            yield name, (self.n_vocab + N_PADDING, self.hidden) if is_table else shape
        yield from ((name, (self.hidden,)) for name in ("token_embd_norm", "output_res_query"))

    def _tensor(self, name, shape):
        if name.endswith("_clip"):
            return super()._tensor(f"{name}_norm", shape)
        if not name.endswith(("_conv", "_query", "rel_bias")) and ".loop_" not in name:
            return super()._tensor(name, shape)
        spread = 1 if name.endswith("_query") else shape[-1] ** -0.5
        rng = np.random.default_rng([self.seed, *name.encode()])
        return Tensor.random(rng, shape, "F32", spread)
