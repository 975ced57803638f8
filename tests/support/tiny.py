"""Writes small models with random weights, through the `gguf` package.

TinyModel(type="Q4_K", n_layers=4).write(tmp_path / "model.gguf")
TinyModel(architecture="qwen3moe", n_experts=16, n_choices=4)
"""

import functools
import math
import string
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
GRID_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")
SMALL_TYPES = ("Q2_K", "Q3_K", "MXFP4", "IQ4_NL", "IQ4_XS", *GRID_TYPES)

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "gpt-oss")

MOST_KEPT_WEIGHTS = 1 << 20

UNKNOWN, BOS, EOS, FIRST_BYTE = 0, 1, 2, 3
PIECES = ["▁", *string.ascii_lowercase, "▁t", "he", "▁the", "▁a", "in", "ing", "er", "on"]
MIN_VOCAB = FIRST_BYTE + 256 + len(PIECES)

# Types that the package can only decode get random blocks. This says where a block holds halves,
# and their ratio when its weights have a mean of zero.
BLOCK_SCALES = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    **{type: {0: 1} for type in ("IQ4_NL", "IQ4_XS", *GRID_TYPES)},
}


@dataclass
class Tensor:
    """`data` is as the `gguf` package holds it: floats for F32 and F16, else rows of bytes."""

    data: np.ndarray
    type: str

    @classmethod
    def encode(cls, values, type="F32"):
        """Any type but those of BLOCK_SCALES."""
        return cls(gguf.quantize(np.asarray(values, np.float32), GGMLQuantizationType[type]), type)

    @classmethod
    def random(cls, rng, shape, type, spread):
        """Weights with a mean near 0 and a standard deviation near `spread`."""
        if type not in BLOCK_SCALES:
            return cls.encode(rng.standard_normal(shape, np.float32) * spread, type)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type]]
        if shape[-1] % block_weights:
            raise ValueError(f"a row of {shape[-1]} is not whole blocks of {type}")
        blocks = rng.integers(0, 256, (np.prod(shape) // block_weights, block_bytes), np.uint8)
        scales = rng.uniform(0.5, 1.5, (len(blocks), 1))

        def scaled(factor):
            for at, ratio in BLOCK_SCALES[type].items():
                blocks[:, at : at + 2] = (scales * factor * ratio).astype("<f2").view(np.uint8)
            return blocks

        unit_spread = cls(scaled(1)[:512], type).values().std()
        return cls(scaled(spread / unit_spread).reshape(*shape[:-1], -1), type)

    def values(self):
        return gguf.dequantize(self.data, GGMLQuantizationType[self.type]).astype(np.float64)


@dataclass
class TinyModel:
    n_layers: int = 2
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
    window: int = 24  # in every other layer of gpt-oss
    biases: bool | None = None  # those that the architecture may have; qwen2's are usually there
    seed: int = 1
    # Overrides, in which None leaves an entry out. A value is a bool, int, float, str, list or
    # (value, GGUFValueType). A tensor is a Tensor, or an array to be stored as F32.
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def __post_init__(self):
        self.head_size = self.head_size or self.hidden // self.n_heads
        if self.n_experts is None:
            self.n_experts = 8 if self.architecture in ("qwen3moe", "gpt-oss") else 0
        if self.biases is None:
            self.biases = self.architecture in ("qwen2", "gpt-oss")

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

    def all_tensors(self):
        """{name: Tensor}. Each depends on the seed, its name, its shape and its type alone."""
        entries = {}
        for stem, shape in self._shapes():
            name = stem if stem.endswith(".bias") else f"{stem}.weight"
            entries[name] = None if name in self.tensors else self._tensor(stem, shape)
        return {
            name: tensor if isinstance(tensor, Tensor) else Tensor.encode(tensor)
            for name, tensor in (entries | self.tensors).items()
            if tensor is not None
        }

    def write(self, path, *, n_shards=1, bare_first_shard=False, alignment=None, version=3):
        """Returns the path of the first shard; shard_paths gives them all."""
        tensors = self.all_tensors()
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
            "block_count": self.n_layers,
            "context_length": self.ctx_size,
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head_size,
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
        return keys

    def _attention_shapes(self):
        q_size, kv_size = self.n_heads * self.head_size, self.n_kv_heads * self.head_size
        shapes = {
            "attn_norm": (self.hidden,),
            "attn_q": (q_size, self.hidden),
            "attn_k": (kv_size, self.hidden),
            "attn_v": (kv_size, self.hidden),
            "attn_output": (self.hidden, q_size),
        }
        if self.biases:
            roles = ["q", "k", "v"] + ["output"] * (not self.architecture.startswith("qwen"))
            shapes |= {f"attn_{role}.bias": shapes[f"attn_{role}"][:1] for role in roles}
        if self.architecture.startswith("qwen3"):
            shapes |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        if self.architecture == "gpt-oss":
            shapes["attn_sinks"] = (self.n_heads,)
        return shapes

    def _feed_forward_shapes(self):
        shapes = {
            "ffn_gate": (self.ffn, self.hidden),
            "ffn_up": (self.ffn, self.hidden),
            "ffn_down": (self.hidden, self.ffn),
        }
        if self.n_experts:
            shapes = {f"{role}_exps": (self.n_experts, *shape) for role, shape in shapes.items()}
            shapes["ffn_gate_inp"] = (self.n_experts, self.hidden)
        if self.architecture != "gpt-oss":
            return {"ffn_norm": (self.hidden,)} | shapes
        biases = {f"{role}.bias": shape[:-1] for role, shape in shapes.items()}
        return {"post_attention_norm": (self.hidden,)} | shapes | biases

    def _shapes(self):
        layer = self._attention_shapes() | self._feed_forward_shapes()
        if self.rope_freqs:
            yield "rope_freqs", (self.head_size // 2,)
        yield "token_embd", (self.n_vocab, self.hidden)
        for number in range(self.n_layers):
            yield from ((f"blk.{number}.{role}", shape) for role, shape in layer.items())
        yield "output_norm", (self.hidden,)
        if not self.tied:
            yield "output", (self.n_vocab, self.hidden)

    def _tensor(self, name, shape):
        seed = self.seed, zlib.crc32(name.encode())
        rng, role = np.random.default_rng(seed), name.split(".")[-1]
        if role == "rope_freqs":  # as in Llama 3.1: 1 for the fast pairs, rising to 8 for the slow
            return Tensor.encode(np.clip(np.linspace(-6, 15, shape[0]), 1, 8))
        if role.endswith("norm"):
            return Tensor.encode(rng.uniform(0.5, 1.5, shape))
        if role == "attn_sinks":  # as heavy as a few keys to a hundred
            return Tensor.encode(rng.uniform(1, 5, shape))
        if role == "bias":
            return Tensor.encode(rng.normal(0, 0.5, shape))
        if role == "ffn_gate_inp":
            return Tensor.random(rng, shape, self.types.get(role, "F32"), shape[-1] ** -0.5)
        type = self.types.get(name) or self.types.get(role) or self.type
        make = _matrix if math.prod(shape) <= MOST_KEPT_WEIGHTS else _matrix.__wrapped__
        return Tensor(make(seed, shape, type).copy(), type)


@functools.lru_cache(maxsize=256)  # most models have most of their matrices in common
def _matrix(seed, shape, type):
    # This spread keeps every product near 1, so that each matrix matters to the logits.
    return Tensor.random(np.random.default_rng(seed), shape, type, shape[-1] ** -0.5).data


def shard_paths(path, n_shards):
    path = Path(path)
    if n_shards == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{n + 1:05}-of-{n_shards:05}") for n in range(n_shards)]


def write_gguf(path, metadata, tensors, alignment=None, version=3):
    """Any GGUF file, from values as in TinyModel.metadata and from Tensors."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # the constructor adds an architecture, which later shards lack
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            value = (value, GGUFValueType.UINT32)
        elif not isinstance(value, tuple):
            value = (value, GGUFValueType.get_type(value))
        writer.add_key_value(key, *value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=GGMLQuantizationType[tensor.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with open(path, "r+b") as file:  # little-endian files of versions 2 and 3 differ only here
        file.seek(4)
        file.write(struct.pack("<I", version))
