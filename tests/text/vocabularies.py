"""Vocabulary-only GGUF files, and text that is hard on them."""

import base64
import random
import struct

from gguf import TokenType

from tests.support.tiny import write_gguf

VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in VISIBLE} | {
    byte: chr(256 + n) for n, byte in enumerate(HIDDEN)
}

# In a made vocabulary, these come first. "<|im_end|>" is mistyped on purpose, "=-=" overlaps the
# longer "-=-=", and "<tool>" lies inside "<tool>s".
SPECIALS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|eot_id|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.NORMAL,
    "<tool>": TokenType.USER_DEFINED,
    "<tool>s": TokenType.CONTROL,
    "=-=": TokenType.USER_DEFINED,
    "-=-=": TokenType.USER_DEFINED,
}

# Nothing here is newer than Unicode 13, so that PCRE2's tables and llama.cpp's agree on it.
LETTERS = (
    "abcdehilmnorstvABDELMRSTV",
    "aeiou\xe9\xdf\xf1\xc9\u01c5\u017f\u212a\u1ec7\u02b0\u0301",
    "".join(map(chr, range(0x410, 0x450))),  # Cyrillic
    "".join(map(chr, range(0x627, 0x653))),  # Arabic, with vowel marks
    "".join(map(chr, range(0x915, 0x94E))),  # Devanagari, with vowel signs
    "".join(map(chr, range(0xE01, 0xE3B))),  # Thai
    "的一是不了人我在あいうカタナー한국어\U00020000",
    "0123456789",
    "012\xb2\xbd\u0663\u0967\u2167\uff15",
    "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    "\xa1\xab\xa9\u20ac\u2014\u2019\u2026\u2581\u3002\ufffd🦙👩🏽\u200d\ufe0f",
    "   \n\n\r\t",
    " \n\v\f\x85\xa0\u1680\u2003\u2028\u2029\u202f\u205f\u3000",
    "\0\x01\x1c\x1f\x7f\xad\u180e\u200b\ufeff\ue000\U0010ffff",
)
PHRASES = (
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'RE", "'Ll", "'\u017f", "\r\n", "/\n/"),
    *("the", "Hello", "camelCase", "HTTPServer", "Việt", "=-=-=", "<|begin_of_text|>"),
    *("<|endoftext|>", *SPECIALS),
)


def random_text(seed, n_parts):
    rng = random.Random(seed)
    parts = []
    for _ in range(n_parts):
        letters = rng.choice(LETTERS)
        word = "".join(rng.choices(letters, k=rng.choice((1, 1, 2, 3, 4, 8))))
        parts += rng.choice(("", "", " ")), rng.choice(PHRASES) if rng.random() < 0.2 else word
    return "".join(parts)


def spell(data):
    return data.decode("latin-1").translate(BYTE_LETTERS)


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def write(path, **values):
    """Each of `values` becomes a tokenizer.ggml key."""
    write_gguf(path, {"general.architecture": "llama"} | keys(**values), {})
    return path


def _runs(text, rng):
    """Every pair of neighbours in `text`, and some longer runs, in a random order.

    A real vocabulary has no tokens that cross words, so it would hide most wrong cuts."""
    runs = {text[at : at + 2] for at in range(len(text) - 1)}
    runs |= {text[at : at + rng.choice((3, 4))] for at in range(0, len(text) - 4, 9)}
    ordered = sorted(runs - SPECIALS.keys())
    rng.shuffle(ordered)
    return ordered


def _with_specials(tokens, types):
    return {
        "tokens": [*SPECIALS, *tokens],
        "token_type": [int(kind) for kind in (*SPECIALS.values(), *types)],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def byte_level(text):
    """The values for `write`."""
    runs = _runs(spell(text.encode()), random.Random(1))
    tokens = [*map(BYTE_LETTERS.get, range(256)), *runs]
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    values = {"model": "gpt2", "pre": "gpt-2", "merges": merges}
    return values | _with_specials(tokens, [TokenType.NORMAL] * len(tokens))


def sentencepiece(text):
    """The values for `write`. Half the characters have no token, and many scores are equal."""
    rng = random.Random(2)
    text = text.replace(" ", "▁").replace("\0", "")
    words = [*sorted({*sorted(set(text))[::2], "▁"}), *_runs(text, rng)]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *words]
    values = _with_specials(tokens, [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words))
    scores = [rng.choice((-2.5, -1.0, -0.0, 0.0, 0.5, 3.0)) for _ in values["tokens"]]
    return values | {"model": "llama", "scores": scores}


def gemma4(text):
    """The values for `write`. Some tokens span lines, and some runs of newlines have no merge."""
    values = sentencepiece(text)
    unmerged = [
        run for run in ("\n" * 5, "\n" * 7, "<|tool_response>") if run not in values["tokens"]
    ]
    runs = values["tokens"][len(SPECIALS) + 256 :]
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    return values | {
        "model": "gemma4",
        "merges": merges,
        "tokens": values["tokens"] + unmerged,
        "token_type": values["token_type"] + [int(TokenType.NORMAL)] * len(unmerged),
        "scores": None,
        "eos_token_id": 3,
    }


def from_tiktoken(listing):
    """The values for `write`. tiktoken ranks a pair by the id of the token that it makes."""
    tokens = [spell(base64.b64decode(line.split()[0])) for line in listing.splitlines()]
    known = set(tokens)
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    return {"model": "gpt2", "tokens": tokens, "merges": merges}


def relabel(source, target, pre):
    """Copies a file without tensors, changing its tokenizer.ggml.pre."""
    before, key, rest = source.read_bytes().partition(b"tokenizer.ggml.pre\x08\0\0\0")
    (size,) = struct.unpack_from("<Q", rest)
    padding = bytes(32)
    target.write_bytes(
        before + key + struct.pack("<Q", len(pre)) + pre.encode() + rest[8 + size :] + padding
    )
    return target
