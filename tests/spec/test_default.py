"""The draft that ntx takes, or suggests, when none is named."""

import json
import os
import re
import shutil
import stat
import time

import numpy as np
import pytest

from tests.cli.models import write_hollow
from tests.generate.scenes import CPU
from tests.hub.test_names import add_to_ollama
from tests.spec.models import write_target
from tests.support.driver import Worker, WorkerError
from tests.support.programs import TIMEOUT_S, wait_until
from tests.support.tiny import TinyModel, companion_path

MIB = 1 << 20
ASSUMED = 0.7  # the acceptance of a pair without a record
GPU = ("--backend", "cuda", "--cpu-share", 0)  # a typical one, where there is none
ROOMY = (*GPU, "--vram", "8G")
ANSWER = ("-p", "hello", "-t", 0, "--ignore-eos")
NO_DRAFT = {"kind": "none", "path": None, "acceptance": None, "ctx_size": 0}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("deep") / "deep.gguf", n_layers=16)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("small") / "small.gguf", n_layers=1)


def install(ntx, source, name="small-F32.gguf"):
    path = ntx.cache / "v1/models/org/repo" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, path)
    return path


def draft_of(ntx, model, *options):
    return ntx.json("plan", "-m", model, *options)["draft"]


def records(ntx):
    return list((ntx.home / ".local/state/ntx/drafts").glob("*"))


def trusted_draft(ntx, deep, small):
    """Installs a draft with so good a record that it is taken even on the CPU."""
    path = install(ntx, small)
    ntx.ok("-m", deep, *ANSWER, "-n", 8, *CPU, "-md", path, "--draft-nodes", 2)
    (record,) = records(ntx)
    record.write_text("ntx-acceptance 1\n4000 4096\n")
    return path


@pytest.mark.parametrize("place", ["cache", "beside", "ollama"])
def test_a_small_model_on_this_machine_is_taken(ntx, deep, small, tmp_path, place):
    model = shutil.copy(deep, tmp_path)
    alone = ntx.json("plan", "-m", model, *ROOMY)
    assert alone["draft"] == NO_DRAFT
    if place == "ollama":
        manifest = "registry.ollama.ai/library/small/latest"
        path = add_to_ollama(ntx.home / ".ollama/models", manifest, small.read_bytes())
    else:
        path = install(ntx, small) if place == "cache" else shutil.copy(small, tmp_path)

    result = ntx.ok("plan", "-m", model, *ROOMY, "--json")
    plan = json.loads(result.stdout)
    assert (plan["draft"]["kind"], plan["draft"]["path"]) == ("model", str(path))
    gain = re.search(f"drafting with {re.escape(str(path))}, .* (\\S+) times", result.stderr)[1]
    speeds = plan["expected_decode_tok_s"], alone["expected_decode_tok_s"]
    assert speeds[0] / speeds[1] == pytest.approx(float(gain), rel=0.3)
    assert speeds[0] > speeds[1]
    assert draft_of(ntx, model, *ROOMY, "--draft-model", "none") == NO_DRAFT


def test_unsuitable_files_neither_draft_nor_hide_one_that_can(ntx, deep, small, tmp_path):
    model = shutil.copy(deep, tmp_path)
    lesser = {"n_layers": 1, "ffn": 32}
    words = [f"other{i}" for i in range(512)]
    write_target(tmp_path / "words.gguf", **lesser, metadata={"tokenizer.ggml.tokens": words})
    write_target(tmp_path / "embedding.gguf", **lesser, metadata={"llama.pooling_type": 3})
    write_target(tmp_path / "experts.gguf", **lesser, n_experts=2)
    write_target(tmp_path / "lacking.gguf", **lesser, metadata={"llama.block_count": 2})
    (tmp_path / "cut.gguf").write_bytes(small.read_bytes()[:100_000])
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "nowhere.gguf").symlink_to("gone")
    (tmp_path / "folder.gguf").mkdir()
    os.mkfifo(tmp_path / "pipe.gguf")
    result = ntx.ok("plan", "-m", model, *ROOMY, "--json")
    assert (json.loads(result.stdout)["draft"], result.stderr) == (NO_DRAFT, "")
    ntx.ok("-m", model, *ANSWER, "-n", 2, *CPU)

    path = install(ntx, small)
    assert draft_of(ntx, model, *ROOMY)["path"] == str(path)


def test_it_takes_a_pair_that_has_done_well_and_changes_no_token(ntx, deep, small):
    path = trusted_draft(ntx, deep, small)
    options = ("-m", deep, *ANSWER, "-n", 60, *CPU, "--logprobs", 1, "--json")
    drafted, plain = ntx.ok(*options, "--draft-nodes", 8), ntx.ok(*options, "--no-spec")
    assert f"drafting with {path}" in drafted.stderr
    assert "drafting" not in plain.stderr
    drafted, plain = json.loads(drafted.stdout), json.loads(plain.stdout)
    assert drafted.pop("stats")["decode_passes"] < plain.pop("stats")["decode_passes"]
    assert drafted == plain


def test_a_pair_that_has_done_badly_makes_way_for_the_next(ntx, deep, small, useless_draft):
    bad = install(ntx, useless_draft, "bad-F32.gguf")
    assert draft_of(ntx, deep, *ROOMY)["path"] == str(bad)
    ntx.ok("-m", deep, *ANSWER, "-n", 600, *CPU, "-md", bad, "--draft-nodes", 2)
    assert draft_of(ntx, deep, *ROOMY, "-md", bad)["acceptance"] < 0.1
    assert draft_of(ntx, deep, *ROOMY) == NO_DRAFT
    good = install(ntx, small)
    assert draft_of(ntx, deep, *ROOMY)["path"] == str(good)


def test_the_record_counts_the_drafts_own_first_choices(ntx, deep, small):
    """A tree of one guess is judged at each token but the one after a right guess."""
    options = ("-m", deep, *ANSWER, "-n", 80, *CPU, "-md", small, "--draft-nodes", 2)
    n_passes = ntx.json(*options)["stats"]["decode_passes"]
    (record,) = records(ntx)
    version, counts = record.read_text().splitlines()
    n_right, n_guesses = map(int, counts.split())
    assert version == "ntx-acceptance 1"
    assert 0 < n_right < n_guesses
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert stat.S_IMODE(record.parent.stat().st_mode) == 0o700
    assert n_guesses == n_passes
    assert n_right + n_guesses in (79, 80)  # the last right guess may end the answer

    ntx.ok(*options)
    assert record.read_text() == f"{version}\n{2 * n_right} {2 * n_guesses}\n"


def test_a_record_that_cannot_be_trusted_counts_as_none(ntx, deep, small):
    path = trusted_draft(ntx, deep, small)
    (record,) = records(ntx)

    def acceptance():
        return draft_of(ntx, deep, *CPU, "-md", path)["acceptance"]

    assert acceptance() > 0.95
    os.utime(record, (0, time.time() - 8 * 24 * 3600))
    assert acceptance() == pytest.approx(ASSUMED)
    for text in ("", "1\n9 9", "1\n9 8\n", "1\n-1 -1\n", "2\n9 9\n", "1\n9 9\n9\n"):
        record.write_text(f"ntx-acceptance {text}")
        assert acceptance() == pytest.approx(ASSUMED)
    record.unlink()
    os.mkfifo(record)
    assert acceptance() == pytest.approx(ASSUMED)
    ntx.ok("-m", deep, *ANSWER, "-n", 8, *CPU, "-md", path, "--draft-nodes", 2)


def test_an_mtp_layer_that_has_done_badly_is_left_out(ntx, tmp_path):
    model = TinyModel(architecture="qwen35", n_layers=16, hidden=128, ffn=128, mtp="inside")
    path = model.write(tmp_path / "random.gguf")
    assert draft_of(ntx, path, *CPU)["kind"] == "mtp"
    ntx.ok("-m", path, *ANSWER, "-n", 200, *CPU, "--draft-nodes", 2)
    assert draft_of(ntx, path, *CPU) == NO_DRAFT


def least_vram(ntx, model, *options):
    refusal = ntx.run("plan", "-m", model, *options, "--vram", 1).stderr
    return int(re.search(r"--vram (\d+)M", refusal)[1]) * MIB


def test_the_draft_gives_way_to_a_long_context(ntx, deep, small):
    trusted_draft(ntx, deep, small)
    budget = (*CPU, "--vram", least_vram(ntx, deep, *CPU, "-md", small) + MIB)
    plan, plain = (ntx.json("plan", "-m", deep, *budget, *off) for off in ((), ("-md", "none")))
    assert 0 < plan["draft"]["ctx_size"] < plan["ctx_size"] == plain["ctx_size"]

    def answer(*options):
        prompt = "~" * (plan["draft"]["ctx_size"] - 20)
        return ntx.json("-p", prompt, *ANSWER[2:], "-n", -1, *options)

    with ntx.up(deep, *budget), Worker(ntx) as worker:
        drafted = answer("--draft-nodes", 8)
        n_draft_passes = worker.stats()["draft_passes"]
        assert n_draft_passes > 0
        assert len(drafted["prompt_ids"] + drafted["output_ids"]) >= plan["ctx_size"]

        def drafts_again():
            ntx.ok(*ANSWER, "-n", 8, "--draft-nodes", 8)
            return worker.stats()["draft_passes"] > n_draft_passes

        assert wait_until(drafts_again, TIMEOUT_S)  # once the idle prefix has left VRAM

        # With the draft loaded and in use, at once.
        worker.sequence(draft=True).feed([5] * 100)
        worker.sequence().feed([5] * plan["ctx_size"], n_rows=1)
    expected = answer("-m", deep, *budget, "--no-spec")
    assert drafted["output_ids"] == expected["output_ids"]


def test_a_budget_need_not_hold_the_draft(ntx, deep, small):
    trusted_draft(ntx, deep, small)
    options = (*CPU, "-c", 2048)
    least = least_vram(ntx, deep, *options)
    assert draft_of(ntx, deep, *options, "--vram", least) == NO_DRAFT
    with ntx.up(deep, *options, "--vram", "1G"), Worker(ntx) as worker:
        for vram, drafts in (least, False), ("1G", True):
            assert (ntx.json("replan", "--vram", vram)["draft"]["ctx_size"] > 0) == drafts
            ntx.ok(*ANSWER, "-n", 8, "--draft-nodes", 8)
            assert (worker.stats()["draft_passes"] > 0) == drafts


def test_a_model_that_fits_is_not_streamed_for_a_draft(ntx, deep, small):
    trusted_draft(ntx, deep, small)
    options = (*CPU, "-c", 512)
    whole = ntx.json("plan", "-m", deep, *options, "-md", "none", "--vram", "1G")
    assert draft_of(ntx, deep, *options, "--vram", whole["vram_total_bytes"]) == NO_DRAFT

    # More and more sequences, until they fit beside the weights only without it.
    budget = ntx.json("plan", "-m", deep, *options, "--vram", "1G")["vram_total_bytes"] + 3 * MIB
    with ntx.up(deep, *options, "--vram", budget), Worker(ntx) as worker:
        draft = worker.sequence(draft=True)
        with pytest.raises(WorkerError, match="given its room"):
            for token in range(5, 40):
                draft.feed([token])
                worker.sequence().feed([token] * 64, n_rows=1)
        assert worker.placement()["weight_bytes"] == whole["weight_bytes"]
        with pytest.raises(WorkerError, match="no longer fit"):
            worker.sequence(draft=True)


def test_a_file_that_is_being_written_is_left_alone(ntx, deep, small):
    with install(ntx, small).open("r+b"):
        assert draft_of(ntx, deep, *ROOMY) == NO_DRAFT
    assert draft_of(ntx, deep, *ROOMY)["kind"] == "model"


@pytest.mark.parametrize("kind", ["model", "mtp"])
def test_a_draft_that_cannot_be_read_is_left_out(ntx, deep, small, tmp_path, kind):
    if kind == "model":
        path = trusted_draft(ntx, deep, small)
    else:
        hybrid = TinyModel(architecture="qwen35", n_layers=16, hidden=128, ffn=128, mtp="companion")
        deep = hybrid.write(tmp_path / "hybrid.gguf")
        path = companion_path(deep)
    question = (*ANSWER, "-n", 20, "--draft-nodes", 4)
    expected = ntx.json("-m", deep, *CPU, *question[:-2], "--no-spec")["output_ids"]
    with ntx.up(deep, *CPU), Worker(ntx) as worker:
        assert ntx.json("status", "--interval", 0.01)["plan"]["draft"]["kind"] == kind
        worker.unload()
        os.truncate(path, 100)
        for _ in range(2):
            assert ntx.json(*question)["output_ids"] == expected
            assert wait_until(lambda: worker.stats()["n_sequences"] == 0, TIMEOUT_S)
            worker.unload()
        assert worker.stats()["draft_passes"] == 0
        log = (ntx.run_dir / "ntx.log").read_text()
    assert log.count(f"going on without the draft: {path} was cut short") == 1


def test_a_companion_that_cannot_be_opened_is_left_out(ntx, tmp_path):
    model = TinyModel(architecture="qwen35").write(tmp_path / "hybrid.gguf")
    companion_path(model).symlink_to("gone")
    assert "mtp-hybrid.gguf" in ntx.ok("-m", model, *ANSWER, "-n", 2, *CPU).stderr
    assert ntx.run("-m", model, *ANSWER, "-n", 2, *CPU, "-md", "mtp").returncode == 1


def test_a_draft_that_has_changed_while_it_was_unloaded_stays_so(ntx, deep, small):
    path = trusted_draft(ntx, deep, small)
    question = (*ANSWER, "-n", 20, "--draft-nodes", 4)
    with ntx.up(deep, *CPU, "--vram", "1G"), Worker(ntx) as worker:
        expected = ntx.json(*question)["output_ids"]
        n_draft_passes = worker.stats()["draft_passes"]
        ntx.ok("replan", "--vram", "900M")  # which unloads it
        path.write_bytes(b"\xff" * path.stat().st_size)
        assert [ntx.json(*question)["output_ids"] for _ in range(2)] == [expected] * 2
        assert worker.stats()["draft_passes"] == n_draft_passes > 0
        assert ntx.json("replan", "--vram", "1G")["draft"]["ctx_size"] == 0


def test_one_line_says_how_to_get_a_draft_if_that_would_gain(ntx, tmp_path):
    family = {
        "n_vocab": 49152,
        "tied": True,
        "metadata": {"tokenizer.ggml.pre": "smollm"},
        "tensors": {"token_embd.weight": np.zeros((49152, 512), np.float32)},
    }
    model = write_hollow(tmp_path / "large.gguf", 100, **family)

    def notes(*options):
        return ntx.ok("plan", "-m", model, "--ram", "8G", "-c", 512, *options).stderr

    streamed = (*GPU, "--vram", "1900M")
    line = r".* about \d\.\d times as fast: `ntx pull hf:HuggingFaceTB/SmolLM2-135M\S+` .*\n"
    assert re.fullmatch(line, notes(*streamed))
    assert notes(*streamed, "--draft-model", "none") == ""
    assert notes("--backend", "cpu") == ""
    assert not list(ntx.cache.rglob("*"))

    write_hollow(tmp_path / "small.gguf", 2, **family)
    assert re.fullmatch(r".*drafting with .*\n", notes(*streamed))
