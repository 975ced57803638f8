"""The reply parser, on answers as real templates write them, cut at every place."""

import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jsonschema import validate

from tests.grammar.conftest import MARKERS

REASONING, CONTENT, CALL = range(3)

# The least that a template of each style holds.
LLAMA, HERMES, XML = '<|start_header_id|>"parameters"', "<tool_call>", "<tool_call><function="

PARAMETERS = {
    "$defs": {"Zip": {"type": "string", "maxLength": 5}},
    "properties": {
        "zip": {"$ref": "#/$defs/Zip"},
        "note": {"type": "string"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "metric": {"type": "boolean"},
        "at": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["zip"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {
    "zip": "10115",
    "note": ' é "}\n</tool_call>',
    "days": None,
    "metric": True,
    "at": [0.1],
}
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def joined(deltas):
    assert all(text for _, text, _, _ in deltas)
    calls = [delta for delta in deltas if delta[0] == CALL]
    assert [index for *_, index in calls] == list(range(len(calls)))
    return (
        "".join(text for kind, text, _, _ in deltas if kind == REASONING),
        "".join(text for kind, text, _, _ in deltas if kind == CONTENT),
        [(name, json.loads(text)) for _, text, name, _ in calls],
    )


def parse(probe, answer, **request):
    cuts = [list(answer), *([answer[:at], answer[at:]] for at in range(len(answer)))]
    first, *others = map(joined, probe(tools=TOOLS, replies=cuts, **request)["parsed"])
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize(
    ("name", "reasoning", "content", "n_calls"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", "", "", 1),
        ("Qwen-Qwen2.5-7B-Instruct", "", "I will look.", 2),
        ("Qwen-Qwen3-0.6B", "Is 1 < 2?", "I will look.", 2),
        ("Qwen3.5-4B", "Is 1 < 2?", "I will look.", 2),
    ],
)
def test_calls_as_the_template_writes_them(probe, shared, name, reasoning, content, n_calls):
    source = (shared / "data/templates" / f"{name}.jinja").read_text()
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value, **how: json.dumps(
        value, ensure_ascii=False, **how
    )
    template = environment.from_string(source, {"tools": TOOLS})
    calls = [("weather", ARGUMENTS), ("now", {})][:n_calls]
    question = {"role": "user", "content": "Rain?"}
    message = {
        "role": "assistant",
        "content": content,
        "reasoning_content": reasoning,
        "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls],
    }
    prompt = template.render(messages=[question], add_generation_prompt=True)
    answer = template.render(messages=[question, message]).removeprefix(prompt)
    answer = answer[: answer.rindex("<|")]
    assert parse(probe, answer, template=source, prompt=prompt) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("", f"  a <think>b</think> {NOW}\n"),
        (HERMES, " <thin a < b <tool_c \n"),
        (HERMES, "Use the <tool_call> tag."),
        (HERMES, "a\n" + NOW.replace("now", "then") + "\nb"),
        (HERMES, NOW.replace("{}", "{,}")),
        (HERMES, NOW.replace("{}", "[]")),
        (HERMES, NOW[:30]),
        (XML, "<tool_call>\n<function=weather>\n<parameter=zip>\n1"),
        (XML, "<tool_call>\n<function=then>\n</function>\n</tool_call>"),
        (LLAMA, '{"name": "Ann", "age": 3}\n'),
        (LLAMA, ' {"a": {"name": "now"}}'),
        (LLAMA, '{"name": "weather", "zip": "1"}'),
        (LLAMA, '<|python_tag|>search.call(query="a")'),
        (LLAMA, '{"name": "now", "parameters": {'),
    ],
)
def test_what_is_no_call_is_content(probe, template, answer):
    assert parse(probe, answer, template=template) == ("", answer, [])


def test_calls_among_other_things(probe):
    now, bare = ("now", {}), '{"name": "now", "parameters": {}}'
    assert parse(probe, f"<|python_tag|>{bare}; {bare}\n", template=LLAMA) == ("", "", [now, now])
    assert parse(probe, f"a\n{NOW}\nb", template=HERMES) == ("", "a\nb", [now])
    assert parse(probe, f"<think>{NOW}", template=HERMES) == (NOW, "", [])
    assert parse(probe, NOW.removesuffix("</tool_call>"), template=HERMES) == ("", "", [now])


def test_markers_may_be_control_tokens(probe):
    parts = ["<think>", "a", "<|x|>", "</think>", "<tool_call>", '{"name":"now"}', "</tool_call>"]
    chunks = [MARKERS.index(part) if part in MARKERS else part for part in parts]
    (deltas,) = probe(template=HERMES, tools=TOOLS, replies=[chunks])["parsed"]
    assert joined(deltas) == ("a", "", [("now", {})])


@pytest.mark.parametrize("template", [LLAMA, HERMES, XML])
@pytest.mark.parametrize(("force", "names"), [(None, {"weather", "now"}), ("now", {"now"})])
def test_a_forced_answer_parses_as_one_valid_call(probe, template, force, names):
    request = {"template": template, "tools": TOOLS}
    walks = probe(force=force, n_walks=50, **request)["walks"]
    called = set()
    for deltas in probe(replies=[[walk["text"]] for walk in walks], **request)["parsed"]:
        _, content, [(name, arguments)] = joined(deltas)
        assert content == ""
        validate(arguments, PARAMETERS if name == "weather" else {"const": {}})
        called.add(name)
    assert called == names


def test_a_call_that_cannot_be_forced_is_refused(probe):
    assert '"then"' in probe(template=HERMES, tools=TOOLS, force="then")["error"]
    assert "no known style" in probe(template="", tools=TOOLS, force=None)["error"]
