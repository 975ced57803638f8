"""A custom tool's input fits its grammar, whatever the model would rather write."""

import re

import pytest

from tests.cli.models import Control, byte_tokens
from tests.grammar.test_lark import PATCH
from tests.serve.server import CHAT, HELLO, RESPONSES
from tests.support.tiny import EOS

XML = "{# <tool_call> <function= #}{{ tools | tojson }}{{ messages[0].content }}"


def custom(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": grammar}


def called(server, tool, **fields):
    body = {"input": "a", "tools": [tool], "max_output_tokens": 200} | fields
    [call] = server.ok(RESPONSES, body)["output"]
    return call["input"]


@pytest.mark.parametrize("style", ["hermes", "xml"])
def test_a_right_patch_passes_and_a_wrong_one_cannot_be_written(scripted, style):
    patch = "*** Begin Patch\n*** Add File: a.c\n+\tint é;\n*** End Patch\n"
    if style == "xml":
        words = ["<function=edit>\n<parameter=input>\n", patch, "\n</parameter>\n</function>\n"]
    else:
        escaped = patch.replace("\n", "\\n").replace("\t", "\\t")
        words = ['{"name": "edit", "arguments": {"input": "', escaped, '"}}']
    script = [Control("<tool_call>"), *words, Control("</tool_call>"), EOS]
    metadata = {"tokenizer.chat_template": XML} if style == "xml" else {}
    with scripted(script, metadata=metadata) as server:
        assert called(server, {"type": "custom", "name": "edit"}) == patch
        assert called(server, custom("lark", PATCH)) == patch
        # Once off its script, the model is only nudged to an end.
        nudge = {"logit_bias": {str(EOS): 2} | dict.fromkeys(byte_tokens("}<"), 1)}
        fields = nudge | {"parallel_tool_calls": False}
        assert called(server, custom("lark", 'start: "no" "!"~2'), **fields) == "no!!"


def test_both_apis_hold_a_random_model_and_show_it_only_the_grammar(small):
    pattern = r"(?P<day>\d{2})\.(Jan|Feb)"
    tool = custom("regex", pattern)
    for seed in range(3):
        assert re.fullmatch(pattern, called(small, tool, tool_choice="required", seed=seed))
    nested = {"type": "grammar", "grammar": {"syntax": "regex", "definition": pattern}}
    tools = [{"type": "custom", "custom": {"name": "edit", "format": nested}}]
    message = small.chat(tools=tools, tool_choice="required")["choices"][0]["message"]
    assert re.fullmatch(pattern, message["tool_calls"][0]["custom"]["input"])
    assert small.rendered(HELLO, tools=tools).count("Jan|Feb") == 1
    small.post(CHAT, {"messages": HELLO, "tools": tools * 2}).assert_error(400, param="tools")


@pytest.mark.parametrize(
    ("syntax", "definition", "words"),
    [
        ("lark", 'start: "(" start? ")"', "recursion"),
        ("lark", "start: é", "out of place"),
        ("regex", r"(a)\1", r"\1 is not supported"),
        ("ebnf", "a", '"lark" or "regex"'),
    ],
)
def test_one_that_cannot_be_held_is_refused(small, syntax, definition, words):
    refusal = small.post(RESPONSES, {"input": "a", "tools": [custom(syntax, definition)]})
    refusal.assert_error(400, "edit", words, param="tools")
