"""A long prompt under a budget that it fits only by moving weights down. It prints its figures.

NTX_TEST_LARGE_CONTEXT gives another length, for a rehearsal.
"""

import os
import time

import numpy as np
import pytest

from tests.gpu.memory import vram_in_use
from tests.gpu.models import model_in
from tests.support.driver import assert_same_bits, chain, serving
from tests.support.programs import wait_until

BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
N_TOKENS = int(os.environ.get("NTX_TEST_LARGE_CONTEXT", 32768))
N_TAIL = 8


def test_a_long_prompt_borrows_the_weights_room(ntx, show):
    model = model_in("NTX_TEST_LARGE_8B")
    read_vram = vram_in_use if BACKEND == "cuda" else lambda: 0
    vram_of_others, figures = read_vram(), {}
    options = "--backend", BACKEND, "--cpu-share", 0, "-c", N_TOKENS
    roomy = ntx.json("plan", "-m", model, *options, "--vram", "20G")
    budget = int(1.04 * roomy["vram_total_bytes"])

    with serving(ntx, model, *options, "--vram", budget) as worker:

        def note(name, start_s):
            figures[name] = {
                "seconds": round(time.monotonic() - start_s, 2),
                "weights_in_vram": worker.placement()["weight_bytes"]["vram"],
                "nvidia_smi": read_vram() - vram_of_others,
            } | {key: worker.stats()[key] for key in ("kv_bytes", "cache_ram_bytes")}
            return figures[name]

        at_rest, plan = note("at rest", time.monotonic()), worker.placement()
        tokens = np.random.default_rng(5).integers(plan["n_vocab"], size=N_TOKENS).tolist()
        sequence, start_s = worker.sequence(), time.monotonic()
        sequence.feed(tokens[: N_TOKENS // 2], n_rows=0)
        half = note("first half", start_s)
        start_s = time.monotonic()
        sequence.feed(tokens[N_TOKENS // 2 : -N_TAIL], n_rows=0)
        expected = sequence.feed(tokens[-N_TAIL:], n_rows=1)
        whole = note("second half", start_s)

        sequence.close()
        start_s, resident_bytes = time.monotonic(), at_rest["weights_in_vram"]
        has_returned = wait_until(
            lambda: worker.placement()["weight_bytes"]["vram"] == resident_bytes, timeout_s=15
        )
        closed = note("closed", start_s)

        start_s = time.monotonic()
        again, n_cached = worker.open(tokens[: 1 - N_TAIL])
        logits = worker.step(again, chain(tokens[n_cached:]), rows=[N_TAIL - 1], n_keep=1)
        note("resumed", start_s)

    show(f"{N_TOKENS} tokens in {budget} bytes", figures)
    assert plan["staging_bytes"] == 0
    assert whole["weights_in_vram"] < half["weights_in_vram"] < resident_bytes
    assert whole["kv_bytes"] == pytest.approx(2 * half["kv_bytes"], rel=0.02)
    assert has_returned
    assert closed["cache_ram_bytes"] > whole["kv_bytes"] / 2
    assert max(each["nvidia_smi"] for each in figures.values()) <= budget
    assert n_cached == N_TOKENS - N_TAIL
    assert np.isfinite(expected).all()
    assert_same_bits(logits, expected)
