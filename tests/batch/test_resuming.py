"""However a batch is cut short, running it again loses no line and doubles none."""

import os
import random
import shutil
import signal

import pytest

from tests.batch.conftest import TEMPLATE
from tests.batch.jobs import CPU, answers, n_records, records, requests, write
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until
from tests.support.tiny import FIRST_BYTE, TinyModel


def start_until(ntx, out, count, *args, **options):
    """A batch that has written `count` records or more."""
    process = ntx.start("batch", "-o", out, *args, **options)
    assert wait_until(lambda: n_records(out) >= count, TIMEOUT_S)
    return process


def test_seeded_kills_under_a_tiny_context(ntx, model, tmp_path):
    rng = random.Random(6)
    lines = [each | {"max_tokens": rng.choice([1, 5, 20, 200])} for each in requests(120)]
    source, clean, out = write(tmp_path / "in", lines), tmp_path / "clean", tmp_path / "out"
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", clean)
    with ntx.up(model, "--kv-size", 448, *CPU):
        for number in [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM] * 2:
            count = min(n_records(out) + rng.randrange(1, 6), len(lines))
            with start_until(ntx, out, count, "-i", source, program="ntx-frontend") as process:
                process.send_signal(number)
            os.truncate(out, out.stat().st_size - rng.choice([0, 1, rng.randrange(300)]))
        assert ntx.json("batch", "-i", source, "-o", out)["resumed_lines"] > 0
    assert answers(out) == answers(clean)


def test_a_torn_record_is_done_again(ntx, model, tmp_path):
    source, clean, out = write(tmp_path / "in", requests(2)), tmp_path / "clean", tmp_path / "out"
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", clean)
        whole = clean.read_bytes()
        first = whole.index(b"\n")
        cuts = [whole[:size] for size in (1, 9, 40, first - 1, first, first + 2, len(whole) - 1)]
        for data in [*cuts, whole[: first + 1] + bytes(99), whole[: first + 5] + bytes(99)]:
            out.write_bytes(data)
            ntx.ok("batch", "-i", source, "-o", out)
            assert answers(out) == answers(clean)


def test_a_dead_worker_records_nothing_for_unfinished_lines(ntx, model, tmp_path):
    source, out = write(tmp_path / "in", requests(5000)), tmp_path / "out"
    with ntx.up(model, *CPU):
        worker = ntx.json("status")["gpuworker"]["pid"]
        with start_until(ntx, out, 1, "-i", source) as process:
            os.kill(worker, signal.SIGKILL)
            assert b"ntx-gpuworker" in process.stderr.read()
    assert process.returncode == 1
    assert all(record["error"] is None for record in records(out))


def test_a_full_disk_loses_nothing(ntx, model, tmp_path):
    source, clean, out = write(tmp_path / "in", requests(30)), tmp_path / "clean", tmp_path / "out"
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", clean)
        result = ntx.run("batch", "-i", source, "-o", out, prefix=("prlimit", "--fsize=5000"))
        assert_refused(result, "cannot write", out, "resume", status=1)
        n_kept = len(records(out))
        assert ntx.json("batch", "-i", source, "-o", out)["resumed_lines"] == n_kept > 0
    assert answers(out) == answers(clean)


def test_another_job_is_refused_until_overwrite(ntx, model, tmp_path):
    source, out = write(tmp_path / "in", requests(4)), tmp_path / "out"
    metadata = {"tokenizer.chat_template": TEMPLATE}
    tuned = TinyModel(seed=2, metadata=metadata).write(tmp_path / "same-header.gguf")
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    job = ("batch", "-m", model, "-o", out, *CPU)
    command = (*job, "-i", source)
    ntx.ok(*command)
    before = out.read_bytes()
    other = write(tmp_path / "other", requests(9)[5:])
    assert_refused(ntx.run(*job, "-i", other), "different input", "--overwrite", status=1)
    changes = {
        "different model": [("-m", tuned)],
        "different --shard": [("--shard", "0/2")],
        "different options": [
            *[("--temp", 0), ("--top-k", 3), ("--top-p", 0.5), ("--min-p", 0.1), ("--seed", 1)],
            *[("--repeat-penalty", 2), ("-n", 3), ("--stop", "x"), ("--ignore-eos",)],
            ("--template", tmp_path / "template"),
            ("--kv-type", "q8_0"),
        ],
    }
    for words, each in changes.items():
        for change in each:
            assert_refused(ntx.run(*command, *change), words, "--overwrite", status=1)
    copies = ("-m", shutil.copy(model, tmp_path / "m"), "-i", shutil.copy(source, tmp_path / "i"))
    assert ntx.json(*job, *copies, "--temp", "0.70", "-c", 512)["resumed_lines"] == 4
    assert out.read_bytes() == before
    ntx.ok(*command, "--shard", "0/2", "--overwrite")
    assert len(records(out)) == 2


def test_what_is_not_ours_is_left_as_it_is(ntx, model, tmp_path):
    source, out = write(tmp_path / "in", requests(2)), tmp_path / "out"
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", out)
        ours = out.read_bytes()
        for data, words in [
            (b"notes", "not an output"),
            (b"notes\n", "not an output"),
            (bytes(10), "not an output"),
            (b'{"id":"batch_req_123","custom_id":"r0"}\n', "not an output"),
            (ours + b"notes", "line 3"),
            (ours.replace(b"\n", b"\r"), "not an output"),
            (ours + ours, "two records"),
            (ours.replace(b"batch_req_2-", b"batch_req_3-"), "another version"),
        ]:
            out.write_bytes(data)
            assert_refused(ntx.run("batch", "-i", source, "-o", out), out, words, status=1)
            assert out.read_bytes() == data


@pytest.mark.parametrize("victim", ["input", "model"])
def test_overwrite_spares_the_input_and_the_model(ntx, model, tmp_path, victim):
    files = {"input": write(tmp_path / "in", requests(1)), "model": tmp_path / "m.gguf"}
    shutil.copy(model, files["model"])
    before = files[victim].read_bytes()
    os.link(files[victim], tmp_path / "out")
    command = ("batch", "-m", files["model"], "-i", files["input"], "-o", tmp_path / "out")
    assert_refused(ntx.run(*command, "--overwrite"), victim, status=2)
    assert files[victim].read_bytes() == before


def test_a_running_batch_keeps_its_output_and_notices_a_changed_input(ntx, model, tmp_path):
    lines = [each | {"user": "u" * 300} for each in requests(20_000)]
    source, out = write(tmp_path / "in", lines), tmp_path / "out"
    with ntx.up(model, *CPU), start_until(ntx, out, 1, "-i", source) as process:
        second = ntx.run("batch", "-i", source, "-o", out, "--overwrite")
        write(source, lines[::-1])
        assert b"was changed" in process.stderr.read()
    assert_refused(second, "another `ntx batch`", status=1)
    assert all(record["custom_id"] == f"r{record['line'] - 1}" for record in records(out))


def test_a_batch_yields_to_an_interactive_request(ntx, model, tmp_path):
    """The request needs the whole KV cache, which the batch would hold for ever."""
    source, out = write(tmp_path / "in", requests(100_000, 100)), tmp_path / "out"
    request = ("run", "-p", "#" * 400, "-n", 100, "--seed", 1, "--ignore-eos")
    with ntx.up(model, "--kv-size", 512, *CPU):
        alone = ntx.json(*request)
        with start_until(ntx, out, 1, "-i", source) as process:
            beside = ntx.json(*request)
            count = n_records(out) + 8
            has_gone_on = wait_until(lambda: n_records(out) >= count, TIMEOUT_S)
            process.terminate()
        source, clean = write(source, requests(records(out)[-1]["line"], 100)), tmp_path / "clean"
        ntx.ok("batch", "-i", source, "-o", clean)
    assert has_gone_on
    assert beside["output_ids"] == alone["output_ids"]
    assert dict(answers(out)).items() <= dict(answers(clean)).items()


def test_a_record_that_lists_the_token_for_nul_is_read_back(ntx, model, tmp_path):
    line = {"prompt": "a", "max_tokens": 1, "logprobs": 1, "logit_bias": {str(FIRST_BYTE): 100}}
    source, out = write(tmp_path / "in", [line]), tmp_path / "out"
    command = ("batch", "-m", model, "-i", source, "-o", out, *CPU)
    assert [ntx.json(*command)["resumed_lines"] for _ in range(2)] == [0, 1]
    assert "bytes:\\x00" in answers(out)[0][1][0]["logprobs"]["top_logprobs"][0]
