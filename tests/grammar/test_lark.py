"""Lark's grammars against the `lark` package."""

import json
import random

import lark
import pytest

# The shape of the patches that Codex asks for.
PATCH = r"""
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?
edit: "*** Add File: " path LF ("+" text LF)+
    // A comment between two choices.
    | "*** Update File: " path LF (("@@" | "@@ " path) LF | ("+" | "-" | " ") text LF)+
path: /(.+)/
text: /.+/?
%import common.LF
"""
SUMS = r"""
?start: term (_SIGN term)* -> sum  # an alias
!term.2: NUMBER | CNAME "(" [term_list] ")" | "pi"i
term_list: ATOM ("," ATOM) ~ 0..2
ATOM: "a".."c" ~ 2 | S
_SIGN: "+" | "\\" | "\u00e9\t\""
%ignore WS_INLINE
%ignore /#[0-9]#/
%import common (NUMBER, CNAME, WS_INLINE)
%import common.ESCAPED_STRING -> S
"""
SCRIPT = r"start: /\/\/ [^\r\n]*/ NEWLINE /[\s\S]+/ | /a.[.]/s" "\r\n%import common.NEWLINE"
CASES = [
    (PATCH, "*** Begin Patch\n*** Update File: é\n@@\n-a\r\n+\n*** End Patch"),
    (SUMS, ' 1.5e3 + f(ab, "x\\"")#1#\\PIé\t"g( ) '),
    (SCRIPT, "// x\r\n\na\u00a0\u2028b"),
    (SCRIPT, "a\n."),
]
COMMON = "SIGNED_NUMBER SIGNED_FLOAT SIGNED_INT DECIMAL HEXDIGIT WORD WS CR LETTER"
CASES += [
    (f"start: {name}\n%import common.{name}", text)
    for name, text in zip(
        COMMON.split(), ["-1.e5", "+.5", "-12", "1.", "F", "aZ", "\f\n", "\r", "q"], strict=True
    )
]


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def mutations(text, rng):
    for _ in range(60):
        at, other = rng.randrange(len(text) + 1), rng.choice(text + "\n .e")
        yield text[:at] + other * rng.randrange(2) + text[at + rng.randrange(2) :]


@pytest.mark.parametrize(("grammar", "example"), CASES, ids=range(len(CASES)))
def test_it_takes_the_texts_that_lark_takes(plain, grammar, example):
    parser = lark.Lark(grammar, lexer="dynamic_complete")
    texts = [example, *mutations(example, random.Random(1))]
    schema = {"type": "string", "pattern": plain(lark=grammar)["pattern"]}
    spelled = [plain.spelled(json.dumps(text)) for text in texts]
    accepted = dict(zip(texts, plain(schema=schema, texts=spelled)["accepted"], strict=True))
    assert accepted == {text: parses(parser, text) for text in texts}
    assert set(accepted.values()) == {True, False} and accepted[example]


def test_llguidances_counts(plain):
    pattern = plain(lark='start: "a"{2} "b"{1,} "c"{,2}')["pattern"]
    assert pattern == "^(?:(?:a){2}(?:b){1,}(?:c){0,2})$"


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: a\n\na: "(" a ")" | "x"', 'line 3, at "a": recursion'),
        ("start: b", "not defined"),
        ("", "not defined"),
        ('start: "x" ~ 2.3', 'at "."'),
        ('start: "x" ~ 2 3', 'at "3"'),
        ('| "a"', "colon"),
        ('a: "x"', '"start": it is not defined'),
        ('start: "x"\nstart: "y"', "twice"),
        ('start: "x', "not closed"),
        ('start: "x\\', "not closed"),
        ('start: ("x"', "not closed"),
        ('start: "x")', "out of place"),
        ("start: é", "out of place"),
        ("start: /x/i", "flag"),
        ('start: "a".', "range"),
        ('start{x}: "a"', "colon"),
        ("%declare X", "%import and %ignore"),
        ("%import other.X", "common"),
        ("%import common.NOTHING", "cannot be imported"),
        ("start: " + "(" * 1000, "too deeply"),
        (
            "start: a0\na25: /x/\n" + "".join(f"a{i}: a{i + 1} a{i + 1}\n" for i in range(25)),
            "large",
        ),
        (" " * 70000, "65536 bytes"),
    ],
    ids=lambda value: value[:16],
)
def test_a_fault_is_named(plain, grammar, words):
    assert words in plain(lark=grammar)["error"]
