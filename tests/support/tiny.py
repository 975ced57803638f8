"""Writes small models with random weights.

TinyModel(type="Q4_K", n_layers=4).write(tmp_path / "model.gguf")
TinyModel(architecture="qwen3moe", n_experts=16, n_choices=4)
TinyModel(architecture="qwen35", joined=("attn_qkv_gate",), mtp="inside")
"""

import functools
import math
import string
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from gguf import GGUFValueType, TokenType

from tests.support.layouts import join
from tests.support.tensors import GRID_TYPES, Tensor, shard_paths, write_gguf

TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
SMALL_TYPES = ("Q2_K", "Q3_K", "MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS", *GRID_TYPES)

GRANITES = ("granite", "granitemoe")
HYBRIDS = ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")  # most layers are gated delta nets
# These may begin with dense layers, and have shared experts.
DEEPSEEKS = ("glm4moe", "deepseek2", "glm-dsa", "glm5-next", "glm5next", "deepseek4")
SIGMOIDS = (*DEEPSEEKS, "minimax-m2")  # their routers weigh by sigmoids
LLAMAS = ("llama", "mistral3", *GRANITES)  # their RoPE turns neighbours
ARCHITECTURES = (
    *LLAMAS,
    "qwen2",
    "qwen3",
    "qwen3moe",
    "gpt-oss",
    *HYBRIDS,
    "glm4moe",
    "minimax-m2",
)
MIXTURES = ("qwen3moe", "gpt-oss", "granitemoe", "qwen35moe", "qwen3next", "qwen4exp", *SIGMOIDS)

DELTA_HEAD_SIZE, N_TAPS = 128, 4
INDEX_HEADS, INDEX_SIZE, INDEX_BLOCK = 4, 128, 4
STREAM_RANK, NGRAM_LAYER, NGRAM_RANGES = 32, 1, (101, 103, 107, 109)
NGRAM_TABLE = "per_layer_token_embd"

MOST_KEPT_WEIGHTS = 1 << 20

UNKNOWN, BOS, EOS, FIRST_BYTE = 0, 1, 2, 3
PIECES = ["▁", *string.ascii_lowercase, "▁t", "he", "▁the", "▁a", "in", "ing", "er", "on"]
MIN_VOCAB = FIRST_BYTE + 256 + len(PIECES)


@dataclass
class TinyModel:
    n_layers: int | None = None  # 2, or 4 in a hybrid; the MTP block is not one of them
    hidden: int = 256
    ffn: int = 512
    n_heads: int = 4
    n_kv_heads: int = 2
    head_size: int | None = None  # hidden / n_heads
    n_vocab: int = 512  # at least MIN_VOCAB
    ctx_size: int = 4096
    type: str = "Q8_0"  # of the matrices
    types: dict = field(default_factory=dict)  # exceptions, by "attn_v" or "blk.0.attn_v"
    tied: bool = False
    rope_base: float = 10000.0
    rope_freqs: bool = False
    rope_scale: float | None = None  # linear, unless YaRN
    yarn_ctx_size: int | None = None  # the context that YaRN stretches by rope_scale
    architecture: str = "llama"
    n_experts: int | None = None  # 8 where there must be some; `ffn` is then one expert's
    n_choices: int = 2
    n_dense_layers: int = 0  # with which DEEPSEEKS begin; they are three times as wide as `ffn`
    head_norms: bool = False  # which glm4moe may have
    window: int = 24  # in every other layer of gpt-oss
    biases: bool | None = None  # those that the architecture may have; qwen2's are usually there
    shared_ffn: int | None = None  # the shared expert's width: `ffn` in a hybrid, else it has none
    rope_size: int | None = None  # how much of a head turns: a quarter in a hybrid, else all
    n_key_heads: int = 2  # of a delta net
    n_value_heads: int = 4
    attention_interval: int = 4  # every such layer of a hybrid attends
    recurrent_layers: tuple | None = None  # a bool for each layer, which overrules the interval
    index_budget: int = 32  # the tokens in whole blocks that one of qwen4exp attends to
    joined: tuple = ()  # names from layouts.PARTS; the weights are the same in every layout
    mtp: str | None = None  # "inside" the file, or in a "companion" beside it
    mtp_extras: tuple = ("shared_head_norm",)  # also "embed_tokens" and "shared_head_head"
    seed: int = 1
    # Overrides, in which None leaves an entry out. A value is a bool, int, float, str, list or
    # (value, GGUFValueType). A tensor is a Tensor, or an array to be stored as F32.
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def __post_init__(self):
        is_hybrid = self.architecture in HYBRIDS
        if self.n_layers is None:
            self.n_layers = 4 if is_hybrid else 2
        self.head_size = self.head_size or self.hidden // self.n_heads
        if self.n_experts is None:
            self.n_experts = 8 if self.architecture in MIXTURES else 0
        if self.shared_ffn is None:
            self.shared_ffn = self.ffn if is_hybrid and self.n_experts else 0
        if self.architecture in DEEPSEEKS:
            self.shared_ffn = self.shared_ffn or self.ffn
        if self.biases is None:
            self.biases = self.architecture in ("qwen2", "gpt-oss")

    def is_recurrent(self, layer):
        if self.architecture not in HYBRIDS or layer == self.n_layers:
            return False
        if self.recurrent_layers:
            return bool(self.recurrent_layers[layer])
        return (layer + 1) % self.attention_interval != 0

    def n_streams(self):
        return 4 if self.architecture == "qwen4exp" else 1

    def state_size(self):
        """Of what the MTP block takes from the token before."""
        return self.hidden * self.n_streams()

    def index_block(self):
        """The tokens that an indexer chooses together."""
        return INDEX_BLOCK

    def n_turned(self):
        return self.rope_size or self.head_size // (4 if self.architecture in HYBRIDS else 1)

    def vocabulary(self):
        """(text, TokenType) for each id: <unk>, <s>, </s>, the bytes, PIECES, and then words."""
        if self.n_vocab < MIN_VOCAB:
            raise ValueError(f"the vocabulary needs {MIN_VOCAB} tokens")
        return [
            ("<unk>", TokenType.UNKNOWN),
            *((text, TokenType.CONTROL) for text in ("<s>", "</s>")),
            *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
            *((text, TokenType.NORMAL) for text in PIECES),
            *((f"▁w{token}", TokenType.NORMAL) for token in range(MIN_VOCAB, self.n_vocab)),
        ]

    def all_metadata(self):
        vocabulary = self.vocabulary()
        entries = {
            "general.architecture": self.architecture,
            "general.name": "tiny",
            **{f"{self.architecture}.{key}": value for key, value in self._own_keys().items()},
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": [text for text, _ in vocabulary],
            "tokenizer.ggml.scores": [-float(token) for token in range(self.n_vocab)],
            "tokenizer.ggml.token_type": [int(kind) for _, kind in vocabulary],
            "tokenizer.ggml.unknown_token_id": UNKNOWN,
            "tokenizer.ggml.bos_token_id": BOS,
            "tokenizer.ggml.eos_token_id": EOS,
        }
        return {key: value for key, value in (entries | self.metadata).items() if value is not None}

    def weights(self):
        """{name: Tensor}, unjoined. Each depends on the seed, its name, shape and type alone."""
        entries = {}
        for stem, shape in self._shapes():
            name = stem if stem.endswith((".bias", ".scale", ".ssm_a")) else f"{stem}.weight"
            entries[name] = None if name in self.tensors else self._tensor(stem, shape)
        return {
            name: tensor if isinstance(tensor, Tensor) else Tensor.encode(tensor)
            for name, tensor in (entries | self.tensors).items()
            if tensor is not None
        }

    def all_tensors(self):
        """{name: Tensor}, as a file holds them."""
        joined = (*self.joined, "ssm_ba") if self.architecture == "qwen3next" else self.joined
        return join(self.weights(), joined, self.n_key_heads)

    def write(self, path, **options):
        """Returns the path of the first shard; shard_paths gives them all."""
        tensors = self.all_tensors()
        if self.mtp != "companion":
            return self._write_shards(path, tensors, **options)
        # As llama.cpp's converter writes the two files, with --mtp and with --no-mtp.
        block = f"blk.{self.n_layers}."
        own = {n: t for n, t in tensors.items() if n.startswith(block) or not n.startswith("blk.")}
        own.pop(f"{NGRAM_TABLE}.weight", None)
        metadata = {key: value for key, value in self.all_metadata().items() if ".ple." not in key}
        write_gguf(companion_path(path), metadata, own)
        trunk = {name: tensor for name, tensor in tensors.items() if not name.startswith(block)}
        return replace(self, mtp=None)._write_shards(path, trunk, **options)

    def _write_shards(
        self, path, tensors, *, n_shards=1, bare_first_shard=False, alignment=None, version=3
    ):
        groups = list(np.array_split(list(tensors), n_shards - bare_first_shard))
        groups = [[]] * bare_first_shard + groups
        paths = shard_paths(path, n_shards)
        for number, (shard, names) in enumerate(zip(paths, groups, strict=True)):
            metadata = self.all_metadata() if number == 0 else {}
            if n_shards > 1:
                metadata["split.no"] = (number, GGUFValueType.UINT16)
                metadata["split.count"] = (n_shards, GGUFValueType.UINT16)
                metadata["split.tensors.count"] = (len(tensors), GGUFValueType.INT32)
            write_gguf(shard, metadata, {str(n): tensors[n] for n in names}, alignment, version)
        return paths[0]

    def _own_keys(self):
        keys = {
            "block_count": self.n_layers + bool(self.mtp),
            "context_length": self.ctx_size,
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.n_turned(),
            "rope.freq_base": float(self.rope_base),
            "rope.scaling.type": self.rope_scale and ("yarn" if self.yarn_ctx_size else "linear"),
            "rope.scaling.factor": self.rope_scale and float(self.rope_scale),
            "rope.scaling.original_context_length": self.yarn_ctx_size,
        }
        if self.n_experts:
            keys |= {"expert_count": self.n_experts, "expert_used_count": self.n_choices}
        if self.architecture == "qwen3moe":  # real files give a dense length too, which is unused
            keys["feed_forward_length"] = 8 * self.ffn
        if self.architecture in ("qwen3moe", "gpt-oss"):
            keys["expert_feed_forward_length"] = self.ffn
        if self.architecture == "gpt-oss":
            keys["attention.sliding_window"] = self.window
        if self.shared_ffn:
            keys["expert_shared_feed_forward_length"] = self.shared_ffn
        if self.architecture in SIGMOIDS:
            keys |= {"expert_feed_forward_length": self.ffn, "expert_gating_func": 2}
        if self.architecture in DEEPSEEKS:
            keys |= self._deepseek_keys()
        if self.architecture in GRANITES:
            keys |= self._granite_keys()
        if self.architecture in HYBRIDS:
            keys |= self._hybrid_keys()
        if self.architecture == "qwen4exp":
            keys |= self._qwen4exp_keys()
        return keys

    def _deepseek_keys(self):
        return {
            "feed_forward_length": 3 * self.ffn,
            "leading_dense_block_count": self.n_dense_layers,
            "expert_shared_feed_forward_length": None,
            "expert_shared_count": self.shared_ffn // self.ffn,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "nextn_predict_layers": 1 if self.mtp else None,
        }

    def _granite_keys(self):
        """Those of Granite 3.1, but for attention's scale, which would flatten random scores."""
        return {
            "attention.scale": 1.5 / math.sqrt(self.head_size),
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": 6.0,
        }

    def _hybrid_keys(self):
        keys = {
            "ssm.conv_kernel": N_TAPS,
            "ssm.state_size": DELTA_HEAD_SIZE,
            "ssm.group_count": self.n_key_heads,
            "ssm.time_step_rank": self.n_value_heads,
            "ssm.inner_size": self.n_value_heads * DELTA_HEAD_SIZE,
            "full_attention_interval": self.attention_interval,
            "nextn_predict_layers": 1 if self.mtp else None,
        }
        if self.recurrent_layers:
            layers = range(self.n_layers + bool(self.mtp))
            keys["attention.recurrent_layers"] = [self.is_recurrent(layer) for layer in layers]
        if self.architecture != "qwen3next":  # the pairs for time, height and width, in turn
            n_pairs = self.n_turned() // 2
            keys["rope.dimension_sections"] = [*(len(range(n, n_pairs, 3)) for n in range(3)), 0]
        if self.n_experts:  # qwen3next gives a dense length too, which is unused
            keys["feed_forward_length"] = 8 * self.ffn if self.architecture == "qwen3next" else None
            keys["expert_feed_forward_length"] = self.ffn
        return keys

    def _qwen4exp_keys(self):
        layers = range(self.n_layers + bool(self.mtp))
        wide = {
            "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
            "ple.head_offsets": [sum(NGRAM_RANGES[:head]) for head in range(len(NGRAM_RANGES))],
            "ple.head_vocab_sizes": list(NGRAM_RANGES),
        }
        return {
            "hyper_connection.count": self.n_streams(),
            "hyper_connection.low_rank": STREAM_RANK,
            "attention.indexer.head_count": INDEX_HEADS,
            "attention.indexer.key_length": INDEX_SIZE,
            "attention.indexer.top_k": self.index_budget,
            "attention.compress_ratios": [INDEX_BLOCK * (not self.is_recurrent(n)) for n in layers],
            "embedding_length_per_layer_input": self.hidden // len(NGRAM_RANGES),
            "ple.layers": [NGRAM_LAYER],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": len(NGRAM_RANGES) // 2,
            "ple.conv_kernel": N_TAPS,
            "ple.eos_token_id": FIRST_BYTE + ord("E"),  # one that the tests' texts have
        } | {key: (values, GGUFValueType.UINT64) for key, values in wide.items()}

    def _stream_shapes(self, prefix, injects=True):
        width = self.n_streams() * self.hidden
        shapes = {"norm": (width,), "down": (STREAM_RANK, width), "up": (width, STREAM_RANK)}
        shapes |= {"inject": (self.n_streams(), width)} if injects else {}
        return {f"{prefix}_{role}": shape for role, shape in shapes.items()}

    def _qwen4exp_shapes(self, layer, shapes):
        """A layer's, given those that it would have in Qwen 3.5."""
        width = self.n_streams() * self.hidden
        norms = ("attn_norm", "post_attention_norm", "nextn.shared_head_norm")
        shapes = {role: shape for role, shape in shapes.items() if role not in norms}
        shapes |= self._stream_shapes("hc_attn") | self._stream_shapes("hc_ffn")
        if not self.is_recurrent(layer):
            shapes["indexer.q_proj"] = (INDEX_HEADS * INDEX_SIZE, self.hidden)
            shapes["indexer.k_proj"] = (INDEX_SIZE, self.hidden)
            shapes |= {f"indexer.{role}_norm": (INDEX_SIZE,) for role in "qk"}
        if layer == NGRAM_LAYER:
            shapes |= {"ple_key": (width, self.hidden), "ple_value": (self.hidden, self.hidden)}
            shapes |= {f"ple_norm_{role}": (width,) for role in ("key", "query", "conv")}
            shapes["ple_conv1d"] = (width, N_TAPS)
        if layer == self.n_layers:
            shapes |= {"nextn.hnorm": (width,)} | self._stream_shapes("nextn.hc_head", False)
        return shapes

    def _attention_shapes(self):
        q_size, kv_size = self.n_heads * self.head_size, self.n_kv_heads * self.head_size
        gate_size = q_size if self.architecture in HYBRIDS else 0
        shapes = {
            "attn_norm": (self.hidden,),
            "attn_q": (q_size + gate_size, self.hidden),
            "attn_k": (kv_size, self.hidden),
            "attn_v": (kv_size, self.hidden),
            "attn_output": (self.hidden, q_size),
        }
        if self.biases:
            roles = ["q", "k", "v"] + ["output"] * (self.architecture in (*LLAMAS, "gpt-oss"))
            shapes |= {f"attn_{role}.bias": shapes[f"attn_{role}"][:1] for role in roles}
        if self.architecture == "minimax-m2":
            shapes |= {"attn_q_norm": (q_size,), "attn_k_norm": (kv_size,)}
        if self.architecture.startswith(("qwen3", "qwen4")) or self.head_norms:
            shapes |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        if self.architecture == "gpt-oss":
            shapes["attn_sinks"] = (self.n_heads,)
        return shapes

    def _delta_net_shapes(self):
        v_size = self.n_value_heads * DELTA_HEAD_SIZE
        n_channels = 2 * self.n_key_heads * DELTA_HEAD_SIZE + v_size
        return {
            "attn_norm": (self.hidden,),
            "attn_qkv": (n_channels, self.hidden),
            "attn_gate": (v_size, self.hidden),
            "ssm_conv1d": (n_channels, N_TAPS),
            "ssm_beta": (self.n_value_heads, self.hidden),
            "ssm_alpha": (self.n_value_heads, self.hidden),
            "ssm_dt.bias": (self.n_value_heads,),
            "ssm_a": (self.n_value_heads,),
            "ssm_norm": (DELTA_HEAD_SIZE,),
            "ssm_out": (self.hidden, v_size),
        }

    def _network_shapes(self, width, suffix="", experts=()):
        return {
            f"ffn_gate{suffix}": (*experts, width, self.hidden),
            f"ffn_up{suffix}": (*experts, width, self.hidden),
            f"ffn_down{suffix}": (*experts, self.hidden, width),
        }

    def _feed_forward_shapes(self, layer):
        is_post = self.architecture in ("gpt-oss", "glm4moe", *HYBRIDS)
        norm = {"post_attention_norm" if is_post else "ffn_norm": (self.hidden,)}
        if layer < self.n_dense_layers:
            return norm | self._network_shapes(3 * self.ffn)
        shapes = self._network_shapes(self.ffn)
        if self.n_experts:
            shapes = self._network_shapes(self.ffn, "_exps", [self.n_experts])
            shapes["ffn_gate_inp"] = (self.n_experts, self.hidden)
        if self.shared_ffn:
            shapes |= self._network_shapes(self.shared_ffn, "_shexp")
        if self.shared_ffn and self.architecture in HYBRIDS:
            shapes["ffn_gate_inp_shexp"] = (self.hidden,)
        if self.architecture == "gpt-oss":
            shapes |= {f"{role}.bias": shape[:-1] for role, shape in shapes.items()}
        if self.architecture in SIGMOIDS:
            shapes["exp_probs_b.bias"] = (self.n_experts,)
        return norm | shapes

    def _mtp_shapes(self):
        vector, table = (self.hidden,), (self.n_vocab, self.hidden)
        extras = {"shared_head_norm": vector, "embed_tokens": table, "shared_head_head": table}
        shapes = {"eh_proj": (self.hidden, 2 * self.hidden), "enorm": vector, "hnorm": vector}
        shapes |= {role: extras[role] for role in self.mtp_extras}
        return {f"nextn.{role}": shape for role, shape in shapes.items()}

    def _layer_shapes(self, layer):
        mixer = self._delta_net_shapes() if self.is_recurrent(layer) else self._attention_shapes()
        mtp = self._mtp_shapes() if layer == self.n_layers else {}
        shapes = mixer | self._feed_forward_shapes(layer) | mtp
        return self._qwen4exp_shapes(layer, shapes) if self.architecture == "qwen4exp" else shapes

    def _shapes(self):
        if self.rope_freqs:
            yield "rope_freqs", (self.n_turned() // 2,)
        yield "token_embd", (self.n_vocab, self.hidden)
        for layer in range(self.n_layers + bool(self.mtp)):
            shapes = self._layer_shapes(layer)
            yield from ((f"blk.{layer}.{role}", shape) for role, shape in shapes.items())
        if self.architecture == "qwen4exp":
            yield NGRAM_TABLE, (sum(NGRAM_RANGES), self.hidden // len(NGRAM_RANGES))
            yield from self._stream_shapes("output_hc", False).items()
        else:
            yield "output_norm", (self.hidden,)
        if not self.tied:
            yield "output", (self.n_vocab, self.hidden)

    def _tensor(self, name, shape):
        seed = self.seed, zlib.crc32(name.encode())
        rng, role = np.random.default_rng(seed), name.split(".")[-1]
        if role == "rope_freqs":  # as in Llama 3.1: 1 for the fast pairs, rising to 8 for the slow
            return Tensor.encode(np.clip(np.linspace(-6, 15, shape[0]), 1, 8))
        if "norm" in role:
            return Tensor.encode(rng.uniform(0.5, 1.5, shape))
        if role == "attn_sinks":  # as heavy as a few keys to a hundred
            return Tensor.encode(rng.uniform(1, 5, shape))
        if name.endswith("exp_probs_b.bias"):  # it changes some choices, and leaves the rest
            return Tensor.encode(rng.normal(0, 0.1, shape))
        if role == "bias":
            return Tensor.encode(rng.normal(0, 0.5, shape))
        if role == "ssm_a":  # heads that remember from about one token to about a hundred
            return Tensor.encode(-rng.permutation(np.geomspace(0.01, 1, shape[0])))
        if role in ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ple_conv1d"):
            return Tensor.random(rng, shape, self.types.get(role, "F32"), shape[-1] ** -0.5)
        if role == NGRAM_TABLE:  # whose rows are too short for most types
            return Tensor.random(rng, shape, self.types.get(role, "F16"), shape[-1] ** -0.5)
        type = self.types.get(name) or self.types.get(role) or self.type
        make = _matrix if math.prod(shape) <= MOST_KEPT_WEIGHTS else _matrix.__wrapped__
        return Tensor(make(seed, shape, type).copy(), type)


@functools.lru_cache(maxsize=256)  # most models have most of their matrices in common
def _matrix(seed, shape, type):
    # This spread keeps every product near 1, so that each matrix matters to the logits.
    return Tensor.random(np.random.default_rng(seed), shape, type, shape[-1] ** -0.5).data


def companion_path(path):
    return Path(path).with_name(f"mtp-{Path(path).name}")
