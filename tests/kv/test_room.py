"""Who gets room when frontends want more than there is. Only the programs are used."""

import json
import signal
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


def text_in_time(server, prompt, timeout_s):
    with server.send("/v1/completions", SHORT | {"prompt": prompt}) as connection:
        connection.sock.settimeout(timeout_s)
        return json.load(connection.getresponse())["choices"][0]["text"]


@pytest.mark.alone
def test_a_suspended_run_gives_up_its_room_and_goes_on_later(ntx, model):
    words = "run", "-p", "xy" * 1800, "-n", 400, *GREEDY
    prompt = "z" * 1000
    with ntx.up(model, *CPU, "-c", 4096, "--kv-size", 4096), Server(ntx) as server:
        with ntx.start(*words) as run:
            start = run.stdout.read1(1)
            with stopped(-run.pid):  # the whole group, as Ctrl-Z does
                assert worker_status(ntx)["kv_used_tokens"] > 3600
                served = text_in_time(server, prompt, 20)
                assert worker_status(ntx)["kv_used_tokens"] == 0
            output = start + run.stdout.read()
        assert run.returncode == 0
        assert output == ntx.ok(*words, binary=True).stdout
        assert served == server.text(prompt, **SHORT)


def test_the_foreground_gets_a_sequence_beside_five_batches(ntx, tiny_model, tmp_path):
    source = jobs.write(tmp_path / "in.jsonl", jobs.requests(100, max_tokens=4000))
    with ntx.up(tiny_model, *CPU), Server(ntx) as server:
        expected = server.text(**SHORT)
        batches = [
            ntx.start("batch", "-i", source, "-o", tmp_path / f"{i}.jsonl") for i in range(5)
        ]
        try:
            assert wait_until(lambda: worker_status(ntx)["sequences"] == 256, timeout_s=30)
            assert [text_in_time(server, "a", 10) for _ in range(3)] == [expected] * 3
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
            large = pool.submit(ntx.ok, *words, binary=True, timeout_s=60)
            list(pool.map(keep_asking, range(3)))
        assert large.result().stdout == ntx.ok(*words, binary=True).stdout
