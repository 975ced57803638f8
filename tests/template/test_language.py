"""The language, case by case, against Jinja2."""

from pathlib import Path

import jinja2
import pytest

from tests.support.programs import assert_refused
from tests.template.reference import HELLO, JINJA2, assert_agrees, render

VARIABLES = {
    "text": "\u2003 Grüße, wide 世界 🌍\n",
    "odd": "a'b\"c\\\n\r\t\b\x00\x7f\x85\xa0\xad\u200d\u2028\ue000\U0001f600\U000e0001",
    "numbers": [3, 1, 2.5, -7, 0],
    "floats": [0.1, 1e16, 1e15, 1e-4, 1e-5, -0.0, 123456789.125, 5e-324, 1.7976931348623157e308],
    "words": ["pear", "Apple", "fig", "apple"],
    "data": {"b": [1, {"c": None}], "a": True, "items": "mine", "update": 1, "e": [], "f": {}},
    "people": [
        {"name": "b", "age": 30, "home": {"city": "X"}},
        {"name": "A", "age": 30, "home": {"city": "Y"}, "pet": "cat"},
        {"name": "c", "age": 4, "home": {}},
    ],
    "nothing": None,
}
REQUEST = {"messages": HELLO, "chat_template_kwargs": VARIABLES}


def read_sections():
    """{title: templates} from cases.txt."""
    sections = {}
    for line in (Path(__file__).parent / "cases.txt").read_text().split("\n"):
        if line.startswith("## "):
            cases = sections[line[3:]] = []
        elif line and not line.startswith("# "):
            is_template = any(mark in line for mark in ("{{", "{%", "{#"))
            cases.append((line if is_template else f"{{{{ {line} }}}}").replace("⏎", "\n"))
    return sections


SECTIONS = read_sections()


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # one case has one on purpose
@pytest.mark.parametrize("title", [title for title in SECTIONS if title != "errors"])
def test_jinja2_gives_the_same_text(ntx, save, title):
    for source in SECTIONS[title]:
        print(source)
        template = JINJA2.from_string(source)
        template.render(VARIABLES)  # an error would hide the rest of the case
        assert_agrees(ntx, save(source), template, REQUEST)


def test_what_jinja2_refuses_is_refused(ntx, save):
    for source in SECTIONS["errors"]:
        print(source)
        with pytest.raises(
            (jinja2.TemplateError, ArithmeticError, LookupError, SyntaxError, TypeError, ValueError)
        ):
            JINJA2.from_string(source).render(VARIABLES)
        assert_refused(render(ntx, save(source), REQUEST), "line 1")


@pytest.mark.parametrize(
    "source, name",
    [
        ("{% include 'x' %}", "include"),
        ("{{ text | wordwrap }}", "wordwrap"),
        ("{{ text.swapcase() }}", "swapcase"),
        ("{{ cycler(1, 2) }}", "cycler"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("{{ '{:,}'.format(1000) }}", "','"),
        ("{{ '%c' % 65 }}", "%c"),
        ("{{ strftime_now('%f') }}", "%f"),
        ("{{ words | map('upper') }}", "iterator"),
        ("{{ '\ufb01' | upper }}", "U+FB01"),
        ("{{ '\\N{DASH}' }}", "\\N"),
    ],
)
def test_what_is_not_supported_is_named_with_its_line(ntx, save, source, name):
    result = render(ntx, save("one\n{# two\nthree #}\n" + source), REQUEST)
    assert_refused(result, "line 4", name, "not supported")


DOUBLE = "{% set ns = namespace(x=SEED) %}{% for i in range(60) %}{% set ns.x = STEP %}{% endfor %}"
RUNAWAYS = {
    "loops": (
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "steps",
    ),
    "range": ("{{ range(100001) }}", "range"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nesting"),
    "brackets": ("{{ " + "(" * 100000 + ")" * 100000 + " }}", "nesting"),
    "signs": ("{{ " + "-" * 100000 + "1 }}", "nesting"),
    "sums": ("{{ 1" + "+1" * 100000 + " }}", "nesting"),
    "blocks": ("{% if 1 %}" * 50000, "nesting"),
    "cycle": ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}", "nesting"),
    "string": (DOUBLE.replace("SEED", "'x'").replace("STEP", "ns.x + ns.x"), "16"),
    "tree": (DOUBLE.replace("SEED", "1").replace("STEP", "[ns.x, ns.x]") + "{{ ns.x }}", "16"),
    "list": ("{{ [1] * 10 ** 12 }}", "memory"),
    "output": ("{% for i in range(99999) %}{{ text * 100 }}{% endfor %}", "16"),
    "source": ("x" * (2**20 + 1), "larger"),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_meets_a_limit(ntx, save, name):
    source, word = RUNAWAYS[name]
    assert_refused(render(ntx, save(source), REQUEST), word, "limit")


def test_output_built_by_adding_to_a_string_stays_within_the_limits(ntx, save):
    source = (
        "{% set ns = namespace(out='') %}{% for m in messages %}"
        "{% set ns.out = ns.out + m.role + m.content %}{% endfor %}{{ ns.out }}"
    )
    request = {"messages": [{"role": "user", "content": "x" * 1000}] * 4000}
    assert render(ntx, save(source), request).stdout == ("user" + "x" * 1000) * 4000


def test_mutated_templates_keep_the_engines_promises(ntx):
    seeds = "\0".join(source for sources in SECTIONS.values() for source in sources)
    n_rendered = int(ntx.ok(100000, program="tests/template/mutate", input=seeds).stdout)
    assert n_rendered > 1000  # or the mutations would test only the parser
