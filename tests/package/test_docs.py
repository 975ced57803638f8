"""The manual stays short, its links lead somewhere, and its first page can be followed."""

import contextlib
import json
import re

import pytest

from tests.chat.chat import PROMPT
from tests.chat.models import GREETING, write_talker
from tests.cli.terminal import Terminal
from tests.hub.mock_hub import MockHub
from tests.support.places import BUILD, SOURCE
from tests.support.programs import TIMEOUT_S

PAGES = [SOURCE / "README.md", *sorted((SOURCE / "docs").glob("*.md"))]
CODE = ("frontend", "gpuworker", "ioserver", "kernels", "shared", "scripts", "tests", "docs/man")
MAX_WORDS = 16_000
REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWER = "Hello there."
BASH = {"program": "/bin/bash"}


def test_the_manual_is_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES}
    assert sum(words.values()) <= MAX_WORDS, words


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_code_names_only_pages_that_exist():
    kinds = {".c", ".h", ".cu", ".cuh", ".py", ".sh", ".service", ".in", ".1", ".3"}
    paths = (p for folder in CODE for p in (SOURCE / folder).rglob("*") if p.suffix in kinds)
    named = {(name, p) for p in paths for name in re.findall(rb"docs/[\w-]+\.md", p.read_bytes())}
    assert named
    assert [(name, p) for name, p in named if not (SOURCE / name.decode()).exists()] == []


class Reader:
    """Types commands as if into one shell, in a checkout that has been built."""

    def __init__(self, ntx, stack):
        self.ntx, self.stack = ntx, stack
        self.settings = f"set -o pipefail; cd '{ntx.home}'\n"
        self.address = None

        # scripts/run must neither rebuild the programs that other tests use, nor install anything.
        build, stubs = ntx.home / "build", ntx.home / "stubs"
        build.mkdir()
        (build / "Makefile").write_text("all:\n")
        (build / "ntx").symlink_to(BUILD / "ntx")
        stubs.mkdir()
        for installer in ("apt-get", "dnf", "sudo"):
            (stubs / installer).symlink_to("/bin/false")
        (ntx.home / "scripts").symlink_to(SOURCE / "scripts")
        ntx.env |= {"NTX_BUILD": build, "PATH": f"{stubs}:{ntx.env['PATH']}", "TERM": "xterm"}

    def enter(self, command):
        """What it shows. That is None for a command that only sets a variable."""
        if re.fullmatch(r"(export )?[A-Z]+=\S+", command):
            self.settings += command + "\n"
            return None
        if command.startswith("ntx serve"):
            return self.serve(command)
        if command.startswith("ntx chat") and " -p " not in command:
            return self.chat(command)
        if command.startswith("curl"):
            assert "http://127.0.0.1:8080" in command
            command = command.replace("http://127.0.0.1:8080", self.address)
        result = self.ntx.run("-c", self.settings + command, **BASH)
        is_this_machines_fault = command == "ntx doctor" and "problem" in result.stdout
        assert result.returncode == (1 if is_this_machines_fault else 0), result
        return result.stdout + result.stderr

    def chat(self, command):
        with Terminal(self.ntx, "-c", f"{self.settings}exec {command}", **BASH) as terminal:
            terminal.read_until(PROMPT)
            terminal.type("Hi\r")
            shown = terminal.read_until(PROMPT)
            terminal.type("/exit\r")
            assert terminal.finish() == 0
        return shown

    def serve(self, command):
        """Leaves it running, on a free port."""
        script = f"{self.settings}exec {command} --port 0 --json"
        server = self.stack.enter_context(self.ntx.start("-c", script, stderr=None, **BASH))
        self.stack.callback(server.wait, TIMEOUT_S)
        self.stack.callback(server.terminate)
        self.address = json.loads(server.stdout.readline())["base_url"].removesuffix("/v1")
        return self.address


def test_every_command_of_getting_started_works(ntx, tmp_path):
    page = (SOURCE / "docs/getting-started.md").read_text()
    assert "```" not in page, "only indented commands are run"
    commands = re.findall(r"^    (\S.*)", page.replace("\\\n", ""), re.MULTILINE)
    expected = {
        r"scripts/run|ntx chat|curl": ANSWER,
        r"ntx list": REPO,
        r"ntx show": "family",
        r"ntx doctor": "memory",
        r"ntx status": "gpuworker",
    }
    assert all(re.search(pattern, "\n".join(commands)) for pattern in expected)

    with MockHub(REPO) as hub, contextlib.ExitStack() as stack:
        hub.files = {"m-Q8_0.gguf": write_talker(tmp_path / "m.gguf", GREETING).read_bytes()}
        ntx.env |= {"HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
        reader = Reader(ntx, stack)
        for command in commands:
            shown = reader.enter(command)
            for pattern, text in expected.items():
                assert not re.search(pattern, command) or text in shown, command
