"""On the CPU, logits keep every bit however the tokens are batched and the work is shared out."""

import os
import signal

import numpy as np
import pytest

from tests.support.driver import assert_same_bits, chain, serving
from tests.support.tiny import ARCHITECTURES, MIN_VOCAB, TYPES, TinyModel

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


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_other_architectures(ntx, tmp_path, architecture):
    path = TinyModel(architecture=architecture, hidden=64, ffn=64).write(tmp_path / "model.gguf")
    assert_independent_of_batches_and_threads(ntx, path, TOKENS, CUTS[1:])


def test_prompt_longer_than_one_pass(ntx, tiny_model):
    assert_independent_of_batches_and_threads(ntx, tiny_model, np.tile(TOKENS, 8), [(1, 700, 1119)])


def test_real_model(ntx, real_model):
    assert_independent_of_batches_and_threads(ntx, real_model, TOKENS[:24], [(1, 2, 5, 23)])


def test_steps_that_share_a_pass_each_get_the_logits_that_they_asked_for(ntx, tiny_model):
    """(nodes, kept, rows, n_top): the output matrix runs once for all of them."""
    asks = [(1, 1, [0], 3), (4, 2, [3, 2], 40), (5, 0, [], 0), (3, 3, [1], 0), (1, 1, [0], 1)]
    with serving(ntx, tiny_model, "--backend", "cpu") as worker:
        expected = [worker.sequence().feed(TOKENS[i : i + ask[0]]) for i, ask in enumerate(asks)]
        ids = [worker.open()[0] for _ in asks]
        before = worker.stats()
        os.kill(before["worker_pid"], signal.SIGSTOP)
        try:
            waits = [
                worker.begin(ids[i], chain(TOKENS[i : i + n]), n_keep=kept, rows=rows, n_top=n_top)
                for i, (n, kept, rows, n_top) in enumerate(asks)
            ]
        finally:
            os.kill(before["worker_pid"], signal.SIGCONT)
        answers = [wait() for wait in waits]

    for (_, _, rows, n_top), answer, logits in zip(asks, answers, expected, strict=True):
        if n_top:
            assert_same_bits(answer[0]["logit"].copy(), -np.sort(-logits[rows])[:, :n_top])
            np.testing.assert_allclose(answer[1], np.logaddexp.reduce(logits[rows], 1), rtol=1e-5)
        elif rows:
            assert_same_bits(answer, logits[rows])
