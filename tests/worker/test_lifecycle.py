"""A worker that unloads, has work in the background, loses its model, or is started by hand."""

import contextlib
import ctypes
import errno
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.budgets import squeeze
from tests.support.driver import Worker, WorkerError, assert_same_bits, chain, serving
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import TinyModel

CTX = 256  # four pages of the KV cache
TOKENS = np.random.default_rng(11).integers(TinyModel.n_vocab, size=CTX).tolist()
PROMPT = TOKENS[:20]
FROM_STORAGE = "--backend", "cpu", "--ram", 0, "--kv-size", CTX


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """About 60 MB, which stands out from all else that the daemons hold."""
    shape = TinyModel(n_layers=8, hidden=512, ffn=2048, n_heads=8, type="F16")
    return shape.write(tmp_path_factory.mktemp("lifecycle") / "large.gguf")


@pytest.fixture
def own_model(tmp_path):
    """A file that the test may damage."""
    return TinyModel(n_layers=8).write(tmp_path / "own.gguf")


@pytest.fixture
def worker(ntx, tiny_model):
    """It reads for every pass, so that `storage_stalled` can hold one up."""
    with serving(ntx, tiny_model, *FROM_STORAGE) as worker:
        yield worker


def refusal(call, *args, **options):
    with pytest.raises(WorkerError) as failure:
        call(*args, **options)
    return failure.value


def logits_after(worker, tokens):
    sequence = worker.sequence()
    logits = sequence.feed(tokens, n_rows=1)
    sequence.close()
    return logits


def begin_prompt(worker, tokens, *, sequence):
    return worker.begin(sequence, chain(tokens), rows=[len(tokens) - 1], n_keep=1)


@contextlib.contextmanager
def storage_stalled(worker):
    """No pass can end in the block. After an answer to `stats` the worker has all earlier steps."""
    pid = worker.stats()["ioserver_pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert wait_until(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def held_bytes(pid):
    """Private and shared memory in use, and shared memory that is held without being mapped."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    regions = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "ntx" in os.readlink(fd)]
    regions = [fd for fd in regions if os.readlink(fd).endswith("(deleted)")]
    return sum(map(int, sizes)) * 1024 + sum(fd.stat().st_blocks * 512 for fd in regions)


def test_unloading_is_refused_while_a_sequence_is_open(ntx, worker):
    expected = logits_after(worker, [*PROMPT, 9])
    sequence = worker.sequence()
    sequence.feed(PROMPT, n_rows=0)
    with Worker(ntx) as other:
        assert refusal(other.unload).code == errno.EBUSY
        assert_same_bits(sequence.feed([9]), expected)
        sequence.close()
        other.unload()
    assert not worker.stats()["is_loaded"]


@pytest.mark.parametrize("pool", [(), ("--vram", "30M")], ids=["resident", "streamed from RAM"])
def test_unloading_gives_the_memory_back(ntx, large_model, pool):
    with serving(ntx, large_model, "--backend", "cpu", "-c", CTX, *pool) as worker:
        logits_after(worker, PROMPT)
        daemons = [worker.stats()[key] for key in ("worker_pid", "ioserver_pid")]
        loaded = [held_bytes(pid) for pid in daemons]
        worker.unload()
        freed = [size - held_bytes(pid) for size, pid in zip(loaded, daemons, strict=True)]
        tiers = worker.describe()["weight_bytes"]
    # The tenth is for what the daemons allocate meanwhile, a sanitizer's records above all.
    assert freed[0] > 0.9 * (tiers["vram"] + tiers["ram"])
    if pool:
        assert freed[1] > 0.9 * tiers["ram"]


def test_a_reload_gives_the_same_logits_and_an_empty_cache(ntx, tiny_model, backend):
    with serving(ntx, tiny_model, "--backend", backend) as worker:
        before = logits_after(worker, PROMPT)
        worker.unload()
        worker.unload()
        assert worker.open(PROMPT)[1] == 0
        assert worker.stats()["is_loaded"]
        assert_same_bits(logits_after(worker, PROMPT), before)


def test_a_reload_keeps_the_latest_plan(ntx, large_model):
    with serving(ntx, large_model, "--backend", "cpu", "-c", CTX) as worker:
        before, plan = logits_after(worker, PROMPT), worker.replan(vram=30 << 20, ram=20 << 20)
        assert all(plan["weight_bytes"].values())
        worker.unload()
        assert_same_bits(logits_after(worker, PROMPT), before)
        assert worker.replan() == plan


def test_a_reload_from_a_file_that_was_replaced_in_place_is_refused(ntx, own_model):
    with serving(ntx, own_model, "--backend", "cpu") as worker:
        worker.unload()
        TinyModel(n_layers=8, seed=2).write(own_model)
        assert own_model.name in str(refusal(worker.open))
        assert not worker.stats()["is_loaded"]


def test_the_foreground_evicts_the_youngest_in_the_background(worker):
    expected = logits_after(worker, TOKENS[:101])
    older, younger = (worker.sequence(background=True) for _ in range(2))
    for sequence in (older, younger):
        sequence.feed(TOKENS[:100], n_rows=0)

    assert_same_bits(logits_after(worker, TOKENS[:101]), expected)
    for _ in range(2):  # although there is room again
        assert refusal(younger.feed, [9]).code == errno.ESTALE
    assert_same_bits(older.feed(TOKENS[100:101]), expected)
    younger.close()
    assert_same_bits(worker.sequence(background=True).feed(TOKENS[:101], n_rows=1), expected)


@pytest.mark.parametrize("holder_is_background", [False, True])
def test_the_background_waits_for_those_before_it(worker, holder_is_background):
    expected = logits_after(worker, TOKENS[:201]), logits_after(worker, PROMPT)
    holder, late = (worker.sequence(background=kind) for kind in (holder_is_background, True))
    holder.feed(TOKENS[:200], n_rows=0)
    late.begin(PROMPT, n_rows=1)
    assert_same_bits(holder.feed(TOKENS[200:201]), expected[0])
    holder.close()
    assert_same_bits(late.finish(), expected[1])


def test_a_step_that_is_waiting_is_evicted_too(worker):
    expected = logits_after(worker, TOKENS[:150])
    first, waiting, last = (worker.open(background=kind)[0] for kind in (False, True, False))
    with storage_stalled(worker):
        begin_prompt(worker, PROMPT, sequence=first)
        evicted = begin_prompt(worker, TOKENS[:150], sequence=waiting)
        evicting = begin_prompt(worker, TOKENS[:150], sequence=last)
        worker.stats()
    assert refusal(evicted).code == errno.ESTALE
    assert_same_bits(evicting(), expected)


@pytest.mark.parametrize(("background", "n_passes"), [(False, 2), (True, 3)])
def test_the_background_sits_out_the_passes_of_the_foreground(
    ntx, tiny_model, background, n_passes
):
    """The long prompt takes two passes of 512 tokens, which have room for the short one."""
    sizes = "--kv-size", 1024, "--pass-tokens", 512
    with serving(ntx, tiny_model, *FROM_STORAGE, *sizes) as worker:
        expected = logits_after(worker, PROMPT)
        long, short = worker.open()[0], worker.open(background=background)[0]
        before = worker.stats()["passes"]
        with storage_stalled(worker):
            finish_long = begin_prompt(worker, TOKENS * 3, sequence=long)
            finish_short = begin_prompt(worker, PROMPT, sequence=short)
            worker.stats()
        assert_same_bits(finish_short(), expected)
        finish_long()
        assert worker.stats()["passes"] - before == n_passes


def cut(model, _ioserver):
    os.truncate(model, model.stat().st_size // 2)
    return model.name


def overwrite(model, _ioserver):
    with model.open("r+b") as file:
        file.seek(model.stat().st_size // 2)
        file.write(bytes(4096))
    return model.name


def kill(_model, ioserver):
    os.kill(ioserver, signal.SIGKILL)
    return "ntx-ioserver"


@pytest.mark.parametrize(
    ("harm", "method"),
    [(cut, "auto"), (cut, "mmap"), (overwrite, "auto"), (overwrite, "mmap"), (kill, "auto")],
)
def test_a_run_that_loses_its_weights_names_the_cause(ntx, own_model, harm, method):
    words = "-m", own_model, "-p", "the", "-n", 4000, "--ignore-eos", "-q", "--io", method
    with ntx.start(*words, "--backend", "cpu", "--ram", 0) as run:
        assert run.stdout.read(1)
        (ioserver,) = (pid for pid, name in ntx.processes().items() if name == "ntx-ioserver")
        cause = harm(own_model, ioserver)
        (line,) = run.communicate(timeout=TIMEOUT_S)[1].decode().splitlines()
    assert run.returncode == 1
    assert cause in line


@contextlib.contextmanager
def started_by_hand(ntx, name, *words):
    with ntx.start(*words, program=f"ntx-{name}") as daemon:
        try:
            assert wait_until((ntx.run_dir / f"{name}.sock").exists, TIMEOUT_S)
            yield daemon
        finally:
            daemon.kill()


@pytest.fixture
def daemons(ntx, own_model):
    with (
        started_by_hand(ntx, "ioserver", own_model) as ioserver,
        started_by_hand(ntx, "gpuworker", *FROM_STORAGE) as gpuworker,
    ):
        yield ioserver, gpuworker


def test_daemons_started_by_hand_serve_commands(ntx, own_model, daemons):
    ioserver, gpuworker = daemons
    words = "-p", "the", "-n", 4, "-t", 0, "--logprobs", 3
    attached, status = ntx.json(*words), ntx.json("status")
    assert (status["ioserver"]["pid"], status["gpuworker"]["pid"]) == (ioserver.pid, gpuworker.pid)
    assert status["gpuworker"]["passes"] > 0

    for daemon in (gpuworker, ioserver):
        daemon.terminate()
        assert daemon.wait(TIMEOUT_S) == 0
    assert not list(ntx.run_dir.glob("*.sock"))
    assert ntx.json("-m", own_model, "--backend", "cpu", *words)["logprobs"] == attached["logprobs"]


def test_a_worker_is_stopped_in_the_middle_of_a_pass(ntx, daemons):
    _, gpuworker = daemons
    with Worker(ntx) as worker:
        sequence, _ = worker.open()
        with storage_stalled(worker):
            finish = begin_prompt(worker, PROMPT, sequence=sequence)
            worker.stats()
            gpuworker.terminate()
            assert wait_until(lambda: not (ntx.run_dir / "gpuworker.sock").exists())
        assert refusal(finish).code == errno.EPIPE
    assert gpuworker.wait(TIMEOUT_S) == 0


@pytest.mark.parametrize("harm", [cut, kill])
def test_a_worker_started_by_hand_exits_with_the_cause(ntx, own_model, daemons, harm):
    ioserver, gpuworker = daemons
    with Worker(ntx) as worker:
        sequence = worker.sequence()
        sequence.feed(PROMPT)
        cause = harm(own_model, ioserver.pid)
        assert cause in str(refusal(sequence.decode, PROMPT))
    assert gpuworker.wait(TIMEOUT_S) == 1
    assert cause in gpuworker.stderr.read().decode().splitlines()[-1]


def test_a_worker_without_an_ioserver_says_so(ntx):
    assert_refused(ntx.run(program="ntx-gpuworker"), "ioserver", status=1)


def test_a_model_overwritten_since_up_is_not_taken_for_the_loaded_one(ntx, tmp_path):
    path = TinyModel().write(tmp_path / "model.gguf")
    with ntx.up(path, "--backend", "cpu"):
        TinyModel(seed=2).write(path)
        assert_refused(ntx.run("-m", path, "-p", "a"), "has changed", "ntx down", status=1)


def test_daemons_that_broke_make_way_for_new_ones(ntx, tmp_path):
    path = TinyModel().write(tmp_path / "model.gguf")
    with ntx.up(path, "--backend", "cpu", "--ram", 0):
        TinyModel(seed=2).write(path)
        cause = assert_refused(ntx.run("-p", "a"), "model.gguf", status=1)
        assert wait_until(lambda: not ntx.processes())
        assert cause in (ntx.run_dir / "ntx.log").read_text()
        ntx.ok("up", "--detach", "-m", path, "--backend", "cpu")


def test_an_unloaded_worker_replans_without_loading(ntx, tiny_model):
    with serving(ntx, tiny_model, "--backend", "cpu") as worker:
        before = worker.sequence()
        logits = before.feed([1, 300])
        before.close()
        worker.unload()
        assert worker.replan(ram=0)["weight_bytes"]["storage"] > 0
        assert not worker.stats()["is_loaded"]
        assert_same_bits(worker.sequence().feed([1, 300]), logits)


def cpu_time_s(pid):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def test_idle_daemons_use_no_cpu(ntx, tmp_path, backend):
    """After passes in which every thread that can poll has done so."""
    shape = {"hidden": 256, "ffn": 256, "n_layers": 8, "n_experts": 16}
    path = TinyModel(architecture="qwen4exp", **shape).write(tmp_path / "model.gguf")
    options = "--backend", backend, "-c", CTX, "--cpu-share", 0.5, "--reads", "device"
    with serving(ntx, path, *options, "--vram", "2G", "--ram", "2G") as worker:
        plan = worker.describe()
        worker.replan(vram=plan["vram_total_bytes"] - plan["expert_bytes"] // 2)
        worker.replan(ram=squeeze(worker, "ram") + plan["expert_bytes"] // 4)
        worker.sequence().decode(PROMPT)
        stats = worker.stats()
        assert stats["cpu_choices"] > 0 < stats["choices"]["storage"]

        def is_quiet():
            before_s = sum(map(cpu_time_s, ntx.processes()))
            time.sleep(0.5)
            return sum(map(cpu_time_s, ntx.processes())) - before_s < 0.001

        assert wait_until(is_quiet, 5)
