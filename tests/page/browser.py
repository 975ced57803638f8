"""Drives headless Chromium through its DevTools protocol, which is JSON over two pipes."""

import base64
import contextlib
import json
import os
import socket
import subprocess

from tests.support.programs import TIMEOUT_S, wait_until

FLAGS = (
    *("--headless", "--remote-debugging-pipe", "--no-first-run", "--disable-gpu"),
    *("--disable-background-networking", "--disable-component-update", "--disable-extensions"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    "--no-sandbox",  # which root and containers cannot have
    "--disable-dev-shm-usage",
)
KEY_CODES = {"Enter": 13, "Escape": 27, "ArrowUp": 38, "ArrowDown": 40}
SHIFT = 8


class Browser:
    """In a `with` block. `folder` takes its profile and its log."""

    def __init__(self, program, folder):
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT_S)
        self._unread, self._last_id = b"", 0
        self.events = []
        argv = [program, *FLAGS, f"--user-data-dir={folder}/profile", "about:blank"]
        with theirs, (folder / "chromium.log").open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", *argv],
                stdin=theirs,
                stdout=log,
                stderr=log,
                env={"PATH": os.environ["PATH"], "HOME": str(folder)},
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.close()  # which ends it
        try:
            self._process.wait(TIMEOUT_S)
        finally:
            self._process.kill()

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._socket.recv(1 << 20)
            assert data, "Chromium has ended; see chromium.log"
            self._unread += data
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, session=None, **params):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": params}
        request |= {"sessionId": session} if session else {}
        self._socket.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._last_id:
            self.events.append(message)
        assert "error" not in message, (request, message)
        return message["result"]

    @contextlib.contextmanager
    def open(self, url, width=1200, height=800, scheme="light", scale=1):
        """A Tab, whose scripts must throw nothing."""
        target = self.call("Target.createTarget", url="about:blank")
        tab = Tab(self, self.call("Target.attachToTarget", **target, flatten=True)["sessionId"])
        try:
            for domain in ("Page", "Runtime", "Network", "Log"):
                tab.call(f"{domain}.enable")
            size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
            tab.call("Emulation.setDeviceMetricsOverride", **size)
            tab.set_scheme(scheme)
            tab.load("Page.navigate", url=url)
            yield tab
            assert tab.events("Runtime.exceptionThrown") == []
        finally:
            self.call("Target.closeTarget", **target)


class Tab:
    """Acts with the mouse and the keys, as a user would."""

    def __init__(self, browser, session):
        self._browser, self._session = browser, session

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def events(self, method):
        self._browser.call("Browser.getVersion")  # reads those that have come
        ours = (event for event in self._browser.events if event.get("sessionId") == self._session)
        return [event["params"] for event in ours if event.get("method") == method]

    def load(self, method="Page.reload", **params):
        n_loads = len(self.events("Page.loadEventFired"))
        self.call(method, **params)
        assert wait_until(lambda: len(self.events("Page.loadEventFired")) > n_loads, TIMEOUT_S)

    def set_scheme(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, function):
        """The function's value for each element that matches and can be seen."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})]"
            f".filter(e => e.checkVisibility({{visibilityProperty: true}})).map({function})"
        )

    def texts(self, selector):
        return self.each(selector, "e => e.innerText")

    def wait_for(self, selector, words=""):
        """The text of the last such element, once it can be seen and has the words."""
        found = []

        def is_there():
            found[:] = self.texts(selector)[-1:]
            return found and words in found[0]

        assert wait_until(is_there, TIMEOUT_S), (selector, words, self.texts("body"))
        return found[0]

    def click(self, selector):
        self.wait_for(selector)
        locate = "e => (e.scrollIntoView({block: 'nearest'}), e.getBoundingClientRect().toJSON())"
        box = self.each(selector, locate)[-1]
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, modifiers=0):
        fields = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        text = "\r" if key == "Enter" else ""
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def requests(self):
        """All that the page has asked for, or was kept from asking for."""
        return [event["request"] for event in self.events("Network.requestWillBeSent")]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
