"""/status, which feeds the page's picture."""

import concurrent.futures
import json

from tests.serve.server import CPU, TEXT, Server, read_response
from tests.support.programs import TIMEOUT_S, stopped, wait_until

OF_PROCESSES = {"pid", "uid", "cpu_cores", "busy", "resident_bytes", "shared_bytes"}
OF_THE_SERVER = {"device_name", "generated_tok_s", "choices_running", "choices_waiting"}


def test_it_is_the_commands_report_without_processes_paths_or_text(ntx, small_model):
    with ntx.up(small_model, "--draft-model", small_model, *CPU), Server(ntx) as server:
        server.complete("a secret", max_tokens=3)
        report, expected = server.get("/status").json, ntx.json("status")
    assert report.keys() == expected.keys() - {"frontends"} | OF_THE_SERVER
    draft = expected["plan"]["draft"] | {"path": "small.gguf"}
    assert report["plan"] == expected["plan"] | {"model": "small.gguf", "draft": draft}
    for daemon in ("ioserver", "gpuworker"):
        assert report[daemon].keys() == expected[daemon].keys() - OF_PROCESSES
    assert report["gpuworker"]["passes"] == expected["gpuworker"]["passes"] > 0
    assert report["advice"].startswith("Nothing is running; so far the bottleneck was computing")
    assert "secret" not in json.dumps(report)
    assert str(small_model.parent) not in json.dumps(report)


def test_it_needs_the_key_and_shows_the_work_to_all_who_wait(ticking):
    key = {"Authorization": "Bearer k"}
    with ticking("--api-key", "k") as server, server.connect() as asker:
        server.get("/status").assert_error(401)
        asker.request("POST", TEXT, json.dumps({"prompt": "a"}), key)

        def is_at_work():
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                reports = list(pool.map(lambda _: server.get("/status", key).json, range(4)))
            return all(r["choices_running"] == 1 and r["generated_tok_s"] > 0 for r in reports)

        assert wait_until(is_at_work, TIMEOUT_S)


def test_a_client_may_leave_while_the_worker_is_silent(ticking):
    with ticking() as server, server.connect() as patient:
        with stopped(server.pids()["ntx-gpuworker"]):
            patient.request("GET", "/status")
            with server.connect() as hasty:
                hasty.request("GET", "/status")
                server.await_metrics(connections=3)
            server.await_metrics(connections=2)
        assert read_response(patient).json["bottleneck"] == "idle"
