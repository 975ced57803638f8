"""OpenAI's Responses API, through its official client and that client's own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.cli.models import byte_tokens
from tests.serve.agent import (
    ANSWER,
    ARGUMENTS,
    PREAMBLE,
    SCHEMA,
    THOUGHT,
    assert_same_prompt,
    called,
    function_tool,
    say,
    write_agent,
)
from tests.serve.server import CPU, HELLO, RESPONSES, Server
from tests.serve.test_messages import LEFT_OUT
from tests.support.tiny import EOS

TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def text_of(item):
    return (
        item["content"][0]["text"] if "content" in item else item.get("arguments") or item["input"]
    )


def answered(server, **fields):
    """(status, [(type, text)]) of a whole response, which a stream must agree with."""

    def summary(response):
        return response["status"], [(item["type"], text_of(item)) for item in response["output"]]

    body = {"input": "Hello"} | fields
    whole, events = server.ok(RESPONSES, body), server.named_events(RESPONSES, body)
    Response.model_validate(whole)
    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = [event.get("delta", "") for event in events if event.get("item_id") == item["id"]]
        assert "".join(deltas) == text_of(item)
    assert summary(events[-1]["response"]) == summary(whole)
    return summary(whole)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_loop_of_tool_calls(agent, is_streamed):
    def create(items):
        ask = {"model": "any", "input": items, "tools": [TOOL], "instructions": f"{is_streamed}"}
        if not is_streamed:
            return client.responses.create(**ask)
        with client.responses.stream(**ask) as stream:
            return stream.get_final_response()

    with agent.client() as client:
        first = create(HELLO)
        reasoning, _, call = first.output
        assert (reasoning.content[0].text, first.output_text) == (THOUGHT, PREAMBLE)
        assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
        assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        second = create([*HELLO, *first.output, result])
    assert (second.status, second.output_text) == ("completed", ANSWER)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_items_and_their_events(agent):
    arguments = json.dumps(ARGUMENTS, ensure_ascii=False)
    items = [("reasoning", THOUGHT), ("message", PREAMBLE), ("function_call", arguments)]
    assert answered(agent, tools=[TOOL]) == ("completed", items)
    assert answered(agent, tools=[TOOL], reasoning={"effort": "none"}) == ("completed", items[1:])
    assert answered(agent, max_output_tokens=2) == ("incomplete", [("reasoning", "I need")])


def test_custom_tools_and_namespaces(ntx, tmp_path):
    arguments = ['{"input": "*** Begin', '\\n\\"é\\""}']
    model = write_agent(tmp_path / "m.gguf", name="edit__patch", arguments=arguments)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "edit", "description": "Edits", "tools": [custom]}]
    with Server(ntx, "-m", model, "-t", 0, *CPU) as server:
        assert answered(server, tools=tools)[1][-1] == ("custom_tool_call", '*** Begin\n"é"')
        first = server.ok(RESPONSES, {"input": HELLO, "tools": tools})
        call = first["output"][-1]
        assert (call["namespace"], call["name"]) == ("edit", "patch")
        result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
        second = server.ok(RESPONSES, {"input": [*HELLO, *first["output"], result], "tools": tools})
    assert second["timings"]["cache_n"] >= first["usage"]["total_tokens"] - 1


def test_items_become_the_messages_of_a_chat(agent):
    def message(role, *parts):
        parts = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
        return {"type": "message", "role": role, "content": parts}

    call = {"type": "function_call", "call_id": "call1", "name": "weather"}
    body = {
        "instructions": "One",
        "tools": [TOOL, {"type": "web_search", "external_web_access": False}],
        "input": [
            message("developer", "Two", "Three"),
            message("user", "Hi", IMAGE),
            {"type": "web_search_call", "id": "ws", "status": "completed"},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm"}]},
            message("assistant", {"type": "output_text", "text": "So"}),
            call | {"arguments": '{"city": "Bern"}'},
            {"type": "function_call_output", "call_id": "call1", "output": [IMAGE]},
        ],
    }
    messages = [
        say("system", "One\nTwo\nThree"),
        say("user", f"Hi\n{LEFT_OUT}"),
        called(content="So", reasoning_content="Hmm"),
        say("tool", LEFT_OUT, tool_call_id="call1"),
    ]
    assert_same_prompt(agent, RESPONSES, body, messages, tools=[function_tool()])
    with agent.client() as client:
        count = client.responses.input_tokens.count(model="any", **body).input_tokens
    assert count == agent.ok(RESPONSES, body)["usage"]["input_tokens"]


def test_reasoning_comes_back_through_its_encrypted_content(agent):
    first = agent.ok(RESPONSES, {"input": HELLO, "include": ["reasoning.encrypted_content"]})
    sealed = first["output"][0] | {"content": None}
    body = {"input": [*HELLO, sealed, say("assistant", "So"), *HELLO]}
    messages = [*HELLO, say("assistant", "So", reasoning_content=THOUGHT), *HELLO]
    assert_same_prompt(agent, RESPONSES, body, messages)


def test_a_choice_of_tool_and_a_format_are_enforced(scripted):
    tools = [TOOL | {"name": name, "parameters": {"const": {}}} for name in "fg"]
    biases = {"logit_bias": {str(token): 1 for token in byte_tokens('{}[]":<>')}}
    named = {"type": "function", "name": "g"}
    with scripted(["Never", EOS]) as server:
        for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
            body = {"input": "a", "tools": tools, "tool_choice": choice} | biases
            assert [item["name"] for item in server.ok(RESPONSES, body)["output"]] == ["g"]
        held = {"format": {"type": "json_schema", "name": "s", "schema": {"const": [4]}}}
        assert answered(server, text=held, **biases) == ("completed", [("message", "[4]")])


def test_a_full_context_fails_a_stream_as_codex_expects(small):
    long = {"input": "x" * 2000}
    small.post(RESPONSES, long).assert_error(400, code="context_length_exceeded", param="input")
    last = small.named_events(RESPONSES, long)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_no_response_is_stored(agent):
    with (
        agent.client() as client,
        pytest.raises(openai.BadRequestError, match="stores no") as raised,
    ):
        client.responses.create(model="any", input="a", previous_response_id="resp_1")
    assert raised.value.param == "previous_response_id"


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("input", v) for v in (None, 1, [], [1], [say("tool", "a")], [say("user", [IMAGE])])),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"type": "function_call"}]),
        ("instructions", ["a"]),
        *(("tools", v) for v in ({}, [{}], [{"type": "function"}], [{"type": "namespace"}])),
        *(("tool_choice", v) for v in ("required", {"type": "web_search"})),
        ("include", ["message.output_text.logprobs"]),
        ("conversation", "c"),
        ("background", True),
        ("reasoning", 1),
    ],
)
def test_a_refusal_names_its_parameter(agent, param, value):
    agent.post(RESPONSES, {"input": "a", param: value}).assert_error(400, param=param)
