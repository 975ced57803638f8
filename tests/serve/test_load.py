"""The worst requests that the limits allow, beside ordinary ones."""

import concurrent.futures
import contextlib
import itertools
import json
import statistics
import time

import pytest

from tests.serve.agent import say
from tests.serve.server import (
    CHAT,
    CPU,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEMPLATE,
    TEXT,
    Server,
    events,
    process_status,
)
from tests.support.build import IS_SANITIZED
from tests.support.programs import stopped
from tests.support.tiny import TinyModel

WORDS = "the cat sat on a mat, "
needs_real_speed = pytest.mark.skipif(IS_SANITIZED, reason="it measures time or memory")


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def cpu_seconds(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / 100


def test_a_stopped_worker_is_unhealthy(ticking):
    with ticking() as server:
        server.complete(max_tokens=1)
        with stopped(server.pids()["ntx-gpuworker"]):
            for _ in range(2):
                server.get("/health").assert_error(503, "ntx-gpuworker", code="worker_unresponsive")
        server.complete(max_tokens=1)
        assert server.get("/health").status == 200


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


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """As many tokens as today's models have, which is what a choice's time depends on."""
    shape = {"n_layers": 1, "hidden": 32, "ffn": 32, "n_heads": 1, "n_kv_heads": 1, "tied": True}
    metadata = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 8192}
    model = TinyModel(**shape, n_vocab=150_000, metadata=metadata)
    return model.write(tmp_path_factory.mktemp("wide") / "wide.gguf")


def worst_requests():
    whole_rows = {"prompt": "a", "top_k": 0, "temperature": 2, "ignore_eos": True}
    patterns = [{"type": "string", "pattern": f"^[a-z ]*{i}[a-z0-9 ]*$"} for i in range(250)]
    yield TEXT, whole_rows | {"max_tokens": 8} | held_to({"anyOf": patterns})
    yield TEXT, whole_rows | {"n": 24, "max_tokens": 2, "logprobs": 20}
    yield TEXT, {"prompt": [300] * 100, "echo": True, "logprobs": 20, "max_tokens": 0}
    yield "/tokenize", {"content": WORDS * 100_000}
    yield RESPONSES, {"input": [say("user", "a")] * 50_000}
    yield MESSAGES, {"messages": HELLO, "tools": [{"name": f"f{i}"} for i in range(20_000)]}


@needs_real_speed
@pytest.mark.alone
def test_no_request_holds_up_health_or_another_stream(ntx, wide_model):
    def watch_health():
        waits = []
        while not is_over:
            start = time.monotonic()
            assert server.get("/health").status == 200
            waits.append(time.monotonic() - start)
            time.sleep(0.02)
        return statistics.quantiles(waits, n=20)[-1], max(waits)

    def watch_stream():
        times = []
        while not is_over:
            body = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 0}
            with server.send(TEXT, body) as connection:
                flowing = itertools.takewhile(
                    lambda _: not is_over, events(connection.getresponse())
                )
                times += [time.monotonic() for _ in flowing]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    requests = [(path, json.dumps(body).encode()) for path, body in worst_requests()]
    is_over = False
    with (
        Server(ntx, "-m", wide_model, "--kv-size", 32768, *CPU) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        server.complete(max_tokens=1, **held_to({"type": "string"}))  # arranges the vocabulary
        health, stream = pool.submit(watch_health), pool.submit(watch_stream)
        try:
            statuses = [server.post(path, body).status for path, body in requests]
        finally:
            is_over = True
        (usual_s, longest_s), pause_s = health.result(), stream.result()
        print(f"/health: {usual_s:.3f} s, at most {longest_s:.3f}; a stream paused {pause_s:.3f} s")
        assert statuses[1:] == [200, 200, 200, 400, 400] and statuses[0] in (200, 400)
        # One check in twenty may be late, since these threads share the cores with the server.
        assert usual_s < 0.1 and longest_s < 0.5 and pause_s < 1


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
