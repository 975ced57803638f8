"""Models' own templates against Jinja2."""

import json
import os
import random

import pytest

from tests.grammar.families import FAMILIES, REAL_FILES, real_template
from tests.support.programs import assert_refused
from tests.template.reference import JINJA2, assert_agrees, expected, render

# CI has time for those of the families that ntx has a style for.
KNOWN = {name for family in FAMILIES for name in family.real}
NAMES = sorted(KNOWN if os.environ.get("CI") else REAL_FILES)


@pytest.fixture(params=NAMES)
def path(request):
    return real_template(request.param)


AWKWARD = " \u00a0Grüße, 世界 🌍 \"quoted\" 'single' <b>&amp;</b> \\ {{ x }}\r\n\tend\u2003\n"
PROPERTIES = {
    "city": {"type": "string", "description": 'A city\'s name, such as "Zürich"'},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
    "days": {"type": "integer", "description": "How many", "minimum": 1, "default": 3},
    "hours": {"type": "array", "description": "Which", "items": {"type": "number"}},
    "near": {"type": "object", "properties": {"km": {"type": "number", "maximum": 1e21}}},
    "exact": {"type": "boolean", "description": "No guesses", "nullable": True},
}
ARGUMENTS = {"city": "Zürich", "days": 2, "hours": [1.5, 1e-7], "near": {"km": None}, "exact": True}


def tool(name, properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": f"Gives the {name} <now>", "parameters": schema}
    return {"type": "function", "function": function}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return say("tool", content, tool_call_id=id, name="weather")


TOOLS = [tool("weather", PROPERTIES), tool("time", {})]
SYSTEM, ASK = say("system", "Be brief.\n"), say("user", "Weather?")
WEATHER, TIME = call("abcdefghi", "weather", ARGUMENTS), call("123456789", "time", {})
ANSWER = result("abcdefghi", '{"sky": "clear"}')
TURNS = [ASK, say("assistant", " Fine. "), say("user", "And later?")]
THOUGHT = say("assistant", "<think>\nHmm.\n</think>\n\nFine.")

CONVERSATIONS = {
    "plain": {"messages": [ASK]},
    "awkward text": {"messages": [say("system", AWKWARD), say("user", AWKWARD)]},
    "empty text": {"messages": [say("user", "")]},
    "system": {"messages": [SYSTEM, ASK]},
    "only system": {"messages": [SYSTEM]},
    "late system": {"messages": [*TURNS[:2], SYSTEM, ASK]},
    "multi-turn": {"messages": [SYSTEM, *TURNS]},
    "same role twice": {"messages": [ASK, ASK]},
    "finished": {"messages": TURNS[:2], "add_generation_prompt": False},
    "thinking": {"messages": [ASK, THOUGHT, ASK, THOUGHT]},
    "no thinking": {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "tools and system": {"messages": [SYSTEM, *TURNS], "tools": TOOLS},
    "built-in tools": {
        "messages": [ASK],
        "chat_template_kwargs": {"builtin_tools": ["browser", "python", "code_interpreter"]},
    },
    "call": {"messages": [ASK, say("assistant", "", tool_calls=[WEATHER]), ANSWER], "tools": TOOLS},
    "call with null": {
        "messages": [ASK, say("assistant", None, tool_calls=[WEATHER]), ANSWER, *TURNS[1:]],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [
            *(SYSTEM, ASK, say("assistant", "Looking.", tool_calls=[WEATHER, TIME])),
            *(ANSWER, result("123456789", AWKWARD), *TURNS[1:]),
        ],
        "tools": TOOLS,
    },
}


def test_it_renders_as_jinja2_does(ntx, path):
    try:
        template = JINJA2.from_string(path.read_text())
    except Exception:
        assert_refused(render(ntx, path, CONVERSATIONS["plain"]), "line ")
        return
    for name, request in CONVERSATIONS.items():
        print(name)
        assert_agrees(ntx, path, template, request)


def test_a_call_in_openais_form_renders_as_in_one_that_the_template_takes(ntx, path):
    def request(content, arguments):
        calls = [call("abcdefghi", "weather", arguments)]
        return {
            "messages": [ASK, say("assistant", content, tool_calls=calls), ANSWER],
            "tools": TOOLS,
        }

    template, encoded = JINJA2.from_string(path.read_text()), json.dumps(ARGUMENTS)
    texts = []
    for arguments in (ARGUMENTS, encoded):
        forms = [expected(template, request(content, arguments)) for content in (None, "")]
        texts += [sorted((f for f in forms if isinstance(f, str)), key=lambda f: f.count("None"))]
    answer = render(ntx, path, request(None, encoded))
    if any(texts):
        assert answer.stdout in [choices[0] for choices in texts if choices], answer.stderr
    else:
        assert_refused(answer)


SCANNING = pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it"])


def step(n_results):
    said = say("assistant", "", tool_calls=[WEATHER], thinking="Hmm.", reasoning="Hmm.")
    return [said | {"reasoning_content": "Hmm."}, *[ANSWER] * n_results]


@SCANNING
def test_shortened_scans_find_the_same_messages(ntx, name):
    path, rng = real_template(name), random.Random(name)
    template = JINJA2.from_string(path.read_text())
    pieces = [[ASK], [TURNS[1]], *(step(n_results) for n_results in (0, 1, 1, 2, 5))]
    for _ in range(30):
        messages = [ASK, *(m for piece in rng.choices(pieces, k=rng.randrange(7)) for m in piece)]
        assert_agrees(ntx, path, template, {"messages": messages, "tools": TOOLS})


@SCANNING
def test_ten_thousand_rounds_of_calls_are_within_the_limits(ntx, name):
    answer = render(ntx, real_template(name), {"messages": [ASK, *step(1) * 10000], "tools": TOOLS})
    assert answer.stdout.count("clear") == 10000, answer.stderr
