"""A scripted model that uses a tool. Its template ends the prompt with a token of the script's
second half once a result has come, and a scripted model goes on from its last token."""

from tests.cli.models import Control, write_scripted
from tests.support.tiny import EOS

THOUGHT, PREAMBLE, ANSWER = "I need the weather.", "Looking.", "It is sunny."
ARGUMENTS = {"city": "Zürich"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}

TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a function as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>.
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if messages | selectattr('role', 'eq', 'tool') | list %}<|answer|>
{%- elif not enable_thinking %}<think></think>{% endif %}{% endif %}"""


def write_agent(path, name="weather", arguments=('{"city": ', '"Zü', 'rich"}'), template=TEMPLATE):
    thinking = [Control("<think>"), "I need", " the weather.", Control("</think>")]
    call = [Control("<tool_call>"), f'{{"name": "{name}", "arguments": ', *arguments, "}\n"]
    answer = [Control("<|answer|>"), "It is", " sunny.", Control("<|eot_id|>")]
    script = [*thinking, PREAMBLE, *call, Control("</tool_call>"), EOS, *answer]
    script += [Control("<|im_start|>"), Control("<|im_end|>")]  # only to be in the vocabulary
    metadata = {"tokenizer.chat_template": template, "llama.context_length": 1 << 16}
    write_scripted(path, script, metadata=metadata)
    return path


def n_prompt_tokens(server, messages, **fields):
    return server.chat(messages, max_tokens=0, **fields)["usage"]["prompt_tokens"]


def assert_same_prompt(server, path, body, messages, **fields):
    """That `body` gives the very tokens of a chat request: all but the last are found cached."""
    salt = {"cache_salt": repr((path, body)), "max_tokens": 0}
    expected = n_prompt_tokens(server, messages, cache_salt=salt["cache_salt"], **fields)
    timings = server.ok(path, body | salt)["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (expected - 1, 1)


def function_tool(name="weather", description="", parameters=SCHEMA):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def say(role, content, **more):
    return {"role": role, "content": content} | more


def called(name="weather", arguments='{"city": "Bern"}', id="call1", content="", **more):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return say("assistant", content, tool_calls=[call], **more)
