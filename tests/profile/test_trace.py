import json
import os
import pwd
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from xml.etree import ElementTree

import pytest

from tests.profile.traces import Trace
from tests.support.places import BUILD, SOURCE
from tests.support.programs import assert_refused, wait_until

N_TOKENS = 5
GENERATE = "-p", "hello", "-n", N_TOKENS, "--ignore-eos", "--no-spec", "--seed", 1
LAYER = ["qkv", "attention", "attention output", "gate and up", "down"]


def draw(*args):
    command = [sys.executable, SOURCE / "scripts/draw_trace.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def assert_complete(trace):
    assert trace.ending == {"lost_spans": 0, "cut": False}
    assert len(trace.spans("sampler", "sample")) == N_TOKENS
    passes = trace.spans("engine", "pass")
    assert [each.args["tokens"] for each in passes[1:]] == [1] * (N_TOKENS - 1)
    for each in passes:
        kernels = trace.within(each, "device") + trace.within(each, "CPU's share")
        kernels = [s for s in kernels if s.name in (*LAYER, "output")]
        kernels.sort(key=lambda span: span.start)
        assert [(s.name, s.args.get("layer")) for s in kernels] == [
            *((name, layer) for layer in range(8) for name in LAYER),
            ("output", None),
        ]
        assert kernels[-1].end <= each.end
    assert {s.name for s in trace.spans("link")} == {"copy from RAM", "copy from storage"}
    assert trace.spans("storage", "read")


def test_attached_it_holds_the_work_of_all_three_on_one_clock(ntx, three_tiers, tmp_path):
    path = tmp_path / "trace.json"
    with ntx.up(*three_tiers):
        before = ntx.json("status", "--interval", 0.01)
        start = time.monotonic_ns()
        traced = ntx.json(*GENERATE, "--trace", path)
        end = time.monotonic_ns()
        after = ntx.json("status", "--interval", 0.01)
        assert ntx.json(*GENERATE)["output_ids"] == traced["output_ids"]

    trace = Trace(path)
    assert_complete(trace)
    assert trace.worst_disorder_ns() == 0
    assert all(start < s.start and s.end < end for spans in trace.tracks.values() for s in spans)
    for daemon in ("ioserver", "gpuworker"):
        assert trace.pids[f"ntx-{daemon}"] == after[daemon]["pid"]

    # The last reads and copies run ahead, into a pass that does not come.
    read = after["ioserver"]["read_bytes"] - before["ioserver"]["read_bytes"]
    assert sum(s.args["bytes"] for s in trace.spans("storage")) == pytest.approx(read, rel=0.25)
    for state in ("the link", "storage"):
        total_s = sum(s.end - s.start for s in trace.spans("device", f"wait for {state}")) / 1e9
        counted_s = after["device_total_s"][f"waiting_for_{state.removeprefix('the ')}"]
        assert total_s == pytest.approx(counted_s, abs=1e-6)


def test_private_daemons_the_cpus_share_and_the_picture(ntx, three_tiers, tmp_path):
    model, path = tmp_path / 'a "<model>" & \\ \x01.gguf', tmp_path / "trace.json"
    shutil.copy(three_tiers[0], model)
    ntx.ok("-m", model, *three_tiers[1:], "--cpu-share", 1, *GENERATE, "--trace", path)
    trace = Trace(path)
    assert_complete(trace)
    assert trace.about["model"].endswith('a "<model>" & \\ ?.gguf')
    jobs, waits = trace.spans("CPU's share"), trace.spans("device", "wait for the CPU")
    assert jobs
    for job, wait in zip(jobs, waits, strict=True):
        assert wait.start <= job.start <= job.end <= wait.end

    assert draw(path, tmp_path / "trace.svg").returncode == 0
    words = list(ElementTree.parse(tmp_path / "trace.svg").getroot().itertext())
    assert {"storage", "link", "device", "CPU's share", "sampler"} < set(words)
    assert any('"<model>" &' in each for each in words)
    assert_refused(draw(model, tmp_path / "other.svg"), "cannot draw")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_root_ioserver_is_traced_into_a_file_of_the_user(ntx, three_tiers):
    os.chown(ntx.run_dir, pwd.getpwnam("nobody").pw_uid, -1)
    path = ntx.run_dir / "trace.json"
    ntx.ok("-m", *three_tiers, "--user", "nobody", *GENERATE, "--trace", path)
    assert path.owner() == "nobody"
    assert_complete(Trace(path))


def test_top_traces_the_passes_of_others_and_a_kill_leaves_them(ntx, three_tiers, tmp_path):
    path = tmp_path / "trace.json"
    with ntx.up(*three_tiers), ntx.start("top", "-n", -1, "--trace", path) as top:
        assert wait_until(lambda: path.exists() and path.stat().st_size)
        ntx.ok(*GENERATE)
        assert wait_until(lambda: path.read_text().count('"name":"pass"') == N_TOKENS)
        os.killpg(top.pid, signal.SIGKILL)
    events = json.loads(path.read_text().rpartition(",\n")[0] + "]")
    assert sum(event["name"] == "attention" for event in events) == 8 * N_TOKENS
    assert draw(path, tmp_path / "trace.svg").returncode == 0


def test_only_a_trace_is_replaced_and_a_failure_names_the_file(ntx, tiny_model, tmp_path):
    path, notes = tmp_path / "trace.json", tmp_path / "notes.txt"
    notes.write_text("mine")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_100_000, 1_100_000))  # a trace ring fits

    with ntx.up(tiny_model, "--backend", "cpu"):
        assert_refused(ntx.run(*GENERATE, "--trace", notes), notes, "not a trace")
        assert notes.read_text() == "mine"
        for bad in (tmp_path, tmp_path / "missing/trace.json", "/dev/full"):
            assert_refused(ntx.run(*GENERATE, "--trace", bad), bad, "cannot write")

        cut = ntx.run(*GENERATE, "-n", 1000, "--trace", path, preexec_fn=limit_files)
        assert cut.returncode == 1
        assert "generated 1000" in cut.stderr
        assert f"{path}: File too large" in cut.stderr
        for program in ("ntx", "ntx-frontend"):
            words = *GENERATE, "-n", 1000, "--trace", path, "--json"
            cut = ntx.run(*words, program=program, preexec_fn=limit_files)
            assert (cut.returncode, len(json.loads(cut.stdout)["output_ids"])) == (1, 1000)
            assert f"{path}: File too large" in cut.stderr
        ntx.ok(*GENERATE, "--trace", path)
    assert len(Trace(path).spans("sampler")) == N_TOKENS


def test_nvtx_ranges_nest_and_the_ioserver_loads_no_tool(ntx, tiny_model):
    tool = BUILD / "tests/profile/nvtx_tool.so"
    if not tool.exists():
        pytest.skip("ntx was built without CUDA, whose toolkit has NVTX")
    words = "-m", tiny_model, "--backend", "cpu", *GENERATE, "-v"
    said = ntx.ok(*words, env={"NVTX_INJECTION64_PATH": tool}).stderr
    stacks, seen = defaultdict(list), Counter()
    for program, name, layer in re.findall(r"nvtx\t([\w-]+)(?:\t(.*)\t(\d+))?\n", said):
        if name:
            stacks[program].append(name)
            seen[program, *stacks[program], int(layer)] += 1
        else:
            stacks[program].pop()
    assert stacks == {"ntx-gpuworker": [], "ntx-frontend": []}
    assert seen["ntx-gpuworker", "pass", "gate and up", 1] == N_TOKENS
    assert seen["ntx-frontend", "sample", 0] == N_TOKENS
