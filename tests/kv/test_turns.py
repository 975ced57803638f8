"""An agent's conversation with a hybrid, under Qwen 3.5's own template. That template drops the
reasoning of all answers before the latest question, and a recurrent state cannot be cut back."""

import pytest
from gguf import TokenType

from tests.grammar.families import real_template
from tests.kv.test_recurrent import SHAPE, STATE_BYTES
from tests.serve.server import CPU, Server
from tests.support.tiny import MIN_VOCAB, TinyModel

MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
READ = {"name": "read", "parameters": {"properties": {"path": {"type": "string"}}}}
REQUEST = {"tools": [{"type": "function", "function": READ}], "max_tokens": 6, "temperature": 0}
CACHE_RAM = 16 * STATE_BYTES  # fewer checkpoints than ten turns take


@pytest.fixture
def model(tmp_path):
    shape = SHAPE | {"architecture": "qwen35"}
    texts, types = map(list, zip(*TinyModel(**shape).vocabulary(), strict=True))
    for token, marker in enumerate(MARKERS, MIN_VOCAB):
        texts[token], types[token] = marker, TokenType.CONTROL
    metadata = {
        "tokenizer.ggml.tokens": texts,
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.chat_template": real_template("Qwen3.5-4B").read_text(),
        "qwen35.context_length": 8192,
    }
    return TinyModel(**shape, metadata=metadata).write(tmp_path / "model.gguf")


def call_and_result(turn):
    function = {"name": "read", "arguments": f'{{"path": "file{turn}.c"}}'}
    call = {"id": f"call{turn}", "type": "function", "function": function}
    return [
        {"role": "assistant", "reasoning_content": f"I need file {turn}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"int f{turn}(void);\n" * 8},
    ]


@pytest.mark.parametrize("questions", [(), (3, 4, 8)], ids=["one question", "further questions"])
def test_a_turn_computes_only_what_changed(ntx, model, questions):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    opening = "<|im_start|>assistant\n<think>\n"
    n_opening = len(ntx.ok("tokenize", "-m", model, "--no-bos", input=opening).stdout.split())
    with ntx.up(model, "--cache-ram", CACHE_RAM, *CPU), Server(ntx) as server:
        n_unchanged = n_before_reasoning = 0
        for turn in range(10):
            if turn in questions:
                messages.append({"role": "user", "content": f"And question {turn}?"})
                n_unchanged = n_before_reasoning
            answer = server.chat(messages, logprobs=True, **REQUEST)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= n_unchanged
            worker = ntx.json("status", "--interval", 0.01)["gpuworker"]
            assert 0 < worker["checkpoint_bytes"] <= CACHE_RAM

            n_unchanged = answer["usage"]["prompt_tokens"] - n_opening
            if turn == 0 or turn in questions:
                n_before_reasoning = n_unchanged
            asked = list(messages)
            messages += call_and_result(turn)

        cold = server.chat(asked, logprobs=True, cache_salt="other", **REQUEST)
        assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert cold["choices"] == answer["choices"]
