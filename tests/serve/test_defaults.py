"""Requests as other servers' clients write them: nothing in one is lost or silently ignored."""

import json

import pytest

from tests.cli.models import Control, byte_tokens, write_scripted
from tests.grammar.families import real_template
from tests.serve.agent import (
    THOUGHT,
    assert_same_prompt,
    called,
    function_tool,
    n_prompt_tokens,
    say,
    write_agent,
)
from tests.serve.server import CHAT, CPU, HELLO, MESSAGES, RESPONSES, TEXT, Server
from tests.serve.test_answers import chatted, completed
from tests.serve.test_families import ANSWER, GPT_OSS, script_of
from tests.support.programs import assert_refused
from tests.support.tiny import EOS, FIRST_BYTE, MIN_VOCAB

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
X, Y = (str(FIRST_BYTE + ord(letter)) for letter in "XY")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def assert_same_tokens(server, messages, plain):
    count = n_prompt_tokens(server, plain)
    usage = server.chat(messages, max_tokens=0)["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (
        count,
        count - 1,
    )


def test_text_parts_have_a_newline_between_them(agent):
    given = [say(role, parts("list the files", "then stop")) for role in ("system", "user")]
    joined = [say(role, "list the files\nthen stop") for role in ("system", "user")]
    assert_same_tokens(agent, given, joined)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hmm"},
        {"reasoning_text": "Hmm"},
        {"thinking": "Hmm"},
        {"reasoning": "Hmm", "reasoning_details": [{"type": "reasoning.text", "text": "Hmm"}]},
        {"reasoning_content": "", "thinking_blocks": [{"type": "thinking", "thinking": "Hmm"}]},
        {"content": [{"type": "thinking", "thinking": parts("Hmm")}, *parts("So")]},
    ],
    ids=json.dumps,
)
def test_reasoning_under_another_name_reaches_the_template(agent, fields):
    plain = [*HELLO, say("assistant", "So", reasoning_content="Hmm"), *HELLO]
    assert_same_tokens(agent, [*HELLO, say("assistant", "So") | fields, *HELLO], plain)


def test_ollamas_options_are_obeyed(small):
    fields = {"temperature": 1.5, "top_k": 9, "seed": 3, "repeat_penalty": 1.3}
    options = fields | {"num_predict": 7, "num_ctx": 8192}
    expected = small.text(max_tokens=7, ignore_eos=True, **fields)
    assert small.text(options=options, ignore_eos=True) == expected
    assert small.text(options=options | {"seed": 4}, ignore_eos=True) != expected
    assert small.text(options=options | {"seed": 4}, seed=3, ignore_eos=True) == expected
    assert '"options.num_ctx"' in small.log()
    small.post(CHAT, {"messages": HELLO, "options": {"mirostat": 2}}).assert_error(400, "mirostat")
    small.chat(max_tokens=1, options=["a column", "of a data set"])


def test_an_image_is_refused_only_in_the_new_message(agent):
    result = say("tool", "Read", tool_call_id="call1")
    attached = say("user", [*parts("Attached image(s) from tool result:"), IMAGE])
    for messages in (
        [say("user", [IMAGE]), say("assistant", "So"), *HELLO],
        [say("user", [IMAGE]), *HELLO],
        [*HELLO, called(), result | {"content": [IMAGE]}],
        [*HELLO, called(), result, attached],
        [*HELLO, called(), result, say("user", [IMAGE])],
    ):
        assert agent.post(CHAT, {"messages": messages}).status == 200
        assert "[An image was left out" in agent.rendered(messages)
    for earlier in ([], [*HELLO, called(), result, say("assistant", "So")]):
        refusal = agent.post(CHAT, {"messages": [*earlier, say("user", [IMAGE])]})
        refusal.assert_error(400, "image_url", param="messages")


def test_a_number_in_the_history_keeps_its_digits(ntx, tmp_path):
    numbers = {"a": 0.1}, {"b": 0.1 + 0.2}
    call = {"type": "tool_use", "id": "a", "name": "f", "input": numbers[0]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": numbers[1]}
    body = {"messages": [*HELLO, say("assistant", [call]), say("user", [result])]}
    texts = [json.dumps(value) for value in numbers]
    chat = [*HELLO, called("f", texts[0], "a"), say("tool", texts[1], tool_call_id="a")]
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    with Server(ntx, "-m", write_agent(tmp_path / "m.gguf", template=plain), *CPU) as server:
        assert_same_prompt(server, MESSAGES, body, chat)
        tools = [function_tool(parameters={"default": numbers[1]})]
        assert texts[1] in server.rendered(HELLO, tools=tools)


def test_a_message_without_content_is_refused(agent):
    for path, key in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        refusal = agent.post(path, {key: [{"role": "user", "text": "Hello"}]})
        assert refusal.status == 400 and b"[0]: content is missing" in refusal.body
    settings = {"role": "system", "output_config": {"effort": "low"}}
    assert_same_prompt(agent, MESSAGES, {"messages": [*HELLO, settings]}, HELLO)


def test_a_result_that_lists_files_is_no_attachment(agent):
    listing = say("tool", [{"type": "file", "name": "notes.txt"}], tool_call_id="call1")
    assert "notes.txt" in agent.rendered([*HELLO, called(), listing])


@pytest.mark.parametrize("data", [[{"type": "text", "size": 3}], [*parts("a"), "b", None]])
def test_a_result_that_only_begins_like_parts_is_data(agent, data):
    plain = [*HELLO, called(), say("tool", json.dumps(data), tool_call_id="call1")]
    assert_same_tokens(agent, [*plain[:2], plain[2] | {"content": data}], plain)
    call = {"type": "tool_use", "id": "call1", "name": "weather", "input": {"city": "Bern"}}
    result = {"type": "tool_result", "tool_use_id": "call1", "content": data}
    turns = [*HELLO, say("assistant", [call]), say("user", [result])]
    assert_same_prompt(agent, MESSAGES, {"messages": turns}, plain)


@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("grammar", "", 'root ::= "a"'),
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("dry_multiplier", 0.0, 0.8),
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("xtc_probability", 0, 0.5),
        ("top_n_sigma", -1.0, 2),
        ("dynatemp_range", 0, 1),
        ("guided_regex", None, "a+"),
        ("regex", "", "a+"),
        ("format", "", "json"),
        ("min_new_tokens", 0, 3),
        ("bad_words", [], ["a"]),
        ("n_probs", 0, 5),
        ("num_beams", 1, 4),
        ("banned_tokens", "", "1,2"),
        ("stopping_strings", [], ["a"]),
        ("ban_eos_token", False, True),
        ("documents", [], [{"text": "a"}]),
        ("structural_tag", None, {}),
        ("samplers", ["dry", "top_k", "xtc", "temperature"], ["temperature", "top_k"]),
    ],
)
def test_what_ntx_cannot_do_is_refused_unless_it_is_off(small, name, neutral, other):
    for path, body in ((TEXT, {"prompt": "a"}), (CHAT, {"messages": HELLO})):
        small.ok(path, body | {name: neutral, "max_tokens": 1, "dry_base": 2})
        small.post(path, body | {name: other, "max_tokens": 1}).assert_error(400, param=name)


def test_a_text_may_go_without_bos(small):
    with_bos, without = (
        small.complete(add_special_tokens=adds, max_tokens=0)["usage"]["prompt_tokens"]
        for adds in (True, False)
    )
    assert with_bos == without + 1 == small.complete(max_tokens=0)["usage"]["prompt_tokens"]


def test_other_names_of_the_samplers(small):
    greedy = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
    penalized = small.text(repeat_penalty=5, **greedy)
    assert small.text(repetition_penalty=5, **greedy) == penalized != small.text(**greedy)
    assert small.text(repeat_penalty=5, samplers=["temperature"], **greedy) == small.text(**greedy)


def test_repeat_last_n_and_the_options_of_the_penalties(ntx, small_model):
    # Each X costs 0.25 more, so its lead of 30 lasts unless over a hundred of them count.
    biased = {"logit_bias": {X: 100, Y: 70}, "temperature": 0, "max_tokens": 200}
    options = ("--frequency-penalty", 0.25, "--repeat-last-n", -1)
    with Server(ntx, "-m", small_model, *options, *CPU) as server:
        assert "Y" in server.text(**biased)
        assert "Y" in server.text(repeat_last_n=190, **biased)
        for window in (0, 64):
            assert "Y" not in server.text(repeat_last_n=window, **biased)
        expected = server.text(presence_penalty=-2, frequency_penalty=0, max_tokens=30, seed=1)
    run = ("-m", small_model, "-p", "a", "-n", 30, "-s", 1, "--repeat-last-n", -1, *CPU)
    assert ntx.json(*run, "--presence-penalty", -2)["text"] == expected != ntx.json(*run)["text"]


def test_min_tokens_and_stop_token_ids(scripted):
    with scripted(["one", " two", EOS]) as server:
        assert completed(server, stop_token_ids=[MIN_VOCAB + 1]) == ("one", "stop")
        assert chatted(server, stop_token_ids=[MIN_VOCAB + 1]) == ("", "one", [], "stop")
        assert completed(server, min_tokens=2) == ("one two", "stop")
        nudge = {"logit_bias": {X: 1}}
        assert completed(server, min_tokens=3, **nudge) == ("one twoXone two", "stop")
        assert completed(server, min_tokens=3, stop="two", **nudge) == ("one twoXone ", "stop")


@pytest.mark.parametrize("name", ["json_schema", "guided_json"])
def test_a_bare_schema_is_enforced(scripted, name):
    biases = {str(token): 1 for token in byte_tokens("[]")}
    with scripted(["Never", EOS]) as server:
        assert completed(server, logit_bias=biases, **{name: {"const": [4]}}) == ("[4]", "stop")


def test_thinking_is_on_unless_turned_off(agent):
    def thought(**fields):
        return agent.chat(**fields)["choices"][0]["message"].get("reasoning_content")

    assert thought() == thought(think=True) == thought(reasoning={"effort": "low"}) == THOUGHT
    for off in (
        {"enable_thinking": False},
        {"think": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"thinking": {"type": "disabled"}},
    ):
        assert thought(**off) is None, off


def test_chat_template_kwargs_is_a_default(ntx, tmp_path):
    model = write_agent(tmp_path / "m.gguf")
    off = ("-m", model, "-t", 0, "--chat-template-kwargs", '{"enable_thinking": false}', *CPU)
    assert "reasoning_content" not in ntx.json("chat", "-p", "hi", *off)
    with Server(ntx, *off) as server:
        assert chatted(server)[0] == ""
        for on in ({"think": True}, {"chat_template_kwargs": {"enable_thinking": True}}):
            assert chatted(server, **on)[0] == THOUGHT
    refusal = ntx.run("chat", "-p", "hi", "-m", model, "--chat-template-kwargs", "[]", *CPU)
    assert_refused(refusal, "--chat-template-kwargs", "JSON object")


def test_stops_apply_to_content_alone(scripted):
    thinking = [Control("<think>"), "Observation: hmm", Control("</think>")]
    with scripted([*thinking, "Yes. Observation: no", EOS]) as server:
        assert chatted(server, stop="Observation:") == ("Observation: hmm", "Yes. ", [], "stop")


def test_a_last_message_from_the_assistant_is_continued(ntx, tmp_path):
    model = tmp_path / "m.gguf"
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}.{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    script = ["Anew", EOS, *byte_tokens("!"), " more", Control("<|eot_id|>")]
    write_scripted(model, script, metadata={"tokenizer.chat_template": template})
    begun = [*HELLO, say("assistant", "Sure!")]
    with Server(ntx, "-m", model, "-t", 0, *CPU) as server:
        for fields in ({}, {"continue_final_message": True, "add_generation_prompt": False}):
            assert chatted(server, messages=begun, **fields) == ("", " more", [], "stop")
        for fields in ({"continue_final_message": False}, {"add_generation_prompt": True}):
            assert chatted(server, messages=begun, **fields)[1] == "Anew"
        assert server.rendered([*HELLO, say("assistant", "a ")]) == "[user]Hello.[assistant]a "
        assert server.rendered([*HELLO, say("assistant", "")]) == server.rendered(HELLO)
        for fields in (
            {"messages": HELLO, "continue_final_message": True},
            {"messages": begun, "continue_final_message": True, "add_generation_prompt": True},
            {"messages": begun, "response_format": {"type": "json_object"}},
        ):
            server.post(CHAT, fields).assert_error(400)


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("Qwen-Qwen3-0.6B", "<|im_start|>assistant\n<think>\n\n</think>\n\nSure"),
        ("Qwen3.5-4B", "<|im_start|>assistant\n<think>\n\n</think>\n\nSure"),
        ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\nSure"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "Hello[/INST]Sure"),
        (GPT_OSS, "<|start|>assistant<|channel|>final<|message|>Sure"),
    ],
)
def test_each_family_continues_in_its_content(scripted, family, ending):
    source = real_template(family).read_text()
    script = [" thing", EOS, *(script_of(ANSWER) if family == GPT_OSS else [])]
    metadata = {"tokenizer.chat_template": source, "llama.context_length": 2048}
    begun = [*HELLO, say("assistant", "Sure")]
    with scripted(script, metadata=metadata) as server:
        assert server.rendered(begun).endswith(ending)
        assert chatted(server, messages=begun) == ("", " thing", [], "stop")
