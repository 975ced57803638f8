"""Routes, access and limits."""

import contextlib
import json
import re
import socket

import openai
import pytest

from tests.serve.server import CHAT, CPU, TEXT, read_response
from tests.support.programs import TIMEOUT_S, assert_refused, wait_until

MIB = 1 << 20
ONE_TOKEN = {"prompt": "a", "max_tokens": 1}


def test_routes(small):
    assert small.announcement["model"] == "small.gguf"
    assert f"serving small.gguf at http://127.0.0.1:{small.port}/v1\n" in small.log()
    for path in ("/health", "/v1/health", "/health?probe=1"):
        assert small.get(path).json == {"status": "ok"}
    assert small.request("HEAD", "/health").status == 200
    assert small.ok("/completions", ONE_TOKEN)["model"] == "small.gguf"
    small.get("/v1/embeddings").assert_error(404, "/v1/embeddings", CHAT)
    small.get("/%ff%0a").assert_error(404)
    small.post("/v1/models", {}).assert_error(405, "GET")
    wrong = small.get(CHAT)
    wrong.assert_error(405, "POST")
    assert wrong.headers["Allow"] == "POST"


def test_one_connection_serves_many_requests(small):
    with small.connect() as connection:
        first = connection.sock
        for body, status in [(ONE_TOKEN, 200), ({}, 400), (ONE_TOKEN | {"stream": True}, 200)] * 2:
            connection.request("POST", TEXT, json.dumps(body).encode())
            assert read_response(connection).status == status
        assert connection.sock is first


def test_metrics(small):
    before = small.metrics()
    usage = small.complete(max_tokens=5, ignore_eos=True)["usage"]
    small.get("/nothing")
    grown = {name: value - before.get(name, 0) for name, value in small.metrics().items()}
    assert grown["generated_tokens_total"] == 5
    assert grown["prompt_tokens_total"] == usage["prompt_tokens"]
    assert grown['requests_total{code="404"}'] == 1
    assert grown["decode_seconds_total"] > 0
    assert 0 < grown["decode_passes_total"] < grown["generated_tokens_total"]

    head = r"# HELP (?P<name>\w+) .+\n# TYPE (?P=name) (counter|gauge)\n"
    sample = r'(?P=name)(\{code="\d+"\})? [\d.e+-]+\n'
    assert re.fullmatch(f"({head}({sample})+)+", small.get("/metrics").body.decode())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "0xff"),
        (b"[]", "object"),
        (b'{"a":' * 129, "128 levels"),
        (b'{"prompt": [' + b"1," * MIB + b"1]}", "1048576 values"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_bodies(small, body, words):
    small.post(TEXT, body).assert_error(400, words, code="invalid_json")


def test_odd_but_good_bodies(small):
    plain = json.dumps(ONE_TOKEN).encode()
    nested = json.loads("[" * 127 + "]" * 127)
    for body in (
        b"\xef\xbb\xbf" + plain,
        iter([plain[:5], plain[5:]]),  # chunked
        plain.ljust(16 * MIB),
        ONE_TOKEN | {"metadata": nested, "prompt": '\\"' + "[" * 200},
    ):
        assert small.post(TEXT, body).status == 200


def test_a_body_past_the_limit(small):
    small.post(TEXT, b" " * (16 * MIB + 1)).assert_error(413, "16 MiB")
    small.post(TEXT, iter([b" " * MIB] * 17)).assert_error(413, "16 MiB")
    for unsent in (
        {"Content-Length": 17 * MIB, "Expect": "100-continue"},
        {"Content-Length": 1 << 40},
    ):
        small.post(TEXT, None, unsent).assert_error(413, "16 MiB")


def test_the_limit_on_all_bodies_together(ticking):
    endless = json.dumps({"prompt": "a", "stream": True}).encode().ljust(16 * MIB)
    with ticking() as server:
        with contextlib.ExitStack() as stack:
            for _ in range(16):
                connection = stack.enter_context(server.connect())
                connection.request("POST", TEXT, endless)
                assert stack.enter_context(connection.getresponse()).status == 200
            server.post(TEXT, ONE_TOKEN).assert_error(429, "256 MiB")
        server.await_metrics(connections=1)
        assert server.text(max_tokens=1) == " tick"


def test_the_limit_on_connections(small):
    small.await_metrics(connections=1)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(small.connect()) for _ in range(512)]
        small.post(TEXT, ONE_TOKEN).assert_error(429, 512, code="too_many_connections")
        connections[-1].request("GET", "/health")
        assert read_response(connections[-1]).status == 200
        for _ in range(100):  # so many that it stops accepting
            stack.enter_context(small.connect())
    assert wait_until(lambda: small.get("/health").status == 200, TIMEOUT_S)


def test_the_limit_on_the_queue(ticking):
    many = {"prompt": "a", "n": 128, "stream": True}
    with ticking() as server, server.send(TEXT, many) as first:
        assert first.getresponse().status == 200
        with server.send(TEXT, many | {"n": 127}) as second:
            assert second.getresponse().status == 200
            refusal = server.post(TEXT, ONE_TOKEN | {"n": 2})
            refusal.assert_error(429, 255, 256, code="queue_full", type="rate_limit_error")
            assert refusal.headers["Retry-After"] == "1"
            assert server.get("/health").status == 200


def test_the_limit_on_logprobs_in_one_response(small):
    body = {"prompt": "a", "n": 128, "max_tokens": 100, "logprobs": 20, "ignore_eos": True}
    small.post(TEXT, body).assert_error(400, 262144, "stream", param="logprobs")


@pytest.mark.parametrize("from_variable", [False, True])
def test_the_api_key(ticking, from_variable):
    env = {"NTX_API_KEY": "sesame" if from_variable else "other"}
    with ticking(*() if from_variable else ("--api-key", "sesame"), env=env) as server:
        for path in ("/v1/models", "/metrics", "/nothing"):
            server.get(path).assert_error(401, "Bearer", code="invalid_api_key")
        server.post(TEXT, b" " * MIB).assert_error(401)
        assert server.get("/health").status == 200
        for wrong in ("other", "sesam", "sesamesesame", "sesamE"):
            with server.client(wrong) as client, pytest.raises(openai.AuthenticationError):
                client.models.list()
        proxied = {"Authorization": "bearer sesame", "Host": "llm.example.org"}
        assert server.post(TEXT, ONE_TOKEN, proxied).status == 200


def test_web_pages_are_refused_by_default(small):
    for origin in ("https://example.org", "null", f"http://127.0.0.1:{small.port + 1}"):
        for method in ("POST", "OPTIONS"):
            refusal = small.request(method, TEXT, ONE_TOKEN, {"Origin": origin})
            refusal.assert_error(403, origin, "--cors-origin")
            assert "Access-Control-Allow-Origin" not in refusal.headers
    for host in (
        "example.org:8080",
        "localhost.example.org",
        "127.0.0.1.example.org",
        "xlocalhost",
    ):
        small.get("/v1/models", {"Host": host}).assert_error(403, host, "--api-key")
    for host in ("LOCALHOST:1", "[::1]:8080", "127.0.0.1", "host.docker.internal:8080"):
        assert small.get("/v1/models", {"Host": host}).status == 200


def test_the_servers_own_page_is_allowed_unless_its_name_could_be_a_foreign_one(small, ticking):
    def status(server, name, **headers):
        host = f"{name}:{server.port}"
        headers |= {"Host": host, "Origin": f"http://{host}"}
        return server.post(TEXT, ONE_TOKEN, headers).status

    machine = socket.gethostname()
    assert [status(small, name) for name in ("127.0.0.1", "localhost", "[::1]")] == [200] * 3
    assert [status(small, name) for name in ("example.org", f"{machine}.local")] == [403] * 2
    for site, expected in {"same-origin": 200, "same-site": 403, "cross-site": 403}.items():
        proxied = {"Host": "localhost", "Origin": "https://a.example", "Sec-Fetch-Site": site}
        assert small.post(TEXT, ONE_TOKEN, proxied).status == expected
    with ticking("--host", "0.0.0.0") as server:
        assert [status(server, n) for n in ("192.0.2.1", machine, f"{machine}.local")] == [200] * 3
        assert [status(server, n) for n in ("example.org", f"{machine}.example.org")] == [403] * 2
    with ticking("--api-key", "k") as server:
        assert status(server, "example.org") == 401
        assert status(server, "example.org", Authorization="Bearer k") == 200


def test_cors_origin(ticking):
    origins = "https://a.example/, http://localhost:3000"
    with ticking("--cors-origin", origins, "--api-key", "k") as server:
        for origin in ("https://a.example", "http://localhost:3000"):
            asked = {"Origin": origin, "Access-Control-Request-Headers": "authorization,x-a"}
            preflight = server.request("OPTIONS", CHAT, None, asked)
            assert preflight.status == 204
            assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-a"
            headers = {"Origin": origin, "Authorization": "Bearer k"}
            stream = server.post(TEXT, ONE_TOKEN | {"stream": True}, headers)
            for response in (preflight, stream, server.get("/v1/models", {"Origin": origin})):
                assert response.headers["Access-Control-Allow-Origin"] == origin
        for origin in ("https://a.example.org", "http://localhost:300"):
            server.get("/health", {"Origin": origin}).assert_error(403)
    with ticking("--cors-origin", "*") as server:
        assert server.get("/health", {"Origin": "https://b.example"}).status == 200


def test_a_busy_port_is_named(ntx, small_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = ntx.run("serve", "-m", small_model, "--port", port, *CPU)
    assert_refused(result, port, "in use", "--port", status=1)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--api-key", ""),
        ("--cors-origin", "localhost:3000"),
        ("--cors-origin", "https://a.example/app"),
    ],
)
def test_bad_options(ntx, small_model, option, value):
    result = ntx.run("serve", "-m", small_model, "--port", 0, option, value, *CPU)
    assert_refused(result, option, status=2)
