"""Reasoning ends at its budget, under each API's name for that."""

import pytest

from tests.cli.models import Control, byte_tokens
from tests.serve.server import CHAT, HELLO, MESSAGES, RESPONSES, TEXT
from tests.serve.test_answers import chatted
from tests.support.tiny import EOS

THINKING = [Control("<think>"), "one", " two", " three", Control("</think>"), "[4]", EOS]
OPENING = {"tokenizer.chat_template": "{{ messages[0].content }} </think> <think>"}


def test_each_name_of_the_budget(scripted):
    with scripted(THINKING) as server:
        for fields in (
            {"reasoning": {"max_tokens": 2}},
            {"reasoning_budget": 2},
            {"thinking_budget_tokens": 2},
        ):
            assert chatted(server, **fields) == ("one two", "[4]", [], "stop")
        for budget in (-1, 3, 4):
            assert chatted(server, reasoning_budget=budget)[:2] == ("one two three", "[4]")

        body = {"messages": HELLO, "thinking": {"type": "enabled", "budget_tokens": 1}}
        thought, text = server.ok(MESSAGES, body | {"max_tokens": 99})["content"]
        assert (thought["thinking"], text["text"]) == ("one", "[4]")
        output = server.ok(RESPONSES, {"input": "a", "reasoning": {"max_tokens": 1}})["output"]
        assert [item["content"][0]["text"] for item in output] == ["one", "[4]"]

        server.post(CHAT, {"messages": HELLO, "reasoning_budget": "2"}).assert_error(400)
        server.post(TEXT, {"prompt": "a", "reasoning_budget": 2}).assert_error(400)


@pytest.mark.parametrize("guesses", ["--no-spec", "--lookup"])
def test_it_goes_with_a_schema_logprobs_and_guesses(scripted, guesses):
    """The first message shows the lookup a longer thought."""
    messages = [{"role": "user", "content": "one two three"}]
    with scripted(THINKING, guesses, metadata=OPENING) as server:
        for budget, thought in enumerate(["", "one", "one two"]):
            fields = {"messages": messages, "reasoning_budget": budget}
            assert chatted(server, json_schema={"type": "array"}, **fields)[:2] == (thought, "[4]")
            listed = server.chat(logprobs=True, **fields)["choices"][0]["logprobs"]["content"]
            assert [each["token"] for each in listed if each["logprob"] < -10] == ["</think>"]


def test_a_closing_tag_of_several_tokens(scripted):
    script = ["<think>", "one", " two", "</think>", "Never", *byte_tokens(">"), "So", EOS]
    with scripted(script) as server:
        assert chatted(server, reasoning_budget=1) == ("one", "So", [], "stop")


def test_harmonys_analysis_cannot_begin_anew(scripted):
    """After `assistant` this model always opens its analysis, whose own end it never reaches."""
    script = [Control("<|channel|>"), "analysis", Control("<|message|>"), "one", " two", EOS]
    script += [Control(f"<|{name}|>") for name in ("start", "end", "call", "return")]
    template = "{# <|channel|> <|message|> #}{{ messages[0].content }}"
    metadata = {"tokenizer.chat_template": template, "tokenizer.ggml.add_space_prefix": False}
    with scripted(script, metadata=metadata) as server:
        assert chatted(server, reasoning_budget=1) == ("one", "one two", [], "stop")
