"""Models larger than their budgets: the same bits, the speed of the link, and budgets that hold.

models.py names the variables that give the models. Each set-up is loaded once, when the
first test needs it, and prints its figures.
"""

import os
from dataclasses import dataclass

import numpy as np
import pytest

from tests.gpu.memory import vram_in_use, watching
from tests.gpu.models import model_in
from tests.support.driver import assert_same_bits, serving

GIB = 1 << 30
BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
VRAM = int(float(os.environ.get("NTX_TEST_LARGE_VRAM_GIB", 24)) * GIB)
RAM = int(float(os.environ.get("NTX_TEST_LARGE_RAM_GIB", 12)) * GIB)
N_PROMPT, N_DECODED = 40, 3

# The model's variable, the options, and bench's -p and -n. A pass from storage takes seconds, and
# without --io direct a model that was just written would come from the page cache.
SETUPS = {
    "resident": ("70B", (), (512, 32)),
    "RAM": ("70B", ("--cpu-share", 0, "--vram", VRAM), (512, 12)),
    "storage": (
        "70B",
        ("--cpu-share", 0, "--vram", VRAM, "--ram", RAM, "--io", "direct"),
        (512, 4),
    ),
    "Q6_K": ("70B_Q6_K", ("--cpu-share", 0, "--vram", VRAM), (512, 4)),
    "8B": ("8B", (), (512, 128)),
}


@dataclass
class Run:
    plan: dict
    logits: np.ndarray
    bench: dict
    peaks: dict


def perform(ntx, model, options, n_prompt, n_decoded):
    with (
        watching(ntx, has_gpu=BACKEND == "cuda") as peaks,
        serving(ntx, model, "--backend", BACKEND, *options) as worker,
    ):
        plan, sequence = worker.describe(), worker.sequence()
        tokens = np.random.default_rng(5).integers(plan["n_vocab"], size=N_PROMPT + N_DECODED)
        rows = [sequence.feed(tokens[:N_PROMPT], n_rows=2), sequence.decode(tokens[N_PROMPT:])]
        sequence.close()
        bench = ntx.json("bench", "-p", n_prompt, "-n", n_decoded, "-r", 1, timeout_s=300)
    return Run(plan, np.concatenate(rows), bench, peaks)


@pytest.fixture(scope="module")
def runs():
    """The set-ups tried so far: a Run, or None after a failure."""
    return {}


@pytest.fixture
def run(ntx, runs, show):
    def get(setup):
        variable, options, bench_sizes = SETUPS[setup]
        model = model_in(f"NTX_TEST_LARGE_{variable}")
        if setup not in runs:
            runs[setup] = None
            runs[setup] = done = perform(ntx, model, options, *bench_sizes)
            show(setup, [done.plan, done.bench, {"peaks": done.peaks}])
        return runs[setup] or pytest.fail(f"the set-up '{setup}' failed in an earlier test")

    return get


@pytest.mark.parametrize("setup", ["RAM", "storage"])
def test_logits_equal_the_resident_ones(run, setup):
    resident, tiered = run("resident"), run(setup)
    assert resident.plan["staging_bytes"] == 0 < tiered.plan["staging_bytes"]
    assert tiered.plan["weight_bytes"]["ram"] > 0
    assert (tiered.bench["storage_ceiling_gb_s"] is not None) == (setup == "storage")
    assert len(np.unique(resident.logits, axis=0)) == len(resident.logits)
    assert_same_bits(tiered.logits, resident.logits)


@pytest.mark.parametrize("setup", ["RAM", "storage", "Q6_K"])
def test_vram_stays_within_its_budget(run, setup):
    assert run(setup).plan["vram_total_bytes"] <= VRAM
    if BACKEND == "cuda":
        assert run(setup).plan["weight_bytes"]["vram"] <= run(setup).peaks["vram"] <= VRAM


def test_host_memory_stays_within_its_budget_and_1_gib(run):
    assert run("storage").plan["weight_bytes"]["ram"] <= run("storage").peaks["host"] <= RAM + GIB


@pytest.mark.parametrize(("setup", "path"), [("RAM", "h2d"), ("storage", "storage")])
def test_decoding_reaches_90_percent_of_the_ceiling(run, setup, path):
    bench = run(setup).bench
    if BACKEND == "cpu":
        pytest.skip("on the CPU, computing is slower than either path")
    assert bench[f"{path}_gb_s"] >= 0.9 * bench[f"{path}_ceiling_gb_s"]


@pytest.mark.parametrize(
    ("setup", "rate", "least"),
    [("storage", "decode_tok_s", 0.25), ("8B", "decode_tok_s", 190), ("8B", "prefill_tok_s", 7000)],
)
def test_rates_on_an_h100(run, setup, rate, least):
    device = run(setup).plan["device"]
    if "H100" not in device and "H200" not in device:
        pytest.skip(f"this rate is stated for an H100, not for {device}")
    assert run(setup).bench[rate] >= least


def test_unloading_gives_back_the_vram(ntx):
    model = model_in("NTX_TEST_LARGE_8B")
    if BACKEND != "cuda":
        pytest.skip("this needs a GPU")
    with serving(ntx, model, "--backend", BACKEND) as worker:
        weight_bytes, loaded = worker.describe()["weight_bytes"]["vram"], vram_in_use()
        worker.unload()
        assert loaded - vram_in_use() >= weight_bytes
