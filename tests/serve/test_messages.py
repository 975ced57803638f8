"""Anthropic's API, through its official client and that client's own types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent, message_create_params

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
from tests.serve.server import CPU, HELLO, MESSAGES, Server
from tests.support.tiny import EOS

TOOL = {"name": "weather", "input_schema": SCHEMA}
ASK = {"model": "any", "max_tokens": 100, "messages": HELLO}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
LEFT_OUT = "[An image was left out: this model cannot see images.]"


def text(words):
    return {"type": "text", "text": words}


def summary(message):
    parts = [getattr(b, {"tool_use": "input"}.get(b.type, b.type)) for b in message.content]
    return parts, message.stop_reason, message.stop_sequence


def answered(server, **fields):
    """What a whole answer says, which a stream must agree with."""
    whole = Message.model_validate(server.ok(MESSAGES, ASK | fields), strict=True)
    for event in server.named_events(MESSAGES, ASK | fields):
        EVENT.validate_python(event, strict=True)
    with server.anthropic() as client, client.messages.stream(**ASK, extra_body=fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return summary(whole)


def assert_refused(response, status, kind, *words):
    assert response.status == status, response.body
    assert response.json == {"type": "error", "error": response.json["error"] | {"type": kind}}
    assert all(word in response.json["error"]["message"] for word in words), response.body


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_loop_of_tool_calls(agent, is_streamed):
    def create(messages):
        ask = ASK | {"messages": messages, "tools": [TOOL], "system": f"Be {is_streamed}."}
        if not is_streamed:
            return client.messages.create(**ask)
        with client.messages.stream(**ask) as stream:
            return stream.get_final_message()

    with agent.anthropic() as client:
        first = create(HELLO)
        assert summary(first) == ([THOUGHT, PREAMBLE, ARGUMENTS], "tool_use", None)
        assert first.content[0].signature and first.content[2].name == "weather"
        result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "Sunny"}
        second = create([*HELLO, say("assistant", first.content), say("user", [result])])
    assert summary(second) == ([ANSWER], "end_turn", None)
    n_first = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= n_first + first.usage.output_tokens - 1


def test_the_order_of_events(agent):
    events = agent.named_events(MESSAGES, ASK | {"tools": [TOOL]})
    kinds = [event.get("delta", {}).get("type", event["type"]) for event in events]
    assert [kind for i, kind in enumerate(kinds) if kind != kinds[i - 1]] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert kinds.count("input_json_delta") >= 3
    assert events[0]["message"]["usage"] == events[-2]["usage"] | {"output_tokens": 0}


def test_thinking_is_on_unless_turned_off(agent):
    for on in ({}, {"thinking": {"type": "adaptive"}}, {"output_config": {"effort": "low"}}):
        assert answered(agent, tools=[TOOL], **on)[0] == [THOUGHT, PREAMBLE, ARGUMENTS]
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert answered(agent, tools=[TOOL], **off)[0] == [PREAMBLE, ARGUMENTS]


def test_how_an_answer_ends(scripted):
    with scripted(["one", " two", " three", EOS], "-c", 64) as server:
        assert answered(server) == (["one two three"], "end_turn", None)
        assert answered(server, max_tokens=2) == (["one two"], "max_tokens", None)
        stops = {"stop_sequences": ["four", "o t"]}
        assert answered(server, **stops) == (["one tw"], "stop_sequence", "o t")
        assert answered(server, ignore_eos=True)[1] == "model_context_window_exceeded"


def test_a_call_that_is_cut_off_is_no_call(agent):
    message = agent.ok(MESSAGES, ASK | {"tools": [TOOL], "max_tokens": 8})
    assert message["stop_reason"] == "max_tokens"
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    ask = ASK | {"tools": [TOOL], "max_tokens": 9}
    with agent.anthropic() as client, client.messages.stream(**ask) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"


@pytest.mark.parametrize("rest", [['"say "', 'hi" now"}'], ['"C:\\new', '\\dir"}'], ["1, ", ",}"]])
def test_the_client_cannot_complete_a_malformed_call(ntx, tmp_path, rest):
    model = write_agent(tmp_path / "m.gguf", arguments=['{"n": 1, "city": ', *rest])
    with (
        Server(ntx, "-m", model, "-t", 0, *CPU) as server,
        server.anthropic() as client,
        client.messages.stream(**ASK, tools=[TOOL]) as stream,
        pytest.raises(ValueError, match="the call is malformed"),
    ):
        stream.get_final_message()


def test_large_numbers_in_a_call_keep_their_digits(ntx, tmp_path):
    model = write_agent(tmp_path / "m.gguf", arguments=['{"n": 123456789012345678901234567890}'])
    with Server(ntx, "-m", model, "-t", 0, *CPU) as server:
        message = server.ok(MESSAGES, ASK | {"tools": [{"name": "weather"}]})
    assert message["content"][-1]["input"] == {"n": 123456789012345678901234567890}


def test_a_choice_of_tool_and_a_format_are_enforced(scripted):
    tools = [{"name": name, "input_schema": {"const": {name: 1}}} for name in "fg"]
    biases = {str(token): 1 for token in byte_tokens('{}[]":<>')}
    with scripted(["Never", EOS]) as server:
        named = {"tools": tools, "tool_choice": {"type": "tool", "name": "g"}, "logit_bias": biases}
        assert answered(server, **named) == ([{"g": 1}], "tool_use", None)
        one = {"tools": tools[:1], "tool_choice": {"type": "any"}, "logit_bias": biases}
        assert answered(server, **one) == ([{"f": 1}], "tool_use", None)
        assert answered(server, tools=tools, tool_choice={"type": "none"})[0] == ["Never"]
        held = {"format": {"type": "json_schema", "schema": {"const": [4]}}}
        assert answered(server, output_config=held, logit_bias=biases)[0] == ["[4]"]


def test_blocks_become_the_messages_of_a_chat(agent):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Doc"}}
    thinking = {"type": "thinking", "thinking": "Hmm", "signature": "x"}
    use = {"type": "tool_use", "id": "call1", "name": "weather", "input": {"city": "Bern"}}
    result = {"type": "tool_result", "tool_use_id": "call1", "content": [text("Sun"), IMAGE]}
    body = {
        "system": [text("One"), text("Two") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "messages": [
            say("user", [IMAGE, document]),
            say("user", "Hi"),
            say(
                "assistant", [thinking, {"type": "redacted_thinking", "data": "x"}, text("So"), use]
            ),
            say("user", [text("Go on"), result]),
        ],
    }
    messages = [
        say("system", "One\nTwo"),
        say("user", f"{LEFT_OUT}\nT\nDoc\nHi"),
        called(content="So", reasoning_content="Hmm"),
        say("tool", f"Sun\n{LEFT_OUT}", tool_call_id="call1"),
        say("user", "Go on"),
    ]
    assert_same_prompt(agent, MESSAGES, body, messages, tools=[function_tool()])
    with agent.anthropic() as client:
        count = client.messages.count_tokens(model="any", **body).input_tokens
    assert count == agent.chat(messages, tools=[function_tool()])["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    "system",
    [
        [
            text("x-anthropic-billing-header: cc_version=2.1.358.79a; cc_entrypoint=cli;"),
            text("Be"),
        ],
        [text("x-anthropic-billing-header: cc_version=2.1.101.e51; cch=a5145;Be")],
        "x-anthropic-billing-header: cc_version=1; cch=00000\n\nBe",
    ],
)
def test_the_billing_header_is_left_out(agent, system):
    assert_same_prompt(agent, MESSAGES, ASK | {"system": system}, [say("system", "Be"), *HELLO])


@pytest.mark.parametrize(
    ("content", "beside", "shown"),
    [
        ("Sun", [text("<system-reminder>Be brief")], "Sun\n<system-reminder>Be brief"),
        ({"sky": "clear"}, [], '{"sky": "clear"}'),
        (["a", 1], [], '["a", 1]'),
    ],
)
def test_a_result_takes_data_and_claude_codes_notes(agent, content, beside, shown):
    use = {"type": "tool_use", "id": "call1", "name": "weather", "input": {"city": "Bern"}}
    result = {"type": "tool_result", "tool_use_id": "call1", "content": content}
    body = {"messages": [*HELLO, say("assistant", [use]), say("user", [result, *beside])]}
    messages = [*HELLO, called(), say("tool", shown, tool_call_id="call1")]
    assert_same_prompt(agent, MESSAGES, body, messages)


def test_an_answer_may_be_begun(agent):
    begun = [*HELLO, say("assistant", "It is")]
    assert_same_prompt(agent, MESSAGES, {"messages": begun}, begun, continue_final_message=True)


def test_a_full_context_is_refused_in_the_words_that_clients_look_for(small):
    long = {"messages": [say("user", "x" * 2000)]}
    count = small.ok(f"{MESSAGES}/count_tokens", long)["input_tokens"]
    with small.anthropic() as client, pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**ASK | long, stream=True)
    assert raised.value.body["error"]["message"] == (
        f"prompt is too long: {count} tokens > 1023 maximum"
    )


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [say("tool", "a")]}, "messages[0]"),
        ({"messages": [say("user", [IMAGE])]}, "image"),
        ({"messages": [say("user", [{"type": "text"}])]}, "content[0]"),
        ({"system": 1}, "system"),
        ({"tools": [{"description": "d"}]}, "tools[0]"),
        ({"tools": [function_tool()]}, "input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, '"g"'),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"stop_sequences": [""]}, "stop"),
        ({"n": 2}, "/v1/chat/completions"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
    ],
)
def test_a_bad_request_is_named(agent, fields, word):
    assert_refused(agent.post(MESSAGES, ASK | fields), 400, "invalid_request_error", word)


def test_no_field_of_anthropics_is_taken_for_unknown(small):
    for name in message_create_params.MessageCreateParamsStreaming.__annotations__:
        assert small.post(MESSAGES, ASK | {"max_tokens": 1, name: {"odd": 1}}).status in (200, 400)
    assert "unknown" not in small.log()


def test_the_key_and_the_servers_own_errors(ticking):
    with ticking("--api-key", "k", "--alias", "ticker") as server:
        with server.anthropic("k") as client:
            assert client.messages.create(**ASK | {"max_tokens": 1}).content[0].text == " tick"
            assert [model.display_name for model in client.models.list()] == ["ticker"]
        both = {"x-api-key": "other", "Authorization": "Bearer k"}
        assert server.post(MESSAGES, ASK, both).status == 200
        wrong = server.post(MESSAGES, ASK, {"x-api-key": "other"})
        assert_refused(wrong, 401, "authentication_error", "wrong")
        assert_refused(server.post(MESSAGES, b"{", both), 400, "invalid_request_error", "JSON")
        too_large = server.post(MESSAGES, b" " * (17 << 20), both)
        assert_refused(too_large, 413, "request_too_large", "16 MiB")
