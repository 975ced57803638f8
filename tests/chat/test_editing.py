"""Line editing, several lines in a message, and the history."""

import stat

import pytest

from tests.chat.chat import PROMPT, Chat, pasted

UP, LEFT, DELETE, BACKSPACE, START = "\x1b[A", "\x1b[D", "\x1b[3~", "\x7f", "\x01"
CODE = '/* a */\n\tif (x) \\\n"""\n/exit'

MESSAGES = [
    (f"naïve 日本語{BACKSPACE}{LEFT}👍{START}{DELETE}N", "Naïve 日👍本"),
    ("two words\x17", "two "),
    ("one\\\rtwo \\\rthree", "one\ntwo \nthree"),
    ('"""\r  one\\\r\r/exit\r"""', "  one\\\n\n/exit"),
    ('"""one\rtwo"""', "one\ntwo"),
    ('"""/clear"""', "/clear"),
    ("//clear", "/clear"),
    (" /clear", " /clear"),
    (pasted(CODE), CODE),
    (pasted("// a\n// b"), "// a\n// b"),
    (pasted('"""A docstring."""\nimport os'), '"""A docstring."""\nimport os'),
    ("see " + pasted("a\nb\x01\x7f") + " there", "see a\nb there"),
    ("\x1b[200~a\r\n\r\nb\x1b[201~", "a\n\nb"),
    (b"caf\xe9!", "caf\ufffd!"),
]


@pytest.mark.parametrize("env", [{"LC_ALL": "C"}, {"LC_ALL": "C.UTF-8", "TERM": "dumb"}])
def test_what_is_typed_is_what_is_sent(ntx, greeter, env):
    with Chat(ntx, greeter, env=env) as chat:
        for keys, _ in MESSAGES:
            assert "Hello there." in chat.enter(keys)
        assert chat.questions() == [message for _, message in MESSAGES]


def test_a_long_paste_arrives_whole(ntx, greeter):
    text = "é" * 5000 + "\nthe line" * 500
    with Chat(ntx, greeter, "-c", 16384) as chat:
        chat.enter("/system " + pasted(text))
        assert chat.messages() == [{"role": "system", "content": text}]


def test_keys_pressed_during_an_answer_wait_for_the_prompt(ntx, rambler):
    with Chat(ntx, rambler, "-n", 40) as chat:
        chat.type("one\r" + pasted("two\nlines") + "\r")
        assert "one\n" + " tick tock" * 20 + "\n" in chat.read_until(PROMPT)
        chat.read_until(PROMPT)
        assert chat.questions() == ["one", "two\nlines"]


def test_ctrl_c_at_the_prompt_drops_what_was_typed(ntx, greeter):
    with Chat(ntx, greeter) as chat:
        chat.type('"""one\rtwo')
        chat.read_until("... two")
        chat.press_ctrl_c()
        chat.read_until(PROMPT)
        chat.press_ctrl_c()
        assert "Ctrl-D" in chat.read_until(PROMPT)
        chat.enter("three")
        assert chat.questions() == ["three"]


def test_the_history_is_private_and_merges_conversations(ntx, greeter, tmp_path):
    env = {"XDG_STATE_HOME": tmp_path / "state"}
    with Chat(ntx, greeter, env=env) as first, Chat(ntx, greeter, env=env) as second:
        first.enter("été \\n\\\rtwo lines")
        second.enter("from the second")
        first.enter("last")
    path = tmp_path / "state/ntx/history"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]
    with Chat(ntx, greeter, env=env) as chat:
        chat.enter(UP * 3)
        chat.enter("\x12second\x05")
        assert chat.questions() == ["été \\n\ntwo lines", "from the second"]


def test_a_history_that_cannot_be_kept_costs_one_note(ntx, greeter):
    (ntx.home / ".local").write_text("in the way")
    with Chat(ntx, greeter) as chat:
        assert "history will not be kept" in chat.enter("one")
        assert "history" not in chat.enter(UP)
        assert chat.questions() == ["one", "one"]
