"""People edit a batch's files, between its runs and during them."""

import os
import shutil
import stat
import subprocess

import gguf
import pytest

from tests.batch.conftest import TEMPLATE
from tests.batch.jobs import CPU, answers, records, requests, write
from tests.batch.test_resuming import start_until
from tests.support.programs import TIMEOUT_S, assert_refused, stopped, wait_until
from tests.support.tiny import TinyModel, shard_paths

A, B, C, D = requests(4)
OTHER = B | {"prompt": "corrected"}


@pytest.mark.parametrize(
    ("before", "after", "n_kept", "stale"),
    [
        ([A, B, C], [A, OTHER, C], 2, ["r1"]),
        ([A, B], [A, B, C, D], 2, []),
        ([A, B, C], [D, "", A, B, C], 3, []),
        ([A, B, C], [C, A], 2, ["r1"]),
        ([A, B, A, A], [A, A, A, A, B], 4, []),
        ([A, "{cut", C], [A, B, C], 2, []),
        (["{cut"], [A], 0, []),
    ],
    ids=["corrected", "appended", "inserted", "removed", "repeated", "mended", "only line"],
)
def test_only_changed_and_new_lines_are_done(ntx, model, tmp_path, before, after, n_kept, stale):
    source, out, clean = write(tmp_path / "in", before), tmp_path / "out", tmp_path / "clean"
    with ntx.up(model, *CPU):
        ntx.run("batch", "-i", source, "-o", out)
        old = [record["response"] for record in records(out)]
        write(source, after)
        assert ntx.json("batch", "-i", source, "-o", out)["resumed_lines"] == n_kept
        assert ntx.json("batch", "-i", source, "-o", out)["generated_tokens"] == 0
        ntx.ok("batch", "-i", source, "-o", clean)
    assert answers(out) == answers(clean)
    assert [r["line"] for r in records(out)] == [r["line"] for r in records(clean)]
    assert sum(record["response"] in old for record in records(out)) == n_kept
    moved = list(tmp_path.glob("*.stale"))
    assert [record["custom_id"] for path in moved for record in records(path)] == stale
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *moved)} == {0o600}


def test_failed_lines_are_retried_when_asked(ntx, model, tmp_path):
    source, out = write(tmp_path / "in", [A, B | {"prompt": "#" * 300}]), tmp_path / "out"
    command = ("batch", "-m", model, "-i", source, "-o", out, *CPU)
    assert ntx.run(*command, "-c", 256).returncode == 3
    assert ntx.run(*command).returncode == 3
    assert ntx.json(*command, "--retry-failed")["resumed_lines"] == 1
    assert [record["error"] for record in records(out)] == [None, None]


def test_an_output_as_an_editor_saves_it(ntx, model, tmp_path):
    source, out = write(tmp_path / "in", [A, B, C]), tmp_path / "out"
    command = ("batch", "-m", model, "-i", source, "-o", out, *CPU)
    ntx.ok(*command)
    first, _, third = out.read_text().splitlines()
    out.write_bytes(f"{first}\r\n\r\n{third}".encode("utf-8-sig"))
    assert [ntx.json(*command)["resumed_lines"] for _ in range(2)] == [2, 3]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: subprocess.check_call(["sed", "-i", "1d", out]), "replaced"),
        (os.unlink, "removed"),
        (lambda out: os.truncate(out, 30), "cut short"),
    ],
    ids=["sed -i", "rm", "truncate"],
)
def test_an_output_that_is_taken_away_stops_the_run(ntx, model, tmp_path, spoil, words):
    source, out = write(tmp_path / "in", requests(20_000, 4)), tmp_path / "out"
    with ntx.up(model, *CPU):
        with start_until(ntx, out, 2, "-i", source, program="ntx-frontend") as process:
            with stopped(process.pid):
                spoil(out)
            assert f"{out} was {words}" in process.stderr.read().decode()
        assert process.returncode == 1
        ntx.ok("batch", "-i", write(source, requests(400, 4)), "-o", out)
    assert len(records(out)) == 400


def tuning(seed):
    return TinyModel(seed=seed, metadata={"tokenizer.chat_template": TEMPLATE})


def test_records_name_the_weights_that_answered(ntx, model, tmp_path):
    source, out, live = write(tmp_path / "in", [A, B]), tmp_path / "out", tmp_path / "live.gguf"
    with ntx.up(shutil.copy(model, live), *CPU):
        tuning(2).write(tmp_path / "new.gguf").rename(live)
        ntx.ok("batch", "-i", source, "-o", out)
    out.write_bytes(out.read_bytes().splitlines(keepends=True)[0])
    command = ("batch", "-i", source, "-o", out, *CPU)
    assert_refused(ntx.run(*command, "-m", live), "different model", status=1)
    assert ntx.json(*command, "-m", model)["resumed_lines"] == 1


def test_the_skipped_layers_count(ntx, tmp_path):
    model = TinyModel(n_layers=8).write(tmp_path / "m.gguf")
    command = ("batch", "-i", write(tmp_path / "in", [A]), "-o", tmp_path / "out")
    skipping = ("--skip-threshold", 0.1, *CPU)
    ntx.ok(*command, "-m", model, *skipping)
    assert_refused(ntx.run(*command, "-m", model, *CPU), "different options", status=1)
    write(tmp_path / "in", [A, B])
    with ntx.up(model, *skipping):
        assert ntx.ok(*command).stderr.count("the worker skips") == 1


def test_every_tensor_counts(ntx, tmp_path):
    """Each norm in turn is tuned, which is a ten-thousandth of the file."""
    model = TinyModel(n_layers=8).write(tmp_path / "m.gguf")
    command = ("batch", "-m", model, "-i", write(tmp_path / "in", [A]), "-o", tmp_path / "out")
    ntx.ok(*command, *CPU)
    for tensor in gguf.GGUFReader(model, "r+").tensors:
        if tensor.name.endswith("ffn_norm.weight"):
            tensor.data[:] *= 2
            assert_refused(ntx.run(*command, *CPU), "different model")
            tensor.data[:] /= 2
    assert ntx.json(*command, *CPU)["resumed_lines"] == 1


def test_every_shard_of_the_model_counts(ntx, tmp_path):
    paths = [tmp_path / f"{seed}.gguf" for seed in (1, 2)]
    for seed, path in enumerate(paths):
        tuning(seed).write(path, n_shards=3, bare_first_shard=True)
    command = ("batch", "-i", write(tmp_path / "in", [A]), "-o", tmp_path / "out", *CPU)
    ntx.ok(*command, "-m", shard_paths(paths[0], 3)[0])
    assert_refused(ntx.run(*command, "-m", shard_paths(paths[1], 3)[0]), "different model")


def test_a_retry_that_is_killed_loses_no_answer(ntx, model, tmp_path):
    lines = requests(300, 4)
    lines[::2] = [line | {"prompt": "#" * 300} for line in lines[::2]]
    source, out = write(tmp_path / "in", lines), tmp_path / "out"
    assert ntx.run("batch", model, "-i", source, "-o", out, *CPU, "-c", 256).returncode == 3
    kept = [record for record in records(out) if not record["error"]]
    assert len(kept) == 150

    def n_answers():
        return out.read_bytes().count(b'"error":null')

    with ntx.up(model, *CPU):
        command = ("batch", "-i", source, "-o", out, "--retry-failed")
        for n_more in (0, 1, 20):
            wanted = min(n_answers() + n_more, len(lines))
            with ntx.start(*command, program="ntx-frontend") as process:
                assert wait_until(lambda wanted=wanted: n_answers() >= wanted, TIMEOUT_S)
                process.kill()
        ntx.ok(*command)
    assert len(answers(out)) == len(lines)
    assert records(out)[1::2] == kept
