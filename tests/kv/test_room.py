"""Who gets room when frontends want more than there is. Only the programs are used."""

import contextlib
import fcntl
import os
import signal
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batch import jobs
from tests.serve.server import CPU, Server
from tests.support.programs import stopped, wait_until
from tests.support.tiny import TinyModel

GREEDY = "-t", 0, "--ignore-eos"
SHORT = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def model(request, tmp_path_factory):
    return TinyModel(architecture=request.param).write(tmp_path_factory.mktemp("room") / "m.gguf")


def worker_status(ntx):
    return ntx.json("status")["gpuworker"]


def n_unread(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


@contextlib.contextmanager
def halfway(ntx, *words):
    """Yields a command that has begun its answer but cannot end it yet, since its pipe is all but
    full, and a function that reads the answer."""
    reader, writer = os.pipe()
    n_filler = os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1) - 64))
    with ntx.start(*words, stdout=writer) as run, open(reader, "rb") as output:
        os.close(writer)
        assert wait_until(lambda: n_unread(output) > n_filler)
        yield run, lambda: output.read()[n_filler:]
        run.wait()


def test_a_suspended_run_gives_up_its_room_and_goes_on_later(ntx, model):
    words = "run", "-p", "xy" * 1800, "-n", 400, *GREEDY
    prompt = "z" * 1000
    with ntx.up(model, *CPU, "-c", 4096, "--kv-size", 4096), Server(ntx) as server:
        with halfway(ntx, *words) as (run, read_answer):
            with stopped(-run.pid):  # the whole group, as Ctrl-Z does
                assert worker_status(ntx)["kv_used_tokens"] > 3600
                served = server.text(prompt, **SHORT)
                assert wait_until(lambda: worker_status(ntx)["kv_used_tokens"] == 0)
            output = read_answer()
        assert run.returncode == 0
        assert output == ntx.ok(*words, binary=True).stdout
        assert served == server.text(prompt, **SHORT)


def test_the_foreground_gets_a_sequence_beside_five_batches(ntx, tiny_model, tmp_path):
    source = jobs.write(tmp_path / "in.jsonl", jobs.requests(100, max_tokens=4000))
    with ntx.up(tiny_model, *CPU), Server(ntx) as server:
        expected = server.text(**SHORT)
        outputs = [tmp_path / f"{i}.jsonl" for i in range(5)]
        batches = [ntx.start("batch", "-i", source, "-o", output) for output in outputs]
        try:
            assert wait_until(lambda: worker_status(ntx)["sequences"] == 256)
            assert [server.text(**SHORT) for _ in range(3)] == [expected] * 3
            assert not any(map(jobs.n_records, outputs))  # so it waited for none of their lines
            assert all(batch.poll() is None for batch in batches)
        finally:
            for batch in batches:
                with batch:
                    batch.send_signal(signal.SIGKILL)


def test_a_stream_of_small_requests_does_not_starve_a_large_one(ntx, model):
    words = "run", "-p", "xy" * 220, "-n", 60, *GREEDY
    with ntx.up(model, *CPU, "-c", 512, "--kv-size", 512), Server(ntx) as server:
        small = SHORT | {"max_tokens": 100}
        expected = [server.text(f"{i}", **small) for i in range(3)]

        def keep_asking(i):
            while not large.done():
                assert server.text(f"{i}", **small) == expected[i]

        with ThreadPoolExecutor(4) as pool:
            large = pool.submit(ntx.ok, *words, binary=True)
            list(pool.map(keep_asking, range(3)))
        assert large.result().stdout == ntx.ok(*words, binary=True).stdout
