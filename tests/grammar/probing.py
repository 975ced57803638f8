"""Drives tests/grammar/probe on made-up vocabularies, and joins the deltas that it gives."""

import json
import re
import subprocess

from gguf import TokenType

from tests.support import places
from tests.text import vocabularies

REASONING, CONTENT, CALL, ARGUMENTS, CALL_END, CALL_BROKEN = range(6)


class Probe:
    """A vocabulary of control tokens, user-defined ones, every byte and some longer pieces.

    The first control token ends generation."""

    def __init__(self, path, controls=("</s>",), words=(), pieces=(), template=None):
        self.specials = [*controls, *words]
        pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"00", *pieces])
        self.ids = {entry: id for id, entry in enumerate([*self.specials, *pieces])}
        types = [TokenType.CONTROL] * len(controls) + [TokenType.USER_DEFINED] * len(words)
        vocabularies.write(
            path,
            model="gpt2",
            pre="gpt-2",
            tokens=self.specials + [vocabularies.spell(piece) for piece in pieces],
            token_type=[int(kind) for kind in types + [TokenType.NORMAL] * len(pieces)],
            merges=["0 0"],
            bos_token_id=0,
            eos_token_id=0,
        )
        self._start(path, template)

    def _start(self, *arguments):
        command = [places.BUILD / "tests/grammar/probe", *filter(None, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @classmethod
    def of(cls, vocabulary, template=None):
        probe = cls.__new__(cls)
        probe._start(vocabulary, template)
        return probe

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()
        assert self.process.returncode == 0

    def __call__(self, **request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def spelled(self, text):
        """A token for each byte."""
        data = text.encode() if isinstance(text, str) else text
        return [self.ids[bytes([byte])] for byte in data]

    def said(self, text):
        """The same, but for the names of special tokens."""
        return [self.ids[entry] for entry in entries(text, self.specials)]


def entries(text, specials, cut=lambda data: [bytes([byte]) for byte in data]):
    """The text as special tokens and pieces of what is between them."""
    names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
    parts = filter(None, re.split(f"({names})", text))
    return [e for part in parts for e in ([part] if part in specials else cut(part.encode()))]


def joined(deltas):
    """(reasoning, content, calls) as a client that does not stream gets them. Checks that one that
    does would get the same calls, and nothing that parses of a broken one."""
    texts, calls, index, streamed = ["", ""], [], 0, None
    for kind, text, name, own_index, _ in deltas:
        assert bool(text) == (kind != CALL)
        assert (streamed is None) == (kind <= CALL)
        assert kind < CALL or own_index == index
        if kind < CALL:
            texts[kind] += text
        elif kind <= ARGUMENTS:
            streamed = (streamed or "") + text
        else:
            if kind == CALL_END:
                assert streamed == text
                calls.append((name, json.loads(text)))
            else:
                assert not is_json(streamed)
                texts[CONTENT] += text
            index, streamed = index + 1, None
    assert streamed is None
    return *texts, calls


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def tool(name, parameters=None, **more):
    function = {"name": name, **({"parameters": parameters} if parameters else {}), **more}
    return {"type": "function", "function": function}
