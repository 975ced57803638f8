"""A model on the server is refused, or planned, from its headers alone."""

import pytest

from tests.hub.mock_hub import NAME
from tests.hub.repository import Repository
from tests.support.programs import assert_refused
from tests.support.tiny import TinyModel, shard_paths

LARGE = {"type": "F32", "n_layers": 8}  # 20 MB
PLAN = ("plan", "--backend", "cpu", "--vram", "1G", "--ram", "1G", "-m")


def serve(hub, tmp_path, n_shards=1, **changes):
    path = tmp_path / "m-F32.gguf"
    first = TinyModel(**LARGE, **changes).write(path, n_shards=n_shards)
    hub.files = {shard.name: shard.read_bytes() for shard in shard_paths(path, n_shards)}
    return first


def stored(ntx):
    return [path.name for path in ntx.cache.rglob("*") if path.is_file() and path.name != "lock"]


@pytest.mark.parametrize("command", [("pull",), ("run", "-p", "a", "-m"), ("plan", "-m")])
def test_an_unsupported_architecture_is_not_downloaded(ntx, hub, tmp_path, command):
    serve(hub, tmp_path, metadata={"general.architecture": "mamba"})
    assert_refused(ntx.run(*command, NAME), "'mamba'", "llama", status=1)
    assert hub.sent_bytes < 2 << 20
    assert stored(ntx) == []


@pytest.mark.parametrize("ignores_range", [False, True])
def test_nor_is_an_unsupported_tokenizer(ntx, hub, tmp_path, ignores_range):
    serve(hub, tmp_path, metadata={"tokenizer.ggml.model": "rwkv"})
    hub.ignores_range = ignores_range
    assert_refused(ntx.run("pull", NAME), NAME, "not downloaded", '"rwkv"', status=1)
    assert stored(ntx) == []


def same_in_any_folder(plan):
    return {key: plan[key] for key in plan if key not in ("model", "io", "expected_decode_tok_s")}


@pytest.mark.parametrize("n_shards", [1, 3])
def test_a_plan_needs_only_headers(ntx, hub, tmp_path, n_shards):
    path = serve(hub, tmp_path, n_shards)
    plan = ntx.json(*PLAN, NAME)
    assert hub.sent_bytes < (2 << 20) * n_shards
    assert stored(ntx) == []
    assert same_in_any_folder(plan) == same_in_any_folder(ntx.json(*PLAN, path))
    ntx.ok("run", "-m", NAME, "-p", "a", "-n", 1, "--backend", "cpu")


def test_so_does_that_of_a_conversion(ntx, hub):
    hub.files = Repository().files()
    plan = ntx.json(*PLAN, NAME)
    assert all(name.endswith(".json") for name, _ in hub.downloads())
    ntx.ok("pull", NAME)
    assert same_in_any_folder(plan) == same_in_any_folder(ntx.json(*PLAN, NAME))
