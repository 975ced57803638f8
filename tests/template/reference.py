"""Jinja2 as Hugging Face sets it up for chat templates, and `ntx template` beside it."""

import json
from datetime import datetime

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.support.programs import assert_refused

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HELLO = [{"role": "user", "content": "hello"}]


class Generation(Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("passthrough"), [], [], body)

    def passthrough(self, caller):
        return caller()


class Raised(Exception):
    """The template called raise_exception."""


def raise_exception(message):
    raise Raised(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


JINJA2 = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
)
JINJA2.filters["tojson"] = tojson
JINJA2.globals["raise_exception"] = raise_exception
JINJA2.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


def expected(template, request):
    """The text that a compiled template gives, or the exception."""
    variables = {"tools": None, "documents": None, "add_generation_prompt": True}
    variables |= {"enable_thinking": True} | TOKENS | request
    try:
        return template.render(variables | request.get("chat_template_kwargs", {}))
    except Exception as error:
        return error


def render(ntx, path, request):
    return ntx.run("template", "--template", path, input=json.dumps(TOKENS | request))


def assert_agrees(ntx, path, template, request):
    """The same text as Jinja2, or an error where it has one."""
    before = expected(template, request)
    result = render(ntx, path, request)
    if isinstance(before, Exception):
        assert_refused(result, str(before)[:40].strip() if isinstance(before, Raised) else "line ")
    else:
        assert result.returncode == 0, result.stderr
        if result.stdout != before:  # then the date must have changed meanwhile
            assert result.stdout == expected(template, request)
