"""Prefixes outlast the worker with --cache-disk. What comes back gives the same logits as before,
and whatever is wrong with a file makes it a miss."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.kv.test_recurrent import ask, assert_same, begin_prompt  # noqa: F401
from tests.serve.server import CPU, Server
from tests.support.budgets import MIB
from tests.support.driver import ROOT, Worker, assert_same_bits
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import TinyModel
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_gemma import TinyGemma
from tests.support.tiny_inkling import TinyInkling
from tests.support.tiny_sparse import TinyDeepSeek4, TinyGlm, TinyGlmFlash

PAGE = 64
TOKENS = np.random.default_rng(18).integers(320, size=20_000).tolist()
PROMPT = TOKENS[:700]
SHAPE = {"type": "F16", "hidden": 64, "ffn": 32, "n_heads": 1, "n_kv_heads": 1, "n_vocab": 320}
KINDS = {
    "paged": partial(TinyModel, n_layers=1),
    "windowed": partial(TinyModel, architecture="gpt-oss", window=100),
    "recurrent": partial(TinyModel, architecture="qwen35"),
    "mtp": partial(TinyModel, architecture="qwen35", mtp="inside"),
    "ngram": partial(TinyModel, architecture="qwen4exp"),
    "two-shapes": partial(TinyGemma, window=100),
    "latent": TinyDeepSeek,
    "convolved": partial(TinyInkling, n_layers=2, window=100),
    "indexed": TinyGlm,
    "pooled": TinyGlmFlash,
    "compressed": partial(TinyDeepSeek4, n_layers=3, window=100, n_groups=1),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each in a folder of its own, lest it draft for another."""
    return {
        kind: make(**SHAPE, ctx_size=32768).write(tmp_path_factory.mktemp(kind) / "m.gguf")
        for kind, make in KINDS.items()
    }


@pytest.fixture
def folder(ntx):
    return ntx.cache / "prefixes"


@contextlib.contextmanager
def cached(ntx, model, *options, size="64M", backend="cpu", **how):
    options = "--backend", backend, "--cpu-share", 0, "--cache-disk", size, *options
    with ntx.up(model, *options, **how), Worker(ntx) as worker:
        yield worker


def ask_once(ntx, model, *options, prompt=PROMPT, salt=0, **how):
    """(n_cached, the last logits) from a worker of its own."""
    with cached(ntx, model, *options, **how) as worker:
        return ask(worker, prompt, n_rows=1, salt=salt)


def await_saving(worker):
    assert wait_until(lambda: not worker.stats()["is_saving"], TIMEOUT_S)


def kill_everything(ntx):
    for pid in ntx.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert wait_until(lambda: not ntx.processes(), TIMEOUT_S)


def records(folder):
    """The start of a prompt first, and its checkpoints last."""
    return sorted(folder.glob("*.prefix"), key=lambda path: -path.stat().st_mtime_ns)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("kind", ["paged", "windowed", "recurrent"])
def test_a_long_prompt_outlasts_kill_9(ntx, models, kind, backend, assert_same):  # noqa: F811
    with cached(ntx, models[kind], "-c", 20480, backend=backend) as worker:
        _, n_cached, step = begin_prompt(worker, TOKENS, n_rows=1)
        expected = step()  # and the sequence stays open
        assert n_cached == 0
        await_saving(worker)
        kill_everything(ntx)
    with cached(ntx, models[kind], "-c", 20480, backend=backend) as worker:
        n_cached, rows = ask(worker, TOKENS, n_rows=1)
        stats = worker.stats()
    assert stats["restored_tokens"] == n_cached == len(TOKENS) - stats["nodes"]
    assert n_cached >= len(TOKENS) - PAGE
    assert_same(rows, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_restored_state_has_the_bits_of_the_kept_one(ntx, models, kind, kv_type, backend):
    """Both times the same tokens are computed in the same batches, so a GPU too must agree."""
    drafts = ("--draft-model", "mtp") if kind == "mtp" else ()
    options = "-c", 1024, "--kv-type", kv_type, *drafts
    forks = (
        [10 * PAGE, 2 * PAGE] if kind in {"paged", "latent", "indexed"} else [690, 10 * PAGE, 70]
    )

    def go_on(worker):
        rows = []
        for count in forks:
            prompt = PROMPT[:count] + TOKENS[1000:1008]
            sequence, n_cached, step = begin_prompt(worker, prompt)
            assert n_cached == count
            rows.append(step())
            if drafts:
                rows.append(worker.step(sequence, [(5, ROOT)], commit=7, rows=[0], mtp=True))
        return np.concatenate(rows)

    with cached(ntx, models[kind], *options, backend=backend) as worker:
        ask(worker, PROMPT[:690], marks=[70, 10 * PAGE])
        worker.unload()
    with cached(ntx, models[kind], *options, backend=backend) as worker:
        restored = go_on(worker)
    with cached(ntx, models[kind], *options, size=0, backend=backend) as worker:
        ask(worker, PROMPT[:690], marks=[70, 10 * PAGE])
        assert_same_bits(restored, go_on(worker))


def test_a_stuck_disk_delays_no_answer_for_long(ntx, models, folder):
    with cached(ntx, models["paged"]) as worker:
        with (folder / "ntx-prefixes.ledger").open("r+") as ledger:
            fcntl.lockf(ledger, fcntl.LOCK_EX)  # every write waits for it
            _, expected = ask(worker, TOKENS[:2000], n_rows=1)
            assert_same_bits(ask(worker, TOKENS[:2000], n_rows=1)[1], expected)
            assert worker.stats()["is_saving"]
            assert not records(folder)
        await_saving(worker)
        assert len(records(folder)) == 2000 // PAGE


def test_nothing_is_written_unasked(ntx, models):
    with ntx.up(models["paged"], *CPU), Worker(ntx) as worker:
        ask(worker, PROMPT)
    assert not [*ntx.cache.rglob("*prefix*"), *ntx.home.rglob("*prefix*")]


def test_files_are_private_and_others_are_left_alone(ntx, models, tmp_path):
    folder = tmp_path / "my prefixes" / "ntx"
    ask_once(ntx, models["recurrent"], "--cache-dir", "my prefixes/ntx/", cwd=tmp_path, umask=0)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert len(records(folder)) == len(PROMPT) // PAGE + 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}

    notes = folder / "notes.prefix"
    notes.write_bytes(bytes(2 * MIB))
    os.utime(notes, (0, 0))
    ask_once(ntx, models["paged"], "--cache-dir", folder, size="1M", prompt=TOKENS[:4096])
    assert notes.stat().st_size == 2 * MIB


def test_another_salt_setting_or_model_misses(ntx, tmp_path):
    model = TinyModel(**SHAPE, n_layers=8).write(tmp_path / "model.gguf")
    assert ask_once(ntx, model)[0] == 0
    assert ask_once(ntx, model, "-c", 1000, "--threads", 1, "--vram", "1G")[0] == 10 * PAGE
    draft = TinyModel(**SHAPE, n_layers=1).write(tmp_path / "small.gguf")
    assert ask_once(ntx, model)[0] == ask_once(ntx, model, "-md", draft)[0] == 10 * PAGE
    assert ask_once(ntx, model, salt=1)[0] == 0
    assert ask_once(ntx, model, "--kv-type", "q8_0")[0] == 0
    assert ask_once(ntx, model, "--skip-threshold", 0.01)[0] == 0

    with model.open("r+b") as file:  # one weight, which no sample need have
        file.seek(-5000, os.SEEK_END)
        file.write(b"\1")
    assert ask_once(ntx, model)[0] == 0


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def raise_the_version(path, _):
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\2" + data[5:])


def make_a_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGES = [
    flip_a_bit,
    raise_the_version,
    make_a_pipe,
    lambda path, _: os.truncate(path, path.stat().st_size - 1),
    lambda path, _: os.truncate(path, 0),
    lambda path, _: path.unlink(),
    lambda path, _: path.chmod(0o666),
    lambda path, other: shutil.copyfile(other, path),
]


def test_a_damaged_page_is_a_miss_and_is_written_again(ntx, models, folder):
    with cached(ntx, models["paged"]) as worker:
        _, expected = ask(worker, PROMPT)
        for index, damage in enumerate(DAMAGES, 1):
            worker.unload()
            pages = records(folder)
            assert len(pages) == len(PROMPT) // PAGE
            damage(pages[index], pages[0])
            n_cached, rows = ask(worker, PROMPT)
            assert n_cached == index * PAGE
            assert_same_bits(rows, expected)


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
@pytest.mark.parametrize(("place", "n_left"), [(-2, 100), (5, 100), (0, 0)])
def test_damage_leads_back_to_an_earlier_checkpoint(ntx, models, folder, kind, place, n_left):
    with cached(ntx, models[kind]) as worker:
        _, expected = ask(worker, PROMPT, marks=[100, 600])
        worker.unload()
        assert len(records(folder)) == len(PROMPT) // PAGE + 3  # checkpoints at 700, 600 and 100
        flip_a_bit(records(folder)[place], None)
        n_cached, rows = ask(worker, PROMPT)
        assert n_cached == n_left
        assert_same_bits(rows, expected)


def test_the_least_recently_used_leave_and_a_long_prompt_keeps_its_start(ntx, models, folder):
    prompts = [TOKENS[start:][: 20 * PAGE + 8] for start in range(3)]  # 0.4 MiB each
    with cached(ntx, models["paged"], size="1M") as worker:
        for prompt in prompts[0], prompts[1], prompts[0], prompts[2]:
            ask(worker, prompt)
            worker.unload()
            assert size_of(folder) <= MIB
        counts = [worker.open(prompt) for prompt in prompts]
        assert counts[0][1] == counts[2][1] == 20 * PAGE > counts[1][1]
        for sequence, _ in counts:
            worker.close(sequence)

        ask(worker, TOKENS[5:6000])
        worker.unload()
        assert size_of(folder) <= MIB
        assert worker.open(TOKENS[5:6000])[1] >= 45 * PAGE


def test_a_lower_limit_holds_from_the_start(ntx, models, folder):
    ask_once(ntx, models["paged"], prompt=TOKENS[:6000])
    assert size_of(folder) > MIB
    with cached(ntx, models["paged"], size="1M"):
        assert MIB / 2 < size_of(folder) <= MIB


def test_a_failing_write_loses_only_the_cache(ntx, models, folder):
    with cached(ntx, models["recurrent"]) as worker:
        worker.placement()
        limit = 100_000  # above a page, and below a checkpoint
        resource.prlimit(worker.stats()["worker_pid"], resource.RLIMIT_FSIZE, (limit, limit))
        _, expected = ask(worker, PROMPT, n_rows=1)
        await_saving(worker)
        assert ask(worker, PROMPT, n_rows=1)[0] == len(PROMPT) - 1
    assert len(records(folder)) == len(PROMPT) // PAGE
    assert not list(folder.glob("*.partial"))
    n_cached, rows = ask_once(ntx, models["recurrent"])
    assert n_cached == 0
    assert_same_bits(rows, expected)


@pytest.mark.parametrize("n_filled", [0, 150_000, 200_000])
def test_a_full_disk_loses_only_the_cache(ntx, models, tmp_path, n_filled):
    script = 'mount -t tmpfs -o size=200000 none "$0" && head -c "$1" /dev/zero >"$0/other"'
    own_disk = "unshare", "-rm", "sh", "-c", f'{script} && shift && exec "$@"', tmp_path, n_filled
    if not shutil.which("unshare") or ntx.run("--version", prefix=own_disk).returncode:
        pytest.skip("cannot mount a small file system")
    words = "run", "-m", models["paged"], *CPU, "--temp", 0, "-n", 8, "-p", "x " * 1000
    result = ntx.ok(*words, "--cache-disk", "1G", "--cache-dir", tmp_path, prefix=own_disk)
    assert result.stderr.count("some prefixes are not saved") == 1
    assert result.stdout == ntx.ok(*words).stdout


def test_a_kill_in_mid_write_loses_only_the_cache(ntx, models, folder):
    prompt = TOKENS[:3000]
    _, expected = ask_once(ntx, models["recurrent"], prompt=prompt, size=0)
    with cached(ntx, models["recurrent"]) as worker:
        begin_prompt(worker, prompt, marks=[100])
        assert wait_until(lambda: any(folder.glob("*.prefix")), TIMEOUT_S)
        kill_everything(ntx)
    (folder / "ntx-prefixes.partial").write_bytes(b"ntxp")  # in case the kill missed the moment
    assert_same_bits(ask_once(ntx, models["recurrent"], prompt=prompt)[1], expected)
    assert not list(folder.glob("*.partial"))
    assert ask_once(ntx, models["recurrent"], prompt=prompt)[0] == len(prompt) - 1


def test_prompts_that_come_together_are_restored_once(ntx, models):
    _, expected = ask_once(ntx, models["recurrent"])
    with cached(ntx, models["recurrent"]) as worker:
        steps = [begin_prompt(worker, PROMPT, n_rows=1)[2] for _ in range(3)]
        for step in steps:
            assert_same_bits(step(), expected)
        assert worker.stats()["restored_tokens"] == len(PROMPT) - 1


@pytest.mark.parametrize("kind", ["paged", "windowed", "recurrent"])
def test_restoring_competes_for_a_small_cache(ntx, models, kind):
    prompts = [TOKENS[: 100 * (i % 2)] + TOKENS[1000 + i :][: 200 + 30 * i] for i in range(8)]

    def answer(prompt):
        return server.complete(prompt, max_tokens=40, temperature=0, logprobs=1)["choices"]

    options = *CPU, "-c", 640, "--cache-ram", 0, "--cache-disk", "256M"
    with ntx.up(models[kind], *options), Server(ntx) as server:
        expected = [answer(prompt) for prompt in prompts]
    with ntx.up(models[kind], *options), Server(ntx) as server, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, prompts * 3)) == expected * 3
        assert ntx.json("status", "--interval", 0.01)["gpuworker"]["restored_tokens"] > 0


def test_over_http_only_what_may_be_reused_is_saved(ntx, models, folder):
    def n_cached(server, **fields):
        answer = server.complete(PROMPT, max_tokens=1, **fields)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    options = "--cache-disk", "64M", *CPU
    with ntx.up(models["paged"], *options), Server(ntx) as server:
        n_cached(server, cache_prompt=False)
    assert not records(folder)
    with ntx.up(models["paged"], *options), Server(ntx) as server:
        n_cached(server, cache_salt="mine")
    with ntx.up(models["paged"], *options), Server(ntx) as server:
        assert n_cached(server) == 0
        assert n_cached(server, cache_salt="mine") == 10 * PAGE


@pytest.mark.parametrize("kind", ["paged", "recurrent"])
def test_a_memfd_keeps_prefixes_from_one_worker_to_the_next(ntx, models, kind):
    @contextlib.contextmanager
    def started(size):
        options = *CPU, "--keep-fd", memory.fileno(), "--keep-size", size
        with ntx.start(*options, program="ntx-gpuworker", pass_fds=[memory.fileno()]) as process:
            assert wait_until(lambda: ntx.run("status", "--interval", 0.01).returncode == 0, 60)
            try:
                with Worker(ntx) as worker:
                    yield worker
            finally:
                process.terminate()
        assert process.returncode == 0

    def held_bytes():
        return os.fstat(memory.fileno()).st_blocks * 512

    with (
        open(os.memfd_create("prefixes")) as memory,
        ntx.start(models[kind], program="ntx-ioserver") as ioserver,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(ioserver.terminate)
        assert wait_until((ntx.run_dir / "ioserver.sock").exists, TIMEOUT_S)
        with started("64M") as worker:
            ask(worker, TOKENS[1:3000])
            _, expected = ask(worker, PROMPT, n_rows=1)
            assert held_bytes() <= resource.getpagesize()
        first_bytes = held_bytes()
        with started(first_bytes * 7 // 8) as worker:
            assert 0 < held_bytes() <= first_bytes * 7 // 8
            n_cached, rows = ask(worker, PROMPT, n_rows=1)
            assert n_cached >= 10 * PAGE
            assert_same_bits(rows, expected)
    assert not list(ntx.cache.rglob("*prefix*"))


def test_bad_options_are_refused(ntx, models, tmp_path):
    def run(*options):
        return ntx.run("run", "-m", models["paged"], *CPU, "-p", "x", "-n", 1, *options)

    (tmp_path / "file").touch()
    assert_refused(run("--cache-dir", tmp_path), "--cache-dir needs a size")
    assert_refused(run("--cache-disk", 20), "holds no prefix")
    assert_refused(run("--cache-disk", "1G", "--cache-dir", ""), "--cache-dir")
    assert_refused(run("--cache-disk", "1G", "--cache-dir", tmp_path / "file"), "Not a directory")
