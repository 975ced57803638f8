"""The three programs generate from a raw drive what they generate from the file."""

import contextlib
import json
import re

import pytest

from tests.support.programs import assert_refused, wait_until
from tests.support.tiny import TinyModel
from tests.vfio.guest import TIMEOUT_S
from tests.vfio.machine import (
    ADDRESS,
    MODEL_512,
    MODEL_4096,
    MODEL_BLOCK,
    PLAIN,
    answer,
    block_device,
    ioserver,
    watching,
)

NOBODY = 65534
AS_NOBODY = "/usr/bin/setpriv --reuid nobody --regid nogroup --clear-groups"
MODEL = TinyModel(n_layers=6, ffn=1024)
ANSWER = "-n 4 -t 0 --ignore-eos --logprobs 3 --json"
PROMPT = f"-p a --no-spec {ANSWER}"
ON_DRIVE = f"--nvme {MODEL_512.address} --nvme-lba {MODEL_BLOCK}"


@pytest.fixture(scope="module")
def model(guest):
    return MODEL.write(guest.share / "model.gguf")


@pytest.fixture
def placement(ntx, model):
    """The least memory that works, so that most weights pass through the ring in every pass."""
    options = "--backend cpu --threads 1 --ram 0 -c 64 --vram"
    refusal = ntx.run("plan", "-m", model, *options.split(), "1M").stderr
    return f"{options} {re.search(r'works is --vram ([0-9]+M)', refusal)[1]}"


@pytest.fixture(scope="module")
def expected(guest, model):
    """The answer from the file with every weight resident. Afterwards two drives hold the model."""
    block_device(guest, MODEL_512)
    write = f"write_model.sh --lba {MODEL_BLOCK} /share/model.gguf {MODEL_512.address}"
    guest.ok(f"echo {MODEL_512.name} | {write}")
    guest.ok(f"dd if=/share/model.gguf of={block_device(guest, MODEL_4096)} bs=1M conv=fsync")
    tokens, logprobs = answer(guest.ok(f"ntx -m /share/model.gguf --backend cpu -c 64 {PROMPT}"))
    assert len(tokens) == 4
    return tokens, logprobs


def process(guest, pid):
    return dict(re.findall(r"(\w+):\s+(\S+)", guest.ok(f"cat /proc/{pid}/status")))


def test_one_command_under_sudo_generates_from_the_drive(guest, expected, placement):
    """The prompt comes through a pipe, so that the programs wait to be looked at."""
    sudo = f"env SUDO_UID={NOBODY} SUDO_GID={NOBODY} SUDO_USER=nobody"
    options = f"-q --nvme {MODEL_4096.address} {placement} --no-spec {ANSWER} -f /tmp/prompt"
    guest.ok("mkfifo /tmp/prompt")
    with watching(guest, MODEL_4096) as trace, guest.start(f"{sudo} ntx {options}") as job:
        users = guest.run(
            "for name in ioserver gpuworker frontend; do\n"
            f"    until pid=$(pidof ntx-$name); do kill -0 {job.pid} || exit; sleep 0.1; done\n"
            "    grep '^Uid' /proc/$pid/status | cut -f3\n"
            "done; printf a >/tmp/prompt"
        ).stdout
        assert job.wait() == 0, job.log()
    assert answer(job.log()) == expected
    assert list(map(int, users.split())) == [0, NOBODY, NOBODY]
    assert trace.events()[-1][0] == "mmio_shutdown_set"


def test_every_pass_streams_with_at_least_32_commands_in_flight(guest, expected, placement):
    options = "--user nobody --run-dir /tmp/run"
    with watching(guest, MODEL_512):
        guest.ok(f"ntx up --detach {ON_DRIVE} {placement} {options}")
        try:
            status = json.loads(guest.ok(f"ntx status --json {options}"))
            plan = json.loads(guest.ok(f"ntx plan --json {options}"))
            worker = process(guest, status["gpuworker"]["pid"])
            trace = guest.trace()
            # Nobody could not open the drive, so these attach by its address.
            attached = f"{AS_NOBODY} ntx --run-dir /tmp/run {ON_DRIVE.replace('0000:', '')}"
            assert answer(guest.ok(f"{attached} -m /share/model.gguf {PROMPT}")) == expected
            TinyModel().write(guest.share / "other.gguf")
            assert_refused(guest.run(f"{attached} -m /share/other.gguf -p a"), "headers differ")
        finally:
            guest.run(f"ntx down {options}")
    assert (status["ioserver"]["uid"], status["gpuworker"]["uid"]) == (0, NOBODY)
    assert (int(worker["CapPrm"], 16), worker["NoNewPrivs"]) == (0, "1")

    streamed = plan["weight_bytes"]["storage"]
    assert streamed > (guest.share / "model.gguf").stat().st_size / 2
    read = sum(command["count"] for command in trace.all("read"))
    print(f"{read} bytes read, {streamed} a pass, {max(trace.in_flight())} commands in flight")
    assert read > 3 * streamed
    assert max(trace.in_flight()) >= 32


@contextlib.contextmanager
def worker_of_nobody(guest, placement):
    socket = "/tmp/mine/gpuworker.sock"
    guest.ok(f"{AS_NOBODY} mkdir -p /tmp/mine; rm -f {socket}")
    command = f"ntx-gpuworker --ioserver {ADDRESS} --listen {socket} {placement}"
    with guest.start(f"{AS_NOBODY} {command}") as job:
        guest.ok(f"until [ -S {socket} ]; do kill -0 {job.pid}; sleep 0.1; done")
        guest.ok(f"{AS_NOBODY} ntx plan --run-dir /tmp/mine")  # waits until it has loaded
        yield job


def test_a_worker_that_is_killed_in_mid_read_leaves_nothing_pinned(guest, expected, placement):
    frontend = f"{AS_NOBODY} ntx --run-dir /tmp/mine {PROMPT}"
    is_attached = "grep -q ' 03 .* /tmp/mine/gpuworker.sock' /proc/net/unix"
    options = f"--nvme-lba {MODEL_BLOCK} --user nobody"
    with watching(guest, MODEL_512) as trace, ioserver(guest, MODEL_512, options) as server:
        pinned = process(guest, server.pid)["VmLck"]
        with worker_of_nobody(guest, placement) as first:
            guest.throttle(MODEL_512, 50)
            guest.ok(f"while {is_attached}; do sleep 0.1; done")
            with guest.start(frontend) as client:
                guest.ok(f"until {is_attached}; do sleep 0.1; done")  # an idle worker reads too
                assert wait_until(lambda: trace.in_flight()[-1] >= 32, TIMEOUT_S)
                assert process(guest, server.pid)["VmLck"] != pinned
                first.end("KILL")
                assert client.wait() == 1
        guest.throttle(MODEL_512, 0)
        assert wait_until(lambda: process(guest, server.pid)["VmLck"] == pinned, TIMEOUT_S)
        with worker_of_nobody(guest, placement):
            assert answer(guest.ok(frontend)) == expected


def test_a_file_can_be_the_drives_draft_or_must_have_its_header(guest, expected):
    TinyModel().write(guest.share / "other.gguf")
    command = f"ntx -q {ON_DRIVE} --user nobody --backend cpu -c 64 -p a"
    with watching(guest, MODEL_512):
        output = guest.ok(
            f"{command} {ANSWER} -m /share/model.gguf --draft-model /share/other.gguf"
        )
        assert answer(output) == expected
        assert_refused(guest.run(f"{command} -m /share/other.gguf"), "headers differ", status=1)


def test_a_drive_that_holds_no_model_is_named(guest):
    with watching(guest, PLAIN):
        result = guest.run(f"ntx --nvme {PLAIN.address} --user nobody --backend cpu -p a")
    assert_refused(result, PLAIN.address, "GGUF", status=1)
