"""/save and /load."""

import json
import os
import resource
import stat
from pathlib import Path

from tests.chat.chat import Chat

VERSION_1 = Path(__file__).with_name("version1.json").read_text()
MESSAGES = json.loads(VERSION_1)["messages"]


def test_version_1_loads_and_is_saved_again_byte_for_byte(ntx, greeter):
    (ntx.home / "old chat.json").write_text(VERSION_1)
    with Chat(ntx, greeter) as chat:
        assert "loaded 3 messages" in chat.enter("/load '~/old chat.json' ")
        chat.enter("/save new chat.json")
        assert "Hello there." in chat.enter("more")
        assert chat.messages()[:3] == MESSAGES
    assert (ntx.home / "new chat.json").read_text() == VERSION_1
    assert stat.S_IMODE((ntx.home / "new chat.json").stat().st_mode) == 0o600


def test_files_as_editors_and_other_programs_save_them(ntx, greeter):
    forms = [
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.encode("utf-16"),
        json.dumps({"model": "any", "messages": MESSAGES}).encode(),
        json.dumps(MESSAGES).encode(),
    ]
    with Chat(ntx, greeter) as chat:
        for form in forms:
            (ntx.home / "form.json").write_bytes(form)
            assert "loaded" in chat.enter("/load form.json")
            assert chat.messages() == MESSAGES


def test_a_bad_file_is_named_and_the_conversation_kept(ntx, greeter):
    files = {
        VERSION_1.replace('"version": 1', '"version": 2'): "version 2",
        VERSION_1.replace('"version": 1', '"version": "1"'): '"version"',
        VERSION_1.replace("ntx-chat", "other"): '"format"',
        VERSION_1[:-20]: "not JSON: line 16",
        "": "not JSON",
        "[" * 100_000: "not JSON",
        '{"version": 1}': '"messages"',
        "[1]": "messages[0]",
        '[{"role": "user", "content": 3}]': "content",
        '[{"role": "robot", "content": "a"}]': "robot",
        json.dumps([{"role": "system", "content": "x" * 300}]): "holds 256",
        "GGUF\x03": "a GGUF model",
    }
    os.mkfifo(ntx.home / "pipe")
    with Chat(ntx, greeter, "-c", 256) as chat:
        chat.enter("hi")
        for text, words in files.items():
            (ntx.home / "bad.json").write_text(text)
            assert words in chat.enter("/load bad.json").partition("ntx: bad.json: ")[2]
        for name, words in {
            "absent": "No such",
            ".": "folder",
            "pipe": "regular",
            "-": "No such",
        }.items():
            assert words in chat.enter(f"/load {name}")
        assert chat.questions() == ["hi"]


def test_save_destroys_no_other_file(ntx, greeter):
    others = {
        "notes.txt": "my notes\n",
        "request.json": json.dumps({"version": 1, "messages": MESSAGES}),
        "newer.json": VERSION_1.replace('"version": 1', '"version": 2'),
    }
    (ntx.home / "link").symlink_to("notes.txt")
    os.mkfifo(ntx.home / "pipe")
    with Chat(ntx, greeter) as chat:
        for name, text in others.items():
            (ntx.home / name).write_text(text)
            assert f"{name} exists" in chat.enter(f"/save {name}")
            assert f"{name} exists" in chat.enter(f"/save! {name}")
        assert "link exists" in chat.enter("/save link")
        for name in ("pipe", ".", "absent/chat.json"):
            assert f"cannot write {name}: " in chat.enter(f"/save {name}")
    assert {name: (ntx.home / name).read_text() for name in others} == others
    assert (ntx.home / "pipe").is_fifo()


def test_save_spares_a_conversation_that_is_not_this_chats(ntx, greeter):
    path = ntx.home / "c.json"
    path.write_text(VERSION_1)
    with Chat(ntx, greeter) as chat:
        assert "holds another conversation" in chat.enter("/save c.json")
        assert path.read_text() == VERSION_1
        chat.enter("/load c.json")
        for count in (5, 7):
            chat.enter("more")
            assert f"saved {count} messages" in chat.enter("/save ./c.json")
        path.write_text(VERSION_1)  # as another chat would
        assert "holds another conversation" in chat.enter("/save c.json")
        assert "saved 7 messages" in chat.enter("/save! c.json")


def test_save_replaces_a_conversation_whole_or_not_at_all(ntx, greeter):
    path, link = ntx.home / "chat.json", ntx.home / "link"
    path.write_text(VERSION_1)
    path.chmod(0o640)
    link.symlink_to(path)
    with Chat(ntx, greeter, "--system", "x" * 2000) as chat:
        frontend = next(pid for pid, name in ntx.processes().items() if name == "ntx-frontend")
        limit = resource.prlimit(frontend, resource.RLIMIT_FSIZE)
        resource.prlimit(frontend, resource.RLIMIT_FSIZE, (1000, limit[1]))
        assert "cannot write link: File too large" in chat.enter("/save! link")
        assert path.read_text() == VERSION_1
        resource.prlimit(frontend, resource.RLIMIT_FSIZE, limit)
        assert "saved 1 message" in chat.enter("/save! link")
    assert json.loads(path.read_text())["messages"] == [{"role": "system", "content": "x" * 2000}]
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert not list(ntx.home.glob(".ntx-*"))
