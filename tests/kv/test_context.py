"""Sharing, spilling, growth and compaction change no bit, through a real worker.

Each comparison feeds the same tokens in the same steps, since a GPU rounds by the batch's size.
"""

import errno
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.accuracy.reference import distance
from tests.support.budgets import MIB
from tests.support.build import IS_SANITIZED
from tests.support.driver import ROOT, WorkerError, assert_same_bits, chain, serving
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel

TOKENS = np.random.default_rng(3).integers(TinyModel.n_vocab, size=2048).tolist()
LONG, OTHER, TAIL = TOKENS[:1000], TOKENS[1000:1100], TOKENS[-5:]
TOKEN_BYTES = 8 * 2 * 128 * 2  # layers, key and value, values, F16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TinyModel(n_layers=8, ffn=1024).write(tmp_path_factory.mktemp("kv") / "model.gguf")


def two_memories(backend):
    return "--backend", backend, "--vram", "2G", "--cpu-share", 0, "-c", 1200, "--kv-size", 1400


def plainly(worker, *steps):
    """The last logits of a sequence that takes nothing from the cache."""
    sequence = worker.sequence()
    rows = [sequence.feed(tokens, n_rows=1) for tokens in steps]
    sequence.close()
    return rows[-1]


def resume(worker, tokens):
    """(sequence, n_cached, the last logits) of a prompt that does."""
    sequence, n_cached = worker.open(tokens)
    rest = tokens[n_cached:]
    return (
        sequence,
        n_cached,
        worker.step(sequence, chain(rest), rows=[len(rest) - 1], n_keep=1, n_certain=len(rest)),
    )


def tighten(worker):
    """Empties the cache, and leaves it no room but the weights'. Returns their bytes in VRAM."""
    worker.unload()
    plan = worker.replan(vram=worker.placement()["vram_total_bytes"])
    assert plan["staging_bytes"] == 0
    return plan["weight_bytes"]["vram"]


def in_vram(worker):
    return worker.placement()["weight_bytes"]["vram"]


def memory(worker, field):
    status = Path(f"/proc/{worker.stats()['worker_pid']}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) << 10


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_open_sequences_share_a_prefix_and_part_ways(ntx, model, backend, kv_type):
    start, tails = TOKENS[:300], [[token] * 3 for token in range(8)]
    with serving(ntx, model, *two_memories(backend), "--kv-type", kv_type) as worker:
        expected = [plainly(worker, start, tail) for tail in tails]
        worker.unload()
        first = worker.sequence()
        first.feed(start, n_rows=1)
        for tail, row in zip(tails[1:], expected[1:], strict=True):
            _, n_cached, logits = resume(worker, start + tail)
            assert n_cached == len(start)
            assert_same_bits(logits, row)
        assert_same_bits(first.feed(tails[0], n_rows=1), expected[0])
        assert worker.stats()["kv_used_tokens"] == 256 + 64 * len(tails)


def test_guesses_are_shared_only_once_they_are_committed(ntx, model, backend):
    start = TOKENS[:200]
    with serving(ntx, model, *two_memories(backend)) as worker:
        expected = plainly(worker, start, TAIL)
        worker.unload()
        first, _ = worker.open()
        worker.step(first, chain(start))
        assert worker.open(start + TAIL)[1] == 0
        worker.step(first, [(7, ROOT), (8, ROOT), (9, 1)], commit=len(start) - 1)
        second, n_cached = worker.open(start + TAIL)
        assert n_cached == len(start)
        worker.step(first, chain(OTHER), commit=2)  # it moves keys in the page that both use
        assert_same_bits(worker.step(second, chain(TAIL), rows=[4], n_keep=1), expected)


@pytest.mark.alone
def test_prompts_that_come_together_compute_their_common_start_once(ntx, model):
    prompts = [[*LONG, token] for token in range(4)]
    with serving(ntx, model, "--backend", "cpu") as worker:
        sequences = [worker.open(prompt)[0] for prompt in prompts]
        steps = [
            worker.begin(sequence, chain(prompt), rows=[len(LONG)], n_keep=1, n_certain=len(prompt))
            for sequence, prompt in zip(sequences, prompts, strict=True)
        ]
        rows = [finish() for finish in steps]
        assert worker.stats()["nodes"] < 1.3 * len(LONG)
        assert_same_bits(rows[-1], plainly(worker, prompts[-1]))


def test_weights_make_way_and_return_when_the_prefix_spills(ntx, model, backend):
    with serving(ntx, model, *two_memories(backend)) as worker:
        after_long, after_other = plainly(worker, LONG, TAIL), plainly(worker, OTHER, TAIL)
        at_rest = tighten(worker)
        budget = worker.placement()["vram_total_bytes"]
        long, other = worker.sequence(), worker.sequence()
        long.feed(LONG, n_rows=1)
        other.feed(OTHER, n_rows=1)  # in the last frames, so that it has to move
        assert in_vram(worker) < at_rest
        assert worker.placement()["vram_total_bytes"] <= budget
        assert worker.stats()["kv_bytes"] >= (len(LONG) + len(OTHER)) * TOKEN_BYTES

        long.close()
        assert wait_until(lambda: in_vram(worker) == at_rest)
        stats = worker.stats()
        assert stats["kv_bytes"] <= 2 * MIB < stats["cache_ram_bytes"]
        assert_same_bits(other.feed(TAIL, n_rows=1), after_other)
        _, n_cached, logits = resume(worker, LONG + TAIL)
        assert n_cached == len(LONG)
        assert_same_bits(logits, after_long)


@pytest.mark.parametrize(
    "options",
    [(), ("--ram", 0), ("--vram", "17M"), ("--vram", "17M", "--cache-ram", 0)],
    ids=["resident", "from storage", "spilling", "with nowhere to spill"],
)
def test_a_long_prompt_outlasts_an_unrelated_request(ntx, model, options):
    def ask(text):
        return ntx.json("run", "-p", text, "-n", 4, "--temp", 0, "--ignore-eos")

    document = "the rain in the hills " * 50
    with ntx.up(model, "--backend", "cpu", "-c", 1024, *options):
        n_tokens = len(ask(document)["prompt_ids"])
        assert ask("quite unrelated " * 12)["stats"]["cached_tokens"] < 3
        assert ask(document + "and then?")["stats"]["cached_tokens"] >= 0.95 * n_tokens > 500


def test_frontends_that_overfill_the_cache_wait_and_get_their_own_answers(ntx, tiny_model, backend):
    def ask(seed):
        prompt = f"{seed} " + "the rain " * 15
        words = "-p", prompt, "-n", 100, "--ignore-eos", "--no-spec", "--logprobs", 1
        return ntx.json("run", *words, "--seed", seed)

    with ntx.up(tiny_model, "--backend", backend, "-c", 256, "--kv-size", 256):
        with ThreadPoolExecutor(5) as pool:
            together = list(pool.map(ask, range(5)))
        for seed, answer in enumerate(together):
            assert len(answer["prompt_ids"]) > 64  # so two never fit side by side to the end
            assert len(answer["output_ids"]) == 100
            if backend == "cpu":
                assert answer["logprobs"] == ask(seed)["logprobs"]


def test_a_sequence_that_cannot_fit_a_lowered_budget_is_not_told_to_wait(ntx, model):
    with serving(ntx, model, "--backend", "cpu", "--vram", "1G") as worker:
        sequence = worker.sequence()
        plan = worker.replan(vram=worker.placement()["vram_total_bytes"] - 4 * MIB)
        sequence.feed(TOKENS[: plan["ctx_size"]], n_rows=1)
        with pytest.raises(WorkerError, match=f"context of {plan['ctx_size']}") as failure:
            sequence.feed([1])
        assert failure.value.code == errno.ERANGE


@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizer's shadow memory counts as data")
def test_ram_is_committed_as_the_context_is_used(ntx, tmp_path):
    wide = TinyModel(n_layers=2, hidden=32, ffn=32, n_heads=32, n_kv_heads=32, head_size=128)
    path = wide.write(tmp_path / "wide.gguf")
    with serving(ntx, path, "--backend", "cpu", "-c", 32768) as worker:
        worker.sequence().feed(OTHER, n_rows=1)
        assert worker.stats()["kv_bytes"] == 8 * MIB  # of 1 GiB
        assert memory(worker, "VmData") < 512 * MIB


def test_a_prompt_of_32k_tokens_takes_memory_in_proportion(ntx, tmp_path):
    thin = TinyModel(n_layers=1, hidden=32, n_heads=1, n_kv_heads=1, head_size=8, type="F16")
    path = thin.write(tmp_path / "thin.gguf")
    with serving(ntx, path, "--backend", "cpu", "-c", 32768) as worker:
        plainly(worker, LONG)
        before = memory(worker, "VmHWM")
        assert np.isfinite(plainly(worker, TOKENS * 16)).all()
        assert memory(worker, "VmHWM") - before < 32768 * 512


def test_q8_0_takes_about_half_and_stays_near(ntx, model, backend):
    rows, sizes = [], []
    for kv_type in ("f16", "q8_0"):
        with serving(ntx, model, "--backend", backend, "--kv-type", kv_type) as worker:
            rows.append(worker.sequence().feed(LONG[:950], n_rows=8))
            sizes.append(worker.stats()["kv_bytes"])
    assert sizes[1] <= (0.54 * sizes[0] if backend == "cpu" else sizes[0])  # a GPU maps 2 MiB
    # Twice what rounding activations to 8 bits does, as in tests/accuracy.
    assert 0 < distance(rows[1], rows[0]) < 0.06
