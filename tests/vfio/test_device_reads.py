"""The CPU back end starts a mixture's reads through the ring, on a drive that fails."""

import contextlib
import json

import pytest
from gguf import GGUFReader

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
    count_read_errors,
    count_reads_of,
    count_resets,
    failed_byte,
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


def bytes_of(guest, name):
    """The offsets that a tensor takes on the drive."""
    tensors = GGUFReader(guest.share / "mixture.gguf").tensors
    tensor = next(tensor for tensor in tensors if tensor.name == name)
    return range(tensor.data_offset, tensor.data_offset + tensor.n_bytes)


@pytest.fixture(scope="module")
def expert_blocks(guest, expected):
    """A byte amid each expert of one layer, since the cache decides which of them are read."""
    stack = bytes_of(guest, "blk.1.ffn_up_exps.weight")
    stride = len(stack) // MODEL.n_experts
    return stack[stride // 2 :: stride]


@contextlib.contextmanager
def worker(guest):
    """With RAM for about half of the experts, and no use counts to say which will be needed."""
    socket = "/tmp/ring/gpuworker.sock"
    guest.ok(f"mkdir -p -m 700 /tmp/ring; rm -f {socket}")
    options = f"--ioserver {ADDRESS} --listen {socket} {CPU} --ram 6M --reads device"
    with guest.start(f"env XDG_STATE_HOME=$(mktemp -d) ntx-gpuworker {options}") as job:
        guest.ok(f"until [ -S {socket} ]; do kill -0 {job.pid}; sleep 0.1; done")
        guest.ok("ntx bench --run-dir /tmp/ring -p 0 -n 1 -r 1")  # a pass waits for the loading
        yield job


@contextlib.contextmanager
def asking_slowly(guest, trace):
    """Yields a client whose pass is reading an expert. That takes three commands, a token one."""
    assert wait_until(lambda: trace.in_flight()[-1] == 0, TIMEOUT_S)  # so the next are its own
    guest.throttle(MIXTURE, 10)
    recent = guest.trace()  # a long one takes so long to parse that the moment may pass unseen
    with guest.start(ASK) as client:
        assert wait_until(lambda: recent.in_flight()[-1] >= 3, TIMEOUT_S)
        yield client


def is_for_embedding(guest, offset):
    """The host reads each token's row before the pass, from the first tensor."""
    return offset < bytes_of(guest, "token_embd.weight").stop


@contextlib.contextmanager
def reading_through_the_ring(guest, job):
    """Yields a trace. Whatever the drive reads meanwhile, but for embeddings, must have been asked
    for in that worker's ring."""
    ring = guest.ok(f"grep 'rw-s.*ntx-region' /proc/{job.pid}/maps").split()[0]
    with guest.start(f"watch_ring /proc/{job.pid}/map_files/{ring}") as watcher:
        watcher.await_words("watching")
        trace = guest.trace()
        yield trace
        assert watcher.end() == 0, watcher.log()
    posted = {tuple(map(int, line.split())) for line in watcher.log().splitlines()[1:]}
    reads = {(read["lba"] * 512, read["count"]) for read in trace.all("read")}
    assert all(is_for_embedding(guest, offset) for offset, _ in reads - posted)


def assert_both_end(guest, trace, client, job, cause):
    """The client and the worker give up an expert's read, and say why. Returns where it began."""
    for program in client, job:
        assert program.wait() == 1, program.log()
        assert f"cannot read nvme:{MIXTURE.address}" in program.log()
        assert cause in program.log()
        assert "4 tries" in program.log()
    offset = failed_byte(client.log())
    assert not is_for_embedding(guest, offset)
    assert count_reads_of(trace, offset) >= 4
    return offset


def assert_still_serves(guest, server):
    guest.ok(f"verify_drive {ADDRESS} /share/mixture.gguf")
    assert server.end() == 0


def test_reads_that_fail_once_leave_the_answer_as_it_was(guest, expected, expert_blocks):
    with (
        watching(guest, MIXTURE) as trace,
        ioserver(guest, MIXTURE) as server,
        worker(guest) as job,
    ):
        with (
            guest.bad_blocks(MIXTURE, expert_blocks, once=True),
            reading_through_the_ring(guest, job) as faulted,
        ):
            first = answer(guest.ok(f"{ASK} -n 1"))  # one pass
        n_reads = [count_reads_of(faulted, offset) for offset in expert_blocks]
        assert first == tuple(part[:1] for part in expected)
        assert answer(guest.ok(ASK)) == expected
    assert count_read_errors(trace) == sum(count > 0 for count in n_reads) > 0
    assert 1 not in n_reads
    assert count_resets(trace) == 0
    assert "unrecovered read error" in server.log()


def test_a_block_that_never_reads_ends_the_wait(guest, expert_blocks):
    with watching(guest, MIXTURE), ioserver(guest, MIXTURE) as server, worker(guest) as job:
        with (
            reading_through_the_ring(guest, job) as trace,
            guest.bad_blocks(MIXTURE, expert_blocks),
            guest.start(ASK) as client,
        ):
            start = assert_both_end(guest, trace, client, job, "unrecovered read error")
        assert any(0 <= offset - start < expert_blocks.step for offset in expert_blocks)
        assert_still_serves(guest, server)


def test_success_without_data_ends_the_wait(guest, expected):
    """The drive loses the data, since a sealed region cannot lose its pages."""
    with watching(guest, MIXTURE), ioserver(guest, MIXTURE) as server, worker(guest) as job:
        with (
            reading_through_the_ring(guest, job) as trace,
            asking_slowly(guest, trace) as client,
            guest.losing_data(MIXTURE),
        ):
            guest.throttle(MIXTURE, 0)
            assert_both_end(guest, trace, client, job, "its data did not arrive")
        assert_still_serves(guest, server)


def test_a_drive_that_always_times_out_ends_the_wait(guest, expected):
    with (
        watching(guest, MIXTURE) as whole,
        ioserver(guest, MIXTURE, "--nvme-timeout 400") as server,
        worker(guest) as job,
    ):
        with reading_through_the_ring(guest, job) as trace, asking_slowly(guest, trace) as client:
            guest.throttle(MIXTURE, 1)
            assert_both_end(guest, trace, client, job, "has not answered in 400 ms")
        guest.throttle(MIXTURE, 0)
        assert_still_serves(guest, server)
    assert count_resets(whole) >= 4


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
