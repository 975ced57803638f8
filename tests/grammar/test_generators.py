"""The schemas that pydantic and zod write: each is accepted, and every answer validates."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests.grammar.test_schemas import walks


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: Annotated[list["Dog"], Field(max_length=1)] = []


Key = Annotated[str, Field(pattern="^[a-c]{1,2}$")]
TYPES = {
    "set": Annotated[set[Key], Field(min_length=4)],
    "set of enums": Annotated[frozenset[Colour], Field(min_length=2)],
    "set of tuples": Annotated[set[tuple[bool, Colour]], Field(min_length=3)],
    "price": Annotated[float, Field(multiple_of=0.01, ge=0, lt=1000)],
    "dict": Annotated[dict[Key, bool], Field(min_length=2, max_length=3)],
    "dict of enums": Annotated[dict[Colour, None], Field(min_length=2)],
    "union": Annotated[Cat | Dog, Field(discriminator="kind")] | None,
    "moments": tuple[datetime.datetime, datetime.date, datetime.time],
    "ids": tuple[uuid.UUID, pydantic.UUID1, pydantic.UUID7, pydantic.IPvAnyAddress],
    "base64": pydantic.Base64Bytes,
    "pattern": re.Pattern,
    "secret": pydantic.SecretStr,
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantic(probe, name):
    adapter = TypeAdapter(TYPES[name])
    for source in walks(probe, 30, schema=adapter.json_schema()):
        adapter.validate_json(source)


# zod 4 gives a format and the expression that it checks the string with.
DAY = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
ZOD = [
    (
        "email",
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
        r"[A-Za-z]{2,}$",
        "ann.lee@example.org",
    ),
    (
        "duration",
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?)$",
        "P1DT2H",
    ),
    ("hostname", rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$", "www.example.org"),
    ("date-time", f"^{DAY}T(?:{CLOCK}(?:Z))$", "2026-01-02T03:04:05Z"),
    ("time", f"^{CLOCK}$", "03:04"),
    ("cuid", r"^[cC][^\s-]{8,}$", "cjld2cjxh0000"),
    ("starts_with", r"^a\/.*", "a/b"),
    ("emoji", r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$", "😀"),
]


@pytest.mark.parametrize(("name", "pattern", "example"), ZOD, ids=[case[0] for case in ZOD])
def test_zod(probe, name, pattern, example):
    schema = {"type": "string", "format": name, "pattern": pattern}
    reply = probe(schema=schema, texts=[json.dumps(example), '" "'], n_walks=20)
    assert reply["accepted"] == [True, False]
    for walk in reply["walks"]:
        assert walk["fault"] is None
        assert name == "emoji" or re.search(pattern, json.loads(walk["text"]))
