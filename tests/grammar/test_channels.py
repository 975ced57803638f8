"""Harmony, in the parser and the grammar. The answers follow OpenAI's guide to the format."""

import re

import pytest
from jsonschema import validate

from tests.grammar.conftest import MARKERS
from tests.grammar.test_replies import PARAMETERS, TOOLS, joined

HARMONY = "<|channel|><|message|>"  # the least that a template holds
NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hmm." + NEXT
FINAL = "<|channel|>final<|message|>"
ZIP = ("weather", {"zip": "1"})


def chunks(answer):
    """Markers become their tokens, and the rest stays text."""
    parts = filter(None, re.split(r"(<\|\w+\|>)", answer))
    return [MARKERS.index(part) if part in MARKERS else part for part in parts]


def spelled(data):
    return [len(MARKERS) + byte for byte in data]


def parse(probe, answer, tools=TOOLS):
    whole = chunks(answer) if isinstance(answer, str) else answer
    cut = [piece for chunk in whole for piece in (chunk if isinstance(chunk, str) else [chunk])]
    first, second = map(
        joined, probe(template=HARMONY, tools=tools, replies=[whole, cut])["parsed"]
    )
    assert first == second
    return first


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
        (f"{FINAL}<think>a</think>", "", "<think>a</think>"),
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
    assert parse(probe, [*chunks("<|channel|>analysis<|message|>"), text]) == (text, "", [])


def test_a_schema_holds_the_final_channel_alone(probe):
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
        opening + spelled(b"\xfd\xf9") + rest,  # what the grammar reads these markers as
        opening + spelled(b"\xc3") + closing + rest,
    ]
    accepted = probe(template=HARMONY, texts=good + bad)["accepted"]
    assert accepted == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(("force", "names"), [(None, {"weather", "now"}), ("now", {"now"})])
def test_a_forced_answer_parses_as_one_valid_call(probe, force, names):
    request = {"template": HARMONY, "tools": TOOLS}
    walks = probe(force=force, n_walks=40, check_masks=True, **request)["walks"]
    assert {walk["fault"] for walk in walks} == {None}
    texts = [chunks(walk["text"]) for walk in walks]
    answers = [joined(deltas) for deltas in probe(replies=texts, **request)["parsed"]]
    for _, content, [(name, arguments)] in answers:
        assert content == ""
        validate(arguments, PARAMETERS if name == "weather" else {"const": {}})
    assert {calls[0][0] for *_, calls in answers} == names
    assert {bool(reasoning) for reasoning, *_ in answers} == {False, True}


def test_the_most_functions_to_force_a_call_among(probe):
    tools = [{"function": {"name": f"f {n}"}} for n in range(256)]
    call = "<|channel|>commentary to=functions.f 254 <|constrain|>json<|message|>{}"
    request = {"template": HARMONY, "force": None, "texts": [THOUGHT + call]}
    assert probe(tools=tools[:255], **request)["accepted"] == [True]
    assert parse(probe, call, tools) == ("", "", [("f 254", {})])
    assert "at most 255" in probe(tools=tools, **request)["error"]
