"""Many clients at once, some of them badly behaved. NTX_TEST_SOAK_S sets how long."""

import collections
import concurrent.futures
import os
import random
import statistics
import time
from pathlib import Path

import pytest

from tests.serve.server import CHAT, CPU, Server, events, process_status, read_response
from tests.support.build import IS_SANITIZED

DURATION_S = float(os.environ.get("NTX_TEST_SOAK_S", "15"))
N_CLIENTS = 64
# The allocator's free memory wanders by about this much. In five minutes a leak of 30 bytes
# a token would exceed it; the sanitizers are there for smaller ones.
FLAT_KIB = 4096


def make_requests():
    """Each with its own seed. The last four give more than a slow reader's buffers hold."""
    rng = random.Random(1)
    requests = []
    for seed in range(24):
        words = " ".join(rng.choices(["the", "a", "thing", "on", "her"], k=rng.randrange(1, 30)))
        messages = [{"role": "user", "content": words}]
        fields = {"seed": seed, "temperature": 1.5, "max_tokens": rng.randrange(5, 60)}
        requests.append({"messages": messages, "n": 2 if seed % 7 == 0 else 1} | fields)
    for request in requests[-4:]:
        request |= {"logprobs": True, "top_logprobs": 20, "max_tokens": 200, "ignore_eos": True}
    return requests


def summarize(choices, key):
    """{index: [text, logprobs, finish_reason]} from whole choices or from their chunks."""
    answers = collections.defaultdict(lambda: ["", [], None])
    for choice in choices:
        answer = answers[choice["index"]]
        answer[0] += choice[key].get("content", "")
        answer[1] += choice["logprobs"]["content"] if choice["logprobs"] else []
        answer[2] = choice["finish_reason"]
    return answers


def ask_whole(server, request):
    with server.send(CHAT, request) as connection:
        return summarize(read_response(connection).json["choices"], "message")


def ask_stream(server, request, pause_s=0):
    with server.send(CHAT, request | {"stream": True}, receive_bytes=4096) as connection:
        chunks = []
        for chunk in events(connection.getresponse()):
            chunks += chunk["choices"]
            if len(chunks) % 150 == 1:
                time.sleep(pause_s)
        return summarize(chunks, "delta")


def leave(server, request, rng):
    """In the queue, in the prefill or in the answer."""
    with server.send(CHAT, request | {"stream": rng.random() < 0.7}) as connection:
        if rng.random() < 0.5:
            time.sleep(rng.uniform(0, 0.3))
        else:
            connection.sock.recv(4096)
            time.sleep(rng.uniform(0, 1))


def run_client(server, number, cases, deadline):
    rng = random.Random(number)
    counts = collections.Counter()
    manner = ("whole", "streamed", "left", "whole", "streamed", "slow")[number % 6]
    while time.monotonic() < deadline:
        request, alone = rng.choice(cases[-4:] if manner == "slow" else cases)
        if manner == "left":
            leave(server, request, rng)
        elif manner == "whole":
            assert ask_whole(server, request) == alone
        else:
            assert ask_stream(server, request, rng.uniform(0, 3) * (manner == "slow")) == alone
        counts[manner] += 1
    return counts


def n_descriptors(pids):
    return {name: len(list(Path(f"/proc/{pid}/fd").iterdir())) for name, pid in pids.items()}


@pytest.mark.alone
def test_answers_stay_the_same_and_memory_flat(ntx, small_model):
    with Server(ntx, "-m", small_model, "--kv-size", 4096, *CPU) as server:
        pids = server.pids()
        cases = [(request, ask_whole(server, request)) for request in make_requests()]
        server.await_metrics(connections=1)
        descriptors = n_descriptors(pids)

        resident_kib = {name: [] for name in pids}
        deadline = time.monotonic() + DURATION_S
        with concurrent.futures.ThreadPoolExecutor(N_CLIENTS) as pool:
            clients = [
                pool.submit(run_client, server, i, cases, deadline) for i in range(N_CLIENTS)
            ]
            while time.monotonic() < deadline:
                time.sleep(DURATION_S / 100)
                for name, samples in resident_kib.items():
                    samples.append(process_status(pids[name], "VmRSS"))
            counts = sum((client.result() for client in clients), collections.Counter())
        server.await_metrics(choices_running=0, choices_waiting=0, connections=1)
        print(f"\n{dict(counts)}\n{server.metrics()}")
        # The connection that asked for the metrics may not be closed yet, then or now.
        assert all(n <= descriptors[name] + 1 for name, n in n_descriptors(pids).items())

    assert len(counts) == 4 and len(resident_kib) == 3
    for name, samples in resident_kib.items():
        third = len(samples) // 3
        warm, last = max(samples[: 2 * third]), statistics.median(samples[2 * third :])
        print(f"{name}, KiB resident:", *samples[9::10], samples[-1])
        assert IS_SANITIZED or last - warm < FLAT_KIB  # ASan's quarantine grows
