"""How a model's words become an answer: stops, characters, reasoning and tool calls."""

import json

from tests.cli.models import Control, byte_tokens
from tests.grammar.families import real_template
from tests.serve.server import CHAT, HELLO, TEXT
from tests.support.tiny import EOS

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]


def completed(server, **fields):
    """(text, finish_reason), which a stream must agree with."""
    whole = server.complete(**fields)["choices"][0]
    chunks = [chunk["choices"][0] for chunk in server.stream(TEXT, {"prompt": "a"} | fields)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [c["finish_reason"] for c in chunks] == [None] * len(chunks[1:]) + [
        whole["finish_reason"]
    ]
    return whole["text"], whole["finish_reason"]


def chatted(server, **fields):
    """(reasoning, content, calls, finish_reason), which a stream must agree with."""

    def summary(parts, finish_reason):
        reasoning, content = (
            "".join(part.get(key) or "" for part in parts)
            for key in ("reasoning_content", "content")
        )
        calls = []
        for piece in (call for part in parts for call in part.get("tool_calls", [])):
            if "id" in piece:
                calls.append(piece)
            else:
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        assert len({call["id"] for call in calls}) == len(calls)
        assert all(len(call["id"]) == 9 and call["id"].isalnum() for call in calls)
        assert all(call.get("index", i) == i for i, call in enumerate(calls))
        called = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
        return reasoning, content, called, finish_reason

    whole = server.chat(**fields)["choices"][0]
    chunks = [chunk["choices"][0] for chunk in server.stream(CHAT, {"messages": HELLO} | fields)]
    result = summary([whole["message"]], whole["finish_reason"])
    assert summary([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == result
    return result


def test_stop_strings(scripted):
    with scripted(["one", " two", " three", EOS], "--stop", " thr") as server:
        assert completed(server) == ("one two", "stop")
        assert completed(server, stop="ne tw") == ("o", "stop")
        assert completed(server, stop=["four", "hre"]) == ("one two t", "stop")
        assert completed(server, stop="three four") == ("one two three", "stop")
        assert completed(server, stop="two four", max_tokens=2) == ("one two", "length")
        assert chatted(server, stop="o t") == ("", "one tw", [], "stop")


def test_an_end_of_turn_that_is_not_eos_stops(scripted):
    with scripted(["one", Control("<|eot_id|>"), " two"]) as server:
        assert completed(server) == ("one", "stop")
        assert chatted(server) == ("", "one", [], "stop")


def test_a_character_that_spans_tokens(scripted):
    with scripted(["x€", *byte_tokens("😀"), "end", EOS]) as server:
        assert completed(server) == ("x€😀end", "stop")
        assert completed(server, max_tokens=3) == ("x€\ufffd", "length")
        logprobs = server.complete("é", logprobs=0)["choices"][0]["logprobs"]
    halves = [f"bytes:\\x{byte:x}" for byte in "😀".encode()]
    assert logprobs["tokens"] == ["x€", *halves, "end"]
    assert logprobs["text_offset"] == [1, 3, 4, 4, 4, 4]


def test_usage_comes_last_and_only_if_asked_for(scripted):
    with scripted(["one", " two", EOS]) as server:
        assert all("usage" not in chunk for chunk in server.stream(TEXT, {"prompt": "a"}))
        body = {"prompt": "a", "stream_options": {"include_usage": True}}
        *chunks, last = server.stream(TEXT, body)
        assert [chunk["usage"] for chunk in chunks] == [None] * 3
        assert (last["choices"], last["usage"]) == ([], server.complete()["usage"])
        assert last["usage"]["completion_tokens"] == 3


def test_reasoning_that_the_model_opens(scripted):
    with scripted([Control("<think>"), "Hmm.", Control("</think>"), "\n\nYes.", EOS]) as server:
        assert chatted(server) == ("Hmm.", "Yes.", [], "stop")
        assert chatted(server, max_tokens=2) == ("Hmm.", "", [], "length")


def test_the_switches_for_reasoning(scripted):
    with scripted(["Hmm.", "</think>", "Yes.", EOS]) as server:
        for on in (
            {"reasoning_effort": "low"},
            {"chat_template_kwargs": {"reasoning_effort": "low"}},
        ):
            assert chatted(server, **on) == ("Hmm.", "Yes.", [], "stop")
        assert chatted(server, reasoning_effort="none", max_tokens=1) == ("", "Hmm.", [], "length")


def test_tool_calls(scripted):
    first = ['<tool_call>{"name": "f", ', '"arguments": {"a": "é"}}</tool_call>']
    script = ["Wait.", *first, '<tool_call>{"name": "g", "arguments": {}}</tool_call>', EOS]
    calls = [("f", {"a": "é"}), ("g", {})]
    with scripted(script) as server:
        assert chatted(server, tools=TOOLS) == ("", "Wait.", calls, "tool_calls")
        one = chatted(server, tools=TOOLS, parallel_tool_calls=False)
        assert one == ("", "Wait.", calls[:1], "tool_calls")
        for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
            assert chatted(server, **fields) == ("", "".join(script[:-1]), [], "stop")
        _, _, cut, finish_reason = chatted(server, tools=TOOLS, max_tokens=2)
        assert (cut, finish_reason) == ([], "length")


def test_mistrals_template_takes_a_call_back(ntx, scripted):
    with scripted(['<tool_call>{"name": "f", "arguments": {}}</tool_call>', EOS]) as server:
        message = server.chat(tools=TOOLS)["choices"][0]["message"]
    call_id = message["tool_calls"][0]["id"]
    result = {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}
    request = json.dumps({"messages": [*HELLO, message, result]})
    template = real_template("mistralai-Mistral-Nemo-Instruct-2407")
    assert ntx.ok("template", "--template", template, input=request).stdout.count(call_id) == 2


def test_a_response_format_overrules_the_model(scripted):
    # Apart from its script this model likes all tokens alike, so the biases choose among them.
    biases = {str(token): 1 for token in byte_tokens('{}[]":')}
    schema = {"name": "s", "schema": {"const": {"b": [True]}}}
    held = {"response_format": {"type": "json_schema", "json_schema": schema}, "logit_bias": biases}
    with scripted(["Never", '"a": 1}', EOS]) as server:
        assert json.loads(chatted(server, **held)[1]) == {"b": [True]}
        assert json.loads(completed(server, **held)[0]) == {"b": [True]}
        biases = {str(token): 1 for token in byte_tokens("{}")}
        any_object = chatted(server, response_format={"type": "json_object"}, logit_bias=biases)
        assert json.loads(any_object[1]) == {}


def test_an_empty_schema_beside_json_object_still_gives_an_object(scripted):
    biases = {str(token): 1 for token in byte_tokens("{}")}
    with scripted(["null", EOS]) as server:
        response_format = {"type": "json_object", "schema": {}}
        assert chatted(server, response_format=response_format, logit_bias=biases)[1] == "{}"


def test_a_whole_value_ends_the_answer_despite_ignore_eos(scripted):
    with scripted(["{}", EOS], "--ignore-eos") as server:
        assert completed(server, response_format={"type": "json_object"}) == ("{}", "stop")
