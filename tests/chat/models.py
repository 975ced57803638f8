"""Scripted models with a chat template."""

from tests.cli.models import write_scripted
from tests.support.tiny import EOS

TEMPLATE = (
    "{% for message in messages %}"
    "{% if (message.role == 'assistant') != (loop.index0 > 0 and "
    "messages[loop.index0 - 1].role == 'user') %}{{ raise_exception('roles must alternate') }}"
    "{% endif %}[{{ message.role }}]{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
GREETING = ["Hello", " there.", EOS]
THINKING = ["<think>", "Let", " me see.", "</think>", "Fine", EOS]
ENDLESS = [" tick", " tock"]


def write_talker(path, script, template=TEMPLATE):
    metadata = {"tokenizer.chat_template": template, "llama.context_length": 1 << 18}
    write_scripted(path, script, metadata=metadata)
    return path
