"""What large requests cost in time and memory."""

import concurrent.futures
import contextlib
import json

import pytest

from tests.serve.agent import say
from tests.serve.server import (
    CHAT,
    CPU,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEXT,
    Server,
    events,
    process_status,
)
from tests.support.build import IS_SANITIZED
from tests.support.programs import stopped

WORDS = "the cat sat on a mat, "
needs_real_speed = pytest.mark.skipif(IS_SANITIZED, reason="it measures time or memory")


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def cpu_seconds(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / 100


@pytest.mark.parametrize("has_several", [False, True])
def test_a_stopped_daemon_is_unhealthy(ntx, small_model, has_several):
    models = ("--models-dir", small_model.parent) if has_several else ("-m", small_model)
    with Server(ntx, *models, *CPU) as server:
        server.complete(model="small", max_tokens=1)
        for name in ("ntx-gpuworker", "ntx-ioserver"):
            with stopped(server.pids()[name]):
                for _ in range(2):
                    server.get("/health").assert_error(503, name, code="worker_unresponsive")
            server.complete(model="small", max_tokens=1)
            assert server.get("/health").status == 200


def test_a_low_soft_limit_on_files_costs_no_connections(ntx, small_model):
    with (
        Server(ntx, "-m", small_model, *CPU, prefix=("prlimit", "--nofile=100:")) as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(100):
            connection = stack.enter_context(server.connect())
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200


@needs_real_speed
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_a_huge_prompt_is_refused_before_all_is_tokenized(ntx, small_model, path):
    text = "thecat" * (8_000_000 // 6)
    body = {"prompt": text} if path == TEXT else {"messages": [say("user", text)]}
    with Server(ntx, "-m", small_model, "-c", 256, *CPU) as server:
        frontend = server.pids()["ntx-frontend"]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for refusal in pool.map(lambda _: server.post(path, body), range(4)):
                refusal.assert_error(
                    400, "at least", "is 256 tokens", code="context_length_exceeded"
                )
        assert process_status(frontend, "VmHWM") < 250 << 10
        assert cpu_seconds(frontend) < 3


@needs_real_speed
def test_a_waiting_request_with_a_schema_holds_little(ticking):
    patterns = {f"k{i}": {"type": "string", "pattern": f"^[ab]*a[ab]{{9}}{i}$"} for i in range(9)}
    body = {"prompt": "a"} | held_to({"properties": patterns, "required": [*patterns]})
    with ticking() as server, contextlib.ExitStack() as stack:
        frontend = server.pids()["ntx-frontend"]
        server.ok(TEXT, body | {"max_tokens": 1})
        with stopped(server.pids()["ntx-gpuworker"]):
            sizes, connections = [], []
            for total in (20, 100):
                while len(connections) < total:
                    request = body | {"max_tokens": 1, "stream": True}
                    connections.append(
                        stack.enter_context(server.send(TEXT, request)).getresponse()
                    )
                sizes.append(process_status(frontend, "VmRSS"))
        assert (sizes[1] - sizes[0]) / 80 < 200  # KiB; most of it is the connection's
        assert all(list(events(response)) for response in connections)


@needs_real_speed
@pytest.mark.parametrize("path", [f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"])
def test_ten_times_the_history_takes_no_more_than_ten_times_as_much(ticking, path):
    def history(n_turns):
        turns = [say("user", WORDS * 20), say("assistant", WORDS * 20)] * n_turns + HELLO
        return json.dumps({"messages" if "messages" in path else "input": turns}).encode()

    with ticking() as server:
        frontend = server.pids()["ntx-frontend"]
        costs, before = [], process_status(frontend, "VmHWM")
        for n_turns, n_times in ((200, 10), (2000, 1)):
            start = cpu_seconds(frontend)
            assert {server.post(path, history(n_turns)).status for _ in range(n_times)} == {200}
            costs.append(
                (cpu_seconds(frontend) - start, process_status(frontend, "VmHWM") - before)
            )
    (short_s, short_kib), (long_s, long_kib) = costs
    assert long_s < 2 * short_s + 0.1 and long_kib < 12 * short_kib
