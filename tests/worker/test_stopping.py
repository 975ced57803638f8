"""A daemon that is stopped while the device waits for it carries on unharmed."""

import contextlib
import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.accuracy.reference import distance
from tests.support.budgets import squeeze
from tests.support.driver import WorkerError, assert_same_bits, serving
from tests.support.programs import stopped
from tests.support.tiny import TinyModel

PAST_PATIENCE_S = 1.2  # see KERN_PATIENCE_NS
TOKENS = np.random.default_rng(3).integers(512, size=48)


@contextlib.contextmanager
def serving_with_the_cpu(ntx, folder, backend, architecture):
    """The CPU computes most experts. Each token takes all, so that rounding tips no router."""
    shape = {"n_layers": 12, "hidden": 512, "ffn": 512, "n_heads": 8, "type": "Q4_K"}
    tiny = TinyModel(**shape, architecture=architecture, n_experts=8, n_choices=8)
    options = "--backend", backend, "-c", 256, "--cpu-share", 1, "--vram", "2G", "--ram", "2G", "-v"
    with serving(ntx, tiny.write(folder / "tiny.gguf"), *options) as worker:
        model = worker.describe()
        worker.replan(vram=worker.placement()["vram_total_bytes"] - model["expert_bytes"] * 3 // 4)
        yield worker


def logits_of(worker, n_step_tokens):
    """As a frontend does, it opens a sequence again whose recurrent state was lost."""
    while True:
        sequence = worker.sequence()
        try:
            steps = np.split(TOKENS, len(TOKENS) // n_step_tokens)
            return np.concatenate([sequence.feed(step) for step in steps])
        except WorkerError as error:
            if error.code != errno.ESTALE:
                raise
        finally:
            sequence.close()


@contextlib.contextmanager
def decoding(worker, n_step_tokens):
    """Yields a list, which afterwards has the logits of each time through the tokens."""
    runs, is_over = [], threading.Event()

    def repeat():
        while not is_over.is_set():
            runs.append(logits_of(worker, n_step_tokens))

    with ThreadPoolExecutor() as pool:
        repeating = pool.submit(repeat)
        try:
            time.sleep(0.1)
            yield runs
        finally:
            is_over.set()
        repeating.result()


def has_given_up(ntx):
    return "gave up waiting for the CPU" in (ntx.run_dir / "ntx.log").read_text()


def stop_until_given_up(ntx, pid):
    for _ in range(40):  # until it is caught in a wait
        with stopped(pid):
            time.sleep(PAST_PATIENCE_S)
        time.sleep(0.2)
        if has_given_up(ntx):
            return
    pytest.fail("the device never gave up")


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_a_pass_that_the_device_gave_up_runs_again(ntx, tmp_path, backend, architecture):
    with serving_with_the_cpu(ntx, tmp_path, backend, architecture) as worker:
        expected, pid = logits_of(worker, 8), worker.stats()["worker_pid"]
        assert worker.stats()["cpu_choices"] > 0
        with decoding(worker, 8) as runs:
            stop_until_given_up(ntx, pid)
    for logits in runs:
        if backend == "cpu":
            assert_same_bits(logits, expected)
        else:  # the cache decides which experts the CPU computes, and that rounds differently
            assert max(map(distance, logits, expected)) < 0.05


def test_the_device_gives_up_on_a_stopped_ioserver(ntx, tmp_path, backend):
    shape = {"n_layers": 12, "ffn": 256, "type": "Q8_0"}
    tiny = TinyModel(**shape, architecture="qwen3moe", n_experts=64, n_choices=2)
    options = "--backend", backend, "-c", 256, "--cpu-share", 0, "--reads", "device", "-v"
    with serving(ntx, tiny.write(tmp_path / "tiny.gguf"), *options, "--vram", "2G") as worker:
        expected, all_bytes = logits_of(worker, 16), worker.describe()["expert_bytes"]
        # Enough for the device to see to a pass, but not for all the experts of these tokens.
        vram = worker.placement()["vram_total_bytes"] - all_bytes * 9 // 10
        worker.replan(vram, 2 << 30)
        worker.replan(vram, squeeze(worker, "ram") + all_bytes // 12)
        n_misses = []
        for _ in range(4):
            assert_same_bits(logits_of(worker, 16), expected)
            n_misses.append(worker.stats()["choices"]["storage"])
        assert n_misses[-1] > n_misses[-2]
        pid = worker.stats()["ioserver_pid"]
        with decoding(worker, 16) as runs:
            stop_until_given_up(ntx, pid)
    for logits in runs:
        assert_same_bits(logits, expected)
