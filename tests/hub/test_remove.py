"""`ntx rm` deletes what ntx downloaded, and nothing that is another's."""

import os
import shutil

import pytest

from tests.hub.mock_hub import NAME
from tests.hub.test_names import add_to_ollama, listed, write
from tests.hub.test_pull import PART, leave_part
from tests.support.programs import assert_refused
from tests.support.tiny import TinyModel, shard_paths


@pytest.fixture
def repo(ntx):
    ntx.env["OLLAMA_MODELS"] = ntx.home / "store"
    folder = ntx.cache / "v1/models/org/repo"
    folder.mkdir(parents=True)
    return folder


def test_a_pulled_model_goes_and_can_be_pulled_again(ntx, hub, repo, model):
    hub.files = {"m-Q4_K_M.gguf": model}
    path = ntx.json("pull", NAME)["path"]
    assert ntx.json("rm", NAME) == {"removed": [path], "freed_bytes": len(model)}
    assert not repo.exists()
    hub.requests.clear()
    assert_refused(ntx.run("rm", NAME), "not on this machine", status=1)
    assert hub.requests == []
    assert ntx.json("pull", NAME)["path"] == path


def test_unfinished_downloads_go_unless_another_variant_is_named(ntx, hub, repo, model):
    def removed_bytes(name):
        return ntx.json("rm", name)["freed_bytes"]

    hub.files = {"m-Q4_K_M.gguf": model}
    leave_part(ntx, hub)
    write(repo / "m-Q8_0.gguf", model)
    assert removed_bytes(f"{NAME}:Q8_0") == len(model)
    assert_refused(ntx.run("rm", "hf:org/../org/repo"), status=1)
    assert removed_bytes(f"{NAME}:Q4_K_M") == PART
    assert_refused(ntx.run("rm", NAME), "not on this machine", status=1)

    write(ntx.cache / "v1/work/org/repo/converted.part", b"GGUF")
    write(repo / "m-Q8_0.gguf", model)
    assert removed_bytes(NAME) == len(model) + 4
    assert not list(ntx.cache.rglob("*.part"))


def test_a_name_must_leave_no_choice(ntx, repo, model):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "../other-big/m-Q6_K.gguf"):
        write(repo / name, model)
    for name in (NAME, f"{NAME}:", "repo"):
        assert_refused(ntx.run("rm", name), "2 models", status=1)
    for name in (f"{NAME}:Q4_K", "hf:org/other", "absent", repo):
        assert_refused(ntx.run("rm", name), status=1)
    assert_refused(ntx.run("rm"), "MODEL", status=2)
    assert len(listed(ntx)) == 3
    assert "m-Q8_0.gguf" in ntx.ok("rm", "q8_0").stderr
    assert set(listed(ntx)) == {f"{NAME}:Q4_K_M", "hf:org/other-big:Q6_K"}


def test_every_shard_goes_even_of_a_damaged_model(ntx, repo):
    shards = shard_paths(repo / "m-Q8_0.gguf", 3)
    TinyModel().write(repo / "m-Q8_0.gguf", n_shards=3)
    assert ntx.json("rm", NAME)["removed"] == list(map(str, shards))
    repo.mkdir()
    TinyModel().write(repo / "m-Q8_0.gguf", n_shards=3)
    shards[0].unlink()
    assert len(ntx.json("rm", shards[2].name, cwd=repo)["removed"]) == 2


def test_a_companion_goes_with_its_last_model(ntx, repo, model):
    first, last, mtp = (write(repo / f"{n}.gguf", model) for n in ("m-Q4_0", "m-Q8_0", "mtp-m-F16"))
    assert ntx.json("rm", "q4_0")["removed"] == [str(first)]
    assert ntx.json("rm", "q8_0")["removed"] == [str(last), str(mtp)]


def test_other_programs_models_stay(ntx, repo, model, tmp_path):
    theirs = write(ntx.home / ".lmstudio/models/lm/studio/m-Q8_0.gguf", model)
    plain = write(tmp_path / "plain.gguf", model)
    blob = add_to_ollama(ntx.home / "store", "registry.ollama.ai/library/tiny/1b", model)
    (repo.parent / "linked").symlink_to(theirs.parent)
    escape = repo / os.path.relpath(plain, repo)
    for name in ("studio", "hf:lm/studio", "hf:org/linked", theirs, plain, escape, blob):
        assert_refused(ntx.run("rm", name), "ntx's own cache", status=1)
    for name in ("tiny", "ollama:tiny:1b"):
        assert_refused(ntx.run("rm", name), "ollama rm tiny:1b", status=1)

    (repo / "m-Q8_0.gguf").symlink_to(theirs)
    os.link(plain, repo / "m-Q4_0.gguf")
    assert [ntx.json("rm", f"{NAME}:{quant}")["freed_bytes"] for quant in ("Q8_0", "Q4_0")] == [
        0,
        0,
    ]
    assert [path.read_bytes() == model for path in (theirs, plain, blob)] == [True] * 3


@pytest.mark.parametrize("user", ["link", "chain", "blob", "folder", "cache"])
def test_a_file_that_another_name_uses_stays(ntx, repo, model, tmp_path, user):
    ours, studio = write(repo / "m-Q8_0.gguf", model), ntx.home / ".lmstudio/models"
    (studio / "lm/studio").mkdir(parents=True)
    if user == "link":
        (repo / "copy-Q4_0.gguf").symlink_to(ours.name)
    elif user == "chain":
        ours.symlink_to(ours.rename(tmp_path / "moved.gguf"))
        (studio / "lm/studio/m.gguf").symlink_to(ours)
    elif user == "blob":
        blob = add_to_ollama(ntx.home / "store", "registry.ollama.ai/library/tiny/1b", model)
        blob.unlink()
        blob.symlink_to(ours)
    elif user == "folder":
        (studio / "lm/linked").symlink_to(repo)
    else:
        shutil.rmtree(studio)
        studio.symlink_to(ntx.cache / "v1/models")
    before = listed(ntx)
    assert_refused(ntx.run("rm", f"{NAME}:Q8_0"), "nothing was removed", status=1)
    assert listed(ntx) == before
