"""Qwen 3.5 at its real size: the same logits when it streams, and the cost of an MTP cycle."""

import os

import numpy as np

from tests.gpu.models import model_in
from tests.gpu.test_speculation import BACKEND, assert_on_gpu, bench
from tests.support.driver import assert_same_bits, serving

VRAM = int(float(os.environ.get("NTX_TEST_HYBRID_VRAM_GIB", 12)) * (1 << 30))
EXACT = ("--backend", BACKEND, "--cpu-share", 0)


def test_logits_keep_every_bit_when_it_streams(ntx):
    def run(*options):
        with serving(ntx, model_in("NTX_TEST_LARGE_27B"), *EXACT, *options) as worker:
            plan, sequence = worker.placement(), worker.sequence()
            assert not options or plan["weight_bytes"]["ram"] > VRAM / 10
            tokens = np.random.default_rng(5).integers(plan["n_vocab"], size=204)
            return np.concatenate([sequence.feed(tokens[:200], 2), sequence.decode(tokens[200:])])

    expected = run()
    assert np.isfinite(expected).all()
    assert_same_bits(run("--vram", VRAM), expected)


def test_an_mtp_cycle_takes_at_most_a_quarter_more_than_a_plain_pass(ntx, show):
    options = "-m", model_in("NTX_TEST_LARGE_27B"), *EXACT, "--vram", VRAM
    plain = bench(ntx, 12, *options, "--no-spec")
    cycle = bench(ntx, 12, *options, "--draft-model", "mtp", "--draft-nodes", 64, "--draft-k", 6)
    show("plain", plain)
    show("cycle", cycle | {"ratio": cycle["pass_ms"] / plain["pass_ms"]})
    assert (cycle["nodes_per_pass"], cycle["draft_steps_per_pass"]) == (64, 6)
    assert_on_gpu(cycle["pass_ms"] <= 1.25 * plain["pass_ms"])
