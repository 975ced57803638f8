"""Finding models that are already here: by path, and in the caches of other tools."""

import hashlib
import json
import os
import subprocess

import pytest

from tests.hub.mock_hub import NAME
from tests.support.programs import assert_refused
from tests.support.tiny import TinyModel, shard_paths

FILE = "m-Q4_K_M.gguf"
SNAPSHOT = f"models--org--repo/snapshots/abc/{FILE}"


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def load(ntx, name, **options):
    return ntx.run("tokenize", "-m", name, input="a", **options)


def listed(ntx, **options):
    return {model["name"]: model["path"] for model in ntx.json("list", **options)["models"]}


def add_to_ollama(store, manifest, data, kinds=("model",)):
    digest = hashlib.sha256(data).hexdigest()
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind in ("license", *kinds)
    ]
    write(store / "manifests" / manifest, json.dumps({"layers": layers}).encode())
    return write(store / "blobs" / f"sha256-{digest}", data)


@pytest.mark.parametrize(
    ("variable", "place"),
    [
        (None, f".cache/huggingface/hub/{SNAPSHOT}"),
        ("HF_HOME", f"other/hub/{SNAPSHOT}"),
        ("HF_HUB_CACHE", f"other/{SNAPSHOT}"),
        (None, f".cache/llama.cpp/org_repo_{FILE}"),
        ("LLAMA_CACHE", f"other/org_repo_{FILE}"),
        ("LLAMA_CACHE", f"other/{SNAPSHOT}"),
        (None, f".lmstudio/models/org/repo/{FILE}"),
        (None, f".cache/lm-studio/models/org/repo/{FILE}"),
    ],
)
def test_uses_another_tools_copy(ntx, hub, model, variable, place):
    path = write(ntx.home / place, model)
    env = {variable: ntx.home / "other"} if variable else {}
    assert ntx.ok("pull", NAME, env=env).stdout == f"{path}\n"
    assert listed(ntx, env=env)[f"{NAME}:Q4_K_M"] == str(path)
    assert hub.requests == []


def test_prefers_the_main_branch_and_keeps_its_links(ntx, hub, tmp_path, model):
    repo = ntx.home / ".cache/huggingface/hub/models--org--repo"
    write(repo / "snapshots/abc" / FILE, model)
    write(repo / "refs/main", b"def")
    TinyModel().write(tmp_path / FILE, n_shards=2)
    (repo / "snapshots/def").mkdir()
    (repo / "snapshots/def" / FILE).symlink_to(write(repo / "blobs/whole", model))
    for number, shard in enumerate(shard_paths(tmp_path / FILE, 2)):
        blob = write(repo / f"blobs/{number}", shard.read_bytes())
        (repo / "snapshots/def" / shard.name.replace("Q4_K_M", "Q8_0")).symlink_to(blob)
    assert ntx.ok("pull", NAME).stdout == f"{repo}/snapshots/def/{FILE}\n"
    assert ntx.ok("pull", f"{NAME}:Q8_0").stdout.endswith("def/m-Q8_0-00001-of-00002.gguf\n")
    assert hub.requests == []


def test_passes_over_a_cut_copy_and_a_similar_name(ntx, hub, model):
    write(ntx.home / ".lmstudio/models/org/repo" / FILE, model[:-1])
    write(ntx.home / f".cache/llama.cpp/org_repo_v2_{FILE}", model)
    write(ntx.home / ".cache/llama.cpp/manifest=org=repo_v2=latest.json", b"{}")
    assert_refused(ntx.run("pull", NAME, "--offline"), "not on this machine")
    assert [name for name in listed(ntx) if "org/" in name] == [f"{NAME}_v2:Q4_K_M"]


def test_every_listed_name_leads_to_its_file(ntx, hub, model):
    studio = ntx.home / ".lmstudio/models"
    paths = [
        write(ntx.cache / "v1/models/org/repo" / FILE, model),
        write(studio / "org/repo" / FILE, model),
        write(studio / "org/repo/m-UD-Q4_K_M.gguf", model),
        write(studio / "org/repo/deep/plain.gguf", model),
        write(studio / "my models/repo" / FILE, model),
        add_to_ollama(ntx.home / "store", "registry.ollama.ai/library/tiny/1b", model),
    ]
    write(studio / "org/repo/mmproj-F16.gguf", model)
    (studio / "org/repo/loop").symlink_to("nowhere")
    ntx.env["OLLAMA_MODELS"] = ntx.home / "store"
    models = listed(ntx)
    assert sorted(models.values()) == sorted(map(str, paths))
    for name, path in models.items():
        assert load(ntx, name).returncode == 0
        assert not name.startswith("hf:") or ntx.ok("pull", name).stdout == f"{path}\n"
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("Tiny:1B", "registry.ollama.ai/library/tiny/1b"),
        ("someone/tiny:1b", "registry.ollama.ai/someone/tiny/1b"),
        ("hf.co/org/repo:Q4_K_M", "hf.co/org/repo/Q4_K_M"),
    ],
)
def test_ollama_names(ntx, model, name, manifest):
    add_to_ollama(ntx.home / ".ollama/models", manifest, model)
    del ntx.env["OLLAMA_MODELS"]
    assert load(ntx, f"ollama:{name}").returncode == 0


def test_ollama_faults(ntx, model):
    store = ntx.env["OLLAMA_MODELS"] = ntx.home / "store"
    assert_refused(load(ntx, "ollama:a"), "ollama pull a")
    add_to_ollama(store, "registry.ollama.ai/library/a/latest", model, ("model", "adapter"))
    assert_refused(load(ntx, "ollama:a"), "LoRA")
    blob = add_to_ollama(store, "registry.ollama.ai/library/a/latest", model)
    blob.unlink()
    assert_refused(load(ntx, "ollama:a"), blob)


def test_any_shard_with_any_extension(ntx, tmp_path):
    TinyModel().write(tmp_path / "m.bin", n_shards=3, bare_first_shard=True)
    first, second, third = shard_paths(tmp_path / "m.bin", 3)
    (tmp_path / "link").symlink_to(third)
    for name in (first, second.name, "link"):
        assert load(ntx, name, cwd=tmp_path).returncode == 0

    renamed = second.rename(tmp_path / "renamed.gguf")
    assert_refused(load(ntx, third), second, "missing")
    assert_refused(load(ntx, renamed), "-00002-of-00003")
    second.write_bytes(third.read_bytes())
    assert_refused(load(ntx, first), second, "holds shard 3 of 3")


def test_shards_that_llama_cpp_split_and_merged(ntx, tmp_path, tiny_model, llama_cpp):
    tool = llama_cpp / "llama-gguf-split"
    subprocess.run([tool, "--split-max-tensors", "12", tiny_model, tmp_path / "m"], check=True)
    first, second = sorted(tmp_path.iterdir())
    subprocess.run([tool, "--merge", first, tmp_path / "merged.gguf"], check=True)
    assert load(ntx, second).returncode == load(ntx, tmp_path / "merged.gguf").returncode == 0


def test_says_what_a_path_is(ntx, tmp_path):
    assert_refused(load(ntx, tmp_path), "is a folder")
    write(tmp_path / "model.safetensors", b"")
    assert_refused(load(ntx, tmp_path), "folder of safetensors", "ntx pull")
    write(tmp_path / FILE, b"version https://git-lfs.github.com/spec/v1\n")
    assert_refused(load(ntx, tmp_path), "is a folder", FILE)
    assert_refused(load(ntx, tmp_path / FILE), "Git LFS pointer")
    os.mkfifo(tmp_path / "fifo")
    assert_refused(load(ntx, tmp_path / "fifo"), "FIFO")
    assert_refused(load(ntx, "org/repo", cwd=tmp_path), "No such file", "hf:ORG/REPO")


def test_a_unique_part_of_a_listed_name_is_that_model(ntx, hub, tmp_path, model):
    store = ntx.env["OLLAMA_MODELS"] = ntx.home / "store"
    library = "registry.ollama.ai/library"
    small = write(ntx.cache / "v1/models/org/Tiny-135M/m-Q8_0.gguf", model)
    plain = write(ntx.home / ".lmstudio/models/org/Tiny-360M/plain.gguf", model)
    latest = add_to_ollama(store, f"{library}/tiny/latest", model + bytes(32))
    tagged = add_to_ollama(store, f"{library}/tiny/8b", model + bytes(64))
    add_to_ollama(store, f"{library}/tiny/8b-q8_0", model)

    def path_of(name):
        return ntx.ok("pull", name, cwd=tmp_path).stdout.strip()

    paths = {"135m": small, "org/tiny-3": plain, "plain.gguf": plain}
    paths |= {"tiny": latest, "tiny:8b": tagged}
    assert {part: path_of(part) for part in paths} == {k: str(v) for k, v in paths.items()}
    assert "hf:org/Tiny-135M:Q8_0" in ntx.ok("pull", "135m").stderr
    assert_refused(ntx.run("pull", "q8_0"), "2 models", "hf:org/Tiny-135M:Q8_0", "tiny:8b-q8_0")
    for missing in ("ain.gguf", "./135m", "/Tiny-135M", "70b"):
        assert_refused(ntx.run("pull", missing, cwd=tmp_path), "No such file", status=1)
    assert_refused(ntx.run("pull", "hf:org/Tiny-135", "--offline"), "not on this machine")
    assert_refused(ntx.run("pull", "hf.co/org/new:Q4_0"), "name it as hf:org/new:Q4_0")
    assert str(write(tmp_path / "135m", model)) == path_of("135m")
    assert hub.requests == []
