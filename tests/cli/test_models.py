"""`ntx tokenize`, `pull` and `list`, as commands; their insides have tests of their own."""

import json
import shutil

from tests.cli.models import byte_tokens
from tests.support.programs import assert_refused
from tests.support.tiny import BOS, EOS, TinyModel, shard_paths, write_gguf


def test_tokenize_takes_a_vocabulary_alone_and_every_byte(ntx, tmp_path):
    path = tmp_path / "vocabulary.gguf"
    write_gguf(path, TinyModel().all_metadata(), {})

    def tokenize(text, *options):
        return json.loads(ntx.ok("tokenize", "-m", path, *options, input=text).stdout)

    assert tokenize("") == [BOS]
    assert tokenize("", "--no-bos") == []
    assert tokenize("\ufeff\0\r\n")[2:] == byte_tokens("\ufeff\0\r\n")
    assert tokenize("</s>") == [BOS, EOS]
    assert EOS not in tokenize("</s>", "--no-special")
    assert_refused(ntx.run("-m", path, "-p", "a", "--backend", "cpu"), path.name, status=1)


def test_any_shard_names_a_split_model(ntx, tiny_model, tmp_path):
    TinyModel().write(tmp_path / "m.gguf", n_shards=3)
    first, second, _ = shard_paths(tmp_path / "m.gguf", 3)
    command = ("-p", "the", "-n", 4, "--seed", 1)
    expected = ntx.json("-m", tiny_model, *command)["output_ids"]
    assert ntx.json("-m", second, *command)["output_ids"] == expected
    assert ntx.ok("pull", second).stdout == f"{first}\n"
    assert ntx.json("pull", second) == {"path": str(first)}


def test_list_gives_names_that_run(ntx, tiny_model):
    assert ntx.json("list") == {"models": []}
    assert ntx.ok("list").stdout == ""
    folder = ntx.home / ".lmstudio/models/org/repo"
    folder.mkdir(parents=True)
    path = shutil.copy(tiny_model, folder / "two\nlines-Q8_0.gguf")

    (model,) = ntx.json("list")["models"]
    assert (model["path"], model["size_bytes"]) == (str(path), tiny_model.stat().st_size)
    assert len(ntx.ok("list").stdout.splitlines()) == 1
    ntx.ok("-m", model["name"], "--offline", "-p", "a", "-n", 1)


def test_a_model_is_a_plain_argument(ntx, tiny_model):
    folder = ntx.cache / "v1/models/org/Little"
    folder.mkdir(parents=True)
    path = shutil.copy(tiny_model, folder / "m-Q8_0.gguf")
    asked = ("-p", "the", "-n", 4, "--seed", 1)
    expected = ntx.json("-m", path, *asked)["output_ids"]
    assert ntx.json("run", path, *asked)["output_ids"] == expected
    assert ntx.json("run", *asked, "little")["output_ids"] == expected
    assert ntx.json("plan", "hf:org/Little:Q8_0")["weight_bytes"]
    assert ntx.json("bench", "little", "-p", 0, "-n", 2, "-r", 1)["pass_ms"]
    ntx.ok("up", "little", "--detach")
    try:
        assert_refused(ntx.run("run", path, *asked, "--ram", 0), "attaches")
    finally:
        ntx.ok("down")
