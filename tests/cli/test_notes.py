"""Nothing that a user gives is dropped or misread in silence, and nothing leaks."""

import stat

import pytest

from tests.chat.models import GREETING, write_talker
from tests.support.programs import assert_refused


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("notes") / "model.gguf", GREETING)


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_file_and_a_question_are_both_used(ntx, model, tmp_path, command):
    def prompt(*args, **options):
        return ntx.json(command, *args, **options)["prompt_ids"]

    (tmp_path / "text").write_bytes(b"some\r\ntext")
    with ntx.up(model):
        expected = prompt("-p", "some\ntext\n\nwhy?")
        assert prompt("-p", "why?", "-f", "-", input="some\ntext\n") == expected
        assert prompt("-f", tmp_path / "text", "-p", "why?") == expected


@pytest.mark.parametrize("command", ["run", "chat"])
def test_unread_input_is_told_of_and_left_to_the_shells_loop(ntx, model, command):
    loop = ("sh", "-c", 'while read -r line; do "$@" -p "$line"; done', "sh")
    result = ntx.ok(command, "-m", model, prefix=loop, input="one\ntwo\n")
    assert result.stdout.count("Hello") == 2
    assert result.stderr.count("-f -") == 1


def test_so_is_a_pipe_whose_writer_is_slow(ntx, model):
    with ntx.start("chat", "-m", model, "-p", "why?") as process:
        assert process.stderr.read().count(b"-f -") == 1
    assert "-f -" not in ntx.ok("chat", "-m", model, "-p", "why?").stderr


def test_so_it_is_beside_a_file(ntx, model, tmp_path):
    (tmp_path / "text").write_text("some text")
    with ntx.up(model):
        for file, n_notes in (tmp_path / "text", 1), ("-", 0), ("/dev/stdin", 0):
            with (tmp_path / "text").open() as text:
                assert ntx.ok("chat", "-f", file, stdin=text).stderr.count("-f -") == n_notes


def test_the_default_length_is_told_of(ntx, endless_model):
    assert "default of 256 tokens; -n" in ntx.ok("-m", endless_model, "-p", "a").stderr
    assert "default" not in ntx.ok("-m", endless_model, "-p", "a", "-n", 256).stderr


@pytest.mark.parametrize(
    ("option", "is_noted"), [("-t 2", True), ("-t 1", True), ("-t 1.0", False), ("--temp 2", False)]
)
def test_a_temperature_that_may_be_threads_is_told_of(ntx, model, option, is_noted):
    result = ntx.ok("-m", model, "-p", "a", "-n", 1, *option.split())
    assert result.stderr.count("--threads") == is_noted


def test_a_new_trace_is_private(ntx, model, tmp_path):
    ntx.ok("-m", model, "-p", "a", "--trace", tmp_path / "trace.json", umask=0)
    assert stat.S_IMODE((tmp_path / "trace.json").stat().st_mode) == 0o600


def test_control_characters_in_names_are_shown(ntx, model, tmp_path):
    link = tmp_path / "a\x1b[2J\x9b2J\nntx: é€😀.gguf"
    link.hardlink_to(model)
    said = ntx.ok("-m", link, "-p", "a", "-v").stderr
    assert "a␛[2J\ufffd2J␊ntx: é€😀.gguf" in said
    assert not {"\x1b", "\x9b"} & set(said)
    assert_refused(ntx.run("-m", b"absent\x9b\xc2\x9b.gguf", "-p", "a"), "absent\ufffd\ufffd.gguf")
