"""Clients that wait, stall or leave, and servers that idle, stop or lose their worker."""

import contextlib
import os
import signal
import time
from pathlib import Path

import openai
import pytest

from tests.cli.models import write_hollow
from tests.serve.server import (
    CPU,
    HELLO,
    TEXT,
    Server,
    events,
    free_endpoint,
    process_status,
    read_response,
)
from tests.support.programs import TIMEOUT_S, stopped, wait_until
from tests.support.tiny import BOS, TinyModel

ENDLESS = {"prompt": "a", "stream": True}
MINUTES_OF_PREFILL = {"prompt": [BOS] * 199990}


def is_still(measure):
    """Whether `measure()` comes to stay the same for half a second."""

    def holds():
        before = measure()
        time.sleep(0.5)
        return measure() == before

    return wait_until(holds)


def wakeups(pids):
    """How often their threads have been switched out. A busy loop raises it as a timer does."""
    threads = [path.name for pid in pids for path in Path(f"/proc/{pid}/task").iterdir()]
    fields = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    return sum(process_status(thread, field) for thread in threads for field in fields)


def is_listening(server):
    with contextlib.suppress(ConnectionError), server.connect():
        return True
    return False


def test_a_long_prefill_and_its_queue_get_comments_and_stop_when_left(ticking):
    body = MINUTES_OF_PREFILL | {"stream": True}
    with ticking() as server:
        with server.send(TEXT, body) as running:
            server.await_metrics(choices_running=1)
            with server.send(TEXT, body) as queued:
                for connection in (running, queued):
                    assert connection.getresponse().readline() == b": keep-alive\n"
                server.await_metrics(choices_running=1, choices_waiting=1)
            server.await_metrics(choices_running=1, choices_waiting=0)
        server.await_metrics(choices_running=0, **{'requests_total{code="499"}': 2})
        assert is_still(lambda: wakeups(server.pids().values()))


@pytest.mark.parametrize("body", [MINUTES_OF_PREFILL, {"prompt": "a", "n": 3}, ENDLESS], ids=len)
def test_a_client_that_leaves_stops_its_work(ticking, body):
    with ticking() as server:
        with server.send(TEXT, body):
            server.await_metrics(choices_running=body.get("n", 1))
        server.await_metrics(choices_running=0, connections=1)
        assert server.text(max_tokens=2) == " tick tock"


def test_a_reader_that_stalls_gives_up_its_room_and_loses_nothing(ticking):
    body = ENDLESS | {"logprobs": 20, "max_tokens": 1000}
    small = "-c", 1280, "--kv-size", 1280
    with ticking(*small) as server, server.send(TEXT, body, receive_bytes=4096) as connection:
        server.await_metrics(choices_running=1)
        assert server.complete([BOS] * 1270, max_tokens=2)["usage"]["completion_tokens"] == 2
        assert server.metrics()["generated_tokens_total"] < 500  # of 900 bytes each
        chunks = events(connection.getresponse())
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " tick tock" * 500
        assert server.metrics()["preemptions_total"] == 1


@pytest.mark.parametrize("to_group", [False, True])
def test_sigterm_drains(ticking, to_group):
    body = {"prompt": "a", "max_tokens": 20}
    with ticking() as server, contextlib.ExitStack() as stack:
        idle = stack.enter_context(server.connect())
        with stopped(server.pids()["ntx-gpuworker"]):
            whole = stack.enter_context(server.send(TEXT, body))
            stream = stack.enter_context(server.send(TEXT, body | {"stream": True}))
            server.await_metrics(choices_running=2)
            (os.killpg if to_group else os.kill)(server.process.pid, signal.SIGTERM)
            assert wait_until(lambda: not is_listening(server), TIMEOUT_S)
            idle.request("GET", "/health")
            read_response(idle).assert_error(503, "stopping")
            time.sleep(0 if to_group else 2.5)  # the launcher gives other commands 2 s
        assert read_response(whole).json["choices"][0]["text"] == " tick tock" * 10
        assert len(list(events(stream.getresponse()))) == 21
        assert server.wait() == 0


def test_ctrl_c_cuts_a_drain_short(ticking):
    with ticking() as server, server.send(TEXT, {"prompt": "a"}) as connection:
        server.await_metrics(choices_running=1)
        server.process.terminate()
        assert wait_until(lambda: not is_listening(server), TIMEOUT_S)
        server.process.send_signal(signal.SIGINT)
        read_response(connection).assert_error(503, "stopping")
        assert server.wait() == 130


def test_a_lost_worker_fails_the_clients_and_the_server(ticking):
    with (
        ticking() as server,
        server.client() as client,
        server.send(TEXT, {"prompt": "a"}) as whole,
    ):
        stream = client.chat.completions.create(model="any", messages=HELLO, stream=True)
        server.await_metrics(choices_running=2)
        os.kill(server.pids()["ntx-gpuworker"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="worker"):
            list(stream)
        read_response(whole).assert_error(500, "worker", type="server_error")
        assert server.wait() == 1
        assert "ntx-gpuworker" in server.log().splitlines()[-1]


def test_an_idle_server_that_loses_its_worker_ends(ticking):
    with ticking() as server:
        os.kill(server.pids()["ntx-gpuworker"], signal.SIGKILL)
        assert server.wait() == 1


def test_while_the_model_loads(ntx, tmp_path):
    model, server = write_hollow(tmp_path / "hollow.gguf", n_layers=128), free_endpoint()
    with ntx.start("serve", "-m", model, "--port", server.port, *CPU) as process:
        assert wait_until(lambda: "ntx-frontend" in ntx.processes().values(), TIMEOUT_S)
        pids = {name: pid for pid, name in ntx.processes().items()}
        with stopped(pids["ntx-ioserver"]):
            assert wait_until(lambda: is_listening(server), TIMEOUT_S)
            server.get("/health").assert_error(503, code="loading")
            with server.send(TEXT, {"prompt": "a"}) as connection:
                server.await_metrics(choices_running=1)
                process.terminate()
                read_response(connection).assert_error(503, code="shutting_down")
        assert process.wait(TIMEOUT_S) == 143


def test_idle_unload(ntx, tmp_path):
    model = TinyModel(n_layers=4, hidden=512, ffn=2048, type="F16").write(tmp_path / "m.gguf")
    fields = {"max_tokens": 4, "temperature": 0}
    with ntx.up(model, *CPU), contextlib.ExitStack() as stack:
        ntx.ok("-p", "a", "-n", 1)
        worker = ntx.json("status")["gpuworker"]["pid"]
        most_kib = process_status(worker, "VmRSS") - 0.9 * model.stat().st_size / 1024
        server = stack.enter_context(Server(ntx, "--idle-unload", 1))
        answer = server.text(**fields)
        for _ in range(2):
            assert wait_until(lambda: not ntx.json("status")["gpuworker"]["loaded"], TIMEOUT_S)
            assert server.get("/health").status == 200
            assert wait_until(lambda: process_status(worker, "VmRSS") < most_kib)
            assert is_still(lambda: wakeups(server.pids().values()))
            assert server.text(**fields) == answer
        assert server.metrics()["unloads_total"] >= 2


def test_prefixes_outlast_an_idle_unload(ntx, small_model):
    prompt = [3 + i % 250 for i in range(130)]
    with Server(ntx, "-m", small_model, *CPU, "-t", 0, "--idle-unload", 1) as server:
        first = server.complete(prompt, max_tokens=4, logprobs=1)
        assert wait_until(lambda: not server.get("/status").json["gpuworker"]["loaded"], TIMEOUT_S)
        again = server.complete(prompt, max_tokens=4, logprobs=1)
    assert again["choices"] == first["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


def test_a_restart_on_running_daemons_reloads_nothing(ntx, small_model):
    with ntx.up(small_model, *CPU):
        with Server(ntx) as server:
            first = server.chat(max_tokens=4, seed=1)
        before = ntx.json("status")
        with Server(ntx, "-m", small_model, "--port", server.port) as server:
            second = server.chat(max_tokens=4, seed=1)
        after = ntx.json("status")
    assert second["choices"] == first["choices"]
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == second["usage"]["prompt_tokens"] - 1
    assert after["ioserver"] == before["ioserver"]  # its pid and the bytes that it has read
    assert after["gpuworker"]["pid"] == before["gpuworker"]["pid"]
