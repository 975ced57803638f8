"""`ntx chat` on a pseudo-terminal."""

import json

from tests.cli.terminal import Terminal

PASTE_ON, PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
PROMPT = "\n> "


def pasted(text):
    """As terminals send it."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Chat(Terminal):
    """Starts in the private home, and waits for the first prompt."""

    def __init__(self, ntx, model, *args, env=None, columns=200):
        self.folder = ntx.home
        env = {"TERM": "xterm", "NO_COLOR": None, "EDITRC": None} | (env or {})
        args = ("chat", "-m", model, "--temp", 0, "--backend", "cpu", "--threads", 1, *args)
        super().__init__(ntx, *args, columns=columns, cwd=ntx.home, env=env)
        self.read_until(PROMPT)

    def enter(self, keys):
        """Presses Enter after the keys, and returns all that is shown up to the next prompt."""
        self.type(keys)
        self.type("\r")
        return self.read_until(PROMPT)

    def messages(self):
        assert "saved" in self.enter("/save! now.json")
        return json.loads((self.folder / "now.json").read_text())["messages"]

    def questions(self):
        return [message["content"] for message in self.messages() if message["role"] == "user"]

    def assert_restored(self):
        assert self.modes() == self.modes_at_start
        assert self.received.rfind(PASTE_OFF.encode()) > self.received.rfind(PASTE_ON.encode())
