"""Unsloth's files of Inkling 2 Mini are in a layout that llama.cpp did not adopt."""

import numpy as np
import pytest

from tests.accuracy.recorded import inkling
from tests.accuracy.reference import distance
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import assert_refused
from tests.support.tensors import Tensor, write_gguf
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


def logits(ntx, backend, path):
    steps = np.split(np.random.default_rng(1).integers(MIN_VOCAB, size=50), [46, 49])
    with serving(ntx, path, "--backend", backend) as worker:
        sequence = worker.sequence()
        return np.concatenate([sequence.feed(tokens) for tokens in steps])


def test_it_changes_no_bit(ntx, tmp_path):
    paths = write(tmp_path / "a.gguf"), MODEL.write(tmp_path / "b.gguf")
    assert_same_bits(*(logits(ntx, "cpu", path) for path in paths))


def test_experts_keep_their_scales_in_another_type(ntx, backend, tmp_path):
    """Powers of two move from the weights to the scales, which changes no rounding."""
    model, rng = inkling(type="F32", n_layers=2), np.random.default_rng(2)
    tensors = model.all_tensors()
    for name in [name for name in tensors if name.endswith("_exps.weight")]:
        factors = 2.0 ** rng.integers(1, 4, model.n_experts)
        tensors[name] = Tensor.encode(tensors[name].data * factors[:, None, None])
        tensors[name.replace(".weight", ".scale")] = Tensor.encode(1 / factors)
    write_gguf(scaled := tmp_path / "a.gguf", model.all_metadata(), tensors)
    paths = scaled, model.write(tmp_path / "b.gguf")
    assert distance(*(logits(ntx, backend, path) for path in paths)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"num_loops": 5}, "block_count"), ({"loop.core_end": 2}, "sliding_window_pattern")],
)
def test_visits_that_are_not_the_loops_are_refused(ntx, tmp_path, changes, words):
    assert_refused(ntx.run("plan", "-m", write(tmp_path / "model.gguf", **changes)), words)
