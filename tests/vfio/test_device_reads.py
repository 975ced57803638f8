"""The CPU back end starts a mixture's reads through the ring, on a drive that fails."""

import contextlib
import json

import pytest

from tests.support.programs import wait_until
from tests.support.tiny import TinyModel
from tests.vfio.guest import TIMEOUT_S
from tests.vfio.machine import (
    ADDRESS,
    COMMAND,
    D0,
    D3,
    MEMORY_ONLY,
    MIXTURE,
    POWER_STATE,
    answer,
    count_resets,
    ioserver,
    watching,
    write_config,
)

MODEL = TinyModel(architecture="qwen3moe", n_layers=4, ffn=128, n_experts=16, n_choices=6)
CPU = "--backend cpu --threads 1 -c 64"
# A prompt so short that it is one of the device's passes.
PROMPT = "-p a --no-spec -n 8 -t 0 --ignore-eos --logprobs 3 --json"
ASK = f"ntx -q --run-dir /tmp/ring {PROMPT}"


@pytest.fixture(scope="module")
def expected(guest):
    """The answer from the file with every weight resident. Afterwards the drive holds the model."""
    model = MODEL.write(guest.share / "mixture.gguf")
    with MIXTURE.image.open("r+b") as image:
        image.write(model.read_bytes())
    return answer(guest.ok(f"ntx -m /share/{model.name} {CPU} {PROMPT}"))


@contextlib.contextmanager
def worker(guest):
    """With RAM for about half of the experts."""
    socket = "/tmp/ring/gpuworker.sock"
    guest.ok(f"mkdir -p -m 700 /tmp/ring; rm -f {socket}")
    options = f"--ioserver {ADDRESS} --listen {socket} {CPU} --ram 6M --reads device"
    with guest.start(f"ntx-gpuworker {options}") as job:
        guest.ok(f"until [ -S {socket} ]; do kill -0 {job.pid}; sleep 0.1; done")
        guest.ok("ntx bench --run-dir /tmp/ring -p 0 -n 1 -r 1")  # a pass waits for the loading
        yield job


@contextlib.contextmanager
def asking_slowly(guest, trace):
    """Yields a client whose pass is reading an expert. That takes three commands, a token one."""
    assert wait_until(lambda: trace.in_flight()[-1] == 0, TIMEOUT_S)  # so the next are its own
    guest.throttle(MIXTURE, 10)
    with guest.start(ASK) as client:
        assert wait_until(lambda: trace.in_flight()[-1] >= 3, TIMEOUT_S)
        yield client


def test_the_answer_outlasts_a_stopped_controller_and_a_time_out(guest, expected):
    with (
        watching(guest, MIXTURE) as trace,
        ioserver(guest, MIXTURE, "--nvme-timeout 3000") as server,
        worker(guest),
    ):
        with asking_slowly(guest, trace) as client:
            write_config(guest, MIXTURE, COMMAND, MEMORY_ONLY)
            server.await_words("resetting it")
            guest.throttle(MIXTURE, 1)
            server.await_words("has not answered in 3000 ms; resetting it")
            guest.throttle(MIXTURE, 0)
            assert client.wait() == 0, client.log()
        assert answer(client.log()) == expected
        assert count_resets(trace) >= 2

        bench = json.loads(guest.ok("ntx bench --run-dir /tmp/ring -p 0 -n 4 -r 1 --json"))
        assert bench["experts"]["decode"]["prefetches_per_token"] > 0  # only the device guesses

        with asking_slowly(guest, trace) as client:
            server.end("KILL")
            assert client.wait() == 1
        assert "ntx-ioserver" in client.log()


def test_a_reset_that_fails_ends_the_wait(guest, expected):
    with (
        watching(guest, MIXTURE) as trace,
        ioserver(guest, MIXTURE),
        worker(guest),
        asking_slowly(guest, trace) as client,
    ):
        write_config(guest, MIXTURE, POWER_STATE, D3)
        write_config(guest, MIXTURE, COMMAND, MEMORY_ONLY)
        status = client.wait()
        write_config(guest, MIXTURE, POWER_STATE, D0)
    assert status == 1, client.log()
    assert "a reset has failed" in client.log()
