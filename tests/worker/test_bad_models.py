"""A file that the worker would not compute correctly is refused by name."""

import numpy as np
import pytest

from tests.support.programs import assert_refused
from tests.support.tiny import Tensor, TinyModel, shard_paths

Q2_K_ROWS = Tensor(np.zeros((512, 84), np.uint8), "Q2_K")
NO_TENSORS = dict.fromkeys(TinyModel().all_tensors())

METADATA = {
    "architecture": ({"general.architecture": "mamba"}, "'mamba'", "supported: llama"),
    "no architecture": ({"general.architecture": None}, "general.architecture"),
    "LoRA": ({"general.type": "adapter"}, "LoRA"),
    "projector": ({"general.architecture": "clip"}, "projector"),
    "experts": ({"llama.expert_count": 8}, "8 experts"),
    "YaRN": ({"llama.rope.scaling.type": "yarn"}, "'yarn'", "linear"),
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
    "type": ({"blk.1.ffn_up.weight": Q2_K_ROWS}, "blk.1.ffn_up.weight", "Q2_K", "Q4_K, Q5_K, Q6_K"),
    "missing": ({"output_norm.weight": None}, "output_norm.weight is missing"),
    "bias": ({"blk.0.attn_q.bias": np.ones(256)}, "blk.0.attn_q.bias"),
    "vocabulary only": (NO_TENSORS, "no tensors"),
    "zero in rope_freqs": ({"rope_freqs.weight": np.zeros(32)}, "rope_freqs"),
    "NaN": ({"output_norm.weight": np.full(256, np.nan)}, "not numbers"),
}


def run(ntx, path):
    return ntx.run("-m", path, "-p", "a", "-n", 1, "-q", "--backend", "cpu")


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
