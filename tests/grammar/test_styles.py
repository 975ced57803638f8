"""Every style, under its templates. Jinja2 writes the calls, and ntx has to get them back."""

import itertools
import json
import random
import re

import pytest
from jinja2.sandbox import SandboxedEnvironment
from jsonschema import Draft202012Validator

from tests.grammar.families import BY_STYLE, INKLING_END, OWN, REAL, template_file
from tests.grammar.probing import Probe, entries, joined, tool
from tests.template.reference import JINJA2, TOKENS

every_template = pytest.mark.parametrize(("family", "name"), OWN + REAL)

# Kimi's templates change a list, which Hugging Face's sandbox forbids.
WRITER = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=JINJA2.extensions)
WRITER.filters |= JINJA2.filters | {"from_json": json.loads}
WRITER.globals |= JINJA2.globals

TYPES = {"text": "string", "more": "string", "n": "integer", "real": "number", "on": "boolean"}
TYPES |= {"list": "array", "map": "object", "maybe": ["integer", "null"], "file name": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
NAMES = ["run", "run_all", "a.b-c"]
TOOLS = [tool(name, SCHEMA, description="Runs") for name in NAMES]
QUESTION = {"role": "user", "content": "Go"}
FRAGMENTS = [
    "a",
    "é中😀",
    " ",
    "\n",
    "\n\n",
    "\t",
    "\r\n",
    '"',
    "'",
    "\\",
    "\\n",
    "{",
    "}",
    "[",
    "]",
]
FRAGMENTS += [",", ":", "<", ">", "1", "null", "true", '{"a": 1}', "```", "\x01", "{{ x }}"]
SPELLED = "\ue000"  # within a tag's name, it keeps the model from saying the tag's token

# A closing tag and then an opening one can only be the end of a value. A tag that stands next to
# the same one around the value may have been doubled, so such a call is none.
CLOSER = "</(parameter|arg_value|｜DSML｜parameter)>"
AMBIGUOUS = re.compile(rf"{CLOSER}\s*<(parameter|arg_key)|(?s:.){CLOSER}\s*$|^\s*<arg_value>\s*\S")


def draw(rng, kind, fragments, depth=0):
    if isinstance(kind, list):
        kind = rng.choice(kind)
    if kind == "string":
        text = "".join(rng.choices(fragments, k=rng.choice((0, 1, 1, 2, 5))))
        return "" if AMBIGUOUS.search(text.replace(SPELLED, "")) else text
    if kind in ("array", "object"):
        kinds = ["string", "integer", "number", "boolean", "null"] + ["array", "object"] * (
            depth < 3
        )
        values = [draw(rng, kinds, fragments, depth + 1) for _ in range(rng.randrange(3))]
        return values if kind == "array" else dict(zip(("k", "b c"), values, strict=False))
    huge = [2**63, -(10**30)] * ("\x01" in fragments)
    numbers = {"integer": [0, -7, 2**63 - 1, *huge], "number": [0.5, -1e-7, 1e21, 3]}
    return rng.choice((numbers | {"boolean": [True, False], "null": [None]})[kind])


def draw_calls(rng, family, fragments):
    return [
        (
            rng.choice(NAMES),
            {
                key: draw(rng, TYPES[key], fragments)
                for key in rng.sample(list(TYPES), rng.randrange(5))
            },
        )
        for _ in range(rng.randint(1, family.most_calls))
    ]


def round_of(calls, as_text=json.dumps, **more):
    written = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": f, "arguments": as_text(a)}}
        for n, (f, a) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in written]
    return [{"role": "assistant", "content": "", "tool_calls": written, **more}, *results]


class Model:
    """Says what a template writes for an answer. A template without calls leaves that to ours."""

    def __init__(self, family, name, path):
        self.end = family.real.get(name, "</s>")
        writer = BY_STYLE["hermes"] if family.style == "generic" else family
        is_own = not self.end or writer is not family
        self.template = WRITER.from_string(writer.template() if is_own else path.read_text())
        self.closer = "</s>" if is_own else self.end
        self.thinks = name in ("Qwen3.5-4B", "GLM-4.7-Flash", "MiniMax-M2", "google-gemma-4-31B-it")
        self.thinks |= bool(name and re.search("Nemotron|V3.2|V4|Thinking|Qwen3-0|GLM|oss", name))
        self.variables = {"enable_thinking": self.thinks}
        self.opened = "</think>" if name and "R1" in name else ""

    def say(self, calls):
        def render(messages, **more):
            given = {"messages": messages, "tools": TOOLS} | self.variables | TOKENS | more
            return self.template.render(given)

        thought = {"reasoning_content": "Hmm.", "thinking": "Hmm."} if self.thinks else {}
        message, result, *_ = round_of(calls, lambda arguments: arguments, **thought)
        message["content"] = None if self.end == INKLING_END else ""
        prompt = render([QUESTION], add_generation_prompt=True)
        whole = render([QUESTION, message, result])
        assert whole.startswith(prompt)
        answer = whole[len(prompt) : whole.rindex("Done")]
        return self.opened + answer[: answer.rindex(self.closer)]


def cut(answer, specials, rng, cuts_per_byte):
    """The entries of a vocabulary that say it. None of the pieces has a special token's name."""

    def pieces(data):
        data = data.replace(SPELLED.encode(), b"")
        ends = {0, len(data)}
        ends |= {at for at in range(len(data)) if rng.random() < cuts_per_byte}
        parts = [data[start:end] for start, end in itertools.pairwise(sorted(ends))]
        names = [name.encode() for name in specials]
        return [p for part in parts for p in ([part[:1], part[1:]] if part in names else [part])]

    return entries(answer, specials, pieces)


def unspelled(calls):
    return [*map(tuple, json.loads(json.dumps(calls, ensure_ascii=False).replace(SPELLED, "")))]


@every_template
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelled"])
def test_awkward_calls_come_back_and_can_be_sent_back(tmp_path, family, name, has_tokens):
    path, rng = template_file(family, name, tmp_path), random.Random(f"{family.style} {name}")
    model, specials = Model(family, name, path), ["</s>", *family.specials * has_tokens]
    tags = [tag for tag in (*family.specials, *family.tags) if tag not in ('<|"|>', "<|call|>")]
    tags = [tag for tag in tags if tag != "<|return|>"]
    tags += [tag[0] + SPELLED + tag[1:] for tag in family.specials * has_tokens]
    cases = [draw_calls(rng, family, FRAGMENTS + tags * 2) for _ in range(25)]
    answers = [model.say(calls) for calls in cases]
    said = [[cut(answer, specials, rng, rate) for rate in (0, 1, 0.25)] for answer in answers]
    pieces = [e for ways in said for way in ways for e in way if isinstance(e, bytes)]
    chat = {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": model.variables}
    thought = {"reasoning_content": "Hmm."} if model.thinks else {}
    with Probe(tmp_path / "v.gguf", specials, pieces=pieces, template=path) as probe:
        for calls, ways in zip(map(unspelled, cases), said, strict=True):
            replies = [[probe.ids[entry] for entry in way] for way in ways]
            first = probe(chat=chat, replies=replies)
            assert first["style"] == family.style
            for deltas in first["parsed"]:
                assert joined(deltas) == ("Hmm." * model.thinks, "", calls)

            second = probe(chat=chat | {"messages": [QUESTION, *round_of(calls, **thought)]})
            assert second["text"].count("Done") == len(calls), second
            if second["text"].startswith(first["text"]) and not model.opened:
                kept = first["tokens"] + replies[-1]
                assert second["tokens"][: len(kept)] == kept
            else:  # these templates write a finished answer's opening in another way
                assert name and re.search("R1|V3.1", name)


def slips(tag):
    """The tag as a model may get it wrong."""
    yield from (tag * 2, f"{tag}\n{tag}", tag[1:], tag[:-1])
    yield tag.replace("/", "") if "/" in tag else tag.replace("<", "</")
    if "/" in tag:
        yield from ("", "</text>", "</x>", tag.replace("/", "\\"), f"</text>{tag}")
    for word in re.finditer("parameter|arg_key|arg_value|function|invoke|string|name", tag):
        start, end = word.span()
        for at in range(start, end - 1):
            yield tag[:at] + tag[at + 1 :]
            yield tag[:at] + tag[at] + tag[at:]
            yield tag[:at] + tag[at + 1] + tag[at] + tag[at + 2 :]
        yield tag[:start] + "param" + tag[end:]


@pytest.mark.parametrize(
    ("family", "name"),
    [p for p in OWN + REAL if p.values[0].style in ("xml", "glm", "minimax", "dsml")],
)
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelled"])
def test_a_slip_in_a_tag_never_gives_other_arguments(tmp_path, family, name, has_tokens):
    path = template_file(family, name, tmp_path)
    model, specials = Model(family, name, path), ["</s>", *family.specials * has_tokens]
    calls = [("run", {"more": "a.txt", "n": 2, "text": "hi"}), ("run_all", {"text": "b"})]
    whole = model.say(calls)
    answers = [
        whole[: tag.start()] + slip + whole[tag.end() :]
        for tag in re.finditer("<[^<>]*>", whole)
        for slip in slips(tag[0])
        if "think" not in tag[0]
        and (slip != f"</text>{tag[0]}" or "hi" in whole[: tag.start()][-3:])
    ]
    chat = {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": model.variables}
    with Probe(tmp_path / "v.gguf", specials, template=path) as probe:
        parsed = probe(chat=chat, replies=[probe.said(answer) for answer in answers])["parsed"]
    read = [joined(deltas)[2] for deltas in parsed]
    wrong = [(a, c) for a, got in zip(answers, read, strict=True) for c in got if c not in calls]
    assert wrong == [] and calls in read


@every_template
@pytest.mark.parametrize("how", ["strict", "required", "beside a format"])
def test_the_grammar_takes_calls_as_the_template_writes_them(tmp_path, family, name, how):
    path, rng = template_file(family, name, tmp_path), random.Random(f"{family.style} {name}")
    model = Model(family, name, path)
    cases = [draw_calls(rng, family, FRAGMENTS[:-2]) for _ in range(12)]
    cases = [calls[:1] if how == "required" else calls for calls in cases]
    wrong = [[("run", {"n": 0.5})], [("run", {"other": 1})], [("walk", {})]]
    tools = [tool(name, SCHEMA, description="Runs", strict=how == "strict") for name in NAMES]
    chat = {"messages": [QUESTION], "tools": tools, "chat_template_kwargs": model.variables}
    form = {"must_call": how == "required", "schema": {} if how == "beside a format" else None}
    with Probe(tmp_path / "v.gguf", ["</s>", *family.specials], template=path) as probe:
        answers = [model.say(calls) for calls in cases + wrong]
        accepted = probe(chat=chat, texts=[probe.said(text) for text in answers], **form)[
            "accepted"
        ]
    is_free = family.style == "llama" and how == "strict"  # JSON that names no tool is content
    is_free |= family.style == "llama" and how == "beside a format"
    expected = [True] * len(cases) + [is_free and how != "strict"] * 2 + [is_free]
    assert list(zip(answers, accepted, strict=True)) == list(zip(answers, expected, strict=True))


LIMITED = {
    "$defs": {"Zip": {"type": "string", "pattern": "^\\s?[0-9]{2,3}$"}},
    "properties": {
        "zip": {"$ref": "#/$defs/Zip"},
        "note": {"type": "string"},
        "unit": {"enum": ["°C", 'a "b"\n', None]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": False},
        "at": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["zip", "days"],
    "additionalProperties": False,
}
OPEN = {"type": "object", "additionalProperties": {"type": "string", "maxLength": 2}}


@pytest.mark.parametrize(("family", "name"), OWN)
@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelled"])
def test_whatever_the_grammar_allows_is_a_valid_call(tmp_path, family, name, has_tokens):
    schemas = {"f": LIMITED, "f2": OPEN, "now": {"const": {}}}
    tools = [tool("f", LIMITED), tool("f2", OPEN), tool("now"), tool("other")]
    request = {"template": family.template(), "tools": tools, "allowed": list(schemas)}
    pieces = [tag.encode() for tag in (*family.specials * (not has_tokens), *family.tags)]
    pieces += [b"</", *[b"<|end|><|start|>assistant"] * (not has_tokens)]
    specials = ["</s>", *family.specials * has_tokens]
    with Probe(tmp_path / "v.gguf", specials, pieces=pieces) as probe:
        request |= {"must_call": True, "prompt": "</think>"}
        walks = probe(n_walks=25, check_masks=True, **request)["walks"]
        assert [walk["fault"] for walk in walks] == [None] * len(walks)
        parsed = probe(replies=[walk["tokens"] for walk in walks], **request)["parsed"]
    called = set()
    for walk, (_, content, calls) in zip(walks, map(joined, parsed), strict=True):
        if not calls and "f2" in content:  # a key of its own came twice
            continue
        if family.style in ("harmony", "inkling") and not has_tokens and content:
            continue  # its reasoning spelled a header out
        assert (content, len(calls)) == ("", 1), walk["text"]
        assert Draft202012Validator(schemas[calls[0][0]]).is_valid(calls[0][1]), walk["text"]
        called.add(calls[0][0])
    assert len(called) > 1
