"""A tiny repository of safetensors, laid out as Transformers saves one."""

import json
import struct
from collections import Counter
from itertools import pairwise

import gguf
import numpy as np

HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, FFN = 4, 2, 8, 64, 48  # FFN is not whole Q8_0 blocks
TEXT = "What is 3333+777? It's 4110, I'LL say.\n\n  HelloWorld / naïve Việt 你好 🦙\tthe end  "
SPECIALS = ["<s>", "</s>", "<stop>"]
TEMPLATE = "{{ messages[0].content }} é"

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_on(regex):
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


PRE_TOKENIZERS = {
    "gpt-2": BYTE_LEVEL | {"use_regex": True},
    "smollm": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Digits", "individual_digits": True},
            BYTE_LEVEL | {"use_regex": True},
        ],
    },
    "llama-bpe": split_on(_WORDS + r"|\p{N}{1,3}|" + _REST),
    "qwen2": split_on(_WORDS + r"|\p{N}|" + _REST),
    "tekken": split_on(_TEKKEN),
}


def tokenizer_json(vocab, merges, specials, **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "BPE", "vocab": {text: i for i, text in enumerate(vocab)}, "merges": merges}
    added = [
        {"id": vocab.index(text), "content": text, "special": True} | flags for text in specials
    ]
    stages = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    model |= parts.pop("model", {})
    return {"version": "1.0", "added_tokens": added, "model": model} | stages | parts


def byte_level_tokenizer(pre):
    """Its merges are the pairs of bytes in TEXT, across words too, so that every split shows."""
    alphabet = gguf.vocab.bytes_to_unicode()
    pairs = list(Counter(pairwise(alphabet[byte] for byte in TEXT.encode())))
    vocab = [*SPECIALS, *alphabet.values(), *map("".join, pairs)]
    return tokenizer_json(
        vocab,
        [list(pair) for pair in pairs],
        SPECIALS,
        pre_tokenizer=PRE_TOKENIZERS[pre],
        normalizer={"type": "NFC"} if pre == "qwen2" else None,
    )


def safetensors(tensors, dtype):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = gguf.quantize(values, gguf.GGMLQuantizationType[dtype]).tobytes()
        offsets = [len(data), len(data) + len(stored)]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored
    text = json.dumps(table).encode()
    return struct.pack("<Q", len(text)) + text + data


class Repository:
    """Change its attributes, then take its `files`."""

    def __init__(self, tokenizer=None, **config):
        self.tokenizer = tokenizer or byte_level_tokenizer("smollm")
        self.settings = {
            "bos_token": {"content": "<s>"},
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
            "model_max_length": 10**30,
        }
        self.config = {
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": 2,
            "hidden_size": HIDDEN,
            "intermediate_size": FFN,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "vocab_size": len(self.tokenizer["model"]["vocab"]) + 3,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000,
        } | config
        rng = np.random.default_rng(1)
        self.tensors = {
            name if name.endswith(".bias") else f"{name}.weight": rng.standard_normal(shape, "f")
            for name, shape in self._shapes()
        }

    def _shapes(self):
        q_size, kv_size = self.config["num_attention_heads"] * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        layer = {
            "input_layernorm": (HIDDEN,),
            "self_attn.q_proj": (q_size, HIDDEN),
            "self_attn.k_proj": (kv_size, HIDDEN),
            "self_attn.v_proj": (kv_size, HIDDEN),
            "self_attn.o_proj": (HIDDEN, q_size),
            "post_attention_layernorm": (HIDDEN,),
            "mlp.gate_proj": (FFN, HIDDEN),
            "mlp.up_proj": (FFN, HIDDEN),
            "mlp.down_proj": (HIDDEN, FFN),
        }
        if self.config["architectures"] == ["Qwen2ForCausalLM"]:
            projections = [f"self_attn.{role}_proj" for role in "qkv"]
            layer |= {f"{name}.bias": layer[name][:1] for name in projections}
        if self.config["architectures"] == ["Qwen3ForCausalLM"]:
            layer |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
        if experts := self.config.get("num_local_experts"):
            layer = {role: shape for role, shape in layer.items() if "mlp" not in role} | {
                "block_sparse_moe.router.layer": (experts, HIDDEN),
                "block_sparse_moe.input_linear": (experts, 2 * FFN, HIDDEN),
                "block_sparse_moe.output_linear": (experts, HIDDEN, FFN),
            }
        yield "model.embed_tokens", (self.config["vocab_size"], HIDDEN)
        for number in range(2):
            yield from ((f"model.layers.{number}.{role}", shape) for role, shape in layer.items())
        yield "model.norm", (HIDDEN,)
        if not self.config.get("tie_word_embeddings"):
            yield "lm_head", (self.config["vocab_size"], HIDDEN)

    def files(self, dtype="BF16", n_shards=1):
        documents = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": self.settings,
        }
        homes = dict.fromkeys(self.tensors, "model.safetensors")
        if n_shards > 1:
            homes = {name: f"part-{i % n_shards}.safetensors" for i, name in enumerate(homes)}
            documents["model.safetensors.index.json"] = {"weight_map": homes}
        files = {name: json.dumps(document).encode() for name, document in documents.items()}
        for file in set(homes.values()):
            own = {name: values for name, values in self.tensors.items() if homes[name] == file}
            files[file] = safetensors(own, dtype)
        return files
