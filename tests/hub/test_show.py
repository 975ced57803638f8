"""`ntx show` against what the `gguf` package reads from the same files."""

import re

from gguf import GGUFReader

from tests.hub.mock_hub import NAME
from tests.hub.test_headers import serve, stored
from tests.support.tiny import TinyModel, shard_paths

AGENT_TEMPLATE = "{{ messages }} <tool_call> </tool_call> <think> </think>"


def test_a_split_model(ntx, tmp_path):
    metadata = {"tokenizer.chat_template": AGENT_TEMPLATE, "general.name": "Big\x1b[2J\nmix"}
    model = TinyModel(architecture="qwen3moe", n_layers=3, ctx_size=768, metadata=metadata)
    first = model.write(tmp_path / "m.gguf", n_shards=2)
    shards = shard_paths(tmp_path / "m.gguf", 2)
    assert ntx.json("show", shards[1]) == {
        "name": metadata["general.name"],
        "path": str(first),
        "family": "qwen3moe",
        "size_bytes": sum(path.stat().st_size for path in shards),
        "parameters": sum(t.n_elements for path in shards for t in GGUFReader(path).tensors),
        "type": "Q8_0",
        "layers": 3,
        "experts": 8,
        "ctx_size": 768,
        "template": True,
        "tools": True,
        "reasoning": True,
        "draft": {"kind": "none", "path": None},
        "unsupported": None,
    }
    text = ntx.ok("show", first).stdout
    assert re.search(r"^family +qwen3moe.*^context +768 tokens.*^tools +yes", text, re.M | re.S)
    assert "\x1b" not in text


def test_drafts(ntx, tmp_path):
    large = TinyModel(n_layers=16).write(tmp_path / "large.gguf")
    small = TinyModel(n_layers=1).write(tmp_path / "small.gguf")
    assert ntx.json("show", large)["draft"] == {"kind": "model", "path": str(small)}
    inside = TinyModel(architecture="qwen35", mtp="inside").write(tmp_path / "inside.gguf")
    assert ntx.json("show", inside)["draft"] == {"kind": "mtp", "path": None}


def test_a_model_that_is_not_here_and_cannot_run(ntx, hub, tmp_path):
    path = serve(hub, tmp_path, metadata={"general.architecture": "mamba"})
    shown = ntx.json("show", NAME)
    assert (shown["path"], shown["size_bytes"]) == (None, path.stat().st_size)
    assert (shown["template"], shown["tools"], shown["reasoning"]) == (False, False, False)
    assert "'mamba'" in shown["unsupported"]
    assert hub.sent_bytes < 2 << 20
    assert stored(ntx) == []
