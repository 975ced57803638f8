"""What `ntx batch` makes of each line, and of the file that they are in."""

import gzip
import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.batch.jobs import CPU, answers, jsonl, records, requests, write
from tests.cli.terminal import Terminal
from tests.support.build import IS_SANITIZED
from tests.support.programs import assert_refused
from tests.support.tiny import FIRST_BYTE, TinyModel

HELLO = [{"role": "user", "content": "hello"}]


def test_every_form_of_line_gives_what_run_gives(ntx, model, tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "one"}},
        {"prompt": "one", "url": "https://example.com/"},
        {"custom_id": "c", "url": "/v1/chat/completions", "body": {"messages": HELLO}},
        {"custom_id": 4, "messages": HELLO},
    ]
    source, out = write(tmp_path / "in", lines), tmp_path / "out"
    options = ("-n", 12, "--seed", 5, "--ignore-eos")
    with ntx.up(model, *CPU):
        summary = ntx.json("batch", "-i", source, "-o", out, *options)
        text = ntx.json("run", "-p", "one", *options)["text"]
        chat = ntx.json("run", "-p", "user: hello\nassistant:", *options)["text"]
    assert summary == {"lines": 4, "resumed_lines": 0, "generated_tokens": 48}
    found = records(out)
    assert [(r["custom_id"], r["line"]) for r in found] == [("a", 1), (None, 2), ("c", 3), (4, 4)]
    assert all(r["error"] is None and r["response"]["status_code"] == 200 for r in found)
    bodies = [r["response"]["body"] for r in found]
    assert [Completion(**body).choices[0].text for body in bodies[:2]] == [text] * 2
    contents = [ChatCompletion(**body).choices[0].message.content for body in bodies[2:]]
    assert [content.strip() for content in contents] == [chat.strip()] * 2


def test_a_line_that_fails_while_generating_gets_an_error(ntx, tmp_path):
    table = TinyModel().all_tensors()["token_embd.weight"].values()
    table[FIRST_BYTE + ord("!")] = float("nan")
    model = TinyModel(tensors={"token_embd.weight": table}).write(tmp_path / "model.gguf")
    source, out = write(tmp_path / "in", [{"prompt": "a!"}, {"prompt": "a"}]), tmp_path / "out"
    result = ntx.run("batch", "-m", model, "-i", source, "-o", out, "-n", 1, "-q", *CPU)
    assert_refused(result, "1 of 2 lines failed", status=3)
    failed, done = records(out)
    assert "not numbers" in failed["error"]["message"]
    assert done["error"] is None


def test_a_bad_line_gets_an_error_and_the_rest_go_on(ntx, model, tmp_path):
    bad = {
        "not valid JSON": '{"prompt": "cut',
        "JSON object": "[1, 2]",
        "neither": {"custom_id": "kept", "promt": "x"},
        "both": {"prompt": "x", "messages": HELLO},
        "url must": {"url": "/v1/embeddings", "body": {"input": "x"}},
        "POST": {"method": "GET", "url": "/v1/completions", "body": {"prompt": "x"}},
        "body must": {"url": "/v1/completions", "body": "x"},
        "temperature": {"prompt": "x", "temperature": -1},
        "context": {"prompt": "#" * 300},
        "nested": '{"prompt": ' + "[" * 100_000,
        "16.0 MiB": {"prompt": "x" * (16 << 20)},
        "not UTF-8": {"prompt": "LATIN"},
    }
    source, out = tmp_path / "in", tmp_path / "out"
    text = jsonl([*bad.values(), *requests(2)])
    source.write_bytes(text.encode().replace(b"LATIN", b"caf\xe9"))
    with ntx.up(model, "--kv-size", 256, *CPU):
        for _ in range(2):  # the status is the job's, not the run's
            result = ntx.run("batch", "-i", source, "-o", out, "-n", 2, "-q")
            assert_refused(result, f"{len(bad)} of {len(bad) + 2} lines failed", status=3)
    found = records(out)
    for words, record in zip(bad, found, strict=False):
        assert words in record["error"]["message"]
        assert record["response"] is None
    assert found[2]["custom_id"] == "kept"
    assert [record["error"] for record in found[len(bad) :]] == [None, None]


def test_files_as_people_save_them_give_the_same_answers(ntx, model, tmp_path):
    text = jsonl(requests(3))
    crlf = text.replace("\n", "\r\n")
    same_lines = [
        text.encode("utf-8-sig"),
        crlf.encode(),
        text.replace("\n", "\r").encode(),
        text.rstrip().encode(),
        b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
        *(("\ufeff" + crlf).encode(f"utf-16-{order}") for order in ("le", "be")),
    ]
    source, clean, out = write(tmp_path / "in", requests(3)), tmp_path / "clean", tmp_path / "out"
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", clean)
        for data in [*same_lines, ("\n" + crlf.replace("\n", "\n \t\r\n")).encode()]:
            source.write_bytes(data)
            ntx.ok("batch", "-i", source, "-o", out, "--overwrite")
            assert answers(out) == answers(clean)
            if data in same_lines:
                assert ntx.json("batch", "-i", source, "-o", clean)["resumed_lines"] == 3
        assert [record["line"] for record in records(out)] == [2, 4, 6]
        ntx.ok("batch", "-i", "-", "-o", out, "--overwrite", input=text)
        assert answers(out) == answers(clean)


def test_utf_16_of_many_blocks(ntx, model, tmp_path):
    source, out, names = tmp_path / "in", tmp_path / "out", ["😀" * 3000, "a" + "😀" * 3000]
    source.write_bytes(jsonl({"custom_id": name, "prompt": "a"} for name in names).encode("utf-16"))
    ntx.ok("batch", "-m", model, "-i", "-", "-o", out, "-n", 1, *CPU, input=source.read_bytes())
    assert [record["custom_id"] for record in records(out)] == names
    result = ntx.run("batch", "-m", model, "-i", source, "-o", source, "--overwrite")
    assert_refused(result, "that is the input")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps(requests(2)).encode(), "one JSON document"),
        (json.dumps(requests(2), indent=2).encode(), "one JSON document"),
        (json.dumps(requests(1)[0], indent=2).encode(), "one JSON document"),
        (gzip.compress(b"{}\n"), "gzip"),
        ("{}\n".encode("utf-32"), "UTF-32"),
        ("{}\n".encode("utf-16-le"), "without a byte order mark"),
        ('{}\n"\ud83d"\n'.encode("utf-16", "surrogatepass"), "damaged at offset 10"),
    ],
    ids=["array", "indented array", "indented object", "gzip", "utf-32", "utf-16", "cut"],
)
def test_what_is_not_json_lines_is_named(ntx, model, tmp_path, data, words):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_bytes(data)
    assert_refused(ntx.run("batch", "-m", model, "-i", source, "-o", out), source, words, status=1)
    assert not out.exists()


def test_shards_divide_the_requests(ntx, model, tmp_path):
    source = tmp_path / "in"
    source.write_text(jsonl(requests(7)).replace("\n", "\n\n"), encoding="utf-8")
    with ntx.up(model, *CPU):
        ntx.ok("batch", "-i", source, "-o", tmp_path / "all")
        whole = answers(tmp_path / "all")
        for index, count in ((0, 3), (1, 3), (2, 3), (8, 9)):
            out = tmp_path / f"out{index}"
            ntx.ok("batch", "-i", source, "-o", out, "--shard", f"{index}/{count}")
            assert answers(out) == whole[index::count]
        for shard in ("3/3", "-1/2", "0/0", "1", "a/b", "1/2/3"):
            result = ntx.run("batch", "-i", source, "-o", tmp_path / "no", "--shard", shard)
            assert_refused(result, "--shard", status=2)


@pytest.mark.skipif(IS_SANITIZED, reason="ASan cannot run under a limit on its heap")
def test_a_large_input_is_not_held_in_memory(ntx, model, tmp_path):
    """The frontend alone, under a limit on its heap of half the input's size."""
    source, out = tmp_path / "in", tmp_path / "out"
    write(source, ({"prompt": "x", "user": "u" * (1 << 18)} for _ in range(256)))
    command = ("batch", "-i", source, "-o", out, "-n", 1)
    limit = ("prlimit", f"--data={32 << 20}")
    with ntx.up(model, *CPU):
        ntx.ok(*command, program="ntx-frontend", prefix=limit)
    assert len(records(out)) == 256


def test_a_terminal_gets_a_bar_with_the_time_left(ntx, model, tmp_path):
    source = write(tmp_path / "in", requests(20_000))
    with Terminal(
        ntx, "batch", "-m", model, "-i", source, "-o", tmp_path / "out", *CPU
    ) as terminal:
        terminal.expect(" / 20000 lines")
        terminal.expect(" left")
        terminal.press_ctrl_c()
        assert terminal.finish() == 130
    assert f"stopped with {len(records(tmp_path / 'out'))} of 20000" in terminal.screen()[-2]


def test_the_options_for_reasoning_are_defaults_and_part_of_the_job(ntx, model, tmp_path):
    template, out = tmp_path / "tell.jinja", tmp_path / "out"
    template.write_text("{{ raise_exception('thinking is ' ~ enable_thinking) }}")
    line = {"messages": [{"role": "user", "content": "hi"}]}
    source = write(tmp_path / "in", [line, line | {"reasoning_effort": "high"}])
    command = ("batch", "-i", source, "-o", out, "--template", template)
    with ntx.up(model, *CPU):
        assert ntx.run(*command, "-rea", "off").returncode == 3
        for other in ((), ("-rea", "off", "--reasoning-budget", 9)):
            assert_refused(ntx.run(*command, *other), "--overwrite", status=1)
    told = [record["error"]["message"].rpartition("thinking is ")[2] for record in records(out)]
    assert [text.split()[0] for text in told] == ["False", "True"]
