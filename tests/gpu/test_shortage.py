"""VRAM that another process takes after loading, and as little pinned memory as WSL2 may allow."""

import time

import numpy as np
import pytest

from scripts.compare import leaving_vram
from tests.gpu.memory import vram_in_use
from tests.gpu.models import model_in
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import Ntx, wait_until

MIB, GIB = 1 << 20, 1 << 30
N_TOKENS = 12_000


def test_a_long_prompt_with_all_but_200_mib_taken(ntx, show):
    model = model_in("NTX_TEST_LARGE_8B")
    with serving(ntx, model, "--backend", "cuda", "--cpu-share", 0) as worker:

        def in_vram():
            return worker.placement()["weight_bytes"]["vram"]

        def read_prompt():
            sequence = worker.sequence()
            rows = [sequence.feed(tokens[:-2], n_rows=1), sequence.decode(tokens[-2:])]
            size_bytes = in_vram()
            sequence.close()
            return np.concatenate(rows), size_bytes

        at_rest, n_vocab = in_vram(), worker.describe()["n_vocab"]
        tokens = np.random.default_rng(5).integers(n_vocab, size=N_TOKENS)
        with leaving_vram(200 * MIB / GIB):
            start_s = time.monotonic()
            logits, squeezed = read_prompt()
            prompt_s = time.monotonic() - start_s
        has_returned = wait_until(lambda: in_vram() == at_rest, timeout_s=15)
        expected, unsqueezed = read_prompt()

    show("200 MiB left", {"prompt_s": prompt_s, "weights_in_vram": [at_rest, squeezed]})
    assert squeezed < at_rest - GIB
    assert has_returned
    assert unsqueezed == at_rest
    assert np.isfinite(expected).all()
    assert_same_bits(logits, expected)


def test_a_streamed_70b_with_1_gib_of_pinned_memory(ntx, show):
    model = model_in("NTX_TEST_LARGE_70B")

    def run(*options):
        with serving(
            ntx, model, "--backend", "cuda", "--vram", "24G", "--cpu-share", 0, *options
        ) as worker:
            plan, sequence = worker.placement(), worker.sequence()
            assert plan["weight_bytes"]["ram"] > 10 * GIB
            tokens = np.random.default_rng(5).integers(plan["n_vocab"], size=42)
            rows, start_s = [sequence.feed(tokens[:40], n_rows=2)], time.monotonic()
            rows.append(sequence.decode(tokens[40:]))
            token_s = (time.monotonic() - start_s) / 2
            assert not options or "cannot pin more than" in (ntx.run_dir / "ntx.log").read_text()
            return np.concatenate(rows), token_s

    (logits, limited_s), (expected, pinned_s) = run("--pin-limit", "1G"), run()
    show("seconds a token", {"1 GiB pinned": limited_s, "all pinned": pinned_s})
    assert np.isfinite(expected).all()
    assert_same_bits(logits, expected)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_another_programs_memory_is_not_taken_for_our_own(ntx, tmp_path, tiny_model, backend, show):
    unused_bytes = vram_in_use()
    with serving(ntx, tiny_model, "--backend", backend) as first, Ntx(tmp_path) as second:
        alone, used_bytes = first.placement()["vram_total_bytes"], vram_in_use() - unused_bytes
        with serving(second, tiny_model, "--backend", backend) as worker:
            beside = worker.placement()["vram_total_bytes"]
    show("VRAM", {"used": used_bytes, "planned alone": alone, "beside another": beside})
    assert abs(beside - alone) <= 16 * MIB
    assert used_bytes <= alone
