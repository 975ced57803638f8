"""A model of Ollama's keeps the name, system message and parameters of its Modelfile."""

import hashlib
import json

import pytest

from tests.batch.jobs import write
from tests.cli.models import Control, write_scripted
from tests.serve.server import Server
from tests.support.programs import assert_refused

JINJA = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
GO = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}</s>{{ end }}[assistant]"
SCRIPT = [" one", " two", Control("<|next|>"), " three"]
CPU = ("--backend", "cpu", "--threads", 1)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("modelfile") / "m.gguf"
    metadata = {"tokenizer.chat_template": JINJA, "tokenizer.ggml.add_space_prefix": False}
    write_scripted(path, SCRIPT, metadata=metadata)
    return path


@pytest.fixture
def create(ntx, weights):
    """As `ollama create` does. Gives the name for -m."""

    def run(name, **layers):
        store, listed = ntx.home / ".ollama/models", []
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        for kind, value in ({"model": weights} | layers).items():
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            data = weights.read_bytes() if kind == "model" else text.encode()
            digest = hashlib.sha256(data).hexdigest()
            if not (blob := store / f"blobs/sha256-{digest}").exists():
                blob.write_bytes(data)
            listed.append(
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            )
        folder = store / "manifests/registry.ollama.ai/library" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "latest").write_text(json.dumps({"layers": listed}))
        return f"ollama:{name}"

    return run


def prompt(ntx, *args):
    return ntx.json("chat", "-p", "hi", "-n", 0, *args)["prompt_ids"]


def test_the_system_message_stands_in_for_a_missing_one(ntx, weights, create):
    mario, luigi = create("mario", system="Be Mario."), create("luigi", system="Be Luigi.")
    as_mario, as_luigi = (
        prompt(ntx, "-m", weights, "--system", f"Be {n}.") for n in ("Mario", "Luigi")
    )
    assert prompt(ntx, "-m", mario) == as_mario
    with ntx.up(mario, *CPU):
        assert prompt(ntx) == as_mario
        assert prompt(ntx, "--system", "Be Luigi.") == prompt(ntx, "-m", luigi) == as_luigi
    assert list(ntx.run_dir.iterdir()) == []


def test_a_server_has_its_name_and_examples(ntx, create):
    examples = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    name = create("mario", system="Be Mario.", messages=examples, params={"num_predict": 2})
    with Server(ntx, "-m", name, *CPU) as server:
        assert [model["id"] for model in server.get("/v1/models").json["data"]] == ["mario"]
        rendered = server.ok("/apply-template", {"messages": [{"role": "user", "content": "hi"}]})
        assert server.chat()["choices"][0]["message"]["content"].strip() == "one two"
    turns = "[system]Be Mario.", "[user]a", "[assistant]b", "[user]hi", "[assistant]"
    assert rendered["prompt"] == "</s>".join(turns)


@pytest.mark.parametrize(("stop", "text"), [("tw", " one "), ("<|next|>", " one two")])
def test_its_stops_end_an_answer(ntx, create, stop, text):
    name = create("m", params={"stop": [stop]})
    assert ntx.json("run", "-m", name, "-p", "a", "-n", 9)["text"] == text


def test_its_parameters_are_the_defaults(ntx, create):
    name = create("m", params={"temperature": 0.25, "top_k": 7, "seed": 5, "num_ctx": 640})
    said = ntx.ok("chat", "-m", name, "-p", "a", "-n", 1, "-v", "--top-k", 3).stderr
    assert all(words in said for words in ("--temp 0.25 --top-k 3 ", "--seed 5\n"))
    assert ntx.json("plan", "-m", name)["ctx_size"] == 640
    assert ntx.json("plan", "-m", name, "-c", 1024)["ctx_size"] == 1024
    bad = create("bad", params={"top_p": 2})
    assert_refused(ntx.run("chat", "-m", bad, "-p", "a"), "Modelfile of bad", "top_p")


def test_a_server_of_several_gives_each_its_own(ntx, create):
    create("mario", system="Be Mario.", params={"top_k": 3})
    create("luigi", system="Be Luigi.")
    with Server(ntx, *CPU) as server:
        props = server.get("/props?model=mario").json
        assert props["default_generation_settings"]["params"]["top_k"] == 3
        hello = [{"role": "user", "content": "hi"}]
        for name in "mario", "luigi:latest", "ollama:mario":
            assert ("Be Mario." in server.rendered(hello, model=name)) == ("mario" in name)
        assert server.get("/props?model=mario").json == props


def test_a_batch_does_not_mix_two_modelfiles(ntx, create, tmp_path):
    source = write(tmp_path / "in", [{"messages": [{"role": "user", "content": "hi"}]}])
    command = ("batch", "-i", source, "-o", tmp_path / "out", "-n", 1, "-m")
    ntx.ok(*command, create("mario", system="Be Mario."))
    assert_refused(ntx.run(*command, create("luigi", system="Be Luigi.")), "different options")


def test_libntx_takes_them_too(ntx, create):
    name = create("m", system="Be Mario.", params={"stop": ["<|next|>"]})
    result = ntx.ok(name, "hi", program="tests/libntx/example")
    assert result.stdout.strip() == "one two"
    assert result.stderr.startswith(f"{len(prompt(ntx, '-m', name))} tokens in")


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"template": GO, "params": {"mirostat": 0, "num_gpu": 9}}, None),
        ({"template": "### Instruction: {{ .Prompt }}</s>"}, '"###"'),
        ({"template": GO.replace("</s>", "")}, '"</s>"'),
        ({"template": "{{ .Prompt }}"}, "TEMPLATE"),
        ({"params": {"mirostat": 2}}, "mirostat"),
    ],
)
def test_what_cannot_be_applied_is_named(ntx, create, layers, words):
    notes = ntx.ok("chat", "-m", create("mario", **layers), "-p", "a", "-n", 1).stderr.splitlines()
    assert [words in note for note in notes if "mario" in note] == [True] * bool(words)
