"""The frontend's includes point down only."""

import re

from tests.support.places import SOURCE

# What each folder of frontend/ may include, besides itself and shared/.
BELOW = {
    "text": set(),
    "engine": {"hub", "text"},
    "server": {"engine", "text"},
    "hub": {"text"},
    "libntx": {"engine", "hub", "text"},
    "cli": {"server", "engine", "text", "hub"},
    "launcher": {"cli", "hub", "text"},
}


def includes(folder):
    for path in (SOURCE / folder).rglob("*.[ch]"):
        for target in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            yield str(path.relative_to(SOURCE)), target


def test_each_layer_includes_only_those_below_it():
    def is_allowed(source, target):
        own, (top, other) = source.split("/")[1], target.split("/")[:2]
        return top == "shared" or (top == "frontend" and other in BELOW[own] | {own})

    found = [pair for pair in includes("frontend") if "/" in pair[1]]
    assert len(found) > 500
    assert [pair for pair in found if not is_allowed(*pair)] == []


def test_the_apis_know_nothing_of_http():
    assert [pair for pair in includes("frontend/server/api") if "/server/http/" in pair[1]] == []
