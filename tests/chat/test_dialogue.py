"""A conversation at a terminal: turns, commands, interruptions and endings."""

import os
import re
import signal
import termios

import pytest

from tests.chat.chat import PASTE_ON, PROMPT, Chat
from tests.chat.models import write_talker
from tests.cli.terminal import Terminal
from tests.support.places import BUILD
from tests.support.programs import wait_until
from tests.support.tiny import EOS


def pid_of(ntx, program):
    return next(pid for pid, name in ntx.processes().items() if name == program)


def speed_line(shown):
    """The numbers of tokens in the prompt, cached, and generated."""
    found = re.search(r"prompt (\d+) tokens(?: \((\d+) cached\))?.*generated (\d+)", shown)
    return [int(number or 0) for number in found.groups()]


def test_the_real_model_remembers_and_reads_only_what_is_new(ntx, real_model):
    with Chat(ntx, real_model, "-n", 24) as chat:
        n_prompt, _, n_generated = speed_line(chat.enter("What is the capital of Portugal?"))
        shown = chat.enter("Say the name of that city again.")
        assert "Lisbon" in shown
        # All but the answer's last token, which was chosen but never fed back.
        assert speed_line(shown)[1] >= n_prompt + n_generated - 1
        chat.enter("/clear")
        assert "Lisbon" not in chat.enter("Say the name of that city again.")
        chat.type("\x04")
        assert chat.finish() == 0


def test_run_with_a_model_and_no_prompt_is_a_chat_as_in_ollama(ntx, greeter):
    with Terminal(ntx, "run", greeter, "--temp", 0, env={"TERM": "xterm"}) as terminal:
        assert "talking to greeter.gguf;" in terminal.read_until(PROMPT)
        terminal.type("hi\r")
        assert "Hello there." in terminal.read_until(PROMPT)
        terminal.type("\x04")
        assert terminal.finish() == 0


def test_system_and_clear(ntx, greeter):
    with Chat(ntx, greeter, "--system", "be kind") as chat:
        assert "\nHello there.\n" in chat.enter("hi")
        assert "\nbe kind" in chat.enter("/system")
        chat.enter('/system """be\rbrief"""')
        assert chat.messages() == [
            {"role": "system", "content": "be\nbrief"},
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": "Hello there."},
        ]
        chat.enter("/clear")
        assert chat.messages() == [{"role": "system", "content": "be\nbrief"}]
        chat.enter('/system ""')
        assert chat.messages() == []
        assert "no system message" in chat.enter("/system")


def test_help_and_mistakes_send_nothing(ntx, greeter):
    with Chat(ntx, greeter) as chat:
        listed = re.findall(r"^  (/\S+)", chat.enter("/help"), re.MULTILINE)
        assert " ".join(listed) == "/retry /undo /set /clear /system /save /save! /load /help /exit"
        assert "unknown command /etc/hosts" in chat.enter("/etc/hosts is what?")
        assert "takes nothing" in chat.enter("/clear skies")
        assert "name of a file" in chat.enter("/save")
        chat.enter("  ")
        assert chat.messages() == []


@pytest.mark.parametrize("sender", ["keyboard", "kill"])
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(ntx, rambler, sender):
    with Chat(ntx, rambler) as chat:
        for question in ("one", "two"):
            chat.type(question + "\r")
            chat.read_until(" tick tock")
            if sender == "keyboard":
                chat.press_ctrl_c()
            else:
                chat.process.send_signal(signal.SIGINT)
            assert "generated" in chat.read_until(PROMPT)
        contents = [message["content"] for message in chat.messages()]
        assert contents[::2] == ["one", "two"]
        assert [text[:10] for text in contents[1::2]] == [" tick tock"] * 2
        chat.type("/exit\r")
        assert chat.finish() == 0


def test_ctrl_c_before_the_answer_takes_the_message_back(ntx, rambler):
    with Chat(ntx, rambler, "-n", 1) as chat:
        worker = pid_of(ntx, "ntx-gpuworker")
        os.kill(worker, signal.SIGSTOP)
        chat.type("one\r")
        chat.read_until("reading the conversation")
        chat.press_ctrl_c()
        assert "taken back" in chat.read_until(PROMPT)
        os.kill(worker, signal.SIGCONT)
        chat.enter("two")
        assert chat.questions() == ["two"]


def test_reasoning_is_dimmed_and_saved_apart(ntx, thinker):
    with Chat(ntx, thinker) as chat:
        shown = chat.enter("hi")
        dimmed = r"\x1b\[2m(.*?)\x1b\[22m"
        assert "Let me see." in "".join(re.findall(dimmed, shown, re.DOTALL))
        assert re.sub(dimmed, "", shown, flags=re.DOTALL).startswith("hi\nFine\n")
        answer = {"role": "assistant", "content": "Fine", "reasoning_content": "Let me see."}
        assert chat.messages()[1] == answer


def test_a_model_cannot_command_the_terminal(ntx, tmp_path):
    script = ["<think>", "\x1b]0;title\x07", "</think>", "\x1b[2J", "\x9b31m\x08", EOS]
    with Chat(ntx, write_talker(tmp_path / "m.gguf", script), env={"NO_COLOR": "1"}) as chat:
        shown = chat.enter("hi").replace("\r\x1b[K", "").rstrip("\r")
        assert "␛]0;title␇" in shown
        assert "␛[2J\ufffd31m␈" in shown
        assert not re.search("[\0-\t\v-\x1f\x7f-\x9f]", shown)
        assert chat.messages()[1]["content"] == "\x1b[2J\x9b31m\x08"


@pytest.mark.parametrize(("keys", "status"), [("\x04", 0), ("/exit\r", 0), ('"""a\r\x04', 0)])
def test_ending_restores_the_terminal(ntx, greeter, keys, status):
    with Chat(ntx, greeter) as chat:
        assert chat.modes() != chat.modes_at_start
        chat.type(keys)
        assert chat.finish() == status
        chat.assert_restored()


@pytest.mark.parametrize(
    ("program", "number", "status"),
    [
        ("ntx", signal.SIGTERM, 143),
        ("ntx", signal.SIGHUP, 129),
        ("ntx", signal.SIGKILL, -signal.SIGKILL),
        ("ntx-frontend", signal.SIGKILL, 1),
    ],
)
def test_a_signal_restores_the_terminal(ntx, rambler, program, number, status):
    with Chat(ntx, rambler) as chat:
        chat.type("hi\r")
        chat.read_until(" tock")
        os.kill(pid_of(ntx, program), number)
        assert chat.finish() == status
        chat.assert_restored()


def test_a_conversation_can_be_saved_after_the_worker_dies(ntx, greeter):
    with Chat(ntx, greeter) as chat:
        chat.enter("hi")
        os.kill(pid_of(ntx, "ntx-gpuworker"), signal.SIGKILL)
        chat.read_until("/save FILE keeps")
        chat.read_until(PROMPT)
        assert "ntx-gpuworker" in chat.enter("still there?")
        assert chat.questions() == ["hi"]
        chat.type("\x04")
        assert chat.finish() == 1
        assert b"ntx-gpuworker was killed" in chat.received
        chat.assert_restored()


def test_ctrl_z_gives_the_terminal_back_until_fg(ntx, greeter):
    # Unlike bash, dash leaves the terminal's modes as a stopped job left them.
    env = {"TERM": "xterm", "PS1": "shell$ ", "ENV": None}
    with Terminal(ntx, "-i", program="/bin/sh", env=env) as shell:
        shell.type(f"'{BUILD}/ntx' chat -m '{greeter}'\n")
        shell.read_until(PROMPT)
        shell.type("half")
        shell.read_until("half")
        shell.type("\x1a")
        shell.read_until("shell$ ")
        assert wait_until(lambda: shell.modes()[3] & termios.ECHO)
        shell.type("fg\n")
        shell.read_until(PASTE_ON)
        shell.read_until("> half")
        shell.type(" a line\r")
        shell.read_until("Hello there.")
        shell.read_until(PROMPT)
        shell.type("\x04")
        shell.read_until("shell$ ")
