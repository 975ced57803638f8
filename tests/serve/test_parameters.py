"""What each field of a request does, and which are refused."""

import json
import math

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tests.serve.server import CHAT, CPU, HELLO, TEXT, Server
from tests.support.tiny import BOS, EOS, FIRST_BYTE, TinyModel

CTX = 1024
LONG = {"max_tokens": 24, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}
BASES = {CHAT: {"messages": HELLO, "max_tokens": 3}, TEXT: {"prompt": "a", "max_tokens": 3}}
OPENAI_FIELDS = {
    CHAT: {*chat_create_params.CompletionCreateParamsStreaming.__annotations__},
    TEXT: {*completion_create_params.CompletionCreateParamsStreaming.__annotations__},
}


def texts(response):
    assert [choice["index"] for choice in response["choices"]] == [*range(len(response["choices"]))]
    return [choice["text"] for choice in response["choices"]]


def test_the_answer_is_that_of_ntx_run(ntx, small, small_model):
    fields = {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "repeat_penalty": 1.3}
    options = [
        part for key, value in fields.items() for part in (f"--{key.replace('_', '-')}", value)
    ]
    run = ntx.json(
        "-m", small_model, "-p", "the", "-n", 24, "-s", 7, "--logprobs", 3, *options, *CPU
    )
    response = small.complete("the", max_tokens=24, seed=7, logprobs=3, **fields)
    assert texts(response) == [run["text"]]
    assert response["usage"]["prompt_tokens"] == len(run["prompt_ids"])
    assert response["usage"]["completion_tokens"] == len(run["output_ids"])
    best = [max(top.values()) for top in response["choices"][0]["logprobs"]["top_logprobs"]]
    assert best == [step[0]["logprob"] for step in run["logprobs"]]
    assert small.text(run["prompt_ids"], max_tokens=24, seed=7, **fields) == run["text"]


def test_a_value_comes_from_the_request_then_the_option_then_the_model(ntx, tmp_path):
    metadata = {"general.sampling.top_k": 1, "general.sampling.temp": 0.0}
    model = TinyModel(metadata=metadata).write(tmp_path / "m.gguf")
    with Server(ntx, "-m", model, "-t", 2, "-n", 9, "-s", 5, "--ignore-eos", *CPU) as server:
        greedy = server.text(temperature=0)
        assert server.text() == greedy
        assert server.text(top_k=0) == server.text(top_k=0, temperature=2, seed=5) != greedy
        assert server.complete()["usage"]["completion_tokens"] == 9
        assert server.complete(max_tokens=11)["usage"]["completion_tokens"] == 11


def test_seeds_and_n(small):
    hot = LONG | {"temperature": 2}
    assert small.text(**hot) != small.text(**hot)
    alone = [small.text(prompt, seed=seed, **hot) for prompt in "ab" for seed in (1, 2, 3)]
    assert len(set(alone)) == 6
    together = small.complete(["a", "b"], seed=1, n=3, **hot)
    assert texts(together) == alone
    n_prompt = sum(small.complete(p, max_tokens=0)["usage"]["prompt_tokens"] for p in "ab")
    assert together["usage"]["prompt_tokens"] == n_prompt
    assert together["usage"]["completion_tokens"] == 6 * 24

    streamed = [""] * 6
    for chunk in small.stream(TEXT, {"prompt": ["a", "b"], "seed": 1, "n": 3} | hot):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == alone


def test_lists_of_token_ids(small):
    prompts, fields = [[BOS, 300], [BOS, 301, 302]], LONG | {"temperature": 0}
    assert texts(small.complete(prompts, **fields)) == [small.text(p, **fields) for p in prompts]


def test_logit_bias_and_penalties(small):
    x, y = (str(FIRST_BYTE + ord(letter)) for letter in "XY")
    assert small.text(logit_bias={x: 100}, max_tokens=4) == "XXXX"
    assert small.text(logit_bias=[[int(y), 90], [int(x), 100]], max_tokens=4) == "XXXX"
    banned = [[token, False] for token in range(512) if token != int(y)]
    assert small.text(logit_bias=banned, max_tokens=4) == "YYYY"
    choice = small.complete(logit_bias={str(EOS): 100})["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")

    # Each X costs 2 more, so a lead of 30 is gone within the 64 tokens that penalties look at.
    biased = {"logit_bias": {x: 100, y: 70}, "temperature": 0, "max_tokens": 40}
    assert "Y" not in small.text(**biased)
    assert "Y" in small.text(frequency_penalty=2, **biased)
    assert "Y" not in small.text(presence_penalty=2, **biased)
    greedy = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
    assert small.text(presence_penalty=-2, **greedy) != small.text(**greedy)


def test_chat_logprobs(small):
    fields = LONG | {"temperature": 0, "logprobs": True, "top_logprobs": 20}
    choice = small.chat(**fields)["choices"][0]
    entries = choice["logprobs"]["content"]
    assert len(entries) == 24
    for entry in entries:
        logprobs = [other["logprob"] for other in entry["top_logprobs"]]
        assert logprobs == sorted(logprobs, reverse=True) and len(logprobs) == 20
        assert sum(map(math.exp, logprobs)) < 1
        assert entry["top_logprobs"][0].items() <= entry.items()
    said = bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")
    assert said.strip() == choice["message"]["content"].strip()

    chunks = [chunk["choices"][0] for chunk in small.stream(CHAT, {"messages": HELLO} | fields)]
    assert [e for c in chunks if c["logprobs"] for e in c["logprobs"]["content"]] == entries
    assert small.chat(max_tokens=1)["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_null_means_absent(small, path):
    base = BASES[path] | {"seed": 1}
    ours = {"top_k", "min_p", "repeat_penalty", "ignore_eos", "chat_template_kwargs"}
    nulls = dict.fromkeys(OPENAI_FIELDS[path] | ours)
    assert small.ok(path, nulls | base)["choices"] == small.ok(path, base)["choices"]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_no_field_of_openais_is_taken_for_unknown(small, path):
    for name in OPENAI_FIELDS[path]:
        assert small.post(path, BASES[path] | {name: {"odd": 1}}).status in (200, 400)
    assert "unknown" not in small.log()


def test_unknown_fields_are_logged_once_and_only_so_many(ticking):
    with ticking("-n", 1) as server:
        for _ in range(2):
            assert server.text(**{"novelty": 2, "a\x1b[2J\nb": 1}) == " tick"
        assert server.log().count('"novelty"') == server.log().count('"a?[2J?b"') == 1
        server.text(**{f"field{i}": i for i in range(1000)})
        assert server.log().count("unknown field") == 64


def test_max_completion_tokens_wins(small):
    response = small.chat(max_tokens=2, max_completion_tokens=5.0, ignore_eos=True)
    assert response["usage"]["completion_tokens"] == 5
    assert response["choices"][0]["finish_reason"] == "length"


def test_n_predict_is_a_limit_too(small):
    response = small.chat(n_predict=3, max_tokens=None, ignore_eos=True)
    assert response["usage"]["completion_tokens"] == 3


def test_values_that_ask_for_nothing_are_accepted(small):
    small.complete(max_tokens=1, echo=False, best_of=1, suffix="", stop=[], logit_bias={})
    small.chat(
        max_tokens=1, modalities=["text"], tools=[], tool_choice="auto", user="u", store=True
    )


def test_prompts_at_the_edge_of_the_context(small):
    response = small.complete([BOS] * (CTX - 1), ignore_eos=True, max_tokens=50)
    assert response["choices"][0]["finish_reason"] == "length"
    assert response["usage"]["total_tokens"] == CTX
    for size in (CTX, CTX + 1):
        refusal = small.post(TEXT, {"prompt": [BOS] * size})
        words = (f"has {size} tokens", f"is {CTX} tokens")
        refusal.assert_error(400, *words, code="context_length_exceeded", param="prompt")


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


@pytest.mark.parametrize(
    ("path", "param", "value", "others"),
    [
        *((TEXT, "prompt", v, {}) for v in (None, 5, [], [[]], [512], [-1], [1, "a"], ["a", {}])),
        (TEXT, "prompt", ["a"] * 65, {"n": 2}),
        *((CHAT, "messages", v, {}) for v in (None, [], "hi", [{"content": "hi"}])),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}], {}),
        *((CHAT, "temperature", v, {}) for v in (-1, 2.1, "1", True)),
        *((CHAT, "max_tokens", v, {}) for v in (-2, 1.5, 1e300, "1")),
        *((CHAT, "n", v, {}) for v in (0, 129)),
        *((CHAT, "stop", v, {}) for v in ("", 1, ["a\0"], ["a" * 1025], ["a"] * 65)),
        *((CHAT, "logit_bias", v, {}) for v in (1, {"512": 1}, {"a": 1}, {"1": 101}, {"1": "1"})),
        *((CHAT, "logit_bias", [v], {}) for v in (1, [512, 1], ["a", 1], [1, True], [1, 1, 1])),
        (CHAT, "top_p", 1.1, {}),
        (CHAT, "repeat_penalty", 0, {}),
        (CHAT, "presence_penalty", 2.5, {}),
        (CHAT, "stream", "true", {}),
        (CHAT, "stream_options", True, {}),
        (CHAT, "logprobs", 1, {}),
        (TEXT, "logprobs", 21, {}),
        (CHAT, "top_logprobs", 1, {}),
        (CHAT, "chat_template_kwargs", [], {}),
        (CHAT, "reasoning_effort", 1, {}),
        *((CHAT, "tools", v, {}) for v in ({}, [1], [{"type": "custom", "custom": {}}])),
        (CHAT, "tool_choice", "required", {}),
        (CHAT, "tool_choice", "any", {"tools": [TOOL]}),
        (CHAT, "tool_choice", TOOL | {"function": {"name": "g"}}, {"tools": [TOOL]}),
        (CHAT, "response_format", {"type": "xml"}, {}),
        (CHAT, "response_format", {"type": "json_schema"}, {}),
        (CHAT, "response_format", schema({"type": "thing"}), {}),
        (CHAT, "functions", [{"name": "f"}], {}),
        (CHAT, "modalities", ["text", "audio"], {}),
        (CHAT, "web_search_options", {}, {}),
        (CHAT, "prompt", "a", {}),
        (TEXT, "tools", [TOOL], {}),
        (CHAT, "echo", True, {}),
        (TEXT, "suffix", "b", {}),
        (TEXT, "best_of", 2, {}),
    ],
    ids=lambda value: json.dumps(value)[:24],
)
def test_a_refusal_names_its_parameter(small, path, param, value, others):
    response = small.post(path, BASES[path] | others | {param: value})
    response.assert_error(400, param=param, type="invalid_request_error")


def test_the_forms_of_messages(small):
    def answer(*messages):
        response = small.chat(list(messages), seed=1, max_tokens=8)
        return response["usage"]["prompt_tokens"], response["choices"]

    def say(role, content):
        return {"role": role, "content": content}

    hello = say("user", "Hello")
    assert answer(say("user", [{"type": "text", "text": "Hello"}])) == answer(hello)
    assert answer(say("developer", "Be brief"), hello) == answer(say("system", "Be brief"), hello)
    assert answer(hello, say("assistant", None)) == answer(hello, say("assistant", ""))
    assert answer(hello, say("system", "Late"))[0] > answer(hello)[0]
    assert answer(say("user", "Hello\0there"))[0] > answer(hello)[0]


def test_a_model_without_a_template_still_completes_text(ntx, tiny_model):
    with Server(ntx, "-m", tiny_model, *CPU) as server:
        server.post(CHAT, BASES[CHAT]).assert_error(400, "--template", param="messages")
        assert server.complete(**LONG)["usage"]["completion_tokens"] == 24


@pytest.mark.parametrize("own_bos", ["", "{{ bos_token }}"])
def test_a_chat_has_exactly_one_bos(ntx, small_model, tmp_path, own_bos):
    (tmp_path / "t.jinja").write_text(own_bos + "{{ messages[0].content }}")
    with Server(ntx, "-m", small_model, "--template", tmp_path / "t.jinja", *CPU) as server:
        text, chat = server.complete("Hello", max_tokens=0), server.chat(max_tokens=0)
    assert chat["usage"]["prompt_tokens"] == text["usage"]["prompt_tokens"]
    assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] > 1
