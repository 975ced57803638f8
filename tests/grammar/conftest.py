import json
import subprocess

import pytest
from gguf import TokenType

from tests.support import places
from tests.text import vocabularies

MARKERS = ["</s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|x|>"]
MARKERS += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
MARKERS += ["<|call|>", "<|return|>"]
WORDS = ['":', '",', '"}', "},", "]}", '{"', "\\u", "\\ud83d", "\\ude", "00", "true", "é", "中"]


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory):
    """Markers as control tokens, every byte, and some tokens that span parts of JSON."""
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
    return vocabularies.write(
        tmp_path_factory.mktemp("grammar") / "vocabulary.gguf",
        model="gpt2",
        pre="gpt-2",
        tokens=MARKERS + [vocabularies.spell(piece) for piece in pieces],
        token_type=[int(TokenType.CONTROL)] * len(MARKERS) + [int(TokenType.NORMAL)] * len(pieces),
        merges=["0 0"],
        bos_token_id=0,
        eos_token_id=0,
    )


@pytest.fixture(scope="session")
def probe(vocabulary):
    def run(vocabulary=vocabulary, **request):
        command = [places.BUILD / "tests/grammar/probe", vocabulary]
        return json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))

    return run
