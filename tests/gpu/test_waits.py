"""A worker that is stopped or killed leaves no kernel waiting. Nothing else may use the card."""

import os
import signal
import subprocess

import pytest

from tests.support.driver import WorkerError
from tests.support.programs import stopped, wait_until
from tests.worker.test_stopping import decoding, serving_with_the_cpu

WATCHDOG_S, SAMPLE_S = 2, 1  # nvidia-smi gives a mean over as much as the second

on_cuda = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def is_card_idle():
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
    return int(subprocess.check_output(["nvidia-smi", "-i", "0", *query])) == 0


@on_cuda
@pytest.mark.parametrize("n_step_tokens", [8, 24], ids=["device", "host"])  # who dispatches
def test_a_stopped_or_killed_worker_leaves_the_card_idle(ntx, tmp_path, backend, n_step_tokens):
    with serving_with_the_cpu(ntx, tmp_path, backend, "qwen3moe") as worker:
        pid = worker.stats()["worker_pid"]
        with decoding(worker, n_step_tokens):
            assert wait_until(lambda: not is_card_idle(), 5)
            with stopped(pid):
                assert wait_until(is_card_idle, WATCHDOG_S + SAMPLE_S)
        assert worker.stats()["cpu_choices"] > 0

        def kill_in_mid_pass():
            with decoding(worker, n_step_tokens):
                assert wait_until(lambda: not is_card_idle(), 5)
                os.kill(pid, signal.SIGKILL)

        with pytest.raises(WorkerError):
            kill_in_mid_pass()
        assert wait_until(is_card_idle, WATCHDOG_S + SAMPLE_S)
