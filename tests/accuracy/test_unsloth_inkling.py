"""Unsloth's files of Inkling 2 Mini are in a layout that llama.cpp did not adopt."""

import numpy as np
import pytest

from tests.accuracy.recorded import inkling
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import assert_refused
from tests.support.tensors import write_gguf
from tests.support.tiny import MIN_VOCAB
from tests.support.tiny_inkling import counting_visits

MODEL = inkling(architecture="inkling2_loop", n_layers=5, group_size=1, loop=(1, 3, 3))
VISITS = [0, *[1, 2] * 3, 3, 4]


def write(path, **changes):
    names = {
        "loop.count": "num_loops",
        "loop.start": "loop.core_start",
        "loop.end": "loop.core_end",
    }
    metadata = MODEL.all_metadata() | {"general.architecture": "inkling2"}
    for name in [name for name in metadata if name.startswith("inkling2_loop.")]:
        key, value = name.partition(".")[2], metadata.pop(name)
        value = [value[layer] for layer in VISITS] if isinstance(value, list) else value
        metadata[f"inkling2.{names.get(key, key)}"] = value
    metadata |= {f"inkling2.{k}": v for k, v in ({"block_count": len(VISITS)} | changes).items()}
    write_gguf(path, metadata, counting_visits(MODEL.all_tensors(), MODEL.looped()))
    return path


def test_it_changes_no_bit(ntx, tmp_path):
    def logits(path):
        with serving(ntx, path, "--backend", "cpu") as worker:
            return worker.sequence().feed(np.random.default_rng(1).integers(MIN_VOCAB, size=50))

    assert_same_bits(logits(write(tmp_path / "a.gguf")), logits(MODEL.write(tmp_path / "b.gguf")))


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"num_loops": 5}, "block_count"), ({"loop.core_end": 2}, "sliding_window_pattern")],
)
def test_visits_that_are_not_the_loops_are_refused(ntx, tmp_path, changes, words):
    assert_refused(ntx.run("plan", "-m", write(tmp_path / "model.gguf", **changes)), words)
