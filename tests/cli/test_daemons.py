"""`ntx up`, `down`, `status`, `plan` and `replan`, and commands that attach."""

import json
import os
import signal
import socket

import pytest

from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import TinyModel

CPU = ("--backend", "cpu")


def pids(ntx):
    status = ntx.json("status")
    return status["ioserver"]["pid"], status["gpuworker"]["pid"]


def test_up_status_down(ntx, tiny_model):
    # This returns only once every holder has closed the pipes.
    plan = ntx.json("up", "--detach", "-m", tiny_model, "-c", 128, *CPU)
    status = ntx.json("status")
    names = ntx.processes()
    assert status["plan"] == plan
    assert plan["ctx_size"] == 128
    for daemon in ("ioserver", "gpuworker"):
        assert names[status[daemon]["pid"]] == f"ntx-{daemon}"
        assert status[daemon]["uid"] == os.getuid()
    assert status["gpuworker"]["loaded"]
    assert status["ioserver"]["read_bytes"] >= sum(plan["weight_bytes"].values())
    assert f"pid {status['gpuworker']['pid']}" in ntx.ok("status").stdout

    ntx.ok("-p", "a", "-n", 5, "--ignore-eos")
    assert ntx.json("status")["gpuworker"]["passes"] == status["gpuworker"]["passes"] + 5

    assert ntx.json("down") == {"stopped": True}
    assert not any(os.path.exists(f"/proc/{status[d]['pid']}") for d in ("ioserver", "gpuworker"))
    assert list(ntx.run_dir.iterdir()) == []


def test_with_nothing_up(ntx, tmp_path):
    assert ntx.json("down") == {"stopped": False}
    assert ntx.json("down", "--run-dir", tmp_path / "absent") == {"stopped": False}
    assert not (tmp_path / "absent").exists()
    assert_refused(ntx.run("status"), "no daemons", ntx.run_dir, status=1)
    assert_refused(ntx.run("replan", "--ram", 0), "no daemons", status=1)


def test_up_in_the_foreground_lasts_until_down(ntx, tiny_model):
    with ntx.start("up", "-m", tiny_model, *CPU) as up:
        assert b"is up" in up.stderr.readline()
        ntx.ok("-p", "a", "-n", 1)
        ntx.ok("down")
        assert (up.wait(TIMEOUT_S), up.stderr.read()) == (0, b"")


def test_detach_lets_go_of_every_inherited_pipe(ntx, tiny_model):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with ntx.up(tiny_model, pass_fds=[writer]):
        os.close(writer)
        assert os.read(reader, 1) == b""
    os.close(reader)


def test_detach_passes_on_the_daemons_notes(ntx, tiny_model):
    notes = ntx.ok("up", "--detach", "-m", tiny_model, "-c", 5000).stderr
    ntx.ok("down")
    assert "4096" in notes  # the length that the model was trained for


@pytest.mark.parametrize("detach", [(), ("--detach",)])
def test_a_failed_up_leaves_nothing(ntx, tiny_model, detach):
    assert_refused(ntx.run("up", *detach, "-m", tiny_model, "--vram", "1K", *CPU), "--vram")
    assert ntx.processes() == {}
    assert list(ntx.run_dir.iterdir()) == []


def test_a_second_up_is_refused(ntx, tiny_model):
    with ntx.up(tiny_model):
        before = pids(ntx)
        assert_refused(ntx.run("up", "--detach", "-m", tiny_model), "already up", "ntx down")
        assert pids(ntx) == before


def test_of_simultaneous_ups_one_wins(ntx, tiny_model):
    ups = [ntx.start("up", "--detach", "-m", tiny_model) for _ in range(4)]
    for up in ups:
        up.communicate()
    assert sorted(up.returncode for up in ups) == [0, 1, 1, 1]
    ntx.ok("-p", "a", "-n", 1)
    ntx.ok("down")


def test_stale_sockets_block_nothing(ntx, tiny_model):
    for name in ("ioserver.sock", "gpuworker.sock"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
            stale.bind(str(ntx.run_dir / name))
    assert_refused(ntx.run("status"), "no daemons")
    assert ntx.json("down") == {"stopped": False}
    ntx.ok("-m", tiny_model, "-p", "a", "-n", 1)
    with ntx.up(tiny_model):
        ntx.ok("status")


def test_a_run_dir_longer_than_a_sockets_address(ntx, tiny_model, tmp_path):
    run_dir = ("--run-dir", tmp_path / ("d" * 120))
    ntx.ok("up", "--detach", "-m", tiny_model, *run_dir)
    ntx.ok("-p", "a", "-n", 1, *run_dir)
    assert ntx.json("down", *run_dir) == {"stopped": True}


def test_up_refuses_a_model_that_no_command_could_use(ntx, tmp_path):
    model = TinyModel(metadata={"tokenizer.ggml.model": "rwkv"}).write(tmp_path / "m.gguf")
    assert_refused(ntx.run("up", "--detach", "-m", model, *CPU), "rwkv", status=1)
    assert ntx.processes() == {}


def test_down_ends_a_worker_that_hangs(ntx, tiny_model):
    with ntx.up(tiny_model):
        os.kill(pids(ntx)[1], signal.SIGSTOP)
        assert ntx.json("down") == {"stopped": True}


@pytest.mark.parametrize("victim", [0, 1])
def test_the_supervisor_logs_a_crash_and_clears_up(ntx, tiny_model, victim):
    ntx.ok("up", "--detach", "-m", tiny_model, *CPU)
    os.kill(pids(ntx)[victim], signal.SIGKILL)
    assert wait_until(lambda: not ntx.processes())
    name = ("ntx-ioserver", "ntx-gpuworker")[victim]
    assert f"{name} was killed by signal 9" in (ntx.run_dir / "ntx.log").read_text()
    with ntx.up(tiny_model):
        ntx.ok("status")


def test_which_commands_attach(ntx, tiny_model, tmp_path):
    def adds_passes(*options, **keywords):
        before = ntx.json("status")["gpuworker"]["passes"]
        ntx.ok("-p", "a", "-n", 1, *options, **keywords)
        return ntx.json("status")["gpuworker"]["passes"] > before

    (tmp_path / "link").symlink_to(tiny_model)
    other = TinyModel(seed=2).write(tmp_path / "other.gguf")
    with ntx.up(tiny_model):
        assert adds_passes()
        assert adds_passes("-m", tmp_path / "link")
        assert adds_passes(program="ntx-frontend")
        assert not adds_passes("-m", other, "--threads", 1)
        assert not adds_passes("-m", tiny_model, "--run-dir", tmp_path)
        assert_refused(ntx.run("-m", other, "-p", "a", program="ntx-frontend"), other, status=1)
        for options in (("--vram", "1G"), ("-m", tiny_model, "-c", 64), ("--io", "mmap")):
            assert_refused(ntx.run("-p", "a", *options), options[-2], "ntx down", status=2)


def test_an_attached_run_is_told_that_layers_are_skipped(ntx, tmp_path):
    model = TinyModel(n_layers=8).write(tmp_path / "m.gguf")
    with ntx.up(model, *CPU, "--skip-threshold", 0.01):
        assert "of 8 layers, so the output differs" in ntx.ok("-p", "a", "-n", 1).stderr
    with ntx.up(model, *CPU):
        assert "layers" not in ntx.ok("-p", "a", "-n", 1).stderr


def test_an_attached_run_reuses_its_prefix(ntx, tiny_model):
    def run(prompt):
        return ntx.json("-p", prompt, "-n", 8, "--seed", 1, "--repeat-penalty", 1.5)

    with ntx.up(tiny_model, "-c", 512, *CPU):
        first, second = run("the cat " * 40), run("the cat " * 40)
        assert first["stats"]["cached_tokens"] == 0
        assert second["stats"]["cached_tokens"] >= len(first["prompt_ids"]) - 64  # a KV page
        assert second["output_ids"] == first["output_ids"]
        assert_refused(ntx.run("-p", "#" * 600), 602, 512, "ntx up", status=1)


def test_plan_reads_no_weights(ntx, hollow_model):
    plan = ntx.json("plan", "-m", hollow_model, "--vram", "0.75g", "--ram", "512MiB", *CPU)
    assert all(plan["weight_bytes"][tier] > 0 for tier in ("vram", "ram", "storage"))
    assert sum(plan["weight_bytes"].values()) == pytest.approx(hollow_model.stat().st_size, 0.01)
    assert plan["vram_total_bytes"] <= 768 << 20
    assert plan["ram_total_bytes"] <= 512 << 20
    assert plan["expected_decode_tok_s"] > 0
    assert "on storage" in ntx.ok("plan", "-m", hollow_model).stdout


def test_replan_moves_weights_and_changes_no_answer(ntx, tmp_path):
    def answer():
        return ntx.json("-p", "the", "-n", 4, "--seed", 1, "--logprobs", 3)["logprobs"]

    model = TinyModel(n_layers=24, type="F32").write(tmp_path / "m.gguf")
    with ntx.up(model, "--vram", "256M", "-c", 64, *CPU):
        expected = answer()
        assert ntx.json("plan")["weight_bytes"]["storage"] == 0
        plan = ntx.json("replan", "--vram", "40M", "--ram", 0)
        assert plan["weight_bytes"]["storage"] > 0
        assert plan["vram_total_bytes"] <= 40 << 20
        assert answer() == expected
        assert_refused(ntx.run("replan", "--vram", "1K"), "--vram", status=1)
        assert json.loads(ntx.ok("plan", "--json").stdout) == plan
