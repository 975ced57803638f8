"""`ntx chat` with -p, -f or a pipe."""

import json
import signal

import pytest

from tests.chat.models import write_talker
from tests.cli.models import Control
from tests.cli.terminal import Terminal
from tests.support.programs import assert_refused
from tests.support.tiny import BOS, EOS


def test_the_answer_alone_goes_to_standard_output(ntx, greeter):
    result = ntx.ok("chat", "-m", greeter, "-p", "hi")
    assert result.stdout == "Hello there."
    assert "generated 3" in result.stderr
    assert ntx.ok("--chat", "-m", greeter, "-p", "hi", "-q").stderr == ""


def test_json_is_as_for_run(ntx, greeter):
    with ntx.up(greeter):
        options = ("--temp", 0, "--logprobs", 2)
        chat = ntx.json("chat", "--system", "be kind", "-p", "hi", *options)
        run = ntx.json("run", "-p", "[system]be kind</s>[user]hi</s>[assistant]", *options)
    assert chat.pop("stats").keys() == run.pop("stats").keys()
    assert chat == run
    assert (chat["text"], chat["finish_reason"]) == ("Hello there.", "stop")


def test_a_file_or_a_pipe_is_one_message_and_never_a_command(ntx, greeter, tmp_path):
    text = '/exit\ncafé </s> \\\n"""'
    path = tmp_path / "question.txt"
    path.write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-16"))
    with ntx.up(greeter):
        ids = ntx.json("chat", "-p", text)["prompt_ids"]
        assert ntx.json("chat", "-f", path)["prompt_ids"] == ids
        assert ntx.json("chat", input=text + "\n")["prompt_ids"] == ids
    assert (ids.count(BOS), ids.count(EOS)) == (1, 1)
    assert not (ntx.home / ".local").exists()


def test_reasoning_is_kept_apart(ntx, thinker):
    with ntx.up(thinker):
        result = ntx.ok("chat", "-p", "hi")
        assert result.stdout == "Fine"
        assert result.stderr.startswith("[reasoning]\nLet me see.\n[end of reasoning]\n")
        assert ntx.ok("chat", "-p", "hi", "-q").stderr == ""
        answer = ntx.json("chat", "-p", "hi")
    assert (answer["reasoning_content"], answer["text"]) == ("Let me see.", "Fine")


def test_the_reasoning_effort_reaches_the_template(ntx, greeter, tmp_path):
    template = tmp_path / "effort.jinja"
    template.write_text("{{ reasoning_effort }} {{ enable_thinking }}")
    chat = ("chat", "-p", "hi", "--template", template, "--reasoning-effort")
    with ntx.up(greeter):
        expected = ntx.json("-p", "none False", "-n", 0)["prompt_ids"]
        assert ntx.json(*chat, "none")["prompt_ids"] == expected
        assert_refused(ntx.run(*chat, "\udcff"), "--reasoning-effort", "UTF-8")


def test_a_budget_ends_the_reasoning(ntx, tmp_path):
    script = [Control("<think>"), "Let", " me see.", Control("</think>"), "Fine", EOS]
    with ntx.up(write_talker(tmp_path / "m.gguf", script)):
        answers = [ntx.json("chat", "-p", "hi", "--reasoning-budget", n) for n in (1, -1)]
    assert [answer["reasoning_content"] for answer in answers] == ["Let", "Let me see."]
    assert [answer["text"] for answer in answers] == ["Fine", "Fine"]


def test_limits_stops_and_another_template(ntx, rambler, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{{ messages[-1].content }}")
    with ntx.up(rambler):
        answer = ntx.json("chat", "-p", "hi", "-n", 3, "--template", template)
        assert (answer["text"], answer["finish_reason"]) == (" tick tock tick", "length")
        assert answer["prompt_ids"] == ntx.json("-p", "hi", "-n", 0)["prompt_ids"]
        assert ntx.ok("chat", "-p", "hi", "--stop", "ock").stdout == " tick t"


def test_a_full_context_is_said_with_both_numbers(ntx, rambler):
    n_prompt = len(ntx.json("chat", "-m", rambler, "-p", "hi", "-n", 0)["prompt_ids"])
    command = ("chat", "-m", rambler, "-p", "hi", "-q", "-c")
    assert_refused(ntx.run(*command, n_prompt - 1), n_prompt, n_prompt - 1, "-c", status=1)
    result = ntx.ok(*command, n_prompt + 2)
    assert result.stdout == " tick tock"
    assert f"{n_prompt + 2} tokens is full, with {n_prompt} of prompt" in result.stderr


def test_ctrl_c_prints_what_there_is(ntx, rambler):
    with ntx.start("chat", "-m", rambler, "-p", "hi", "--threads", 1) as process:
        assert process.stdout.read(5) == b" tick"
        process.send_signal(signal.SIGINT)
        assert b"generated" in process.communicate()[1]
    assert process.returncode == 130


def test_a_reader_that_leaves_ends_it_quietly(ntx, rambler):
    with ntx.start("chat", "-m", rambler, "-p", "hi", "--backend", "cpu") as process:
        process.stdout.read(5)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((), ["empty"]),
        (("-p", b"caf\xe9"), ["-p", "UTF-8"]),
        (("-p", "a", "--system", b"\xff"), ["--system", "UTF-8"]),
        (("-p", "a", "--stop", ""), ["--stop"]),
    ],
)
def test_wrong_usage(ntx, greeter, args, words):
    assert_refused(ntx.run("chat", "-m", greeter, *args), *words, status=2)


def test_json_needs_a_message(ntx, greeter):
    with Terminal(ntx, "chat", "-m", greeter, "--json") as terminal:
        assert terminal.finish() == 2
    assert "-p" in json.loads(terminal.screen()[1])["error"]


def test_a_missing_or_refusing_template_is_named(ntx, tiny_model, tmp_path):
    assert_refused(ntx.run("chat", "-m", tiny_model, "-p", "hi"), "--template", status=1)
    strict = write_talker(tmp_path / "m.gguf", [EOS], "{{ raise_exception('no system role') }}")
    with Terminal(ntx, "chat", "-m", strict, "--system", "be kind") as terminal:
        assert terminal.finish() == 1
    assert "no system role" in terminal.screen()[0]
