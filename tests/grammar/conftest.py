import pytest

pytest.register_assert_rewrite("tests.grammar.probing")

from tests.grammar.probing import Probe  # noqa: E402

MARKERS = ["</s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|x|>"]
MARKERS += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
MARKERS += ["<|call|>", "<|return|>"]
WORDS = ['":', '",', '"}', "},", "]}", '{"', "\\u", "\\ud83d", "\\ude", "00", "true", "é", "中"]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """Markers as control tokens, and some tokens that span parts of JSON."""
    path = tmp_path_factory.mktemp("grammar") / "vocabulary.gguf"
    with Probe(path, MARKERS, pieces=[word.encode() for word in WORDS]) as probe:
        yield probe


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A vocabulary that has to spell every tag out."""
    with Probe(tmp_path_factory.mktemp("plain") / "vocabulary.gguf") as probe:
        yield probe
