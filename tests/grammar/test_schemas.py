"""The grammar against the `jsonschema` package."""

import datetime
import ipaddress
import json
import random
import uuid

import pytest
from jsonschema import Draft202012Validator

from tests.grammar.probing import Probe


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def text(**keywords):
    return {"type": "string", **keywords}


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


INTEGER, NULL = {"type": "integer"}, {"type": "null"}
TREE = record(["kids"], n=INTEGER, kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
PETS = {
    "$defs": {"a/b": record(kind={"const": "cat"}), "dog": record(kind={"const": "dog"}, n=NULL)},
    "oneOf": [{"$ref": "#/$defs/a~1b", "title": "Cat"}, {"allOf": [{"$ref": "#/$defs/dog"}]}],
}

# Each with a value that fits.
CASES = [
    ({"type": "object"}, {"a": [1, -2.5e-7, {"b": None}], "é😀": '"\n'}),
    ({"type": ["integer", "null", "boolean"]}, 2**63 - 1),
    (record(["a", "c"], a=INTEGER, ab=text(), c=NULL), {"a": 1, "ab": "x", "c": None}),
    (record(["a"], a=NULL) | {"additionalProperties": INTEGER}, {"a": None, "ab": 2, "": 3}),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}),
    (record(["never"], never=False, b=NULL), {"b": None}),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [1, 22, 3]),
    ({"type": "array", "prefixItems": [NULL, text()], "items": False, "minItems": 1}, [None, "a"]),
    ({"type": "array", "items": {"enum": [1, 12, 0.1, "a", "ab", None]}}, [12, 1, 0.1, "ab"]),
    (text(enum=["a", "abc", 1], minLength=2), "abc"),
    (text(minLength=2, maxLength=3), "é😀a"),
    (text(pattern=r"^(ab|c\d{2})+$", minLength=5, maxLength=7), "abc12"),
    (text(pattern="^[\u4e00-\u9fa5😀]{2}[^\\w\\s]?$"), "中😀!"),
    (text(pattern=r'^"\\[\t/]$'), '"\\\t'),
    (text(pattern="a.c|^x", maxLength=4), "-abc"),
    ({"type": "integer", "minimum": -15, "exclusiveMaximum": 230}, 229),
    ({"type": "integer", "minimum": 95, "maximum": 1005, "multipleOf": 7}, 98),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.25),
    ({"type": "number", "minimum": -20.3, "maximum": -0.1}, -20.3),
    ({"anyOf": [text(), NULL, INTEGER], "maxLength": 2, "maximum": 5}, "ab"),
    ({"allOf": [INTEGER, {"minimum": 3}, {"maximum": 40}]}, 40),
    ({"type": "array", "items": {"enum": ["a", "ab", 1, 12]}, "uniqueItems": True}, [12, "a", 1]),
    (set_of(INTEGER | {"minimum": -1, "maximum": 11}, minItems=12), list(range(12))),
    (set_of(text(pattern="^[ab]{1,2}$"), minItems=3), ["a", "ab", "b"]),
    (set_of(record(a={"type": "boolean"}, b=set_of(NULL))), [{"a": True, "b": [None]}]),
    (set_of({"type": ["number", "string"]}), [1, "1", 1.5]),
    (
        record(["a", "b", "c"], a=NULL, b=False, c=NULL) | {"minProperties": 2},
        {"c": None, "a": None},
    ),
    (record(["a", "b"], a=NULL, b=NULL, c=NULL) | {"maxProperties": 2}, {"b": None, "c": None}),
    (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 2},
        {"b": 1, "a": 2},
    ),
    (
        {"type": "object", "patternProperties": {"^x": NULL}, "additionalProperties": False},
        {"xy": None},
    ),
    (record(a=NULL) | {"propertyNames": {"enum": ["a"]}}, {"a": None}),
    ({"anyOf": [{"not": {}}, NULL]}, None),
    ({"type": "number", "multipleOf": 0.25, "minimum": -1, "maximum": 2.6}, -0.75),
    (text(pattern=r"^(?=.*\d)(?!.*aa)(?!^0)[a0-2]{3}$"), "a1a"),
    (text(pattern=r"^a(?!b(?=c))[a-c]{2}$", allOf=[{"pattern": "b"}]), "aba"),
    (TREE, {"n": 1, "kids": [{"n": 2, "kids": []}, {"n": 3}]}),
    (PETS, {"kind": "dog", "n": None}),
]


def walks(probe, n_walks, **request):
    results = probe(n_walks=n_walks, **request)["walks"]
    assert [result["fault"] for result in results] == [None] * n_walks
    return [result["text"] for result in results]


def fits(schema, source):
    try:
        value = json.loads(source)
        json.dumps(value, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except ValueError:
        return False
    return Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize("schema", [schema for schema, _ in CASES])
def test_random_walks_end_in_valid_values(probe, schema):
    for source in walks(probe, 60, schema=schema, check_masks=True):
        assert fits(schema, source), source


@pytest.mark.parametrize(("schema", "value"), CASES)
def test_valid_values_pass_and_invalid_mutants_do_not(probe, schema, value):
    layouts = {}, {"separators": (",", ":"), "ensure_ascii": False}
    good = [json.dumps(value, **layout) for layout in layouts]
    assert all(fits(schema, source) for source in good)
    assert all(probe(schema=schema, texts=good)["accepted"])

    rng = random.Random(1)
    bad = []
    for source in good * 100:
        at = rng.randrange(len(source) + 1)
        insert = rng.choice(["", *'019-.e"\\,:[]{}ax\né'])
        mutant = source[:at] + insert + source[at + rng.randrange(3) :]
        bad += [] if fits(schema, mutant) else [mutant]
    accepted = probe(schema=schema, texts=bad)["accepted"]
    assert bad and [source for source, ok in zip(bad, accepted, strict=True) if ok] == []


@pytest.mark.parametrize(("low", "high"), [(-120, -7), (-3, 101), (0, 0), (19, 1000)])
def test_integer_bounds_are_exact(probe, low, high):
    numbers = range(-1100, 1100)
    schema = INTEGER | {"minimum": low, "maximum": high}
    accepted = probe(schema=schema, texts=[str(n) for n in numbers])["accepted"]
    assert accepted == [low <= n <= high for n in numbers]


@pytest.mark.parametrize(
    ("name", "example", "parse"),
    [
        ("date", "2000-02-29", datetime.date.fromisoformat),
        ("time", "23:59:01.5+01:00", datetime.time.fromisoformat),
        ("date-time", "2024-12-31T00:00:00Z", datetime.datetime.fromisoformat),
        ("uuid", str(uuid.NAMESPACE_DNS), uuid.UUID),
        ("ipv4", "192.0.2.255", ipaddress.IPv4Address),
        ("ipv6", "2001:db8::1", ipaddress.IPv6Address),
    ],
)
def test_formats_parse(probe, name, example, parse):
    assert probe(schema=text(format=name), texts=[f'"{example}"'])["accepted"] == [True]
    for source in walks(probe, 100, schema=text(format=name)):
        parse(json.loads(source))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (text(format="email"), '"a.b+c@example.org"', '"a..b@example.org"'),
        (text(format="uri"), '"https://example.org:8080/a%20b?c=d#e"', '"https://a.org/a b"'),
        (text(format="hostname"), '"a-b.example.org"', '"a-.example.org"'),
        (text(format="duration"), '"P1DT2H"', '"P1DT"'),
        (text(format="date"), '"2024-02-29"', '"1900-02-29"'),
        (text(format="uri-reference"), '"../a?b#c"', '"a b"'),
        (text(format="json-pointer"), '"/a~1b"', '"/a~2"'),
        (text(format="email", pattern="org$"), '"a@b.org"', '"a@b.com"'),
        (text(format="time", pattern="^\\d\\d:\\d\\d$"), '"12:30"', '"12:30:00Z"'),
        (text(format="cuid", maxLength=1), '"!"', '"!!"'),
        (text(pattern=r"^\p{Lu}\P{L}[\p{Script=Han}]$"), '"É1中"', '"é1中"'),
        ({"multipleOf": 0.01}, "19.99", "19.999"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
        (INTEGER | {"maximum": 9223372036854776000}, "9223372036854775807", "0.5"),
        (set_of(True), '[1, "é", {"a": 1, "b": 2}]', '[1, "é", 1.0]'),
        (set_of(True), '["é", "e"]', '["é","\\u00e9"]'),
        (set_of(True), '[{"a": 1}, {"a": 2}]', '[{"a": 1, "b": 2}, {"b":2,"a":1}]'),
        (True, "[" * 64 + "]" * 64, "[" * 65 + "]" * 65),
        (text(format="date"), '"2024-02-29"', '"\\u0032024-02-29"'),
        (True, '"\\u001f\\u007f\\u00e9"', '"\\u0020"'),
        (True, '"\\"\\\\\\/"', '"\\u007e"'),
        (True, "0." + "1" * 18, "0." + "1" * 19),
        (True, '"<|x"', '"<|x|>"'),
        (True, '"<think"', '"<think>"'),
        ({"exclusiveMaximum": 1}, "0.9999999999999999", "0.99999999999999999"),
        (
            record(a=NULL) | {"additionalProperties": True},
            '{"a":null,"b":1}',
            '{"a":null,"\\u0061":1}',
        ),
    ],
)
def test_edges(probe, schema, good, bad):
    assert probe(schema=schema, texts=[good, bad])["accepted"] == [True, False]


def test_the_only_white_space_is_one_space_after_a_separator(probe):
    parts = ["{", '"a"', ":", "[", "1", ",", "2", "]", ",", '"b"', ":", "{", "}", "}"]
    for space in (" ", "  ", "\t", "\n", "\r"):
        places = range(len(parts) + 1)
        texts = ["".join([*parts[:at], space, *parts[at:]]) for at in places]
        expected = [space == " " and at > 0 and parts[at - 1] in ":," for at in places]
        assert probe(schema=True, texts=texts)["accepted"] == expected


def test_only_reasoning_is_followed_by_a_blank_line(probe):
    gaps = ["", "\n", "\n\n", "\n\n\n", " "]
    texts = [f"<think></think>{gap}{{}}" for gap in gaps] + ["\n{}"]
    assert (
        probe(template="</think>", schema=True, texts=texts)["accepted"] == [True] * 3 + [False] * 3
    )


def nested(depth):
    return {"items": nested(depth - 1), "type": "array"} if depth else NULL


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a={"items": {"contains": NULL}}), '$.a[]: "contains" is not supported'),
        ({"not": NULL}, '"not"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, '"oneOf"'),
        ({"multipleOf": 1e-19}, '"multipleOf"'),
        ({"minItems": -1}, '"minItems" must be'),
        ({"type": "str"}, '"type" must be'),
        (text(pattern="(?<=a)"), "lookbehind"),
        ({"patternProperties": {"a": NULL, "b": NULL}}, '"patternProperties"'),
        (set_of({"type": "boolean"}, minItems=3), "no value satisfies"),
        (record(["a"], a=NULL) | {"minProperties": 2}, "no value satisfies"),
        (text(pattern="(a{999}){999}"), "too large"),
        (text(pattern="^[ab]*a[ab]{30}$"), "states"),
        ({"$ref": "#/$defs/x"}, "points at nothing"),
        ({"$ref": "other.json"}, "must point into"),
        ({"anyOf": [{"$ref": "#"}]}, "back to itself"),
        (record(a={"$ref": "#"}), "no value satisfies"),
        (text(minLength=2, maxLength=1), "no value satisfies"),
        ({"anyOf": [{"const": n} for n in range(257)]}, "more than 256"),
        ({"allOf": [{"anyOf": [{"enum": []}] * 9}] * 12}, "too intricate"),
        (nested(200), "128 deep"),
    ],
)
def test_what_is_not_enforced_is_refused(probe, schema, words):
    assert words in probe(schema=schema)["error"]


def test_a_very_ambiguous_schema_still_ends(probe):
    schema = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 2)]}
    assert probe(schema=schema, texts=["[" * 60 + "]" * 60])["accepted"] == [True]


def test_forgetting_places_loses_nothing(probe):
    schema = text(minLength=1200, maxLength=1200)
    for source in walks(probe, 2, schema=schema | {"pattern": "^[a-zé]*$"}, check_masks=True):
        assert fits(schema, source)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm"])
def test_masks_agree_with_single_checks_on_a_real_vocabulary(shared, name):
    schema = record(a=text(maxLength=30), b={"type": "number"}, c=text(format="date"))
    with Probe.of(shared / "data/tokenizers" / f"{name}.gguf") as probe:
        for source in walks(probe, 2, schema=schema, check_masks=True):
            assert fits(schema, source), source


def test_reasoning_is_free_until_it_is_closed(probe):
    texts = ["{}", "<think>a<</think>\n\n{}", "a</think>{}", "<think>{}", "a<|x|></think>{}"]

    def accepted(prompt):
        return probe(template="</think>", prompt=prompt, schema=True, texts=texts)["accepted"]

    assert accepted("") == [True, True, False, False, False]
    assert accepted("<think>\n") == [False, True, True, False, False]
    assert accepted("<think></think>\n") == [True, False, False, False, False]
