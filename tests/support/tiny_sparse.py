"""Small random models with a lightning indexer: GLM-5, GLM-5.3-Flash and DeepSeek V4."""

from dataclasses import dataclass

import numpy as np

from tests.support.tiny import DELTA_HEAD_SIZE, INDEX_SIZE, N_TAPS, Tensor
from tests.support.tiny_deepseek import TinyDeepSeek

N_STREAMS, FINE = 4, 4


@dataclass
class TinyGlm(TinyDeepSeek):
    architecture: str = "glm-dsa"
    index_heads: int = 12
    index_budget: int = 6  # in tokens
    sharing_layers: tuple = ()  # which take an earlier layer's choice

    def index_block(self):
        return 1

    def _own_keys(self):
        chooses = [layer not in self.sharing_layers for layer in range(self.n_layers)]
        return super()._own_keys() | {
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": INDEX_SIZE,
            "attention.indexer.top_k": self.index_budget,
            "attention.indexer.types": chooses if self.sharing_layers else None,
        }

    def _index_query_shapes(self):
        return {
            "indexer.proj": (self.index_heads, self.hidden),
            "indexer.attn_q_b": (self.index_heads * INDEX_SIZE, self.query_rank),
        }

    def _indexer_shapes(self, layer):
        return self._index_query_shapes() | {
            "indexer.attn_k": (INDEX_SIZE, self.hidden),
            "indexer.k_norm": (INDEX_SIZE,),
            "indexer.k_norm.bias": (INDEX_SIZE,),
        }

    def _layer_shapes(self, layer):
        has_indexer = layer not in self.sharing_layers and not self.is_recurrent(layer)
        return super()._layer_shapes(layer) | (self._indexer_shapes(layer) if has_indexer else {})


@dataclass
class WithStreams(TinyGlm):
    """What both families with mHC have. Random gates and ups fall on both sides of the limits."""

    index_budget: int = 16

    def n_streams(self):
        return N_STREAMS

    def index_block(self):
        return FINE

    def _own_keys(self):
        n_blocks = self.n_layers + bool(self.mtp)
        return super()._own_keys() | {
            "hyper_connection.count": N_STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "swiglu_clamp_exp": [0.75] * n_blocks,
            "swiglu_clamp_shexp": [1.25] * n_blocks,
        }

    def _mhc_shapes(self, prefix):
        count, n_kinds = (N_STREAMS, 1) if prefix == "output_hc" else (6 * N_STREAMS, 3)
        shapes = {"fn": (count, N_STREAMS * self.hidden), "base": (count,), "scale": (n_kinds,)}
        return {f"{prefix}_{role}": shape for role, shape in shapes.items()}

    def _tensor(self, name, shape):
        rng = np.random.default_rng([self.seed, *name.encode()])
        if name.endswith("_scale"):
            return Tensor.encode(rng.uniform(0.5, 1.5, shape))
        if name.endswith(("_base", "_ape")):
            return Tensor.encode(rng.normal(0, 1, shape))
        if name.endswith("_fn") or "conv1d" in name:
            return Tensor.random(rng, shape, self.types.get(name[-2:], "F32"), shape[-1] ** -0.5)
        return super()._tensor(name, shape)


@dataclass
class TinyGlmFlash(WithStreams):
    """Every other layer is a delta net, from the first."""

    architecture: str = "glm5-next"
    n_heads: int = 2
    rope_size: int | None = 0
    least_g: float | None = -5.0

    def is_recurrent(self, layer):
        return layer % 2 == 0 and layer < self.n_layers

    def n_turned(self):
        return 0

    def state_size(self):
        return self.hidden

    def _own_keys(self):
        layers = range(self.n_layers + bool(self.mtp))
        return super()._own_keys() | {
            "attention.head_count_kv": [int(not self.is_recurrent(layer)) for layer in layers],
            "attention.layer_norm_epsilon": 1e-6,
            "attention.indexer.kpool": FINE,
            "ssm.conv_kernel": N_TAPS,
            "kda.head_dim": DELTA_HEAD_SIZE,
            "kda.gate_lower_bound": self.least_g,
        }

    def _indexer_shapes(self, layer):
        return super()._indexer_shapes(layer) | {
            "indexer_compressor_gate": (INDEX_SIZE, self.hidden),
            "indexer_compressor_ape": (FINE, INDEX_SIZE),
        }

    def _delta_net_shapes(self):
        width = self.n_heads * DELTA_HEAD_SIZE
        return {
            "attn_norm": (self.hidden,),
            **{f"attn_{role}": (width, self.hidden) for role in "qkv"},
            **{f"ssm_conv1d_{role}": (1, width, 1, N_TAPS) for role in "qkv"},
            **{f"ssm_{role}_a": (DELTA_HEAD_SIZE, self.hidden) for role in "fg"},
            **{f"ssm_{role}_b": (width, DELTA_HEAD_SIZE) for role in "fg"},
            "ssm_beta": (self.n_heads, self.hidden),
            "ssm_dt.bias": (width,),
            "ssm_a": (self.n_heads,),
            "ssm_norm": (DELTA_HEAD_SIZE,),
            "attn_output": (self.hidden, width),
        }

    def _layer_shapes(self, layer):
        streams = self._mhc_shapes("hc_attn") | self._mhc_shapes("hc_ffn")
        return super()._layer_shapes(layer) | (streams if layer < self.n_layers else {})

    def _tensor(self, name, shape):
        """Channels remember from about one token to about a hundred."""
        rng = np.random.default_rng([self.seed, *name.encode()])
        if name.endswith("ssm_a"):
            return Tensor.encode(-rng.uniform(0.5, 1.5, shape))
        if name.endswith("ssm_dt.bias"):
            return Tensor.encode(rng.uniform(-6, 0, shape))
        return super()._tensor(name, shape)


@dataclass
class TinyDeepSeek4(WithStreams):
    architecture: str = "deepseek4"
    n_dense_layers: int = 0
    block_sizes: tuple = (0, 4, 128)  # of each layer's compressed keys, and then all over again
    n_groups: int = 2
    group_rank: int = 32
    n_hashed: int = 1  # the first layers, in which a table lists each token's experts

    def block_size(self, layer):
        return self.block_sizes[layer % len(self.block_sizes)] * (layer < self.n_layers)

    def _own_keys(self):
        keys = {key: value for key, value in super()._own_keys().items() if "_mla" not in key}
        return keys | {
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.kv_lora_rank": None,
            "attention.sliding_window": self.window,
            "attention.compress_ratios": list(map(self.block_size, range(self.n_layers + 1))),
            "attention.compress_rope_freq_base": 16.0 * self.rope_base,
            "attention.output_group_count": self.n_groups,
            "attention.output_lora_rank": self.group_rank,
            "attention.indexer.top_k": self.index_budget // FINE,
            "embedding_length_out": self.state_size(),
            "expert_gating_func": 4,
            "hash_layer_count": self.n_hashed,
        }

    def _attention_shapes(self):
        n_queries, n_ranks = self.n_heads * self.head_size, self.n_groups * self.group_rank
        return {
            "attn_norm": (self.hidden,),
            "attn_sinks": (self.n_heads,),
            "attn_q_a": (self.query_rank, self.hidden),
            "attn_q_a_norm": (self.query_rank,),
            "attn_q_b": (n_queries, self.query_rank),
            "attn_kv": (self.head_size, self.hidden),
            "attn_kv_a_norm": (self.head_size,),
            "attn_output_a": (n_ranks, n_queries // self.n_groups),
            "attn_output_b": (self.hidden, n_ranks),
        }

    def _compressor_shapes(self, prefix, size, block_size):
        width = size * (2 if block_size == FINE else 1)
        shapes = dict.fromkeys(("kv", "gate"), (width, self.hidden))
        shapes |= {"ape": (block_size, width), "norm": (size,)}
        return {f"{prefix}_compressor_{role}": shape for role, shape in shapes.items()}

    def _indexer_shapes(self, layer):
        if self.block_size(layer) != FINE:
            return {}
        return self._index_query_shapes() | self._compressor_shapes("indexer", INDEX_SIZE, FINE)

    def _layer_shapes(self, layer):
        shapes = (
            super()._layer_shapes(layer) | self._mhc_shapes("hc_attn") | self._mhc_shapes("hc_ffn")
        )
        if self.block_size(layer):
            shapes |= self._compressor_shapes("attn", self.head_size, self.block_size(layer))
        if layer < self.n_hashed:
            del shapes["exp_probs_b.bias"]
            shapes["ffn_gate_tid2eid"] = (self.n_vocab, self.n_choices)
        return shapes

    def _shapes(self):
        yield from super()._shapes()
        yield from self._mhc_shapes("output_hc").items()

    def _tensor(self, name, shape):
        if not name.endswith("tid2eid"):
            return super()._tensor(name, shape)
        draws = np.random.default_rng([self.seed, *name.encode()]).random(
            (shape[0], self.n_experts)
        )
        return Tensor(np.argsort(draws)[:, : shape[1]].astype(np.int32), "I32")
