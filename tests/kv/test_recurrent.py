"""A hybrid's logits do not depend on how its tokens came: in which steps and batches, as guesses or
for certain, from a checkpoint or from the start. On the CPU that holds for every bit."""

import errno
import functools
import signal

import numpy as np
import pytest

from tests.accuracy.reference import distance
from tests.support.budgets import MIB, least_vram
from tests.support.driver import ROOT, Worker, WorkerError, assert_same_bits, chain, serving
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel

TOKENS = np.random.default_rng(5).integers(320, size=1400).tolist()
SHAPE = {"type": "F16", "hidden": 128, "ffn": 96, "head_size": 64, "n_vocab": 320, "mtp": "inside"}
STATE_BYTES = 3 * 4 * 128 * (128 + 9) * 4  # layers, heads, S and the convolution's inputs, floats

# Between a GPU's kernels for few and for many tokens. A state that lacks one token exceeds it.
ROUNDING = 0.01


@pytest.fixture(scope="module", params=["qwen35", "qwen4exp"])
def model(request, tmp_path_factory, backend):
    """A GPU's rounding can tip a router's near tie, and the state would carry the other expert's
    output into every later row. So there each token takes all the experts."""
    path = tmp_path_factory.mktemp("recurrent") / "model.gguf"
    n_choices = 2 if backend == "cpu" else 8
    return TinyModel(architecture=request.param, n_choices=n_choices, **SHAPE).write(path)


@pytest.fixture
def serve(ntx, model, backend):
    options = "--backend", backend, "-c", 2048, "--draft-model", "mtp", "--cpu-share", 0
    return functools.partial(serving, ntx, model, *options)


@pytest.fixture
def assert_same(backend):
    def nearly(actual, expected):
        for row, expected_row in zip(actual, expected, strict=True):
            assert distance(row[None], expected_row[None]) < ROUNDING

    return assert_same_bits if backend == "cpu" else nearly


def whole(worker, tokens, n_rows=8):
    """The last logits of a sequence that takes nothing from the cache, and leaves nothing there."""
    sequence = worker.sequence()
    rows = sequence.feed(tokens, n_rows)
    sequence.close()
    worker.unload()
    return rows


def begin_prompt(worker, tokens, n_rows=8, cancel=False, **opening):
    """(sequence, n_cached, a function that waits for the last logits)"""
    sequence, n_cached = worker.open(tokens, **opening)
    count = len(tokens) - n_cached
    rows = range(count - n_rows, count)
    nodes = chain(tokens[n_cached:])
    step = worker.begin(sequence, nodes, rows=rows, n_keep=n_rows, n_certain=count, cancel=cancel)
    return sequence, n_cached, step


def ask(worker, tokens, **options):
    """(n_cached, the last logits) of a prompt that is then closed."""
    sequence, n_cached, step = begin_prompt(worker, tokens, **options)
    rows = step()
    worker.close(sequence)
    return n_cached, rows


def test_a_missing_token_would_be_noticed(serve):
    with serve() as worker:
        expected = whole(worker, TOKENS[:100])
        wrong = whole(worker, TOKENS[:90] + TOKENS[91:100])
    assert min(distance(a[None], e[None]) for a, e in zip(wrong, expected, strict=True)) > ROUNDING


def test_a_prompt_too_short_for_a_checkpoint_leaves_no_page(serve):
    with serve() as worker:
        for n_tokens, is_kept in (15, False), (16, True):
            sequence = worker.sequence()
            sequence.feed(TOKENS[:n_tokens], 1)
            sequence.close()
            assert (worker.stats()["kv_idle_tokens"] > 0) == is_kept


def test_steps_and_batches(serve, assert_same):
    with serve() as worker:
        expected = whole(worker, TOKENS[:700], n_rows=700)
        first, others = worker.sequence(), [worker.sequence() for _ in range(3)]
        rows, start = [], 0
        for count in (1, 1, 2, 3, 63, 64, 65, 130, 371):
            for i, other in enumerate(others):  # whose steps share some of the passes
                other.begin(TOKENS[i : i + 1 + count // 2], n_rows=1)
            rows.append(first.feed(TOKENS[start : start + count]))
            start += count
            for other in others:
                other.finish()
        assert_same(np.concatenate(rows), expected)


@pytest.mark.parametrize("ram", ["64M", "0"])
def test_streamed_weights(ntx, model, serve, backend, ram):
    def run(worker):
        sequence = worker.sequence()
        return np.concatenate([sequence.feed(TOKENS[:300], 8), sequence.decode(TOKENS[300:304])])

    with serve() as worker:
        expected = run(worker)
    options = "--backend", backend, "-c", 2048, "--draft-model", "mtp", "--ram", ram
    with serve("--vram", least_vram(ntx, model, *options), "--ram", ram) as worker:
        assert_same_bits(run(worker), expected)


def random_tree(rng, count):
    return [
        (rng.integers(320), rng.integers(max(0, i - 6), i) if i else ROOT) for i in range(count)
    ]


def path_to(nodes, node):
    return [] if node == ROOT else [*path_to(nodes, nodes[node][1]), nodes[node][0]]


@pytest.mark.parametrize("n_certain", [0, 1])
def test_trees_and_their_commits(serve, assert_same, n_certain):
    rng = np.random.default_rng(n_certain)
    with serve() as worker:
        sequence, _ = worker.open()
        text, commit, seen = [], ROOT, []
        for count in (5, 1, 40, 3, 100, 17):
            nodes, cut = random_tree(rng, count), (count + 1) // 2  # it grows in two steps
            worker.step(sequence, nodes[:cut], commit=commit, n_certain=n_certain)
            rows = worker.step(sequence, nodes[cut:], rows=range(count))
            seen += [(text + path_to(nodes, i), rows[i]) for i in rng.integers(count, size=3)]
            commit = rng.integers(count // 2, count)
            text += path_to(nodes, commit)
        worker.close(sequence)
        expected = [whole(worker, tokens, n_rows=1)[0] for tokens, _ in seen]
        assert_same(np.array([row for _, row in seen]), np.array(expected))


def test_certain_nodes_cannot_be_taken_back(serve):
    with serve() as worker:
        sequence, _ = worker.open()
        worker.step(sequence, chain(TOKENS[:5]), n_certain=3)
        refusals = {
            "the first 3 were certain": {"commit": 1},
            "does not follow": {"nodes": [(7, 1)]},
            "cannot share a tree": {"nodes": [(7, 4)], "mtp": True},
            "above the limit of 1024": {"nodes": chain(TOKENS[:1025]), "commit": 2},
        }
        for words, step in refusals.items():
            with pytest.raises(WorkerError, match=words):
                worker.step(sequence, **step)
        worker.step(sequence, [(7, ROOT)], commit=2, mtp=True)
        with pytest.raises(WorkerError, match="cannot be committed"):
            worker.step(sequence, commit=0)


@pytest.mark.parametrize("memories", [(), ("--vram", "2G")], ids=["default", "two memories"])
def test_prompts_resume_at_checkpoints_taken_within_a_pass(serve, assert_same, memories):
    first = TOKENS[:400]
    forks = {400: 400, 399: 333, 333: 333, 332: 70, 69: 0}  # after so many tokens: cached
    prompts = {count: first[:count] + TOKENS[900 + count : 910 + count] for count in forks}
    with serve(*memories) as worker:
        expected = {count: whole(worker, prompt) for count, prompt in prompts.items()}
        before = worker.stats()["passes"]
        ask(worker, first, marks=[70, 333])
        assert worker.stats()["passes"] == before + 1
        for count, prompt in prompts.items():
            n_cached, rows = ask(worker, prompt, marks=[len(prompt)])
            assert n_cached == forks[count]
            assert_same(rows, expected[count])


def test_prompts_that_come_together_compute_their_system_prompt_about_once(serve, assert_same):
    prompts = [TOKENS[:1300] + TOKENS[1300 + 20 * i :][:20] for i in range(4)]
    with serve() as worker:
        expected = [whole(worker, prompt) for prompt in prompts]
        sequences = [worker.open(prompt, marks=[1300])[0] for prompt in prompts]
        before = worker.stats()["nodes"]
        options = {"rows": range(1312, 1320), "n_keep": 8, "n_certain": 1320}
        pairs = zip(sequences, prompts, strict=True)
        steps = [worker.begin(s, chain(prompt), **options) for s, prompt in pairs]
        for step, rows in zip(steps, expected, strict=True):
            assert_same(step(), rows)
        assert worker.stats()["nodes"] - before < 2 * 1320


def test_an_open_sequence_is_forked_and_goes_on(serve, assert_same):
    prompts = [TOKENS[:200] + TOKENS[start : start + 20] for start in (500, 600, 700)]
    with serve() as worker:
        expected = [whole(worker, [*prompt, 9]) for prompt in prompts]
        sequences = []
        for prompt in prompts:
            sequence, n_cached, step = begin_prompt(worker, prompt, n_rows=7, marks=[200])
            assert n_cached == (200 if sequences else 0)
            sequences.append((sequence, len(prompt) - n_cached - 1, step()))
        for (sequence, last, rows), all_rows in zip(sequences, expected, strict=True):
            row = worker.step(sequence, [(9, ROOT)], commit=last, rows=[0], n_certain=1)
            assert_same(np.concatenate([rows, row]), all_rows)


def test_drafts_after_a_checkpoint_are_those_from_the_start(serve, assert_same):
    def draft(worker, tokens):
        sequence, n_cached, step = begin_prompt(worker, tokens, n_rows=1, marks=[100])
        step()
        last = len(tokens) - n_cached - 1
        rows = [worker.step(sequence, [(5, ROOT)], commit=last, rows=[0], mtp=True)]
        rows.append(worker.step(sequence, [(6, 0), (7, 0)], rows=[1, 2], mtp=True))
        rows.append(worker.step(sequence, [(5, ROOT)], commit=ROOT, rows=[0], n_certain=1))
        worker.close(sequence)
        return n_cached, np.concatenate(rows)

    with serve() as worker:
        _, expected = draft(worker, [*TOKENS[:100], 3])
        worker.unload()
        ask(worker, TOKENS[:150], marks=[100])
        n_cached, rows = draft(worker, [*TOKENS[:100], 3])
        assert n_cached == 100
        assert_same(rows, expected)
        assert_same(rows[-1:], whole(worker, [*TOKENS[:100], 3, 5], n_rows=1))


def test_a_cancelled_or_killed_pass_leaves_no_torn_state(ntx, model):
    with serving(ntx, model, "--backend", "cpu", "--threads", 1, "-c", 2048) as worker:
        expected = whole(worker, TOKENS)
        n_torn = 0
        for salt in range(200):
            with Worker(ntx) as victim:
                before = worker.stats()["nodes"]
                sequence, _, step = begin_prompt(victim, TOKENS, marks=[100], salt=salt)
                while worker.stats()["nodes"] == before:
                    continue
                if salt % 2:
                    victim.kill(signal.SIGKILL)
                else:
                    n_torn += was_torn(victim, sequence, step)
            assert wait_until(lambda: worker.stats()["n_sequences"] == 0)
            n_cached, rows = ask(worker, TOKENS + TOKENS[:8], salt=salt, n_rows=8)
            assert n_cached >= 100
            assert_same_bits(ask(worker, TOKENS, salt=salt)[1], expected)
            assert_same_bits(rows, whole(worker, TOKENS + TOKENS[:8]))
            if n_torn >= 2:
                break
        assert n_torn >= 2


def was_torn(victim, sequence, step):
    """Cancels the step, and says whether that cost the sequence its state."""
    try:
        step(cancel=True)
    except WorkerError as failure:
        assert failure.code == errno.ECANCELED
    try:
        victim.step(sequence)
    except WorkerError as failure:
        assert failure.code == errno.ESTALE
        return True
    return False


@pytest.mark.parametrize("memories", [(), ("--vram", "2G")], ids=["one memory", "two memories"])
def test_checkpoints_stay_within_cache_ram(ntx, model, memories):
    budget = 8 * MIB
    options = "--backend", "cpu", "-c", 512, "--cache-ram", budget, *memories
    with serving(ntx, model, *options) as worker:
        if memories:  # and no VRAM is to spare
            worker.replan(vram=worker.placement()["vram_total_bytes"])
        field = "cache_ram_bytes" if memories else "checkpoint_bytes"
        for start in range(12):
            ask(worker, TOKENS[start : start + 100], marks=[30, 80])
            assert worker.stats()[field] <= budget
        assert worker.stats()[field] >= 2 * STATE_BYTES
        assert ask(worker, TOKENS[11:150])[0] == 100
        assert ask(worker, TOKENS[:150])[0] == 0
