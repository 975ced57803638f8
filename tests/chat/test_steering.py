"""Going back, changing settings, and going on from a full context."""

import json
import os
import re
import signal

from tests.chat.chat import PROMPT, Chat
from tests.chat.models import GREETING, TEMPLATE, write_talker
from tests.chat.test_dialogue import pid_of, speed_line
from tests.support.programs import stopped
from tests.support.tiny import TinyModel


def test_undo_and_retry(ntx, rambler):
    with Chat(ntx, rambler, "-n", 1, "--system", "be kind") as chat:
        assert "no message" in chat.enter("/undo")
        assert "no message" in chat.enter("/retry")
        chat.enter("one")
        chat.enter("é" * 30)
        chat.enter("/set n 2")
        chat.enter("/retry")
        contents = [message["content"] for message in chat.messages()]
        assert contents == ["be kind", "one", " tick", "é" * 30, " tick tock"]
        assert f'took back "{"é" * 22}..."' in chat.enter("/undo")
        assert chat.questions() == ["one"]
        chat.enter("/undo")
        assert chat.messages() == [{"role": "system", "content": "be kind"}]


def test_a_retry_that_is_stopped_keeps_the_old_answer(ntx, greeter):
    with Chat(ntx, greeter) as chat:
        chat.enter("hi")
        before = chat.messages()
        with stopped(pid_of(ntx, "ntx-gpuworker")):
            chat.type("/retry\r")
            chat.read_until("reading the conversation")
            os.kill(pid_of(ntx, "ntx-frontend"), signal.SIGINT)
            assert "the old one stays" in chat.read_until(PROMPT)
        assert chat.messages() == before


def test_a_setting_has_the_effect_of_its_option(ntx, tmp_path):
    model = TinyModel(metadata={"tokenizer.chat_template": TEMPLATE}).write(tmp_path / "m.gguf")
    options = ("--temp", 1.5, "--top-k", 9, "--seed", 7, "-n", 12, "--ignore-eos")
    expected = ntx.json("chat", model, "-p", "hi", "--backend", "cpu", *options)["text"]
    with Chat(ntx, model, "-n", 3, "--ignore-eos") as chat:
        chat.enter("hi")
        for words in ("parameter temperature 1.5", "top_k=9", "--seed 7", "num_predict 12"):
            assert " is " in chat.enter(f"/set {words}")
        shown = chat.enter("/set")
        assert re.search(r"temp +1.5\n +top-k +9\n(.*\n)* +seed +7\n +n-predict +12\n", shown)
        mistakes = {
            "top-p 2": "0 to 1",
            "repeat-penalty 0": "above 0",
            "temp": "one value",
            "temp 1 2": "one value",
            "parameter": "one value",
            "vram 1G": "no setting 'vram'",
            "parameter num_ctx 9": "-c N",
            "system be kind": "/system",
        }
        for words, cure in mistakes.items():
            assert cure in chat.enter(f"/set {words}").partition("ntx: ")[2]
        assert chat.enter("/set") == shown
        chat.enter("/retry")
        assert chat.messages()[1]["content"] == expected
        chat.enter("/retry")
        assert chat.messages()[1]["content"] != expected


def test_reasoning_can_be_set(ntx, tmp_path):
    tell = "{{ raise_exception('is ' ~ enable_thinking ~ ' ' ~ (reasoning_effort or 'usual')) }}"
    template = "{% if messages[-1].content == 'tell' %}" + tell + "{% endif %}" + TEMPLATE
    with Chat(ntx, write_talker(tmp_path / "m.gguf", GREETING, template), "-rea", "off") as chat:
        assert "is False usual" in chat.enter("tell")
        settings = {
            "think": "True usual",
            "think high": "True high",
            "nothink": "False usual",
            "reasoning-effort none": "False none",
            "reasoning auto": "True usual",
        }
        for words, expected in settings.items():
            chat.enter(f"/set {words}")
            assert f"is {expected}" in chat.enter("tell")


def test_a_full_context_leaves_out_the_oldest_turns_and_saves_them_all(ntx, greeter):
    questions = [f"q{i}" for i in range(14)]
    with Chat(ntx, greeter, "-c", 256, "--system", "be kind") as chat:
        shown = [chat.enter(question) for question in questions]
        sizes = [speed_line(text)[0] for text in shown]
        notes = [re.search(r'the (\d+) messages before "q(\d+)"', text) for text in shown]
        assert 1 <= sum(map(bool, notes)) <= 3
        for i in range(1, len(questions)):
            assert (sizes[i] < sizes[i - 1]) == bool(notes[i])
            if note := notes[i]:
                assert int(note[1]) == 2 * int(note[2])
                # The prompt is as long as that of a chat which began there.
                assert 0 <= sizes[i] - sizes[i - int(note[2])] <= 4
                assert sizes[i] <= 128
        assert re.search(r"not sent: .* holds 256; give -c", chat.enter("x" * 300))
        assert chat.questions() == questions

        saved = (ntx.home / "now.json").read_bytes()
        chat.enter("/clear")
        assert "loaded 29 messages" in chat.enter("/load now.json")
        assert "no longer sees" in chat.enter("more")
        assert chat.messages()[:-2] == json.loads(saved)["messages"]


def test_an_answer_that_fills_the_context_can_be_retried_or_followed(ntx, rambler):
    with Chat(ntx, rambler, "-c", 128, "-n", 1) as chat:
        chat.enter("one")
        chat.enter("/set n -1")
        shown = chat.enter("two")
        assert re.search(r"context of 128 tokens is full.* -c.*/retry", shown)
        again = chat.enter("/retry")
        assert 'the 2 messages before "two"' in again
        assert speed_line(again)[2] > speed_line(shown)[2]
        assert 'the 4 messages before "three"' in chat.enter("three")
        assert chat.questions() == ["one", "two", "three"]
