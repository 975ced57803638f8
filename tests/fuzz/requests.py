"""Where the fuzzer of the APIs starts, in the form that api.c reads."""

import copy
import json
import random

from tests.cli.models import Control, write_scripted
from tests.serve.agent import TEMPLATE, called, function_tool, say
from tests.serve.server import CHAT, MESSAGES, RESPONSES, TEXT
from tests.serve.test_privacy import fields_with

FORBIDDEN = "<|#|>"
# In the order of enum api_route.
ROUTES = [CHAT, TEXT, MESSAGES, RESPONSES, "/infill", "count", "input", "template", "to", "from"]
ODD_VALUES = [None, True, -1, 1.5, "", "\0", FORBIDDEN, [], [[]], [{}], {}, {"type": "text"}]


def write_model(path):
    names = [FORBIDDEN, "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>"]
    controls = map(Control, [*names, "<|fim_middle|>"])
    write_scripted(path, [*controls], metadata={"tokenizer.chat_template": TEMPLATE})
    return path


def bodies():
    given = dict(fields_with(FORBIDDEN))
    yield from given.items()
    yield from (("count", given[MESSAGES]), ("input", given[RESPONSES]), ("template", given[CHAT]))
    held = {"type": "json_schema", "schema": {"type": "string"}}
    messages = [say("user", "a"), called(), say("tool", [{"type": "image_url"}], tool_call_id="a")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [function_tool()]}}
    yield CHAT, {"messages": messages, "tools": [function_tool()], "tool_choice": allowed, "n": 2}
    yield (
        TEXT,
        {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "stop": ["a"], "min_tokens": 1},
    )
    yield (
        TEXT,
        {"prompt": "a", "logit_bias": {"1": 1}, "samplers": ["top_k"], "stop_token_ids": [1]},
    )
    yield TEXT, {"prompt": "a", "logit_bias": [[1, 1], [2, False]], "add_special_tokens": False}
    tools = {"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}}
    yield MESSAGES, {"messages": [say("user", "a")], "stop_sequences": ["a"]} | tools
    yield (
        RESPONSES,
        {"input": "a", "text": {"format": held}, "include": ["reasoning.encrypted_content"]},
    )
    yield "/infill", {"input_prefix": "a", "input_suffix": "b", "n_indent": 2}
    yield "to", {"content": "é", "with_pieces": True}
    yield "from", {"tokens": [1, 200]}


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def seeds():
    """Each body, and each with one value replaced: a fuzzer of bytes seldom keeps JSON valid."""
    rng = random.Random(1)
    for route, body in bodies():
        variants = [body, body | {"stream": True}]
        for index in range(len([*places(body)])):
            for odd in rng.sample(ODD_VALUES, 3):
                variants.append(copy.deepcopy(body) | {"stream": rng.random() < 0.5})
                holder, key = [*places(variants[-1])][index]
                holder[key] = odd
        for variant in variants:
            script = bytes([2, 0, 1, 3, 4, 0]) + rng.randbytes(3)
            yield bytes([ROUTES.index(route)]) + json.dumps(variant).encode() + b"\0" + script
