"""What one client can learn of another's prompts, and what users' text cannot become."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.cli.models import Control
from tests.serve.agent import say
from tests.serve.server import CHAT, CPU, MESSAGES, RESPONSES, TEXT, Server, read_response
from tests.support.build import IS_SANITIZED
from tests.support.tiny import EOS
from tests.support.users import NOBODY, needs_root

PIN = "my PIN is 4821, and that of my other card is 7305. " * 3


def n_cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def ask_as(server, uid, address="127.0.0.1"):
    """A socket belongs to whoever made it."""
    with server.connect() as connection:
        connection.close()
        host = address.encode()  # a str needs a codec, whose file the other user may not read
        os.seteuid(uid)
        try:
            connection.sock = socket.create_connection((host, server.port))
        finally:
            os.seteuid(0)
        connection.request("POST", TEXT, json.dumps({"prompt": PIN, "max_tokens": 0}))
        return n_cached(read_response(connection).json)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_another_user_shares_no_prefix_with_the_owner(ntx, small_model, host):
    if ":" in host and not has_ipv6():
        pytest.skip("no IPv6")
    with ntx.up(small_model, *CPU), Server(ntx, "--host", host) as server:
        n_prompt = len(ntx.json("-p", PIN, "-n", 0)["prompt_ids"])
        for uid in (NOBODY.pw_uid, NOBODY.pw_uid - 1):
            assert [ask_as(server, uid), ask_as(server, uid)] == [0, n_prompt - 1]
        assert ask_as(server, 0) == n_prompt - 1


@needs_root
@pytest.mark.skipif(IS_SANITIZED, reason="sanitizers take over send themselves")
def test_nor_where_the_kernel_cannot_tell_users_apart(ntx, small_model, tmp_path):
    library, source = tmp_path / "without_diag.so", Path(__file__).with_name("without_diag.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    with Server(ntx, "-m", small_model, *CPU, env={"LD_PRELOAD": library}) as server:
        assert [ask_as(server, 0), ask_as(server, NOBODY.pw_uid)] == [0, 0]
        assert server.log().count("tcp_diag") == 1


def test_the_clients_of_a_proxy_share_none(small):
    def ask(**headers):
        return n_cached(
            small.post(TEXT, {"prompt": f"proxied {PIN}", "max_tokens": 0}, headers).json
        )

    ask()
    for name in ("X-Forwarded-For", "X-Real-IP", "Forwarded"):
        for client in ("192.0.2.1", "192.0.2.2"):
            assert ask(**{name: client}) == 0 < ask(**{name: client})


def test_a_cache_salt_keeps_prefixes_apart(small):
    def ask(**fields):
        return n_cached(small.complete(f"salted {PIN}", max_tokens=0, **fields))

    ask()
    for salt in ("a", "b", ""):
        assert ask(cache_salt=salt) == 0 < ask(cache_salt=salt)
    assert ask(cache_prompt=False) == ask(cache_prompt=False) == 0 < ask()


def test_each_request_logs_one_line_without_its_text(ticking):
    with ticking("-n", 2) as server:
        server.chat([say("user", "secret")])
        server.named_events(MESSAGES, {"messages": [say("user", "secret")]})
        server.post(CHAT, {"messages": [say("secret", "a")]})
        server.get("/secret")
        server.get("/health")
        server.await_metrics(**{'requests_total{code="404"}': 1})
        lines = server.log().splitlines()
    lines = lines[next(i for i, line in enumerate(lines) if "serving" in line) + 1 :]
    assert [line.split(" in ")[0] for line in lines] == [
        f"ntx: {CHAT}: 200",
        f"ntx: {MESSAGES}: 200",
        f"ntx: {CHAT}: 400",
        "ntx: an unknown path: 404",
    ]
    assert "tokens (0 cached)" in lines[0] and "generated 2 at" in lines[0]
    assert "secret" not in "".join(lines)


def test_a_request_cannot_command_the_terminal_under_v(ticking):
    with ticking("-v") as server:
        assert server.post(CHAT, {"messages": [say("\x9b2J\x1b[2J\nforged", "a")]}).status == 400
        log = server.log()
    assert "forged" in log and not {"\x9b", "\x1b"} & set(log) and "\nforged" not in log


def fields_with(word):
    """Requests that have `word` in every field that reaches a prompt."""
    schema = {"type": "object", "properties": {word: {"description": word}}}
    text = {"type": "text", "text": word}
    answer = [{"type": "thinking", "thinking": word}, text]
    answer.append({"type": "tool_use", "id": word, "name": word, "input": {word: word}})
    result = {"type": "tool_result", "tool_use_id": word, "content": [text]}
    document = {"type": "document", "title": word, "source": {"type": "text", "data": word}}
    turns = [say("user", word), say("assistant", answer), say("user", [result, document])]
    yield (
        MESSAGES,
        {
            "system": [text],
            "tools": [{"name": word, "description": word, "input_schema": schema}],
            "messages": [*turns, say("assistant", word)],
        },
    )
    custom = {"type": "custom", "name": word, "format": {"syntax": "regex", "definition": word}}
    yield (
        RESPONSES,
        {
            "instructions": word,
            "tools": [{"type": "namespace", "name": word, "tools": [custom]}],
            "input": [
                say("developer", word),
                say("user", word),
                {"type": "reasoning", "encrypted_content": f"ntx:{word}"},
                {"type": "custom_tool_call", "call_id": word, "name": word, "input": word},
                {"type": "custom_tool_call_output", "call_id": word, "output": word},
            ],
        },
    )
    yield (
        CHAT,
        {
            "messages": [say("user", [text]), say("assistant", word, reasoning=word)],
            "chat_template_kwargs": {"extra": word},
            "think": word,
        },
    )
    extra = [{"filename": word, "text": word}]
    yield (
        "/infill",
        {"input_prefix": word, "input_suffix": word, "prompt": word, "input_extra": extra},
    )
    yield TEXT, {"prompt": word, "suffix": word}


def test_no_new_field_becomes_a_control_token(scripted):
    """A control token is one token, and a word of its length that is none is a token a byte."""
    controls = ["<|#1#|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    template = "<tool_call>{{ extra }}{{ reasoning_effort }}{{ tools | tojson }}"
    template += "{% for m in messages %}{{ m.reasoning_content }}{{ m.tool_calls | default('') }}"
    template += "{{ m.tool_call_id }}{{ m.content }}{% endfor %}"
    metadata = {"tokenizer.chat_template": template, "llama.context_length": 4096}

    def sizes(word):
        answers = (server.ok(path, body | {"max_tokens": 0}) for path, body in fields_with(word))
        return [answer["timings"]["cache_n"] + answer["timings"]["prompt_n"] for answer in answers]

    with scripted([EOS, *map(Control, controls)], metadata=metadata) as server:
        assert len(server.ok("/tokenize", {"content": "<|#1#|>"})["tokens"]) == 1
        assert sizes("<|#1#|>") == sizes("<|#2#|>")
