"""The reply parser, on what models really write: mostly calls, and often slightly wrong."""

import json

import pytest

from tests.grammar.probing import ARGUMENTS, CALL, Probe, joined, tool

# The least that a template of each style holds.
LLAMA, HERMES, XML = '<|start_header_id|>"parameters"', "<tool_call>", "<tool_call><function="
GLM, GEMMA, MINIMAX, DSML = (
    "<tool_call><arg_key>",
    "<|tool_call>",
    "<minimax:tool_call>",
    "｜DSML｜",
)
NEMO, MISTRAL, GRANITE = "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "<|tool_call|>"
KIMI, INKLING, GENERIC = "<|tool_call_argument_begin|>", "<|content_invoke_tool_json|>", ""

PARAMETERS = {
    "$defs": {"Zip": {"type": "string", "maxLength": 5}},
    "properties": {
        "zip": {"$ref": "#/$defs/Zip"},
        "note": {"type": "string"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "metric": {"type": "boolean"},
        "at": {"type": "array", "items": {"type": "number"}},
        "hint": {"type": ["string", "null"]},
    },
    "required": ["zip"],
}
TOOLS = [tool("weather", PARAMETERS), tool("now")]
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
ZIP = ("weather", {"zip": "1"})
BARE = '{"name": "weather", "arguments": {"zip": "1"}}'
MISSPELT = ["</note>", "</paramter>", "</parameter", "</param>", "<parameter>", "[/parameter]"]


@pytest.fixture
def parse(tmp_path):
    """Says an answer byte by byte, in one token, and cut in two at every place."""

    def run(answer, template, tools=TOOLS, **request):
        data = answer.encode()
        cuts = [[data[:at], data[at:]] for at in range(1, len(data))] + [[data]]
        with Probe(tmp_path / "v.gguf", pieces=[piece for cut in cuts for piece in cut]) as probe:
            replies = [probe.spelled(data), *([probe.ids[p] for p in cut] for cut in cuts)]
            parsed = probe(template=template, tools=tools, replies=replies, **request)["parsed"]
        first, *others = map(joined, parsed)
        assert all(other == first for other in others)
        return first

    return run


def xml(body, name="weather"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def hermes(arguments):
    return f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (HERMES, " <thin a < b <tool_c \n"),
        (HERMES, "Use the <tool_call> tag."),
        (HERMES, "a\n" + NOW.replace("now", "then") + "\nb"),
        (HERMES, NOW.replace("{}", "{,}")),
        (HERMES, NOW.replace("{}", "[]")),
        (HERMES, NOW[:30]),
        (HERMES, f"Call it so: {BARE}"),
        (HERMES, f'So: {{"name": "then", "arguments": {BARE}}}</tool_call>'),
        (HERMES, f'<tool_call>{{"name": "then", "arguments": [{BARE},\n{BARE}}}</tool_call>'),
        (HERMES, f"{BARE} would call it."),
        (HERMES, f"```json\n{BARE}\n```\nis the form."),
        (HERMES, '{"name": "now", "description": "The time", "parameters": {}}'),
        # Each of these could be mended in more than one way.
        (HERMES, hermes('{"note": "say "hi" now"}')),
        (HERMES, hermes('{"note": "C:\\dir\\new"}')),
        (HERMES, hermes('{"zip": "1"}, "note": "a"')),
        (HERMES, hermes('{"zip": "1"}}, "note": "a"')),
        (HERMES, hermes('{"zip": "1"}, "arguments": {}')),
        (HERMES, hermes('{"days": 012}')),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"days": 1</tool_call>'),
        (XML, xml(parameter("zip", "1") * 2)),
        (XML, xml(parameter("at", "[1, 2"))),
        (XML, xml(parameter("zip", "1") + "<note>a</note>")),
        (XML, xml(parameter("zip", "1")).replace("</function>", "</invoke>")),
        (XML, "<tool_call>\n<function=weather>\n<parameter=zip>\n1"),
        # A misspelt or doubled tag would be a part of an argument.
        *((XML, xml(f"<parameter=note>a{tag}\n" + parameter("zip", "1"))) for tag in MISSPELT),
        *((XML, xml(f"<parameter=note>a{tag}")) for tag in MISSPELT),
        (XML, xml("<parameter=days>2</days>")),
        (XML, xml(parameter("note", "a</note>"))),
        (XML, xml(parameter("note", "a") + "</parameter>")),
        (XML, xml("<parameter=note>" + parameter("note", "a"))),
        (XML, xml(parameter("note", "a") + '<parameter name="zip">1</parameter>')),
        (XML, xml(parameter("note", "a") + "<zip>1</parameter>")),
        (XML, xml("<parameter=note>a</note><zip>1</parameter>")),
        (XML, xml("<parameter=note>a<paramter=zip>1</parameter>")),
        (XML, xml("<parameter=<parameter=zip>1</parameter>")),
        (XML, xml(parameter("zip", "1")).replace("\n", "\r\n")),
        (XML, xml('{"zip": "1"}' + parameter("note", "a"))),
        (HERMES, f"<tools>{BARE}</tools> is the form."),
        (XML, xml("", "then")),
        (XML, "The <function=now> tag."),
        (GLM, "The <tool_call>now tag."),
        (LLAMA, '{"name": "Ann", "age": 3}\n'),
        (LLAMA, ' {"a": {"name": "now"}}'),
        (LLAMA, '{"name": "weather", "zip": "1"}'),
        (LLAMA, '<|python_tag|>search.call(query="a")'),
        (LLAMA, '{"name": "now", "parameters": {'),
        (NEMO, "[1, 2] [TOOL_CALLS]"),
        (INKLING, f'{INKLING}{{"name": "now", "args": null"}}'),
    ],
)
def test_what_is_no_call_is_content(parse, template, answer):
    assert parse(answer, template) == ("", answer, [])


def test_without_tools_nothing_is_a_call(parse):
    answer = f"  a <think>b</think> {NOW}\n"
    assert parse(answer, HERMES, tools=None) == ("", answer, [])


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (XML, xml(parameter("zip", "1")).removeprefix("<tool_call>\n")),
        (XML, xml(parameter("zip", "1")).removesuffix("\n</tool_call>")),
        (XML, xml(parameter("zip", "1")).replace("</function>", "")),
        (XML, "<function=weather><parameter=zip>1</parameter>"),
        (XML, xml("<parameter=zip>\n1\n")),
        (XML, f"<tool_call>{BARE}</tool_call>"),
        (XML, xml(parameter('"zip"', "1"))),
        (XML, xml(parameter("zip", "1"), '"weather"')),
        (XML, xml('{"zip": "1"}\n')),
        (GLM, '<tool_call>weather{"zip": "1"}</tool_call>'),
        (HERMES, f"<tool_call>\n{{{BARE}}}\n</tool_call>"),
        (HERMES, f"<tool_call>{BARE.replace('arguments', 'input')}</tool_call>"),
        (HERMES, f"<tools>\n{BARE}\n</tools>"),
        (HERMES, f"<function_call>{BARE}</function_call>"),
        (HERMES, f"```xml\n{BARE}\n```"),
        (GLM, "<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>1</tool_call>"),
        (MINIMAX, '<invoke name="weather"><parameter name="zip">1</parameter></invoke>'),
        (DSML, '<｜DSML｜invoke name="weather"><｜DSML｜parameter name="zip">1</｜DSML｜invoke>'),
        (HERMES, f"<tool_call>{BARE}"),
        (HERMES, f"<tool_call>{BARE[:-1]}</tool_call>"),
        (HERMES, f"<tool_call>{BARE}}}</tool_call>"),
        (HERMES, f"<tool_call>[{BARE}]</tool_call>"),
        (HERMES, f"<tool_call>\n```json\n{BARE}\n```\n</tool_call>"),
        (HERMES, '<tool_call>{"arguments": {"zip": "1"}, "name": "weather"}</tool_call>'),
        (HERMES, f'<tool_call>{{"type": "function", "function": {BARE}}}</tool_call>'),
        (HERMES, "<tool_call>{'name': 'weather', 'arguments': {'zip': '1',}}</tool_call>"),
        (HERMES, hermes(json.dumps('{"zip": "1"}'))),
        *((style, BARE) for style in (HERMES, XML, GLM, GEMMA, NEMO, GRANITE, GENERIC)),
        (HERMES, f"\n```json\n{BARE}\n```\n"),
        (XML, f"```\n[{BARE}]\n```"),
        (LLAMA, f"```json\n{BARE}\n```"),
        (LLAMA, '{"type": "function", "name": "weather", "parameters": {"zip": "1"}}'),
        *((style, '[TOOL_CALLS]weather[ARGS]{"zip": "1"}') for style in (NEMO, MISTRAL)),
        *((style, f"[TOOL_CALLS] [{BARE}]") for style in (NEMO, MISTRAL)),
        (GEMMA, '<|tool_call>call:weather{ "zip": "1" }'),
        (KIMI, f'<|tool_call_begin|>weather{KIMI}{{"zip": "1"}}<|tool_call_end|>'),
        (INKLING, f"{INKLING}{BARE}"),
    ],
)
def test_a_call_that_has_one_meaning_is_read(parse, template, answer):
    assert parse(answer, template) == ("", "", [ZIP])


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\nb\tc"', "a\nb\tc"),
        ('"\\d+\\.\\""', '\\d+\\."'),
        ('"it\\\'s"', "it's"),
        ("'say \"hi\"'", 'say "hi"'),
        ('"\\u00e9\\ud83d\\ude00\\/"', "é😀/"),
        ('"</tool_call>"', "</tool_call>"),
        ("[True, None, 1e400,]", [True, None, float("inf")]),
        ("123456789012345678901234567890", 123456789012345678901234567890),
    ],
)
def test_values_in_json(parse, written, value):
    assert parse(hermes(f'{{"note": {written}}}'), HERMES)[2] == [("weather", {"note": value})]


EXAMPLE = xml(parameter("zip", "2") + parameter("days", "3"))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(("note", text, text) for text in ("1", "null", "[1]", '"a"', " a\n", "\n", "")),
        *(("note", text, text) for text in ("a</parameter>b", "</function>", "</tool_call>")),
        *(("note", text, text) for text in ("<parameter=x>", "<parameter=zip>", "<function=x>")),
        *(("note", text, text) for text in (EXAMPLE, f"So:\n{EXAMPLE}\n{EXAMPLE}\nand so on")),
        *(("note", text, text) for text in ("</parameter>", "a</parameter>", "a\n</parameter>\nb")),
        *(("note", text, text) for text in ("<note>a</note>", "</p>\n<zip>", "<zip>1</zip>")),
        *(("note", text, text) for text in ('<parameter name="zip">1</parameter>', "<note>")),
        *(("note", text, text) for text in ('<parameter name="zip"/>', '<param name="zip">')),
        ("note", "</parameter></function>", "</parameter></function>"),
        ("days", " 12 ", 12),
        ("days", "None", None),
        ("days", "12 days", "12 days"),
        ("metric", "True", True),
        ("at", "['</parameter>', 0.10]", ["</parameter>", 0.1]),
        ("hint", "null", None),
        ("hint", "null and void", "null and void"),
        ("hint", "7", "7"),
        ("unlisted", '{"a": 1}', {"a": 1}),
        ("unlisted", "{a}", "{a}"),
    ],
)
def test_values_in_tags_are_read_by_the_schema(parse, key, written, value):
    expected = [("weather", {key: value, "zip": "1"})]
    own, other = parameter(key, written), parameter("zip", "1")
    assert parse(xml(own + other), XML) == ("", "", expected)
    assert parse(xml(other + own) + xml("", "now"), XML) == ("", "", [*expected, ("now", {})])


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (XML, xml("<parameter=note>a.txt<parameter=days>2</parameter>")),
        (XML, xml("<parameter=note>\na.txt\n<parameter=days>\n2\n")),
        (XML, xml("<parameter=days>\n2\n" + parameter("note", "a.txt"))),
        (
            GLM,
            "<tool_call>weather<arg_key>note</arg_key><arg_value>a.txt\n"
            "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        ),
    ],
)
def test_a_value_that_lost_its_closing_tag_ends_at_the_next_parameter(parse, template, answer):
    assert parse(answer, template)[2] == [("weather", {"note": "a.txt", "days": 2})]


def test_code_that_lost_its_closing_tag_is_read(parse):
    code = "#include <stdio.h>\nint parameter = 1 < 2;"
    assert parse(xml(f"<parameter=note>\n{code}\n"), XML)[2] == [("weather", {"note": code})]


@pytest.mark.parametrize("template", [HERMES, GENERIC])
def test_json_after_words_is_a_call_if_its_closing_tag_follows(parse, template):
    for space in ("\n", " ", ""):
        answer = f"So, {{then}}:{space}{BARE}\n</tool_call>\n{NOW}"
        assert parse(answer, template) == ("", "So, {then}:", [ZIP, ("now", {})])
    assert parse(f"<think>Hmm.\n{BARE}</tool_call>", template) == ("Hmm.", "", [ZIP])


@pytest.mark.parametrize("between", ["</arg_key>", "<arg_value>"])
def test_a_key_of_glms_may_lack_one_of_its_closing_tags(parse, between):
    note = "<arg_key>note</arg_key><arg_value>a</arg_value>"
    answer = f"<tool_call>weather{note}<arg_key>days{between}2</arg_value></tool_call>"
    assert parse(answer, GLM)[2] == [("weather", {"note": "a", "days": 2})]


@pytest.mark.parametrize("first", [ZIP, ("weather", {"days": 1})])
@pytest.mark.parametrize(
    ("template", "call", "closer"),
    [
        (XML, "<function=weather>\n" + parameter("KEY", "1"), "</function>"),
        (XML, "<tool_call>\n<function=weather>\n" + parameter("KEY", "1"), "</tool_call>"),
        (GLM, "<tool_call>weather<arg_key>KEY</arg_key><arg_value>1</arg_value>", "</tool_call>"),
        (MINIMAX, '<invoke name="weather"><parameter name="KEY">1</parameter>', "</invoke>"),
    ],
)
def test_a_call_that_lost_its_closing_tag_ends_at_the_next(parse, template, call, closer, first):
    answer = call.replace("KEY", *first[1]) + call.replace("KEY", "zip") + closer
    assert parse(answer, template) == ("", "", [first, ZIP])


def test_calls_among_other_things(parse):
    now, bare = ("now", {}), '{"name": "now", "parameters": {}}'
    assert parse(f"<|python_tag|>{bare}; {bare}\n", LLAMA) == ("", "", [now, now])
    assert parse(f"a\n{NOW}\nb", HERMES) == ("", "a\nb", [now])
    assert parse(f"{NOW}\n{NOW}\nb", HERMES, one_call=True) == ("", "", [now])
    assert parse(NOW, HERMES, allowed=["weather"]) == ("", NOW, [])


@pytest.mark.parametrize(("template", "call"), [(HERMES, NOW), (XML, xml("", "now"))])
def test_a_call_in_reasoning_counts_if_the_answer_ends_with_it(parse, template, call):
    now = ("now", {})
    assert parse(f"<think>Hmm.\n{call}\n{call}\n", template) == ("Hmm.", "", [now, now])
    assert parse(f"Hmm.{call}", template, prompt="<think>\n") == ("Hmm.", "", [now])
    assert parse(f"<think>{call} No.", template) == (f"{call} No.", "", [])
    assert parse(f"<think>{call}</think>No.", template) == (call, "No.", [])


@pytest.mark.parametrize("template", [NEMO, GENERIC])
def test_mistrals_reasoning(parse, template):
    assert parse("[THINK]a[/THINK]b", template, tools=None) == ("a", "b", [])


def test_an_answer_that_is_cut_gives_no_part_of_a_call(plain):
    for template, answer in (
        (HERMES, hermes('{"zip": "12", "days": 34}')),
        (XML, xml(parameter("zip", "12") + parameter("days", "34"))),
    ):
        replies = [plain.spelled(answer[:size]) for size in range(1, len(answer) + 1)]
        parsed = plain(template=template, tools=TOOLS, replies=replies, is_cut=True)["parsed"]
        calls = {json.dumps(joined(deltas)[2]) for deltas in parsed}
        assert calls == {"[]", json.dumps([("weather", {"zip": "12", "days": 34})])}


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (HERMES, hermes(json.dumps({"note": "word " * 20}))),
        (XML, xml(parameter("note", "word " * 20))),
        (XML, xml(parameter("at", [0.5] * 20))),
        (GEMMA, '<|tool_call>call:weather{note:<|"|>' + "word " * 20 + '<|"|>}'),
    ],
)
def test_arguments_stream_as_they_come(plain, template, answer):
    (deltas,) = plain(template=template, tools=TOOLS, replies=[plain.spelled(answer)])["parsed"]
    assert deltas[0][0] == CALL and deltas[0][-1] < 50
    assert len({n_tokens for kind, *_, n_tokens in deltas if kind == ARGUMENTS}) > 40


def test_a_tag_that_has_a_token_counts_only_as_that(probe):
    def parse(*parts):
        reply = [token for part in parts for token in part]
        return joined(probe(template=HERMES, tools=TOOLS, replies=[reply])["parsed"][0])

    said, spelled = probe.said, probe.spelled
    assert parse(said(f"<think>a<|x|></think>{NOW}")) == ("a", "", [("now", {})])
    assert parse(said("<think>"), spelled("</think>"), said("</think>b")) == ("</think>", "b", [])
    assert parse(spelled(f"<think>a</think>{NOW}")) == ("", f"<think>a</think>{NOW}", [])
    assert parse(spelled(b"\xff<think>a")) == ("", "\ufffd<think>a", [])
    note = "<think><|x|></tool_call>"
    assert parse(said(hermes(json.dumps({"note": note}))))[2] == [("weather", {"note": note})]


def test_stop_strings_apply_to_content_alone(parse):
    answer = "<think>END</think>aE" + hermes('{"zip": "END"}') + "ND bENDc"
    assert parse(answer, HERMES, stop="END") == ("END", "aEND b", [("weather", {"zip": "END"})])


def test_a_long_wait_takes_linear_time(plain):
    """Each of these holds 200,000 tokens back until its end."""
    text = "<a> " * 50000
    for template, answer in (
        (HERMES, json.dumps({"arguments": {"note": text}, "name": "weather"})),
        (XML, "<think>" + xml(parameter("note", text))),
    ):
        (deltas,) = plain(template=template, tools=TOOLS, replies=[plain.spelled(answer)])["parsed"]
        assert joined(deltas)[2] == [("weather", {"note": text})]
