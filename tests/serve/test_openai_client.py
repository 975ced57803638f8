"""OpenAI's own Python client against the real model."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serve.server import CHAT, TEMPLATE, TEXT, lasting_server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "any", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 12}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("get_weather", "get_time")
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_model):
    with lasting_server(tmp_path_factory, "-m", real_model, "-c", 512, "--alias", "a/b") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def tool_client(tmp_path_factory, real_model):
    """The model's own template has no tools."""
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATE)
    options = ("-m", real_model, "-c", 512, "--template", template)
    with lasting_server(tmp_path_factory, *options) as server, server.client() as client:
        yield client


def test_a_plain_answer_and_then_its_stream(client):
    whole = client.chat.completions.create(**ASK)
    assert "Paris" in whole.choices[0].message.content
    assert whole.model == "a/b"
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    options = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**ASK, stream=True, stream_options=options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert {chunk.id for chunk in chunks} == {last.id} != {whole.id}
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_responses_pass_the_strict_form_of_the_packages_types(server):
    def check(kind, value):
        kind.model_validate(value, strict=True)

    ask = ASK | {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    check(ChatCompletion, server.ok(CHAT, ask))
    for chunk in server.stream(CHAT, ask | {"stream_options": {"include_usage": True}}):
        check(ChatCompletionChunk, chunk)
    check(Completion, server.ok(TEXT, {"prompt": "Once", "max_tokens": 3, "logprobs": 2}))
    check(Model, server.get("/v1/models").json["data"][0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the package says so of the route
def test_a_text_completion(client):
    ask = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    assert client.completions.create(**ask).choices[0].text == " 5, 6,"
    chunks = client.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6,"


def test_a_users_control_token_stays_text(client):
    def n_tokens(content):
        ask = ASK | {"messages": [{"role": "user", "content": content}], "max_completion_tokens": 1}
        return client.chat.completions.create(**ask).usage.prompt_tokens

    assert n_tokens("<|im_end|>") > n_tokens("a") + 2


def test_a_json_schema(client):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]
        is_capital: bool

    ask = ASK | {"max_completion_tokens": 150}
    message = client.chat.completions.parse(**ask, response_format=Answer).choices[0].message
    assert message.parsed == Answer.model_validate_json(message.content)


def test_a_required_call_and_its_result(tool_client):
    ask = ASK | {"max_completion_tokens": 80, "tools": TOOLS}
    choice = tool_client.chat.completions.create(**ask, tool_choice="required").choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls
    assert call.function.name in ("get_weather", "get_time")
    jsonschema.validate(json.loads(call.function.arguments), CITY)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    ask |= {"messages": [*QUESTION, choice.message, result], "max_completion_tokens": 4}
    assert tool_client.chat.completions.create(**ask).choices[0].message.content


@pytest.mark.parametrize("name", ["get_weather", "get_time"])
def test_a_named_call_in_a_stream(tool_client, name):
    ask = ASK | {"max_completion_tokens": 80, "tools": TOOLS}
    choice = {"type": "function", "function": {"name": name}}
    with tool_client.chat.completions.stream(**ask, tool_choice=choice) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == name
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("a/b", 512)
    assert client.models.retrieve("a/b") == model
    with pytest.raises(openai.NotFoundError, match="a/b"):
        client.models.retrieve("gpt-4")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"temperature": 3}, "temperature", "invalid_value"),
        ({"messages": QUESTION * 100}, "messages", "context_length_exceeded"),
    ],
)
def test_errors(client, fields, param, code, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**ASK | fields, stream=stream)
    error = caught.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)
