"""One process dies, or the model's file changes: what the others then do, and how soon."""

import itertools
import os
import resource
import signal
import string
import time

import pytest

from tests.restart.rig import CPU, FROM_STORAGE, holdings, holds_no_more, pids, start_service
from tests.serve.server import Server
from tests.support.build import IS_SANITIZED
from tests.support.programs import TIMEOUT_S, wait_until
from tests.support.tiny import TinyModel
from tests.text.vocabularies import spell

PROMPT = "the cat " * 60
ANSWER = ("-p", PROMPT, "-n", 8, "--seed", 1, "--ignore-eos", "--no-spec")
ENDLESS = (*ANSWER, "-n", -1)
KV_PAGE = 64
ERROR_WITHIN_S, READY_WITHIN_S = 2, 0.3


@pytest.fixture
def model(tmp_path):
    return TinyModel(ctx_size=32768).write(tmp_path / "model.gguf")


def kill_a_frontend_at_work(ntx):
    with ntx.start(*ENDLESS, program="ntx-frontend") as frontend:
        assert frontend.stdout.read(1)
        frontend.kill()
    assert wait_until(lambda: ntx.json("status")["gpuworker"]["sequences"] == 0)


def test_a_killed_frontend_costs_no_weights_and_no_prefix(ntx, model):
    expected = ntx.json("-m", model, *ANSWER, *CPU)
    with ntx.up(model, *CPU):
        worker = pids(ntx)["ntx-gpuworker"]
        read_bytes = ntx.json("status")["ioserver"]["read_bytes"]
        held = holdings(worker)
        kill_a_frontend_at_work(ntx)
        assert wait_until(lambda: holds_no_more(worker, held))

        answer = ntx.json(*ANSWER)
        assert answer["output_ids"] == expected["output_ids"]
        assert answer["stats"]["cached_tokens"] >= len(answer["prompt_ids"]) - KV_PAGE
        assert ntx.json("status")["ioserver"]["read_bytes"] == read_bytes


def test_other_frontends_go_on(ntx, model):
    longer = *ANSWER, "-n", 200, "-q"
    expected = ntx.ok("-m", model, *longer, *CPU, binary=True).stdout
    with ntx.up(model, *FROM_STORAGE):
        others = [ntx.start(*longer) for _ in range(3)]
        kill_a_frontend_at_work(ntx)
        assert [other.communicate(timeout=TIMEOUT_S) for other in others] == [(expected, b"")] * 3


def large_vocabulary():
    """Llama 3's 128,256 tokens, and more merges than its 280,147."""
    tokens = [spell(bytes([byte])) for byte in range(256)]
    letters = string.ascii_lowercase[:19]
    words = ("".join(word) for n in (2, 3, 4) for word in itertools.product(letters, repeat=n))
    tokens += itertools.islice(words, 128256 - len(tokens))
    merges = [f"{token[:n]} {token[n:]}" for token in tokens[256:] for n in range(1, len(token))]
    entries = {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "merges": merges}
    entries |= {"token_type": None, "scores": None}
    return {f"tokenizer.ggml.{key}": value for key, value in entries.items()}


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@pytest.mark.skipif(IS_SANITIZED, reason="the time of an instrumented build says nothing")
@pytest.mark.alone
def test_the_next_frontend_is_soon_ready_with_a_large_vocabulary(ntx, tmp_path):
    shape = {"n_layers": 1, "hidden": 64, "ffn": 64, "n_heads": 1, "n_kv_heads": 1}
    model = TinyModel(**shape, n_vocab=128256, metadata=large_vocabulary())
    with ntx.up(model.write(tmp_path / "model.gguf"), *CPU):
        kill_a_frontend_at_work(ntx)
        times = []
        for _ in range(5):
            start, start_cpu = time.monotonic(), children_cpu_s()
            ntx.ok("-p", "a", "-n", 1)
            times.append((time.monotonic() - start, children_cpu_s() - start_cpu))
    wall_s, cpu_s = map(min, zip(*times, strict=True))
    print(f"a whole command of one token: {wall_s:.3f} s, with {cpu_s:.3f} s of CPU")
    assert cpu_s < READY_WITHIN_S  # which, unlike the clock, a busy machine leaves alone


@pytest.mark.parametrize("victim", ["ntx-ioserver", "ntx-gpuworker", "ntx"])
@pytest.mark.alone
def test_idle_and_busy_clients_hear_of_a_death_in_time(ntx, model, victim):
    ntx.ok("up", "--detach", "-m", model, *CPU)
    pid = pids(ntx)[victim]
    with Server(ntx) as idle, ntx.start(*ENDLESS, "-q") as busy:
        assert busy.stdout.read(1)
        os.kill(pid, signal.SIGKILL)
        start = time.monotonic()
        (line,) = busy.communicate(timeout=TIMEOUT_S)[1].decode().splitlines()
        assert (busy.returncode, idle.wait()) == (1, 1)
        assert time.monotonic() - start < ERROR_WITHIN_S
        assert "has gone" in line
        assert "has gone" in idle.log()
    assert wait_until(lambda: not ntx.processes())
    assert list(ntx.run_dir.glob("*.sock")) == []


@pytest.mark.parametrize("victim", ["ntx-gpuworker", "ntx-frontend"])
def test_a_death_after_the_json_adds_no_second_object(ntx, model, victim):
    with ntx.start("serve", "-m", model, *CPU, "--port", 0, "--json") as server:
        assert b"base_url" in server.stdout.readline()
        os.kill(pids(ntx)[victim], signal.SIGKILL)
        assert (server.wait(TIMEOUT_S), server.stdout.read()) == (1, b"")
        assert f"{victim} was killed" in server.stderr.read().decode()


@pytest.mark.alone
def test_an_idle_worker_follows_its_ioserver_and_tells_its_frontends(ntx, model):
    with (
        start_service(ntx, "ntx-ioserver", model) as ioserver,
        start_service(ntx, "ntx-gpuworker", *CPU) as worker,
        start_service(ntx, "ntx-frontend", "serve", "--port", 0) as server,
    ):
        ioserver.kill()
        for survivor in (worker, server):
            last_line = survivor.communicate(timeout=ERROR_WITHIN_S)[1].decode().splitlines()[-1]
            assert f"ntx-ioserver (process {ioserver.pid}) has gone" in last_line
            assert survivor.returncode == 1


def test_up_tells_a_service_manager_when_the_weights_are_loaded(ntx, model):
    with start_service(ntx, "ntx", "up", "-m", model, *CPU):
        assert ntx.json("status")["gpuworker"]["loaded"]
        ntx.ok("down")


def rename_another_over(path):
    TinyModel(seed=2).write(path.with_suffix(".new")).rename(path)


def cut(path):
    os.truncate(path, 4096)


@pytest.mark.parametrize(
    ("placement", "change"),
    [(FROM_STORAGE, rename_another_over), (FROM_STORAGE, os.unlink), (CPU, cut)],
)
def test_a_change_that_spares_the_weights_changes_no_answer(ntx, model, placement, change):
    with ntx.up(model, *placement):
        expected = ntx.json(*ANSWER)["output_ids"]
        change(model)
        assert ntx.json(*ANSWER)["output_ids"] == expected


@pytest.mark.alone
def test_a_cut_that_takes_weights_is_told_to_every_client_in_time(ntx, model):
    ntx.ok("up", "--detach", "-m", model, *FROM_STORAGE)
    with Server(ntx) as idle, ntx.start(*ENDLESS, "-q") as busy:
        assert busy.stdout.read(1)
        cut(model)
        assert model.name in busy.communicate(timeout=ERROR_WITHIN_S)[1].decode()
        assert idle.process.wait(ERROR_WITHIN_S) == 1
        assert model.name in idle.log()
