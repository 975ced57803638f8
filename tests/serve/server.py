"""Runs `ntx serve` on a free loopback port, and talks to it without any client's help."""

import contextlib
import dataclasses
import http.client
import json
import signal
import socket
import tempfile
from pathlib import Path

from tests.support.programs import TIMEOUT_S, Ntx, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
CPU = ("--backend", "cpu", "--threads", 1)

# ChatML, with tools in Hermes's style and reasoning if a request gives an effort.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a function as <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>.
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking and reasoning_effort %}<think>
{% endif %}"""


@dataclasses.dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body.decode())

    def assert_error(self, status, *words, **fields):
        assert self.status == status, self.body
        assert self.headers["Content-Type"] == "application/json"
        error = self.json["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert {key: error[key] for key in fields} == fields, error
        for word in words:
            assert str(word) in error["message"]


def events(response):
    """The data of each server-sent event, which must be valid UTF-8, up to any [DONE]."""
    for line in response:
        if line == b"data: [DONE]\n":
            assert response.read() == b"\n"
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:].decode())
        else:
            assert line in (b"\n", b": keep-alive\n")
    raise EOFError("the stream ended without [DONE]")


class Endpoint:
    def __init__(self, port):
        self.port = port

    def client(self, api_key="none"):
        import openai  # only here, since most users of this file do without it

        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic(self, api_key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key=api_key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    @contextlib.contextmanager
    def connect(self, receive_bytes=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.sock = socket.socket()
            connection.sock.settimeout(TIMEOUT_S)
            if receive_bytes:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
            connection.sock.connect(("127.0.0.1", self.port))
            yield connection

    @contextlib.contextmanager
    def send(self, path, body, **options):
        """A connection whose request has been sent. The client leaves at the end of the block."""
        with self.connect(**options) as connection:
            connection.request("POST", path, json.dumps(body).encode())
            yield connection

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, headers or {})
            return read_response(connection)

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def ok(self, path, body):
        response = self.post(path, body)
        assert response.status == 200, response.body
        return response.json

    def complete(self, prompt="a", **fields):
        return self.ok(TEXT, {"prompt": prompt} | fields)

    def text(self, prompt="a", **fields):
        return self.complete(prompt, **fields)["choices"][0]["text"]

    def chat(self, messages=HELLO, **fields):
        return self.ok(CHAT, {"messages": messages} | fields)

    def stream(self, path, body):
        with self.send(path, body | {"stream": True}) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            assert response.headers["Content-Type"] == "text/event-stream"
            return list(events(response))

    def named_events(self, path, body):
        """Those of Messages or Responses, each of which is named as its type says."""
        response = self.post(path, body | {"stream": True})
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
        found = []
        for name, data in (text.split("\n") for text in response.body.decode().split("\n\n")[:-1]):
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
        return found

    def rendered(self, messages, **fields):
        return self.ok("/apply-template", {"messages": messages} | fields)["prompt"]

    def metrics(self):
        lines = self.get("/metrics").body.decode().splitlines()
        samples = (line.removeprefix("ntx_").split() for line in lines if line[0] != "#")
        return {name: float(value) for name, value in samples}

    def await_metrics(self, **wanted):
        has_them = wait_until(lambda: wanted.items() <= self.metrics().items(), TIMEOUT_S)
        assert has_them, self.metrics()


def free_endpoint():
    """Its port is left in TIME_WAIT, so that the kernel gives it to no other test meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return Endpoint(probe.getsockname()[1])


def read_response(connection):
    response = connection.getresponse()
    return Response(response.status, response.headers, response.read())


class Server(Endpoint):
    """In a `with` block. If it is still running at the end, SIGTERM must give status 0."""

    def __init__(self, ntx, *args, **options):
        self.ntx = ntx
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = ("serve", "--port", 0, "--json", *args)
        self.process = ntx.start(*arguments, stdin=None, stderr=self._log, **options)
        self.announcement = json.loads(self.process.stdout.readline())
        assert "base_url" in self.announcement, self.announcement
        super().__init__(int(self.announcement["base_url"].split(":")[-1].removesuffix("/v1")))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._log, self.process:
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGINT if exception[0] else signal.SIGTERM)
                assert self.wait() == 0 or exception[0], self.log()

    def wait(self):
        return self.process.wait(TIMEOUT_S)

    def log(self):
        return Path(self._log.name).read_text()

    def pids(self):
        """{name: pid} of the three programs."""
        return {name: pid for pid, name in self.ntx.processes().items() if name != "ntx"}


@contextlib.contextmanager
def lasting_server(tmp_path_factory, *args):
    """For a fixture that outlives one test."""
    with Ntx(tmp_path_factory.mktemp("ntx")) as ntx, Server(ntx, *args, *CPU) as server:
        yield server


def process_status(pid, field):
    """A number from /proc/PID/status; sizes are in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
