"""Each style of tool calls: its special tokens, a small template of our own, and the real ones.

The real ones are llama.cpp's `models/templates`, which scripts/test puts in NTX_TEST_TEMPLATES."""

import dataclasses
import os
from pathlib import Path

import pytest

from tests.support import places

FOLDERS = [
    *map(Path, filter(None, [os.environ.get("NTX_TEST_TEMPLATES")])),
    places.SHARED / "data/templates",
]

# `CALLS` writes those of the message `m`, and `THOUGHT` its reasoning.
OUTLINE = """\
{%- macro json(v) %}{{ v | tojson }}{% endmacro %}
{%- macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro gemma(v) %}
    {%- if v is string %}QUOTE{{ v }}QUOTE
    {%- elif v is mapping %}{ {%- for k, x in v | dictsort %}{{ ',' if not loop.first }}
        {{- k }}:{{ gemma(x) }}{% endfor %}}
    {%- elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ gemma(x) }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}<turn>tools: {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}<turn>{{ m.role }}:
    {%- if m.reasoning_content %}THOUGHT{% endif %}
    {%- if m.content %}CONTENT{% endif %}
    {%- if m.tool_calls %}CALLS{% endif %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant:{% endif %}"""


def each(call, between=""):
    return (
        "{% for f in m.tool_calls | map(attribute='function') %}"
        f"{call}{{{{ '{between}' if not loop.last }}}}{{% endfor %}}"
    )


def each_argument(parameter):
    return f"{{% for k, v in f.arguments.items() %}}{parameter}{{% endfor %}}"


@dataclasses.dataclass
class Family:
    style: str
    specials: list
    calls: str
    real: dict  # the file's name, and the token that ends an answer with calls
    thought: str = "<think>{{ m.reasoning_content }}</think>"
    content: str = "{{ m.content }}"
    tags: tuple = ()  # that have no token
    most_calls: int = 3

    def template(self):
        quote = '<|"|>' if self.style == "gemma" else ""
        parts = {"QUOTE": quote, "THOUGHT": self.thought, "CONTENT": self.content}
        source = OUTLINE
        for name, text in (parts | {"CALLS": self.calls}).items():
            source = source.replace(name, text.replace("\n", "{{ '\\n' }}"))
        return source


THINK, HERMES = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
NAME, ARGUMENTS = "{{ f.name }}", "{{ json(f.arguments) }}"
OBJECT = '{"name": {{ json(f.name) }}, "arguments": ' + ARGUMENTS + "}"
IM_END, SENTENCE_END = "<|im_end|>", "<｜end▁of▁sentence｜>"
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
KIMI = [f"<|tool_{name}|>" for name in ("calls_section_begin", "call_begin", "call_argument_begin")]
KIMI += ["<|tool_call_end|>", "<|tool_calls_section_end|>"]
DEEPSEEK = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end")]
DEEPSEEK += ["<｜tool▁calls▁end｜>"]
INKLING = [f"<|content_{name}|>" for name in ("thinking", "text", "invoke_tool_json")]
INKLING_END = "<|content_model_end_sampling|>"


def dsml(section, real):
    parameter = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ json(v is string) }}">{{ bare(v) }}'
        "</｜DSML｜parameter>\n"
    )
    call = f'<｜DSML｜invoke name="{NAME}">\n{each_argument(parameter)}</｜DSML｜invoke>\n'
    calls = f"\n\n<｜DSML｜{section}>\n{each(call)}</｜DSML｜{section}>"
    tags = ("</｜DSML｜parameter>", "</｜DSML｜invoke>", '<｜DSML｜invoke name="x">')
    return Family("dsml", [*THINK, "｜DSML｜"], calls, dict.fromkeys(real, SENTENCE_END), tags=tags)


FAMILIES = [
    Family(
        "hermes",
        THINK + HERMES,
        each(f"<tool_call>\n{OBJECT}\n</tool_call>", "\\n"),
        {
            "Qwen-Qwen2.5-7B-Instruct": IM_END,
            "Qwen-Qwen3-0.6B": IM_END,
            "ibm-granite-granite-4.0": "<|end_of_text|>",
        },
    ),
    Family(
        "xml",
        THINK + HERMES,
        each(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument("<parameter={{ k }}>\n{{ bare(v) }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\\n",
        ),
        dict.fromkeys(["Qwen3.5-4B", "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"], IM_END),
        tags=("</parameter>", "</function>", "<function=x>", "<parameter=x>"),
    ),
    Family(
        "llama",
        ["<|python_tag|>", "<|start_header_id|>"],
        "{# <|start_header_id|> #}" + each(OBJECT.replace('"arguments"', '"parameters"'), "; "),
        {"meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>"},
        content="{{ m.content if not m.tool_calls }}",
        most_calls=1,
    ),
    Family(
        "harmony",
        [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return")]
        + ["<|call|>"],
        each(f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}"),
        {"openai-gpt-oss-120b": "<|call|>"},
        thought="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        content="{{ m.content if not m.tool_calls }}",
        most_calls=1,
    ),
    Family(
        "mistral",
        MISTRAL,
        each(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"),
        dict.fromkeys(
            ["mistralai-Ministral-3-14B-Reasoning-2512", "Mistral-Small-3.2-24B-Instruct-2506"],
            "</s>",
        ),
        thought="[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    Family(
        "nemo",
        ["[TOOL_CALLS]"],
        f"[TOOL_CALLS][{each(OBJECT, ', ')}]",
        {"mistralai-Mistral-Nemo-Instruct-2407": "</s>"},
    ),
    Family(
        "glm",
        [*THINK, *HERMES, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        each(
            f"<tool_call>{NAME}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
            + "</tool_call>"
        ),
        dict.fromkeys(["GLM-4.6", "GLM-4.7-Flash"], "<|observation|>"),
    ),
    Family(
        "gemma",
        ["<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", '<|"|>'],
        each(f"<|tool_call>call:{NAME}{{{{ gemma(f.arguments) }}}}<tool_call|>"),
        {"google-gemma-4-31B-it": "<|tool_response>"},
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    Family(
        "minimax",
        [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
        "\n<minimax:tool_call>\n"
        + each(
            f'<invoke name="{NAME}">\n'
            + each_argument('<parameter name="{{ k }}">{{ bare(v) }}</parameter>\n')
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        {"MiniMax-M2": "[e~["},
        tags=("</parameter>", "</invoke>", '<invoke name="x">', '<parameter name="x">'),
    ),
    dsml("function_calls", ["deepseek-ai-DeepSeek-V3.2"]),
    dsml("tool_calls", ["deepseek-ai-DeepSeek-V4"]),
    Family(
        "deepseek",
        THINK + DEEPSEEK,
        DEEPSEEK[0]
        + each(DEEPSEEK[1] + NAME + DEEPSEEK[2] + ARGUMENTS + DEEPSEEK[3])
        + DEEPSEEK[4],
        {"deepseek-ai-DeepSeek-V3.1": SENTENCE_END},
    ),
    Family(
        "kimi",
        THINK + KIMI,
        KIMI[0]
        + each(f"{KIMI[1]}functions.{NAME}:{{{{ loop.index0 }}}}{KIMI[2]}{ARGUMENTS}{KIMI[3]}")
        + KIMI[4],
        dict.fromkeys(["moonshotai-Kimi-K2", "Kimi-K2-Instruct", "Kimi-K2-Thinking"], IM_END),
    ),
    Family(
        "granite",
        ["<|tool_call|>"],
        f"<|tool_call|>[{each(OBJECT, ', ')}]",
        {"ibm-granite-granite-3.3-2B-Instruct": None},
    ),
    Family(
        "inkling",
        [*INKLING, "<|message_model|>", "<|end_message|>"],
        each(
            f"<|message_model|>{NAME}{INKLING[2]}"
            + OBJECT.replace('"arguments"', '"args"')
            + "<|end_message|>"
        ),
        dict.fromkeys(
            ["thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small"], INKLING_END
        ),
        thought=f"<|message_model|>{INKLING[0]}{{{{ m.reasoning_content }}}}<|end_message|>",
        content=f"<|message_model|>{INKLING[1]}{{{{ m.content }}}}<|end_message|>",
    ),
    Family(
        "generic",
        THINK,
        "",
        dict.fromkeys(
            ["microsoft-Phi-3.5-mini-instruct", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"]
            + ["google-gemma-2-2b-it"]
        ),
        tags=tuple(HERMES),
    ),
]
BY_STYLE = {family.style: family for family in FAMILIES}

OWN = [pytest.param(family, None, id=f"{family.style}{n}") for n, family in enumerate(FAMILIES)]
REAL = [pytest.param(family, name, id=name) for family in FAMILIES for name in family.real]


REAL_FILES = {path.stem: path for folder in FOLDERS[::-1] for path in folder.glob("*.jinja")}


def real_template(name):
    if name in REAL_FILES:
        return REAL_FILES[name]
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"set NTX_TEST_TEMPLATES to a folder that has {name}.jinja")


def template_file(family, name, folder):
    if name:
        return real_template(name)
    (folder / "own.jinja").write_text(family.template())
    return folder / "own.jinja"
