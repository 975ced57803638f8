"""Every way in which a command is cut short: signals, crashes and output that cannot be written."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.cli.terminal import Terminal
from tests.support.places import BUILD
from tests.support.programs import assert_refused, wait_until

# What a person takes as "at once", stretched for a busy machine. The work cut short takes minutes.
PROMPTLY_S = 5
PROGRAMS = ("ntx", "ntx-frontend", "ntx-gpuworker", "ntx-ioserver")


@pytest.fixture
def endless(endless_model):
    return ("-m", endless_model, "-n", -1, "-c", 200000, "--backend", "cpu", "--threads", 1)


def pid_of(ntx, name):
    assert wait_until(lambda: name in ntx.processes().values(), 60)
    return next(pid for pid, found in ntx.processes().items() if found == name)


def stall_loading(ntx):
    """The frontend starts when the worker begins to load, which then takes a second or more."""
    pid_of(ntx, "ntx-frontend")
    os.kill(pid_of(ntx, "ntx-ioserver"), signal.SIGSTOP)


def test_ctrl_c_while_generating(ntx, endless):
    with Terminal(ntx, *endless, "-p", "a") as terminal:
        terminal.expect("tick tock tick")
        terminal.press_ctrl_c()
        assert terminal.finish(PROMPTLY_S) == 130
        assert ntx.processes() == {}
    assert re.search(r"generated \d+", terminal.screen()[-2])


def test_ctrl_c_in_a_long_prefill(ntx, endless, tmp_path):
    (tmp_path / "long.txt").write_text("#" * 190000)
    with Terminal(ntx, *endless, "-f", tmp_path / "long.txt", columns=70) as terminal:
        terminal.expect("/ 190002 tokens")
        terminal.press_ctrl_c()
        assert terminal.finish(PROMPTLY_S) == 130
        assert ntx.processes() == {}
    assert all(len(bar) < 70 for bar in re.findall(rb"\r([^\r]*)\x1b\[K", terminal.received))
    assert terminal.screen() == [""]


@pytest.mark.parametrize("command", [("run", "-p", "a"), ("up",), ("up", "--detach")])
def test_ctrl_c_while_loading(ntx, hollow_model, command):
    with Terminal(ntx, *command, "-m", hollow_model, "--backend", "cpu") as terminal:
        stall_loading(ntx)
        terminal.expect("loading")
        terminal.press_ctrl_c()
        assert terminal.finish(PROMPTLY_S) == 130
        assert ntx.processes() == {}
    assert terminal.screen() == [""]


def test_ctrl_c_while_waiting_for_input(ntx, tiny_model):
    with Terminal(ntx, "tokenize", "-m", tiny_model, "--json") as terminal:
        pid_of(ntx, "ntx-frontend")
        terminal.press_ctrl_c()
        assert terminal.finish(PROMPTLY_S) == 130
    assert terminal.screen()[0].endswith('{"error": "interrupted"}')


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_prints_what_it_has(ntx, endless_model, number):
    with (
        ntx.up(endless_model, "-c", 200000),
        ntx.start("-p", "a", "-n", -1, "--json") as run,
    ):
        assert wait_until(lambda: ntx.json("status")["gpuworker"]["passes"] > 3)
        run.send_signal(number)
        result = json.loads(run.communicate(timeout=PROMPTLY_S)[0])
        assert run.returncode == 128 + number
        assert wait_until(lambda: ntx.json("status")["gpuworker"]["sequences"] == 0)
    assert result["finish_reason"] == "interrupted"
    assert result["text"].startswith(" tick tock")
    assert len(result["text"]) == 5 * len(result["output_ids"])


def test_down_ends_an_attached_run(ntx, endless_model):
    with ntx.up(endless_model, "-c", 200000), ntx.start("-p", "a", "-n", -1) as run:
        run.stdout.read(5)
        ntx.ok("down")
        (line,) = run.communicate(timeout=PROMPTLY_S)[1].splitlines()
    assert run.returncode == 1
    assert line.startswith(b"ntx: ")


@pytest.mark.parametrize("name", ["ntx-frontend", "ntx-gpuworker"])
def test_a_killed_child_is_named(ntx, endless, name):
    with ntx.start(*endless, "-p", "a") as run:
        run.stdout.read(5)
        os.kill(pid_of(ntx, name), signal.SIGKILL)
        (line,) = run.communicate(timeout=PROMPTLY_S)[1].decode().splitlines()
    assert run.returncode == 1
    assert line.startswith(f"ntx: {name} was killed by signal 9 (SIGKILL)")
    assert ntx.processes() == {}


def test_an_ioserver_killed_while_loading_is_named(ntx, hollow_model):
    with ntx.start("-m", hollow_model, "-p", "a", "--backend", "cpu", "--json") as run:
        stall_loading(ntx)
        os.kill(pid_of(ntx, "ntx-ioserver"), signal.SIGKILL)
        output, errors = run.communicate(timeout=PROMPTLY_S)
    assert run.returncode == 1
    assert errors.decode() == f"ntx: {json.loads(output)['error']}\n"
    assert b"ntx-ioserver was killed" in errors


@pytest.mark.parametrize("prompt", [("-p", "a"), ()], ids=["generating", "reading its prompt"])
def test_nothing_outlives_a_killed_launcher(ntx, endless, prompt):
    with ntx.start(*endless, *prompt) as run:
        pid_of(ntx, "ntx-frontend")
        run.kill()
        assert wait_until(lambda: not ntx.processes(), PROMPTLY_S)
    assert list(ntx.run_dir.iterdir()) == []


def test_nothing_outlives_a_detach_that_is_killed_early(ntx, hollow_model):
    with ntx.start("up", "--detach", "-m", hollow_model, "--backend", "cpu") as up:
        stall_loading(ntx)
        up.kill()
        assert wait_until(lambda: not ntx.processes(), PROMPTLY_S)


@pytest.mark.parametrize(
    ("script", "words"),
    [(None, "cannot start"), ("exit 7", "status 7"), ("ulimit -c 0; kill -SEGV $$", "SIGSEGV")],
)
@pytest.mark.parametrize("name", PROGRAMS[1:])
def test_a_child_that_cannot_start(ntx, tiny_model, tmp_path, name, script, words):
    shutil.copy(BUILD / "ntx", tmp_path)
    for other in set(PROGRAMS[1:]) - {name}:
        (tmp_path / other).symlink_to(BUILD / other)
    if script:
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    result = ntx.run("-m", tiny_model, "-p", "a", "--backend", "cpu", program=tmp_path / "ntx")
    assert_refused(result, name, words, status=1)


def test_a_reader_that_leaves_ends_the_run_quietly(ntx, endless):
    with ntx.start(*endless, "-p", "a") as run:
        assert run.stdout.read(5) == b" tick"
        run.stdout.close()
        assert (run.wait(PROMPTLY_S), run.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert ntx.processes() == {}


@pytest.mark.parametrize(
    "command", ["-p a", "-p a --json", "plan --backend cpu", "tokenize", "pull", "--help"]
)
def test_a_full_disk_is_a_failure(ntx, endless_model, command):
    with open("/dev/full", "wb") as full:
        result = ntx.run(*command.split(), "-m", endless_model, "-q", stdout=full)
    assert_refused(result, "No space left", status=1)


def test_a_closed_standard_output_is_a_failure(ntx, endless):
    result = ntx.run(*endless, "-p", "a", prefix=("sh", "-c", '"$@" >&-', "sh"))
    assert_refused(result, "standard output", status=1)
