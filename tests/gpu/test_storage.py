"""Mixtures larger than VRAM and RAM together: few bytes, a busy drive, and a plan that holds.

models.py names the variables that give the models, which must lie on a disk. Each test prints its
figures.
"""

import contextlib
import json
import os
import subprocess
import time

import numpy as np
import pytest

from tests.gpu.memory import watching
from tests.gpu.models import model_in
from tests.support.cgroup import memory_limit
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import Ntx

MIB, GIB = 1 << 20, 1 << 30
BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
SCALE = float(os.environ.get("NTX_TEST_STORAGE_SCALE", 1))
N_PROMPT = int(8192 * SCALE)
NGRAM_ROWS = 16  # for each of Flash-Next's tokens; those of random ones do not recur


def within(vram_gib, ram_gib):
    """Without --io direct, a model that was just written would come from the page cache."""
    vram, ram = (int(gib * SCALE * GIB) for gib in (vram_gib, ram_gib))
    return "--backend", BACKEND, "--vram", vram, "--ram", ram, "--io", "direct"


def bench(ntx, n_prefilled, n_decoded, *options, n_repetitions=1):
    sizes = "-p", n_prefilled, "-n", n_decoded, "-r", n_repetitions
    return ntx.json("bench", *sizes, *options, timeout_s=300)


def share_of_ceiling(run, part):
    """Only the chosen experts count, and not what was read for a wrong guess."""
    needed_gb = run["experts"][part]["missed_storage_bytes_per_token"] / 1e9
    return run[f"{part}_tok_s"] * needed_gb / run["storage_ceiling_gb_s"]


def device_seconds(ntx):
    return ntx.json("status", "--interval", 0.01)["device_total_s"]


def brief(plan):
    keys = "expected_decode_tok_s", "storage", "experts", "weight_bytes"
    return {key: plan[key] for key in keys}


def assert_foreseen(plan, run):
    assert plan["expected_decode_tok_s"] == pytest.approx(run["decode_tok_s"], rel=0.25)


def assert_budgets_held(peaks, vram_gib, ram_gib):
    if BACKEND == "cuda":  # on the CPU, the host holds both
        assert vram_gib * GIB / 2 < peaks["vram"] <= vram_gib * GIB
        assert ram_gib * GIB / 2 < peaks["host"] <= (ram_gib + 1) * GIB  # the programs come on top


def test_favourites_stay_in_memory_and_a_restart_is_warm(ntx, show):
    model, budgets = model_in("NTX_TEST_LARGE_235B_A22B"), within(16, 16)
    with watching(ntx, BACKEND == "cuda") as peaks, ntx.up(model, *budgets):
        cold = ntx.json("run", "-p", "a", "-n", 256, "--ignore-eos", "--no-spec")["stats"]
        before = device_seconds(ntx)
        warm = bench(ntx, 0, 128)
        spent = {kind: total - before[kind] for kind, total in device_seconds(ntx).items()}
    show("cold", cold)
    show("warm", warm | {"peaks": peaks, "seconds": spent})
    plan = ntx.json("plan", "-m", model, *budgets)
    show("plan", brief(plan))
    with ntx.up(model, *budgets):
        restarted = bench(ntx, 0, 64, "--no-ceilings")
        later = bench(ntx, 0, 128, n_repetitions=3)  # long enough to outlast a disk's slow spell
    show("restarted", restarted)
    show("later", later)

    # Its reads are charged at 2.7 GB/s, whatever the disk at hand.
    read_gb = warm["experts"]["decode"]["storage_bytes_per_token"] / 1e9
    token_s = 1 / warm["decode_tok_s"] + read_gb / 2.7 - read_gb / warm["storage_ceiling_gb_s"]
    show("tok/s on a disk of 2.7 GB/s", 1 / token_s)
    assert 0 < read_gb <= 0.1 * SCALE
    assert 1 / token_s >= 20
    assert restarted["decode_tok_s"] >= 0.8 * warm["decode_tok_s"]
    assert_foreseen(plan, later)
    assert_budgets_held(peaks, 16, 16)


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    """Its benches in 8 GiB of VRAM and 12 of RAM, the peaks of memory in those, and its plan. A
    disk's rate drifts, so there are three, each with its own ceiling."""
    model, options = model_in("NTX_TEST_LARGE_FLASH_NEXT"), (*within(8, 12), "-c", 2 * N_PROMPT)
    with Ntx(tmp_path_factory.mktemp("flash")) as ntx:
        with watching(ntx, BACKEND == "cuda") as peaks, ntx.up(model, *options):
            runs = [bench(ntx, N_PROMPT, 128) for _ in range(3)]
        return runs, peaks, ntx.json("plan", "-m", model, *options)


def share_of_time(run, part):
    """The drive's, for the chosen experts and the n-gram rows."""
    rows_s = NGRAM_ROWS / run["storage_ceiling_blocks_s"]
    return share_of_ceiling(run, part) + run[f"{part}_tok_s"] * rows_s


def test_small_experts_keep_to_the_budgets_and_the_plan(flash_next, show):
    runs, peaks, plan = flash_next
    for run in runs:
        show("Flash-Next", run)
    show("plan", brief(plan) | {"peaks": peaks})
    assert_budgets_held(peaks, 8, 12)
    assert_foreseen(plan, runs[-1])


def test_small_experts_keep_the_drive_busy_in_decoding(flash_next, show):
    shares = [run["storage_gb_s"] / run["storage_ceiling_gb_s"] for run in flash_next[0]]
    show("shares of the drive's rate", shares)
    assert np.mean(shares) >= 0.9


@pytest.mark.parametrize("part", ["prefill", "decode"])
def test_small_experts_keep_the_drive_busy_with_what_is_needed(flash_next, show, part):
    shares = [share_of_time(run, part) for run in flash_next[0]]
    show(f"shares of the drive's time in {part}", shares)
    assert np.mean(shares) >= 0.9


def test_reads_that_the_device_starts_give_the_same_bits_no_later(ntx, show):
    model = model_in("NTX_TEST_LARGE_FLASH_NEXT")
    logits, pass_ms = {}, {}
    for reads in "host", "device":
        options = *within(5, 1), "-c", 256, "--cpu-share", 0, "--reads", reads
        ntx.env["XDG_STATE_HOME"] = str(ntx.home / reads)  # so that both start cold
        with serving(ntx, model, *options) as worker:
            sequence = worker.sequence()
            sequence.decode([300, 301])
            before, start_ns = worker.stats(), time.monotonic_ns()
            logits[reads] = sequence.decode(np.arange(400, 408))
            time_ns, after = time.monotonic_ns() - start_ns, worker.stats()
        assert (after["guesses"] > before["guesses"]) == (reads == "device")  # it was that path
        pass_ms[reads] = time_ns / 1e6 / len(logits[reads])
        gb_s = (after["read_bytes"] - before["read_bytes"]) / time_ns
        show(f"--reads {reads}", {"pass_ms": pass_ms[reads], "storage_gb_s": gb_s})
    assert_same_bits(logits["device"], logits["host"])
    assert pass_ms["device"] <= 1.05 * pass_ms["host"]


@pytest.mark.parametrize("family", ["GLM_5", "GLM_5_FLASH", "DEEPSEEK_V4"])
def test_the_largest_families_decode_at_the_drives_rate(ntx, show, family):
    options = "-m", model_in(f"NTX_TEST_LARGE_{family}"), *within(4, 1), "-c", 256
    plan = ntx.json("plan", *options)
    run = bench(ntx, 0, 12, *options, "--routing", "uniform")
    show(family, run | {"share of the ceiling": share_of_ceiling(run, "decode")})
    show("plan", brief(plan))
    assert share_of_ceiling(run, "decode") >= 0.85
    assert_foreseen(plan, run)


@pytest.mark.parametrize("part", ["decode", "prefill"])
def test_llama_cpp_is_slower_in_as_much_memory(flash_next, show, part):
    """It starts with its page cache full, and has three minutes. It decodes fastest with the disk's
    read-ahead at Linux's usual 128 KiB."""
    model = model_in("NTX_TEST_LARGE_FLASH_NEXT")
    program = os.environ.get("NTX_TEST_LLAMA_BENCH") or pytest.skip("there is no llama-bench")
    ram_bytes = int(12 * SCALE * GIB)
    options, settings = {
        "decode": ("-p 0 -n 32 -r 3", {"LLAMA_ARG_MOE_CACHE_MIB": "4600"}),  # fills 8 GiB
        "prefill": (f"-p {N_PROMPT} -n 0 -r 1 -b {N_PROMPT} -ub {N_PROMPT}", {}),
    }[part]
    command = (
        program,
        "-m",
        model,
        *f"-o json -fa 1 -ncmoe 99 -lzm on --no-warmup {options}".split(),
    )
    with open(model, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rate = None
    with memory_limit(ram_bytes) as enter, contextlib.suppress(subprocess.TimeoutExpired):
        last_bytes = f"skip={os.path.getsize(model) - ram_bytes}", "iflag=skip_bytes"
        fill = "dd", f"if={model}", "of=/dev/null", "bs=16M", *last_bytes, "status=none"
        subprocess.run([*enter, *fill], check=True)
        output = subprocess.check_output([*enter, *command], env=os.environ | settings, timeout=180)
        rate = json.loads(output)[0]["samples_ts"][-1]
    show(f"llama.cpp's {part}", rate or "unfinished")
    assert rate is None or all(rate < run[f"{part}_tok_s"] for run in flash_next[0])
