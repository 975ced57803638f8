"""Conversations as agents really send them. No template may refuse one, or lose a part of it."""

import json
import re

import pytest

from tests.grammar.families import BY_STYLE, FAMILIES, OWN, REAL_FILES, real_template, template_file
from tests.grammar.probing import Probe, joined, tool

# What real templates refuse, all at once.
FUSSY = """\
{%- set turns = namespace(count=0) %}
{%- for t in tools or [] %}{{ '' + t.function.description }}{% endfor %}
{{- tools | tojson if tools }}
{%- for m in messages %}
    {%- if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
    {%- if m.role != 'tool' and not m.tool_calls %}
        {%- if (m.role == 'user') != (turns.count is even) or not m.content %}
            {{- raise_exception('Roles must alternate') }}
        {%- endif %}
        {%- set turns.count = turns.count + 1 %}
    {%- endif %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {%- for c in m.tool_calls %}
        {%- if c.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}
        {{- '[TOOL_CALLS]' + c.function.name + '[ARGS]' + dict(c.function.arguments) | tojson }}
    {%- endfor %}
    {{- m.role + ': ' + m.content }}</s>
{%- endfor %}"""

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
TOOLS = [tool("KEEPtool", SCHEMA | {"required": []}, description="Runs")]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*arguments, content=None, **more):
    made = [
        {"id": f"toolu_{n}", "type": "function", "function": {"name": "run", "arguments": given}}
        for n, given in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=made, **more)


def result(content, n=0):
    return say("tool", content, tool_call_id=f"toolu_{n}")


def argument(text):
    return json.dumps({"a": text})


# Whatever begins with KEEP has to reach the prompt.
ASK, AGAIN = say("user", "KEEPask"), say("user", "KEEPagain")
ROUND = [calls(argument("KEEPargument")), result("KEEPresult")]
HISTORIES = {
    "a round": [say("system", "KEEPsystem"), ASK, *ROUND],
    "two calls": [
        *(ASK, calls(argument("KEEPone"), argument("KEEPtwo"))),
        *(result("KEEPsecond", 1), result("KEEPfirst")),
    ],
    "odd arguments": [
        *(ASK, calls("[]"), result("KEEPa"), calls("null"), result("KEEPb")),
        *(calls(None), result(""), calls('{"a": "KEEPcut'), result("KEEPc"), *ROUND),
        *(calls(json.dumps(argument("KEEPtwice"))), result("KEEPd"), calls([1]), result("KEEPe")),
    ],
    "half a pair": [say("user", "KEEPcut \ud83d"), calls(argument("KEEP\ud83d")), result("\ude00")],
    "two system messages": [say("system", "KEEPone"), say("developer", "KEEPtwo"), ASK],
    "a late one": [say("system", "KEEPone"), ASK, *ROUND, say("system", "KEEPlate"), AGAIN],
    "only a system message": [say("system", "KEEPone")],
    "the user interrupts": [ASK, *ROUND, AGAIN, calls(argument("KEEPopen")), say("user", "KEEPno")],
    "a result of no call": [ASK, say("assistant", "KEEPsaid"), result("KEEPlost"), AGAIN],
    "the start is cut off": [say("system", "KEEPsystem"), result("KEEPlost"), *ROUND],
    "an empty answer": [ASK, say("assistant", ""), AGAIN],
    "turns that repeat": [
        say("assistant", "KEEPhi"),
        ASK,
        AGAIN,
        *[say("assistant", "a")] * 2,
        ASK,
    ],
    "a result as data": [ASK, ROUND[0], result({"k": "KEEPdata"})],
}

# The last two need variables or fields of their own.
NOT_FOR_CHAT = re.compile("tts|TTS|ASR|translate|rwkv|firefunction|K2-Horizon")


def check_histories(tmp_path, template):
    with Probe(tmp_path / "v.gguf", template=template) as probe:
        for name, messages in HISTORIES.items():
            reply = probe(chat={"messages": messages, "tools": TOOLS})
            wanted = set(re.findall(r"KEEP\w*", json.dumps([messages, TOOLS])))
            assert "error" not in reply, name
            assert {word for word in wanted if word not in reply["text"]} == set(), name


@pytest.mark.parametrize(("family", "name"), OWN)
def test_our_templates_take_every_history(tmp_path, family, name):
    check_histories(tmp_path, template_file(family, name, tmp_path))


def test_a_fussy_template_takes_every_history(tmp_path, save):
    check_histories(tmp_path, save(FUSSY))


@pytest.mark.parametrize(
    "name", [name for name in sorted(REAL_FILES) if not NOT_FOR_CHAT.search(name)]
)
def test_real_templates_take_every_history(tmp_path, name):
    check_histories(tmp_path, real_template(name))


@pytest.mark.parametrize("name", [name for family in FAMILIES for name in family.real])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_reminder_between_two_steps_costs_no_reasoning(tmp_path, name, role):
    step = [ROUND[0] | {"reasoning_content": "KEEPplan"}, ROUND[1]]
    again = json.loads(json.dumps(step).replace("toolu_0", "toolu_1"))
    with Probe(tmp_path / "v.gguf", template=real_template(name)) as probe:
        plain, reminded, later = (
            probe(chat={"messages": [ASK, *step, *more], "tools": TOOLS})["text"]
            for more in ([], [say(role, "KEEPnote")], [say(role, "KEEPnote"), *again])
        )
    assert reminded.startswith(plain[: plain.index("KEEPresult")])
    assert later.startswith(reminded[: reminded.index("KEEPnote")])


@pytest.mark.parametrize("style", ["gemma", "deepseek", "kimi"])
def test_markers_that_are_user_defined_tokens_stay_text_too(tmp_path, save, style):
    """As Gemma 4's are. A word such as <think> is not one."""
    family = BY_STYLE[style]
    markers = [name for name in family.specials if "think" not in name]
    with Probe(tmp_path / "v.gguf", words=markers, template=save(family.template())) as probe:

        def marker_tokens(text):
            call = calls(json.dumps({"a": text}, ensure_ascii=False), content=text)
            chat = {"messages": [say("user", text), call, result(text)]}
            tokens = probe(chat=chat | {"tools": [tool("run", description=text)]})["tokens"]
            return [token for token in tokens if 0 < token <= len(markers)]

        assert marker_tokens("".join(markers)) == marker_tokens("a") != []


@pytest.fixture
def chat(tmp_path, save):
    def render(template, messages, controls=("</s>",), **request):
        with Probe(tmp_path / "v.gguf", controls, template=save(template)) as probe:
            return probe(chat={"messages": messages, **request})

    return render


def test_system_messages_are_joined_or_made_a_users_only_where_need_be(chat):
    messages = [say("system", "a"), say("system", "b"), say("user", "c"), say("system", "d")]
    turns = "{% for m in messages CONDITION %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    first_only = "if m.role != 'system' or messages.index(m) == 0"
    assert chat(turns.replace("CONDITION", ""), messages)["text"] == (
        "system: a|system: b|user: c|system: d|"
    )
    assert chat(turns.replace("CONDITION", first_only), messages)["text"] == (
        "system: a\n\nb|user: c|user: d|"
    )


def test_tools_that_a_template_cannot_show_get_the_generic_style(chat):
    assert chat(FUSSY, [ASK], tools=TOOLS)["style"] == "mistral"
    reply = chat(FUSSY, [ASK], tools=[tool("KEEPtool")])
    assert reply["style"] == "generic" and "KEEPtool" in reply["text"]


def test_a_huge_number_keeps_its_digits(chat):
    text = chat(BY_STYLE["xml"].template(), [ASK, calls('{"n": -123456789012345678901234567}')])
    assert "<parameter=n>\n-123456789012345678901234567\n" in text["text"]


@pytest.mark.parametrize(
    "message",
    [
        *(say("assistant", "", **{name: "why"}) for name in ("reasoning", "thinking")),
        say("assistant", "", reasoning_details=[{"type": "reasoning.text", "text": "why"}]),
        say("assistant", [{"type": "thinking", "thinking": "why"}]),
    ],
)
@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_its_own_name(chat, message, field):
    assert chat(f"{{{{ messages[1].{field} }}}}", [ASK, message])["text"] == "why"


@pytest.mark.parametrize("style", ["generic", "granite", "deepseek", "glm", "kimi"])
def test_in_what_ntx_writes_only_the_tags_are_control_tokens(chat, style):
    """The template has the signs of a style, but writes neither tools nor calls."""
    family = BY_STYLE[style]
    controls = ["</s>", *family.specials, *family.tags, "<tool_response>", "</tool_response>"]
    template = (
        f"{{# {family.calls} #}}{{% for m in messages %}}{{{{ m.content }}}}</s>{{% endfor %}}"
    )

    def control_tokens(text):
        call = calls(json.dumps({text: text}, ensure_ascii=False), content=text)
        call["tool_calls"][0]["function"]["name"] = text
        messages = [say("system", text), say("user", text), call, result(text), result({text: 1})]
        reply = chat(template, messages, controls, tools=[tool(text, description=text)])
        assert reply["style"] == style
        return [controls[token] for token in reply["tokens"] if token < len(controls)]

    plain = control_tokens("a")
    assert control_tokens("".join(controls)) == plain and len(set(plain)) > 1


def test_an_answer_is_replayed_only_for_the_same_prompt_meaning_and_salt(tmp_path, save):
    family, odd = BY_STYLE["hermes"], '<tool_call>{"name":"run",  "arguments":{"a":"b"}}'
    request = {"tools": [tool("run")], "cache_salt": "ann"}
    with Probe(tmp_path / "v.gguf", template=save(family.template())) as probe:

        def is_replayed(question=ASK, call=None, **more):
            messages = [question, call or calls(argument("b")), result("c")]
            return odd in probe(chat=request | {"messages": messages} | more)["text"]

        def answer(question=ASK, text=odd, **how):
            chat = request | {"messages": [question]}
            return probe(chat=chat, replies=[probe.spelled(text)], **how)["parsed"][0]

        answer(is_cut=True)
        assert not is_replayed()
        assert joined(answer()) == ("", "", [("run", {"a": "b"})])
        assert is_replayed() and is_replayed(call=calls({"a": "b"}))
        assert not is_replayed(cache_salt="bob") and not is_replayed(question=AGAIN)
        for other in (
            calls(argument("B")),
            calls(argument("b"), content="More"),
            calls(argument("b"), reasoning_content="More"),
            calls(argument("b"), argument("b")),
        ):
            assert not is_replayed(call=other)

        answer(AGAIN, f"<think>My PIN is 4821</think>{odd}")
        assert not is_replayed(question=AGAIN)

        probe(chat=request | {"messages": [AGAIN]}, replies=[probe.spelled(odd)] * 4096)
        assert not is_replayed()
