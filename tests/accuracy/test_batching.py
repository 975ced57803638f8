"""On the CPU, logits keep every bit however the tokens are batched and the work is shared out."""

import numpy as np
import pytest

from tests.support.driver import assert_same_bits, serving
from tests.support.tiny import MIN_VOCAB, TYPES, TinyModel

TOKENS = np.random.default_rng(4).integers(MIN_VOCAB, size=140)
CUTS = (range(1, len(TOKENS)), (2, 5, 9, 14, 21, 29, 46), (63, 64, 65, 128))


def assert_independent_of_batches_and_threads(ntx, path, tokens, all_cuts):
    expected = None
    for n_threads in (1, 2, 5):
        with serving(ntx, path, "--backend", "cpu", "--threads", n_threads) as worker:
            for cuts in ((), *all_cuts):
                sequence = worker.sequence()
                logits = np.concatenate([sequence.feed(part) for part in np.split(tokens, cuts)])
                expected = logits if expected is None else expected
                assert_same_bits(logits, expected)


@pytest.mark.parametrize("type", TYPES)
def test_tiny_model(ntx, tmp_path, type):
    path = TinyModel(type=type).write(tmp_path / "model.gguf")
    assert_independent_of_batches_and_threads(ntx, path, TOKENS, CUTS)


def test_prompt_longer_than_one_pass(ntx, tiny_model):
    assert_independent_of_batches_and_threads(ntx, tiny_model, np.tile(TOKENS, 8), [(1, 700, 1119)])


def test_real_model(ntx, real_model):
    assert_independent_of_batches_and_threads(ntx, real_model, TOKENS[:24], [(1, 2, 5, 23)])
