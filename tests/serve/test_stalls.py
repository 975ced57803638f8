"""The worst requests that the limits allow hold up neither /health nor another's stream.

A wait is measured by the CPU time that the server spends during it, which other work on the machine
leaves alone. A test that is late to look can only find less.
"""

import concurrent.futures
import contextlib
import json
import select
import threading
from pathlib import Path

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
    read_response,
)
from tests.serve.test_load import WORDS, held_to, needs_real_speed
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel

pytestmark = needs_real_speed

HEALTH_S, PAUSE_S = 0.1, 1
N_VOCAB, CONTEXT = 150_000, 262_144
WHOLE_ROWS = {"prompt": "a", "top_k": 0, "temperature": 2, "ignore_eos": True}
# The vocabulary is " w" and a number, so nearly every token leaves these in a state of its own.
PATTERNS = [{"type": "string", "pattern": f"^[ w0-9]*{i}[ w0-9]*$"} for i in range(250)]
CROWD = {"n": 128, "ignore_eos": True}
LEFT = None  # in place of a status: the answer would take minutes, so its client leaves


def worst_requests():
    """Each has a name, the statuses that it may get, a path and a body."""
    schema = held_to({"anyOf": PATTERNS})
    yield "the first schema", {200}, TEXT, {"prompt": "a", "max_tokens": 1} | held_to({})
    yield "250 patterns", {200, 400}, TEXT, WHOLE_ROWS | {"max_tokens": 4} | schema
    yield "whole rows", {200}, TEXT, WHOLE_ROWS | {"n": 12, "max_tokens": 1, "logprobs": 20}
    scored = {"prompt": [300] * 50, "echo": True, "logprobs": 20, "max_tokens": 0}
    yield "a scored prompt", {200}, TEXT, scored
    biases = {"logit_bias": dict.fromkeys(range(N_VOCAB), -1)}
    yield "a bias on each token", LEFT, TEXT, {"prompt": "a"} | CROWD | biases
    yield "a full context", LEFT, TEXT, {"prompt": [300] * (CONTEXT - 200)} | CROWD
    echoed = {"prompt": "\x01" * (CONTEXT - 200), "echo": True, "stream": True}
    yield "an echoed context", LEFT, TEXT, echoed | CROWD
    junk = held_to({"examples": ["a"] * 1_000_000})
    yield "a million values", {200}, TEXT, {"prompt": "a", "max_tokens": 1} | junk
    yield "a long text", {200}, "/tokenize", {"content": WORDS * 100_000}
    words = " ".join(f"the{i}ing" for i in range(100_000))
    yield "a long message", {400}, CHAT, {"messages": [say("user", words)]}
    yield "a long history", {400}, RESPONSES, {"input": [say("user", "a")] * 50_000}
    tools = [{"name": f"f{i}"} for i in range(20_000)]
    yield "many tools", {400}, MESSAGES, {"messages": HELLO, "tools": tools}


def cpu_clock(threads):
    files = [Path(thread, "schedstat") for thread in threads]
    return lambda: sum(int(file.read_text().split()[0]) for file in files) / 1e9


def await_data(connection, clock):
    """The clock has advanced by at least the result while there was nothing to read."""
    start = latest = clock()
    while True:
        now = clock()
        if select.select([connection.sock], [], [], 0)[0]:
            return latest - start
        latest = now
        select.select([connection.sock], [], [], 0.002)


def watch_health(server, is_over):
    frontend = server.pids()["ntx-frontend"]
    loop = cpu_clock([f"/proc/{frontend}/task/{frontend}"])
    while not is_over.wait(0.005):
        with server.connect() as connection:
            connection.request("GET", "/health")
            yield await_data(connection, loop)
            assert read_response(connection).status == 200


def watch_stream(server, is_over):
    frontend, worker = (server.pids()[f"ntx-{name}"] for name in ("frontend", "gpuworker"))
    threads = f"/proc/{frontend}/task/{frontend}", *Path(f"/proc/{worker}/task").iterdir()
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "logprobs": 0}
    with server.send(TEXT, body) as connection:
        while not is_over.is_set():
            yield await_data(connection, cpu_clock(threads))
            assert connection.sock.recv(1 << 20)


@contextlib.contextmanager
def watching(server, *watchers):
    """Yields a list, which afterwards holds each watcher's longest wait."""
    is_over, longest = threading.Event(), []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waits = [pool.submit(max, watch(server, is_over)) for watch in watchers]
        try:
            server.await_metrics(choices_running=1)
            yield longest
        finally:
            is_over.set()
    longest += [wait.result() for wait in waits]
    server.await_metrics(choices_running=0)


def ask(server, statuses, path, body):
    def is_under_way():
        while select.select([connection.sock], [], [], 0)[0]:
            assert connection.sock.recv(1 << 20)
        return sum(map(server.metrics().get, ("choices_running", "choices_waiting"))) > 16

    with server.connect() as connection:
        connection.request("POST", path, body)
        if statuses is LEFT:
            assert wait_until(is_under_way)
        else:
            assert read_response(connection).status in statuses
    server.await_metrics(choices_running=1, choices_waiting=0)


def test_no_request_holds_up_health_or_another_stream(ntx, tmp_path):
    shape = {"n_layers": 1, "hidden": 32, "ffn": 32, "n_heads": 1, "n_kv_heads": 1, "tied": True}
    metadata = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": CONTEXT}
    model = TinyModel(**shape, n_vocab=N_VOCAB, metadata=metadata).write(tmp_path / "wide.gguf")
    waits = {}
    with Server(ntx, "-m", model, "--kv-size", 2 * CONTEXT, *CPU) as server:
        for name, statuses, path, body in worst_requests():
            data = json.dumps(body).encode()
            with watching(server, watch_health, watch_stream) as waits[name]:
                ask(server, statuses, path, data)
            print("{}: /health waited {:.3f} s, a stream {:.3f} s".format(name, *waits[name]))
    assert all(health_s < HEALTH_S and pause_s < PAUSE_S for health_s, pause_s in waits.values())
