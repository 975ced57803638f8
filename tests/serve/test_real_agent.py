"""A real model does a task through each API. Each step needs the result of the one before.

The test ends after the third call, since SmolLM2-1.7B never answers in words: it starts over."""

import json
import os

import pytest

from tests.serve.agent import function_tool, say
from tests.serve.server import lasting_server

TASK = (
    "Find the city where Ada lives with get_city. Then get that city's weather with get_weather. "
    "Then send that weather to me with send_message."
)
TOOLS = [
    ("get_city", "Gives the city where a person lives.", "person"),
    ("get_weather", "Gives the weather in a city.", "city"),
    ("send_message", "Sends a message to the user.", "text"),
]
RESULTS = {("get_city", "Ada"): "Lisbon", ("get_weather", "Lisbon"): "Sunny, 27 degrees"}
ASK = {
    "model": "any",
    "extra_body": {"temperature": 0, "max_tokens": 120, "parallel_tool_calls": False},
}


def schema(key):
    return {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = os.environ.get("NTX_TEST_MODEL_TOOLS")
    if not model:
        pytest.skip("NTX_TEST_MODEL_TOOLS names no model that can call tools")
    with lasting_server(tmp_path_factory, "-m", model) as running:
        yield running


# Each takes one step: it adds the answer and the results of its calls.


def chat_step(server, history, run):
    tools = [function_tool(name, about, schema(key)) for name, about, key in TOOLS]
    with server.client() as client:
        message = (
            client.chat.completions.create(messages=history, tools=tools, **ASK).choices[0].message
        )
    history.append(message)
    for call in message.tool_calls or []:
        result = run(call.function.name, json.loads(call.function.arguments))
        history.append(say("tool", result, tool_call_id=call.id))


def responses_step(server, history, run):
    tools = [
        {"type": "function", "name": n, "description": d, "parameters": schema(k)}
        for n, d, k in TOOLS
    ]
    with server.client() as client:
        response = client.responses.create(input=history, tools=tools, **ASK)
    history += response.output
    for call in (item for item in response.output if item.type == "function_call"):
        result = run(call.name, json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def messages_step(server, history, run):
    tools = [{"name": n, "description": d, "input_schema": schema(k)} for n, d, k in TOOLS]
    with server.anthropic() as client:
        blocks = client.messages.create(
            messages=history, tools=tools, max_tokens=120, **ASK
        ).content
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": run(c.name, c.input)} for c in calls
    ]
    history += [say("assistant", blocks), say("user", results)]


@pytest.mark.parametrize("step", [chat_step, responses_step, messages_step])
def test_a_task_of_three_steps(server, step):
    def run(name, arguments):
        made.append((name, *arguments.values()))
        return RESULTS.get(made[-1], "Unknown")

    history, made = [say("user", TASK)], []
    for _ in TOOLS:
        step(server, history, run)
    assert made[:2] == [*RESULTS], history
    assert made[2][0] == "send_message" and "27" in made[2][1], history
