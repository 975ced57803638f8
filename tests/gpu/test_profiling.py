"""The GPU's clock against the host's, the live figures, and the cost of a trace.

It takes the variables of test_large_models.py, and keeps the 70B's trace in NTX_TEST_TRACE.
"""

import os
from pathlib import Path

from tests.gpu.models import model_in
from tests.gpu.test_large_models import BACKEND, RAM, VRAM
from tests.profile.traces import Trace
from tests.support.programs import wait_until

CLOCK_SLACK_NS = 200_000  # twice the slowest round trip that sets the GPU's clock by the host's


def decode(n_tokens):
    return "-p", "hello", "-n", n_tokens, "--ignore-eos", "--no-spec", "--seed", 1


def test_a_resident_model_only_computes(ntx, tmp_path, show):
    with ntx.up(model_in("NTX_TEST_LARGE_8B"), "--backend", BACKEND):
        ntx.ok(*decode(8))
        plain = ntx.json(*decode(96))
        traced = ntx.json(*decode(96), "--trace", tmp_path / "trace.json")
        totals = ntx.json("status", "--interval", 0.01)["device_total_s"]
    trace = Trace(tmp_path / "trace.json")
    kernels = trace.within(trace.spans("engine", "pass")[-2], "device")
    figures = {
        "decode_tok_s": plain["stats"]["decode_tok_s"],
        "traced_tok_s": traced["stats"]["decode_tok_s"],
        "kernels_us": {span.name: (span.end - span.start) / 1000 for span in kernels[5:]},
        "ending": trace.ending,
    }
    show("resident", figures)
    assert traced["output_ids"] == plain["output_ids"]
    assert totals["computing"] > 0 == totals["waiting_for_link"]
    assert all(span.end > span.start for span in kernels)
    assert trace.worst_disorder_ns() < CLOCK_SLACK_NS


def test_a_model_in_three_tiers_waits_for_a_path_that_is_full(ntx, tmp_path, capsys, show):
    path = Path(os.environ.get("NTX_TEST_TRACE") or tmp_path / "trace.json")
    options = "--backend", BACKEND, "--vram", VRAM, "--ram", RAM, "--cpu-share", 0
    with (
        ntx.up(model_in("NTX_TEST_LARGE_70B"), *options),
        ntx.start(*decode(5), "--trace", path) as run,
    ):
        assert wait_until(lambda: ntx.json("status", "--interval", 0.01)["gpuworker"]["passes"], 60)
        status = ntx.json("status", "--interval", 0.4)
        text = ntx.ok("status", "--interval", 0.4).stdout
        run.communicate()
    with capsys.disabled():
        print("\n" + text)
    trace = Trace(path)
    figures = {"status": status, "disorder_ns": trace.worst_disorder_ns(), "ending": trace.ending}
    show("three tiers", figures)
    assert run.returncode == 0
    assert trace.worst_disorder_ns() < CLOCK_SLACK_NS
    if BACKEND == "cuda":  # a small model on the CPU is done before it is asked
        assert status["bottleneck"] in ("storage", "link", "cpu")
        assert any(
            status[f"{name}_gb_s"] > 0.7 * status[f"{name}_ceiling_gb_s"]
            for name in ("storage", "h2d")
        )
