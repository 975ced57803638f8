"""Harmony, in the parser and the grammar. The answers follow OpenAI's guide to the format."""

import pytest

from tests.grammar.probing import joined, tool
from tests.grammar.test_replies import TOOLS

HARMONY = "<|channel|><|message|>"  # the least that a template holds
NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hmm." + NEXT
FINAL = "<|channel|>final<|message|>"
ZIP = ("weather", {"zip": "1"})


def parse(probe, answer, tools=TOOLS):
    """An answer that does not end in <|end|> was cut."""
    tokens = probe.said(answer) if isinstance(answer, str) else answer
    is_cut = tokens[-1:] != probe.said("<|end|>")
    (deltas,) = probe(template=HARMONY, tools=tools, replies=[tokens], is_cut=is_cut)["parsed"]
    return joined(deltas)


@pytest.mark.parametrize(
    ("answer", "reasoning", "content"),
    [
        (THOUGHT + FINAL + " 4.\n", "Hmm.", " 4.\n"),
        (THOUGHT.replace("<|start|>", "\n<|start|>") + FINAL + "4", "Hmm.", "4"),
        ("<|start|>assistant" + FINAL + "4", "", "4"),
        (THOUGHT * 2 + FINAL, "Hmm.\n\nHmm.", ""),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}4", "", "Wait.\n\n4"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>commentary" + THOUGHT, "Hmm.", ""),
        (f"<|channel|>analysis<|message|>a<|message|>b{FINAL}4", "ab", "4"),
        ("total: 4", "", "total: 4"),
        ("to<|end|>", "", "to"),
        (f"<|channel|>analysis Hmm.{NEXT}<|channel|>final It is 4.<|end|>", "Hmm.", "It is 4."),
        (THOUGHT + "It is 4.<|end|>", "Hmm.", "It is 4."),
        (f"<|channel|>{NEXT}<|channel|>final<|end|>", "", ""),
        ("<|channel|>commentary to=functions.now<|message|>", "", ""),
        (THOUGHT + "<|channel|>fin", "Hmm.", ""),
        (" to=functions.now", "", ""),
        ("<|channel|>analysis to=python code<|message|>2 + 2", "2 + 2", ""),
        ("<|channel|>commentary to=functions.nowhere<|message|>{}", "", "{}"),
        ('<|channel|>commentary to=functions.weather<|message|>{"zip', "", '{"zip'),
        ("<|channel|>commentary to=functions.now<|message|>[]", "", "[]"),
    ],
)
def test_text_goes_by_its_channel(probe, answer, reasoning, content):
    assert parse(probe, answer) == (reasoning, content, [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>commentary to=functions.weather json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_the_recipient_follows_the_role_or_the_channel(probe, header):
    call = header + '<|message|>{"zip": "1"}'
    assert parse(probe, call) == ("", "", [ZIP])
    assert parse(probe, THOUGHT + call + NEXT + call) == ("Hmm.", "", [ZIP, ZIP])
    assert parse(probe, call, tools=None)[2] == []


def test_a_call_may_lack_its_arguments_or_the_marker_before_them(probe):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json"
    assert parse(probe, header.format("now") + "<|message|><|end|>") == ("", "", [("now", {})])
    assert parse(probe, header.format("weather") + '{"zip": "1"}<|end|>') == ("", "", [ZIP])


def test_a_marker_that_is_spelled_out_is_text(probe):
    text = NEXT + FINAL
    assert parse(probe, probe.said("<|channel|>analysis<|message|>") + probe.spelled(text)) == (
        text,
        "",
        [],
    )


def test_a_schema_holds_the_final_channel_alone(probe):
    chunks, spelled = probe.said, probe.spelled
    opening, closing = chunks("<|channel|>"), chunks("<|end|><|start|>")
    opening += [*spelled(b"analysis"), *chunks("<|message|>")]
    rest = [*spelled(b"assistant"), *chunks("<|channel|>"), *spelled(b"final")]
    rest += [*chunks("<|message|>"), *spelled(b"{}")]
    good = [FINAL + "{}", THOUGHT + FINAL + "{}", opening + spelled(b"<|end|>") + closing + rest]
    bad = [
        "{}",
        THOUGHT,
        THOUGHT + FINAL + "4",
        THOUGHT + "<|channel|>commentary<|message|>{}",
        FINAL + '{"<|end|>": 1}',
        THOUGHT.replace("Hmm", "<|return|>") + FINAL + "{}",
        opening + spelled(b"<|end|><|start|>") + rest,
        opening + spelled(b"\xff<|end|>\xff<|start|>") + rest,  # as the grammar reads markers
    ]
    accepted = probe(template=HARMONY, schema={"type": "object"}, texts=good + bad)["accepted"]
    assert accepted == [True] * len(good) + [False] * len(bad)


def test_a_call_can_be_forced_among_many_functions(probe):
    tools = [tool(f"f {n}") for n in range(1000)]
    call = "<|channel|>commentary to=functions.f 999 <|constrain|>json<|message|>{}"
    request = {"template": HARMONY, "must_call": True, "texts": [THOUGHT + call, FINAL + "{}"]}
    assert probe(tools=tools, **request)["accepted"] == [True, False]
    assert parse(probe, call, tools) == ("", "", [("f 999", {})])
