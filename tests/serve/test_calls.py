"""Tool calls through the server, from models that write them as real ones do."""

import json

import pytest

from tests.cli.models import Control, byte_tokens
from tests.grammar.families import BY_STYLE, real_template
from tests.grammar.probing import tool
from tests.serve.agent import ANSWER, write_agent
from tests.serve.server import CHAT, CPU, HELLO, Server
from tests.serve.test_answers import chatted
from tests.support.tiny import EOS

TEXTS = {"path": {"type": "string"}, "text": {"type": "string"}}
TOOLS = [tool("run", {"type": "object", "properties": TEXTS}), tool("stop")]
RUN = [("run", {"path": "a.txt", "text": "h\ni"})]
ARGUMENTS = '{"path": "a.txt", "text": "h\\ni"}'
JSON = f'{{"name": "run", "arguments": {ARGUMENTS}}}'
XML = "<function=run><parameter=path>a.txt</parameter><parameter=text>h\ni</parameter></function>"
NO_SPACES = {str(token): -1 for token in byte_tokens(" \n")}
CITY = {"properties": {"city": {"const": "Bern"}}, "required": ["city"]}


def template_of(style):
    return {"tokenizer.chat_template": BY_STYLE[style].template(), "llama.context_length": 1 << 14}


def then_ends(*script):
    """For a model that the grammar takes off its script. It then ends as soon as it may, and
    otherwise likes all tokens alike. Our templates end the prompt with a colon."""
    return [EOS, *byte_tokens(":"), *script]


def n_computed(answer):
    usage = answer["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def results_of(message):
    return [
        {"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in message["tool_calls"]
    ]


@pytest.mark.parametrize(
    ("style", "script", "reasoning"),
    [
        ("xml", [XML, "</tool_call>"], ""),
        ("xml", ["<tool_call>", XML.replace("</parameter>", "", 1), "</tool_call>"], ""),
        ("xml", ["<think>", "Hmm.", "<tool_call>", XML, "</tool_call>"], "Hmm."),
        ("hermes", ["<tool_call>", JSON.replace("\\n", "\n"), "</tool_call>"], ""),
        ("hermes", ["```json\n", JSON, "\n```"], ""),
        ("mistral", [Control("[TOOL_CALLS]"), "run", Control("[ARGS]"), ARGUMENTS], ""),
        ("nemo", [Control("[THINK]"), "a", Control("[/THINK]"), "[TOOL_CALLS]", f"[{JSON}]"], "a"),
        ("generic", ["<tool_call>", JSON, "</tool_call>"], ""),
    ],
    ids=["no tag", "no closer", "in thought", "line break", "fence", "mistral", "nemo", "generic"],
)
def test_a_call_is_read_and_its_prefix_is_kept(scripted, style, script, reasoning):
    with scripted([*script, EOS], metadata=template_of(style)) as server:
        assert chatted(server, tools=TOOLS) == (reasoning, "", RUN, "tool_calls")
        first = server.chat(tools=TOOLS)
        message = first["choices"][0]["message"]
        second = server.chat([*HELLO, message, *results_of(message)], tools=TOOLS)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize("style", ["xml", "hermes"])
def test_defaults_that_a_client_fills_in_cost_no_prefix(scripted, style):
    """Claude Code adds `"replace_all": false` to each edit."""
    optional = {"all": {"type": "boolean", "default": False}, "n": {"default": 5}}
    tools = [tool("run", {"type": "object", "properties": TEXTS | optional})]
    script = ["<tool_call>", XML if style == "xml" else JSON, "</tool_call>", EOS]
    with scripted(script, metadata=template_of(style)) as server:
        first = server.chat(tools=tools)
        message = first["choices"][0]["message"]

        def is_cached(added):
            message["tool_calls"][0]["function"]["arguments"] = json.dumps(added | RUN[0][1])
            usage = server.chat([*HELLO, message, *results_of(message)], tools=tools)["usage"]
            return (
                usage["prompt_tokens_details"]["cached_tokens"]
                >= first["usage"]["total_tokens"] - 1
            )

        assert not is_cached({"all": True})
        assert is_cached({"all": False, "n": 5})


def test_a_tag_that_is_spelled_out_is_text(scripted):
    script = [Control("<think>"), "a</", "think>b", Control("</think>"), "c", EOS]
    with scripted(script) as server:
        assert chatted(server) == ("a</think>b", "c", [], "stop")


@pytest.mark.parametrize(
    ("style", "opening", "wrong"),
    [
        ("hermes", '<tool_call>{"name": "go", "arguments": ', '{"zip": 1}}</tool_call>'),
        ("xml", "<tool_call><function=go>", "<parameter=zip>1</parameter></function>"),
        ("gemma", "<|tool_call>call:go", "{zip:1}<tool_call|>"),
    ],
)
def test_a_strict_tool_is_held_under_auto(scripted, style, opening, wrong):
    tools = [tool("go", CITY, strict=True), *TOOLS]
    with scripted(then_ends("Sure.", opening, wrong), metadata=template_of(style)) as server:
        held = chatted(server, tools=tools, logit_bias=NO_SPACES)
        assert held == ("", "Sure.", [("go", {"city": "Bern"})], "tool_calls")
        assert chatted(server, tools=[tool("go", CITY)])[2] == [("go", {"zip": 1})]


def test_a_strict_call_in_another_form_is_checked(scripted):
    with scripted(['{"arguments": {"zip": 1}, "name": "go"}', EOS]) as server:
        assert chatted(server, tools=[tool("go", CITY)])[2] == [("go", {"zip": 1})]
        assert chatted(server, tools=[tool("go", CITY, strict=True)])[2] == []


def test_tools_beside_a_format_and_allowed_tools(scripted):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": 4}}}
    allowed = {"mode": "auto", "tools": [tool("stop")]}
    script = then_ends('<tool_call>{"name": "', f'run", "arguments": {ARGUMENTS}}}')
    with scripted(script, metadata=template_of("hermes")) as server:
        assert chatted(server, tools=TOOLS, response_format=form)[2] == RUN
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        [(name, _)] = chatted(
            server, tools=[TOOLS[0], tool("stop", strict=True)], tool_choice=choice
        )[2]
        assert name == "stop"
    with scripted(["4", EOS]) as server:
        assert chatted(server, tools=TOOLS, response_format=form) == ("", "4", [], "stop")


def test_arguments_come_as_they_are_written(scripted):
    words = [f"w{n} " for n in range(20)]
    script = ['<tool_call>{"name": "run", "arguments": {"text": "', *words, '"}}</tool_call>', EOS]
    with scripted(script) as server:
        chunks = server.stream(CHAT, {"messages": HELLO, "tools": TOOLS})
    calls = [
        call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [call["function"]["arguments"] for call in calls][-21:-1] == words


def test_odd_items_and_huge_numbers_are_taken(small):
    huge = tool("f", {"properties": {"n": {"type": "integer", "maximum": 9223372036854776000}}})
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": '}}
    messages = [
        {"role": "user", "content": "cut \ud83d"},
        {"role": "assistant", "tool_calls": [call]},
    ]
    small.chat([*messages, *results_of(messages[1])], tools=[huge], max_tokens=1)
    small.chat(tools=[huge], tool_choice="required", max_tokens=1)


def test_llama_takes_its_two_calls_back(scripted):
    source = real_template("meta-llama-Llama-3.1-8B-Instruct").read_text()
    script = [JSON.replace("arguments", "parameters"), '; {"name": "stop", "parameters": {}}', EOS]
    metadata = template_of("llama") | {"tokenizer.chat_template": source}
    with scripted(script, metadata=metadata) as server:
        message = server.chat(tools=TOOLS)["choices"][0]["message"]
        assert len(message["tool_calls"]) == 2
        server.chat([*HELLO, message, *results_of(message)], tools=TOOLS)


@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_ten_turns_under_qwens_template_compute_only_what_is_new(scripted, sends_reasoning):
    """Without its reasoning, the template writes the last answer anew."""
    source = real_template("Qwen3.5-4B").read_text()
    script = [*byte_tokens("\n"), "Hmm."]  # the prompt ends in a line break
    script += [Control("</think>"), Control("<tool_call>"), XML, Control("</tool_call>")]
    script += [Control("<|im_end|>"), Control("<|im_start|>"), Control("<think>")]
    metadata = template_of("xml") | {"tokenizer.chat_template": source}
    messages = [*HELLO]
    with scripted(script, metadata=metadata) as server:
        answers = []
        for _ in range(10):
            answers.append(server.chat(messages, tools=TOOLS))
            message = answers[-1]["choices"][0]["message"]
            assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == RUN[0][1]
            if not sends_reasoning:
                del message["reasoning_content"]
            messages += [message, *results_of(message)]
    for before, answer in zip(answers, answers[1:], strict=False):
        known = before["usage"]["total_tokens" if sends_reasoning else "prompt_tokens"]
        assert n_computed(answer) <= answer["usage"]["prompt_tokens"] - known + 1


def test_a_schema_that_takes_too_much_work_is_refused(small):
    patterns = [{"type": "string", "pattern": f"^[ab]*a[ab]{{12}}{n}$"} for n in range(250)]
    form = {"type": "json_schema", "json_schema": {"schema": {"anyOf": patterns}}}
    small.post(CHAT, {"messages": HELLO, "response_format": form}).assert_error(400, "limit")


def test_a_custom_tool_in_a_chat(ntx, tmp_path):
    model = write_agent(tmp_path / "m.gguf", "patch", ('{"input": ', '"a\\n', 'b"}'))
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[ab\\n]+"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]
    ask = {"model": "any", "tools": tools}
    with Server(ntx, "-m", model, "-t", 0, *CPU) as server, server.client() as client:
        assert "regex grammar" in server.rendered(HELLO, tools=tools)
        first = client.chat.completions.create(messages=HELLO, **ask)
        message = type(first).model_validate(first.to_dict()).choices[0].message
        (call,) = message.tool_calls
        assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", "a\nb")

        history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
        second = client.chat.completions.create(messages=history, **ask)
        assert second.choices[0].message.content == ANSWER
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1

        chunks = server.stream(CHAT, ask | {"messages": HELLO})
        (told,) = [
            c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", [])
        ]
        assert told == call.to_dict() | {"index": 0, "id": told["id"]}
        other = {"type": "custom", "custom": {"name": "other"}}
        refusal = server.post(CHAT, ask | {"messages": HELLO, "tool_choice": other})
        refusal.assert_error(400, '"other"', param="tool_choice")
