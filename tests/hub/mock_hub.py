"""A Hugging Face server on loopback, which can be told to misbehave."""

import contextlib
import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "org/repo"
NAME = f"hf:{REPO}"


@dataclass
class Request:
    name: str | None  # of a file; None for the listing
    start: int
    authorization: str | None
    last: int | None


class MockHub(ThreadingHTTPServer):
    """Serves `files` as the one repository `repo`."""

    def __init__(self, repo=REPO):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listing_path = f"/api/models/{repo}/tree/main"
        self.files_path = f"/{repo}/resolve/main/"
        self.files = {}
        self.listed = {}  # by name, fields that override the truth in the listing
        self.page_size = 1000
        self.statuses = []  # answers to the next requests
        self.refusal_headers = {}
        self.sent_bytes = 0  # of files
        self.cuts = []  # for the next downloads, the bytes sent before the connection closes
        self.hold_at = None  # bytes sent before a download waits for `release`
        self.release = threading.Event()
        self.ignores_range = False
        self.redirect_to = None
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *exception):
        self.release.set()
        self.shutdown()
        self.server_close()

    def downloads(self):
        return [(request.name, request.start) for request in self.requests if request.name]

    def entry(self, name):
        data = self.files[name]
        digest = hashlib.sha256(data).hexdigest()
        entry = {"type": "file", "path": name, "size": len(data), "oid": digest[:40]}
        if name.endswith((".gguf", ".safetensors")):
            entry["lfs"] = {"oid": digest, "size": len(data)}
        return entry | self.listed.get(name, {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        is_file = url.path.startswith(hub.files_path)
        name = unquote(url.path.removeprefix(hub.files_path)) if is_file else None
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        start, last = int(first), int(last) if last else None
        hub.requests.append(Request(name, start, self.headers["Authorization"], last))
        with contextlib.suppress(ConnectionError):
            if hub.statuses:
                self.answer(hub.statuses.pop(0), b"<html>no</html>", hub.refusal_headers)
            elif url.path == hub.listing_path:
                self.send_listing(int(parse_qs(url.query).get("cursor", [0])[0]))
            elif name not in hub.files:
                self.answer(404, b"")
            elif hub.redirect_to:
                self.answer(302, b"moved", {"Location": hub.redirect_to + self.path})
            elif hub.ignores_range:
                self.send_file(hub.files[name], 0, None)
            else:
                self.send_file(hub.files[name], start, last)

    def begin(self, status, size, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": size}).items():
            self.send_header(key, value)
        self.end_headers()

    def answer(self, status, body, headers=None):
        self.begin(status, len(body), headers or {})
        self.wfile.write(body)

    def send_listing(self, first):
        hub = self.server
        end = first + hub.page_size
        link = {"Link": f'<{hub.url}{hub.listing_path}?recursive=true&cursor={end}>; rel="next"'}
        entries = [hub.entry(name) for name in list(hub.files)[first:end]]
        self.answer(200, json.dumps(entries).encode(), link if end < len(hub.files) else {})

    def send_file(self, data, start, last):
        hub, body = self.server, data[start : last and last + 1]
        headers = {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(data)}"}
        is_part = len(body) < len(data)
        self.begin(206 if is_part else 200, len(body), headers if is_part else {})
        hub.sent_bytes += len(body)
        if hub.cuts:
            body = body[: hub.cuts.pop(0)]
        if hub.hold_at is not None:
            self.wfile.write(body[: hub.hold_at])
            body = body[hub.hold_at :]
            hub.release.wait()
        self.wfile.write(body)
