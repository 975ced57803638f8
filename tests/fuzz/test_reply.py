"""The reply parser, the grammar of calls and the replay of answers."""

from tests.fuzz.test_fuzz import fuzz
from tests.grammar.families import BY_STYLE
from tests.grammar.test_styles import WRITER, round_of

# As in reply.c.
STYLES = "generic harmony inkling gemma glm xml minimax dsml deepseek kimi mistral nemo granite"
STYLES = [*STYLES.split(), "hermes", "llama"]
IS_STRICT, MUST_CALL, MAY_THINK = 1, 2, 1 << 3


def test_reply(ntx, tmp_path):
    calls = [("f", {"a": 'x\n"é', "b": -12, "c": [1.5, {"k": True}, "y"]}), ("fg", {})]
    seeds = []
    for number, style in enumerate(STYLES):
        family = BY_STYLE["hermes" if style == "generic" else style]
        message = round_of(calls[: family.most_calls], dict, reasoning_content="Hmm.")[0]
        text = WRITER.from_string(family.template()).render(messages=[message])
        answer = text.removeprefix("<turn>assistant:").removesuffix("</s>").encode()
        seeds += [bytes([number, MAY_THINK | how]) + answer for how in (0, IS_STRICT, MUST_CALL)]
    must_reach = {"parameters_step", "header_read", "rule_accepts", "sets_allow", "replay_keep"}
    fuzz(ntx, tmp_path, "reply", seeds, must_reach, "-max_len=600")
