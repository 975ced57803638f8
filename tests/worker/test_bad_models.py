"""A file that the worker would not compute correctly is refused by name."""

import numpy as np
import pytest

from tests.support.programs import assert_refused
from tests.support.tiny import Tensor, TinyModel, shard_paths

TQ1_0_ROWS = Tensor(np.zeros((512, 54), np.uint8), "TQ1_0")
NVFP4_ROWS = Tensor(np.zeros((512, 144), np.uint8), "NVFP4")
NO_TENSORS = dict.fromkeys(TinyModel().all_tensors())

METADATA = {
    "architecture": ({"general.architecture": "mamba"}, "'mamba'", "supported: llama"),
    "no architecture": ({"general.architecture": None}, "general.architecture"),
    "LoRA": ({"general.type": "adapter"}, "LoRA"),
    "projector": ({"general.architecture": "clip"}, "projector"),
    "Ollama's gpt-oss": ({"general.architecture": "gptoss"}, "Ollama", "hf:ggml-org/gpt-oss"),
    "no experts to choose": ({"llama.expert_count": 8}, "llama.expert_used_count is missing"),
    "LongRoPE": ({"llama.rope.scaling.type": "longrope"}, "'longrope'", "linear, yarn"),
    "not causal": ({"llama.attention.causal": False}, "later tokens", "llama.attention.causal"),
    "missing key": ({"llama.block_count": None}, "llama.block_count is missing"),
    "key of another type": ({"llama.block_count": "two"}, "llama.block_count"),
    "too many layers": ({"llama.block_count": 4_000_000_000}, "4000000000", "1024"),
    "more layers than tensors": ({"llama.block_count": 3}, "blk.2.attn_q.weight is missing"),
    "fewer layers than tensors": ({"llama.block_count": 1}, "blk.1."),
    "no heads": ({"llama.attention.head_count": 0}, "head_count is 0"),
    "uneven heads": ({"llama.attention.head_count_kv": 3}, "4 query heads", "3 KV heads"),
    "huge heads": ({"llama.attention.key_length": 512}, "512", "256"),
    "other value size": ({"llama.attention.value_length": 32}, "64", "32"),
    "wrong shape": ({"llama.feed_forward_length": 1024}, "256 x 512", "256 x 1024"),
    "epsilon": ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, "epsilon is nan"),
}
TENSORS = {
    "type": ({"blk.1.ffn_up.weight": TQ1_0_ROWS}, "blk.1.ffn_up.weight", "TQ1_0", "Q5_K, Q6_K"),
    "scale of another type": ({"blk.0.ffn_up.scale": np.ones(1)}, "blk.0.ffn_up.scale"),
    "scale for each row": (
        {"blk.0.ffn_up.weight": NVFP4_ROWS, "blk.0.ffn_up.scale": np.ones(512)},
        "blk.0.ffn_up.scale has shape 512 x 1",
    ),
    "scaled embeddings": (
        {"token_embd.weight": NVFP4_ROWS, "token_embd.scale": np.ones(1)},
        "embedding table of type NVFP4",
    ),
    "missing": ({"output_norm.weight": None}, "output_norm.weight is missing"),
    "bias": ({"blk.0.ffn_up.bias": np.ones(512)}, "blk.0.ffn_up.bias"),
    "short bias": ({"blk.1.attn_q.bias": np.ones(128)}, "attn_q.bias", "128 x 1", "256 x 1"),
    "joined and apart": ({"blk.0.attn_qkv.weight": np.ones((512, 256))}, "attn_q.weight has no"),
    "vocabulary only": (NO_TENSORS, "no tensors"),
    "zero in rope_freqs": ({"rope_freqs.weight": np.zeros(32)}, "rope_freqs"),
    "NaN": ({"output_norm.weight": np.full(256, np.nan)}, "not numbers"),
}

SMALL = {"n_layers": 1, "hidden": 64, "ffn": 32, "n_heads": 2}


def model(architecture, keys=(), **fields):
    metadata = {f"{architecture}.{key}": value for key, value in dict(keys).items()}
    return TinyModel(architecture=architecture, metadata=metadata, **SMALL | fields)


def without(architecture, name):
    return model(architecture, tensors={name: None}), f"{name} is missing"


def with_key(architecture, key, value, *words):
    return model(architecture, {key: value}), f"{architecture}.{key}", *words


MODELS = {
    "experts in qwen2": with_key("qwen2", "expert_count", 8, "mixture"),
    "no experts in qwen3moe": with_key("qwen3moe", "expert_count", None, "missing"),
    "too many experts": with_key("qwen3moe", "expert_count", 513, "1 to 512"),
    "more choices than experts": with_key("qwen3moe", "expert_used_count", 9, "1 to 8"),
    "too many choices": (model("qwen3moe", n_experts=32, n_choices=17), "17", "1 to 16"),
    "odd experts": (model("qwen3moe", ffn=40, type="F16"), "64 x 40", "multiples of 32"),
    "fewer experts": (model("llama", {"expert_count": 4}, n_experts=8), "64 x 8", "64 x 4"),
    "wider experts": (
        model("qwen3moe", {"expert_feed_forward_length": 64}),
        "64 x 32 x 8",
        "64 x 64 x 8",
    ),
    "shared experts": with_key("qwen3moe", "expert_shared_count", 1, "shared expert"),
    "a shared expert's tensor": (
        model("llama", n_experts=4, tensors={"blk.0.ffn_up_shexp.weight": np.ones((32, 64))}),
        "shared expert",
    ),
    "sigmoid gating": with_key("qwen3moe", "expert_gating_func", 2, "softmax"),
    "groups of experts": with_key("qwen3moe", "expert_group_count", 2, "groups"),
    "scaled weights": with_key("qwen3moe", "expert_weights_scale", 2.5),
    "unnormalized weights": with_key("qwen3moe", "expert_weights_norm", False),
    "old Mixtral": (
        model("llama", n_experts=4, tensors={"blk.0.ffn_gate.0.weight": np.ones((32, 64))}),
        "a tensor for each expert",
        "convert",
    ),
    "no window": with_key("gpt-oss", "attention.sliding_window", None, "missing"),
    "two bases": with_key("gpt-oss", "rope.freq_base_swa", 500.0),
    "no sinks": without("gpt-oss", "blk.0.attn_sinks.weight"),
    "no router": without("qwen3moe", "blk.0.ffn_gate_inp.weight"),
    "no norm of the keys": without("qwen3", "blk.0.attn_k_norm.weight"),
    "rope_freqs in qwen2": (model("qwen2", rope_freqs=True), "rope_freqs.weight", "qwen2"),
}


def run(ntx, path, *options):
    return ntx.run("-m", path, "-p", "a", "-n", 1, "-q", "--backend", "cpu", *options)


@pytest.mark.parametrize("case", METADATA)
def test_metadata(ntx, tmp_path, case):
    metadata, *words = METADATA[case]
    path = TinyModel(metadata=metadata).write(tmp_path / "model.gguf")
    assert_refused(run(ntx, path), "model.gguf", *words, status=1)


@pytest.mark.parametrize("case", TENSORS)
def test_tensors(ntx, tmp_path, case):
    tensors, *words = TENSORS[case]
    path = TinyModel(tensors=tensors).write(tmp_path / "model.gguf")
    assert_refused(run(ntx, path), *words, status=1)


@pytest.mark.parametrize("case", MODELS)
def test_other_architectures(ntx, tmp_path, case):
    bad, *words = MODELS[case]
    assert_refused(run(ntx, bad.write(tmp_path / "model.gguf")), "model.gguf", *words, status=1)


def test_unaligned_experts(ntx, tmp_path):
    # A layer's two sinks take 8 bytes, so one of the layers is 8 bytes off.
    odd = model("gpt-oss", n_layers=2, n_experts=4)
    path = odd.write(tmp_path / "model.gguf", alignment=8)
    assert_refused(run(ntx, path), "_exps.weight", "16 bytes", "general.alignment", status=1)


def test_a_mixture_as_a_draft(ntx, tiny_model, tmp_path):
    draft = model("qwen3moe").write(tmp_path / "draft.gguf")
    assert_refused(run(ntx, tiny_model, "-md", draft), "draft.gguf", "mixture", status=1)


def test_a_renamed_shard(ntx, tmp_path):
    first = TinyModel().write(tmp_path / "model.gguf", n_shards=3)
    assert_refused(run(ntx, first.rename(tmp_path / "alone.gguf")), "00001-of-00003", status=1)


def test_swapped_shards(ntx, tmp_path):
    first = TinyModel().write(tmp_path / "model.gguf", n_shards=3)
    _, second, third = shard_paths(tmp_path / "model.gguf", 3)
    contents = second.read_bytes()
    second.write_bytes(third.read_bytes())
    third.write_bytes(contents)
    assert_refused(run(ntx, first), second.name, "shard 3 of 3", status=1)


def test_counts_may_be_listed_for_each_layer_if_they_are_equal(ntx, tmp_path, tiny_model):
    def logprobs(model):
        return ntx.json("-m", model, "-p", "a", "-n", 2, "-t", 0, "--logprobs", 3)["logprobs"]

    keys = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
    plain = TinyModel().all_metadata()
    listed = {f"llama.{key}": [plain[f"llama.{key}"]] * plain["llama.block_count"] for key in keys}
    assert logprobs(TinyModel(metadata=listed).write(tmp_path / "m.gguf")) == logprobs(tiny_model)
