import contextlib
import json
import os
from pathlib import Path

import pytest

from tests.cli.terminal import Terminal
from tests.support.programs import TIMEOUT_S, assert_refused, stopped, wait_until

QUICKLY = "--interval", 0.05


@contextlib.contextmanager
def generating(ntx):
    """Yields the frontend's pid."""
    with ntx.start("bench", "-p", 0, "-n", 1000, "-r", 1000000, "--no-spec") as bench:
        try:
            assert wait_until(lambda: ntx.json("status", *QUICKLY)["passes_s"] > 0, 60)
            yield next(pid for pid, name in ntx.processes().items() if name == "ntx-frontend")
        finally:
            bench.terminate()


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.alone
def test_a_resident_model_computes_and_every_process_is_shown(ntx, tiny_model):
    with ntx.up(tiny_model, "--backend", "cpu", "--threads", 1):
        idle = ntx.json("status", *QUICKLY)
        assert (idle["bottleneck"], idle["frontends"]) == ("idle", [])
        assert (idle["device"]["idle"], idle["gpuworker"]["busy"]) == (1, 0)

        worker = idle["gpuworker"]["pid"]
        resident = int(Path(f"/proc/{worker}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )
        assert idle["gpuworker"]["resident_bytes"] == pytest.approx(resident, rel=0.2)

        with generating(ntx) as frontend:
            before_s = cpu_s(worker)
            status = ntx.json("status", "--interval", 0.5)
            most_s = cpu_s(worker) - before_s
            text = ntx.ok("status", *QUICKLY).stdout
        assert wait_until(lambda: not ntx.json("status", *QUICKLY)["frontends"])

    assert [(each["pid"], each["uid"]) for each in status["frontends"]] == [(frontend, os.getuid())]
    assert all(value is not None for value in status["frontends"][0].values())
    assert 0 < status["gpuworker"]["cpu_cores"] * status["interval_s"] <= most_s + 1e-6
    assert 0 < status["device"]["computing"] == pytest.approx(1 - status["device"]["idle"])
    assert status["gpuworker"]["busy"] > 0 == status["ioserver"]["busy"]
    assert status["storage_gb_s"] == status["h2d_gb_s"] == 0 < status["storage_ceiling_gb_s"]
    assert status["bottleneck"] == "compute"
    assert status["pass_ms"] > 0 and status["pass_tokens"] == 1
    assert f"frontend   pid {frontend}" in text


@pytest.mark.alone
def test_a_stalled_drive_is_named_while_the_pass_is_stuck(ntx, three_tiers):
    with ntx.up(*three_tiers):
        with stopped(ntx.json("status", *QUICKLY)["ioserver"]["pid"]):
            run = ntx.start("-p", "hello", "-n", 1)
            assert wait_until(lambda: ntx.json("status", *QUICKLY)["device"]["idle"] < 0.05)
            stuck = ntx.json("status", *QUICKLY)
        run.communicate()
    assert run.returncode == 0
    assert stuck["bottleneck"] == "storage"
    assert stuck["device"]["waiting_for_storage"] == pytest.approx(1, abs=0.05)
    assert stuck["storage_gb_s"] == stuck["h2d_gb_s"] == 0


def test_top_in_a_pipe_and_on_a_terminal(ntx, tiny_model):
    assert_refused(ntx.run("top"), "no daemons", status=1)
    with ntx.up(tiny_model, "--backend", "cpu"):
        once, twice = ntx.ok("top", *QUICKLY).stdout, ntx.ok("top", *QUICKLY, "-n", 2).stdout
        assert (once.count("gpuworker"), twice.count("gpuworker")) == (1, 2)
        assert "\x1b" not in twice
        lines = ntx.ok("top", *QUICKLY, "-n", 3, "--json").stdout.splitlines()
        assert [json.loads(line)["bottleneck"] for line in lines] == ["idle"] * 3

        with Terminal(ntx, "top", *QUICKLY, env={"TERM": "xterm"}) as terminal:
            terminal.read_until("Nothing has run yet")
            ntx.ok("-p", "hello", "-n", 1)
            terminal.read_until(" 1 passes")
            assert terminal.received.count(b"\x1b[H") >= 2
            terminal.press_ctrl_c()
            assert terminal.finish() == 130
            assert terminal.modes() == terminal.modes_at_start

        with Terminal(ntx, "top", "--interval", 3600, env={"TERM": "dumb"}) as terminal:
            assert wait_until(lambda: terminal.modes() != terminal.modes_at_start)
            terminal.type("xq")
            assert (terminal.finish(), terminal.received) == (0, b"")
            assert terminal.modes() == terminal.modes_at_start

        shell = ["bash", "-mc", '"$@"; kill %1; echo sent; read', "-"]
        with Terminal(ntx, "top", *QUICKLY, prefix=shell) as terminal:
            terminal.read_until("idle")
            terminal.type("\x1a")  # Ctrl-Z
            terminal.read_until("sent")
            assert wait_until(lambda: "ntx-frontend" not in ntx.processes().values())
            assert terminal.modes() == terminal.modes_at_start

        with ntx.start("top", *QUICKLY, "-n", -1) as top:
            top.stdout.readline()
            ntx.ok("down")
            assert b"ntx-gpuworker" in top.communicate(timeout=TIMEOUT_S)[1]
            assert top.returncode == 1
