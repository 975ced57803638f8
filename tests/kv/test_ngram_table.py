"""Flash-Next's n-gram table stays on storage."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType

from tests.support.budgets import MIB
from tests.support.driver import assert_same_bits, serving
from tests.support.tensors import finish_with_hole, new_writer
from tests.support.tiny import MIN_VOCAB, NGRAM_TABLE, TinyModel

MODEL = TinyModel(architecture="qwen4exp", hidden=640, ffn=32, head_size=64, n_experts=2)
ROW_BYTES, N_HEADS = 90, 4  # 160 weights in IQ4_NL


def with_table(model, n_rows, table):
    share = n_rows // N_HEADS
    ranges = {"head_offsets": list(range(0, n_rows, share)), "head_vocab_sizes": [share] * N_HEADS}
    keys = {f"qwen4exp.ple.{key}": (v, GGUFValueType.UINT64) for key, v in ranges.items()}
    return replace(model, metadata=keys, tensors={f"{NGRAM_TABLE}.weight": table})


def write(path, n_rows):
    """The table is a hole at the file's end."""
    model = with_table(MODEL, n_rows, None)
    writer, tensors = new_writer(path, model.all_metadata()), model.all_tensors()
    for name, tensor in tensors.items():
        data, type = tensor.data, GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, type)
    table = (n_rows, ROW_BYTES), np.dtype(np.uint8), n_rows * ROW_BYTES, GGMLQuantizationType.IQ4_NL
    writer.add_tensor_info(f"{NGRAM_TABLE}.weight", *table)
    finish_with_hole(writer, path, 0)
    with path.open("ab") as file:
        for tensor in tensors.values():
            writer.write_padding(file, file.tell())
            file.write(tensor.data.tobytes())
        file.truncate(file.tell() + writer.data_alignment + n_rows * ROW_BYTES)
    return path


def resident_bytes(ntx, path):
    """Of both daemons, after a prompt whose n-grams all differ."""
    try:
        with serving(ntx, path, "--backend", "cpu", "-c", 1024, "--ram", "32M") as worker:
            worker.sequence().feed(np.random.default_rng(1).integers(MIN_VOCAB, size=1000), 1)
            assert worker.placement()["ram_total_bytes"] <= 32 * MIB
            statuses = [Path(f"/proc/{pid}/status").read_text() for pid in ntx.processes()]
    finally:
        path.unlink()
    return sum(1024 * int(re.search(r"VmRSS:\s*(\d+)", status)[1]) for status in statuses)


def test_one_of_the_real_size_takes_only_its_cache_more_than_a_tiny_one(ntx, tmp_path):
    tiny, real = (resident_bytes(ntx, write(tmp_path / f"{n}.gguf", n)) for n in (400, 320001536))
    assert real < tiny + 12 * MIB


def test_a_prompt_of_two_passes_reads_each_row_once(ntx, tmp_path):
    tokens = np.tile(np.random.default_rng(1).integers(MIN_VOCAB, size=300), 2)
    path = write(tmp_path / "model.gguf", 320001536)
    with serving(ntx, path, "--backend", "cpu", "-c", 1024) as worker:
        before = worker.stats()["read_bytes"]
        worker.sequence().feed(tokens, 1)
        n_rows = (worker.stats()["read_bytes"] - before) / ROW_BYTES
    path.unlink()
    assert 290 * N_HEADS < n_rows < 310 * N_HEADS


@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_rows_that_were_read_ahead_give_the_same_bits(ntx, tmp_path, io):
    rng, model = np.random.default_rng(1), TinyModel(architecture="qwen4exp")
    table = rng.standard_normal((20000, model.hidden // N_HEADS), np.float32)
    path = with_table(model, len(table), table).write(tmp_path / "model.gguf")
    tokens, logits = rng.integers(MIN_VOCAB, size=800), {}
    for size, share in (1024, 0.5), (256, 0):  # a share lends its threads to decode the rows
        options = "--backend", "cpu", "-c", 1024, "--io", io, "--pass-tokens", size
        with serving(ntx, path, *options, "--cpu-share", share, "--threads", 3) as worker:
            logits[size] = worker.sequence().feed(tokens, 1)
            assert (worker.stats()["passes"] == 1) == (size == 1024)
    assert_same_bits(logits[256], logits[1024])
