"""Trees, commits, the prefix cache and bad requests, through a real worker."""

import errno
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.accuracy.reference import distance, exact_and_tolerance
from tests.support.driver import ROOT, Worker, WorkerError, assert_same_bits, chain, serving
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel

CTX = 256
TOKENS = np.random.default_rng(7).integers(TinyModel.n_vocab, size=CTX).tolist()
PROMPT = TOKENS[:50]  # a tree after it crosses into the next page of the KV cache


@pytest.fixture
def worker(ntx, tiny_model, backend):
    with serving(ntx, tiny_model, "--backend", backend, "-c", CTX, "--kv-size", 2 * CTX) as worker:
        yield worker


@pytest.fixture
def assert_continues(worker, backend):
    """Asserts that `row` holds the logits after `tokens`, however it was arrived at."""

    def check(row, tokens):
        if backend == "cpu":
            plain = worker.sequence()
            assert_same_bits(row, plain.feed(tokens, n_rows=1)[0])
            plain.close()
        else:  # a GPU's rounding depends on the size of the batch
            exact, tolerance = exact_and_tolerance(TinyModel(), tokens)
            assert distance(row[None], exact[-1:]) <= tolerance

    return check


def random_tree(seed, n_nodes):
    rng = np.random.default_rng(seed)
    return [(TOKENS[-1 - i], int(rng.integers(max(i - 4, ROOT), i))) for i in range(n_nodes)]


def path_to(tree, node):
    return [] if node == ROOT else [*path_to(tree, tree[node][1]), tree[node][0]]


def refusal(call, *args, **options):
    with pytest.raises(WorkerError) as failure:
        call(*args, **options)
    return failure.value


@pytest.mark.parametrize("n_first", [3, 40], ids=["grown in two steps", "at once"])
def test_a_node_sees_its_ancestors_and_a_commit_keeps_them(worker, assert_continues, n_first):
    tree = random_tree(n_first, 40)
    sequence, _ = worker.open()
    worker.step(sequence, chain(PROMPT))
    worker.step(sequence, tree[:n_first], commit=len(PROMPT) - 1)
    rows = worker.step(sequence, tree[n_first:], rows=range(40))
    for node in (0, 1, 2, 17, 31, 32, 38, 39):
        assert_continues(rows[node], PROMPT + path_to(tree, node))

    assert 5 < len(path_to(tree, 38)) < 30
    after = worker.step(sequence, chain([9]), commit=38, rows=[0])
    assert_continues(after[0], [*PROMPT, *path_to(tree, 38), 9])


def test_committing_the_root_drops_every_node(worker, assert_continues):
    sequence, _ = worker.open()
    worker.step(sequence, chain(PROMPT))
    worker.step(sequence, chain([3, 4, 5]), commit=19)
    after = worker.step(sequence, chain([9]), commit=ROOT, rows=[0])
    assert_continues(after[0], [*PROMPT[:20], 9])


def test_top_candidates_are_the_best_of_the_whole_row(worker):
    sequence, _ = worker.open()
    rows = worker.step(sequence, chain(PROMPT), rows=range(50))
    top, log_sums = worker.step(sequence, rows=range(50), n_top=40)
    best = np.argsort(-rows, axis=1, kind="stable")[:, :40]
    np.testing.assert_array_equal(top["token"], best)
    np.testing.assert_array_equal(top["logit"], np.take_along_axis(rows, best, axis=1))
    np.testing.assert_allclose(log_sums, np.logaddexp.reduce(rows.astype(float), axis=1), rtol=1e-6)


def test_the_prefix_of_a_frontend_that_left_is_reused(ntx, worker, assert_continues):
    with Worker(ntx) as other:
        other.sequence().feed(TOKENS[:100], n_rows=1)
    assert wait_until(lambda: worker.stats()["n_sequences"] == 0)

    prompt = [*TOKENS[:70], 9, 9]
    sequence, n_cached = worker.open(prompt)
    assert n_cached == 70
    assert_continues(worker.step(sequence, chain(prompt[70:]), rows=[1])[0], prompt)
    worker.close(sequence)
    assert worker.open(prompt)[1] == len(prompt) - 1


def test_frontends_at_once_get_what_each_would_alone(ntx, worker, assert_continues):
    def generate(first):
        with Worker(ntx) as own:
            return own.sequence().decode(TOKENS[first : first + 40])[-1]

    with ThreadPoolExecutor(3) as pool:
        rows = list(pool.map(generate, (0, 50, 100)))
    for first, row in zip((0, 50, 100), rows, strict=True):
        assert_continues(row, TOKENS[first : first + 40])


def test_a_full_cache_refuses_guesses_until_there_is_room(worker, assert_continues):
    holder, other = worker.sequence(), worker.sequence()
    holder.feed(TOKENS[:200], n_rows=0)
    other.feed(TOKENS[:200], n_rows=0)
    sequence, _ = worker.open()
    failure = refusal(worker.step, sequence, chain(PROMPT))
    assert failure.code == errno.ENOSPC
    assert f"full: it holds {2 * CTX} tokens" in str(failure)
    holder.close()
    other.close()
    assert_continues(worker.step(sequence, chain(PROMPT), rows=[49])[0], PROMPT)


def test_invalid_steps_are_named_and_change_nothing(ntx, worker, assert_continues):
    sequence, _ = worker.open()
    worker.step(sequence, chain(PROMPT), n_keep=1)
    for words, step in {
        "vocabulary": {"nodes": [(TinyModel.n_vocab, ROOT)], "commit": 10},
        "token -1": {"nodes": [(-1, ROOT)], "commit": 10},
        "parent 50": {"nodes": [(1, 50)]},
        "parent -2": {"nodes": [(1, -2)]},
        "commit node 50": {"commit": 50},
        "not kept": {"rows": [48]},
        "node 50 were asked": {"rows": [50]},
        f"{CTX + 1} tokens do not fit the context of {CTX}": {
            "nodes": chain([1] * (CTX - 10)),
            "commit": 10,
        },
    }.items():
        assert words in str(refusal(worker.step, sequence, **step))
    with Worker(ntx) as other:
        assert refusal(other.step, sequence, chain([1])).code == errno.EBADF
        assert refusal(other.close, sequence).code == errno.EBADF
    assert_continues(worker.step(sequence, rows=[49])[0], PROMPT)


def test_a_cancelled_pass_does_not_harm_the_next(ntx, tmp_path):
    model = TinyModel(n_layers=8).write(tmp_path / "model.gguf")
    with serving(ntx, model, "--backend", "cpu", "--ram", 0) as worker:
        assert worker.describe()["weight_bytes"]["storage"] > 0
        before = worker.sequence().feed(PROMPT)
        sequence, _ = worker.open()
        long_prompt = chain(TOKENS * 15)
        assert refusal(worker.step, sequence, long_prompt, cancel=True).code == errno.ECANCELED
        worker.close(sequence)
        assert_same_bits(worker.sequence().feed(PROMPT), before)


def test_a_refused_replan_leaves_the_old_plan(worker):
    plan, before = worker.describe(), worker.sequence().feed(PROMPT)
    assert "the least that works" in str(refusal(worker.replan, vram=4096))
    assert worker.describe() == plan
    assert_same_bits(worker.sequence().feed(PROMPT), before)
