"""What editors and evaluations use, against llama-server on the same file."""

import contextlib
import json
import subprocess

import numpy as np
import pytest

from tests.cli.models import Control, write_scripted
from tests.serve.agent import say
from tests.serve.server import CHAT, CPU, HELLO, TEMPLATE, TEXT, Server, free_endpoint
from tests.support.programs import TIMEOUT_S, wait_until
from tests.support.tiny import BOS, EOS, FIRST_BYTE, TinyModel

CONTROLS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


@contextlib.contextmanager
def llama_server(llama_cpp, model):
    endpoint = free_endpoint()

    def is_up():
        with contextlib.suppress(ConnectionError):
            return endpoint.get("/health").status == 200

    options = f"--host 127.0.0.1 --port {endpoint.port} --offline -t 1 -np 1 --no-warmup".split()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([llama_cpp / "llama-server", "-m", model, *options], **quiet) as process:
        try:
            assert wait_until(is_up, TIMEOUT_S)
            yield endpoint
        finally:
            process.kill()


def write_coder(path, n_controls):
    script = ["  a\n", "\n   b\n", " c\n", "  d", EOS, *map(Control, CONTROLS[:n_controls])]
    script.insert(0, script.pop(7))  # so that the answer follows <|fim_middle|>
    metadata = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 8192}
    write_scripted(path, script, metadata=metadata)
    return path


@pytest.mark.parametrize("n_controls", [3, 5])
def test_prompts_and_tokens_are_llama_servers(ntx, llama_cpp, tmp_path, n_controls):
    model = write_coder(tmp_path / "m.gguf", n_controls)
    extra = [{"filename": "a.py", "text": "import os"}, {"text": "x = 1"}]
    infill = GAP | {"prompt": "  ret", "input_extra": extra, "temperature": 0, "n_predict": 9}
    words = {"content": "the é<|fim_prefix|> cat"}
    with llama_server(llama_cpp, model) as theirs, Server(ntx, "-m", model, *CPU) as ours:
        expected, answer = theirs.ok("/infill", infill), ours.ok("/infill", infill)
        for key in ("content", "stop", "stop_type", "tokens_evaluated", "tokens_predicted"):
            assert answer[key] == expected[key], key
        assert answer["timings"].keys() == expected["timings"].keys()

        for options in ({}, {"add_special": True, "with_pieces": True}, {"parse_special": False}):
            assert ours.ok("/tokenize", words | options) == theirs.ok("/tokenize", words | options)
        tokens = ours.ok("/tokenize", words)
        assert ours.ok("/detokenize", tokens) == theirs.ok("/detokenize", tokens)
        for messages in (HELLO, [say("system", "Be"), *HELLO]):
            assert ours.rendered(messages) == theirs.rendered(messages)
        props, their_props = ours.get("/props").json, theirs.get("/props").json
    assert props.keys() <= their_props.keys()
    for key in ("chat_template", "bos_token", "eos_token"):
        assert props[key] == their_props[key]
    settings, their_settings = (p["default_generation_settings"] for p in (props, their_props))
    assert settings["n_ctx"] == their_settings["n_ctx"]
    assert settings["params"].keys() - their_settings["params"].keys() <= {"stop"}


def test_infill_as_llama_vim_asks_for_it(ntx, tmp_path):
    vim = GAP | {"samplers": ["top_k", "top_p", "infill"], "top_k": 1, "cache_prompt": True}
    vim |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 100000, "response_fields": ["content"]}
    with Server(ntx, "-m", write_coder(tmp_path / "m.gguf", 3), "-t", 0, *CPU) as server:
        for fields, content, why in (
            ({}, "  a\n\n   b\n c\n  d", "eos"),
            ({"n_indent": 2}, "  a\n\n   b\n ", "limit"),
            ({"stop": ["b"]}, "  a\n\n   ", "word"),
        ):
            whole = server.ok("/infill", vim | fields)
            assert (whole["content"], whole["stop_type"]) == (content, why)
            lines = server.post("/infill", vim | fields | {"stream": True}).body.split(b"\n\n")
            chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines[:-1]]
            assert "".join(chunk["content"] for chunk in chunks) == content
            assert [chunk["stop"] for chunk in chunks] == [False] * len(chunks[1:]) + [True]

        # A suffix gives the same prompt, so it finds that one cached.
        completion = server.complete(GAP["input_prefix"], suffix=GAP["input_suffix"])
        assert completion["choices"][0]["text"] == "  a\n\n   b\n c\n  d"
        assert completion["timings"]["prompt_n"] == 1
        server.post("/infill", {"input_prefix": "a"}).assert_error(400, param="input_suffix")


def test_a_model_that_cannot_infill_says_so(small):
    small.post("/infill", GAP).assert_error(400, "fill in the middle")


def test_echo(small):
    fields = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    plain = small.complete("the é cat", **fields)["choices"][0]
    echoed = small.complete("the é cat", echo=True, **fields)["choices"][0]
    assert echoed["text"] == "the é cat" + plain["text"]
    assert {key: rows[-3:] for key, rows in echoed["logprobs"].items()} == plain["logprobs"]
    assert [rows[0] for rows in echoed["logprobs"].values()] == ["<s>", None, None, 0]
    offsets = echoed["logprobs"]["text_offset"]
    assert offsets == sorted(offsets) and offsets[-3] == len("the é cat")

    chunks = [
        c["choices"][0] for c in small.stream(TEXT, {"prompt": "the é cat", "echo": True} | fields)
    ]
    assert "".join(chunk["text"] for chunk in chunks) == echoed["text"]
    for key, rows in echoed["logprobs"].items():
        assert [row for chunk in chunks for row in chunk["logprobs"][key]] == rows
    assert small.text("a", echo=True, max_tokens=0) == "a"


def test_after_an_echo_the_last_entry_is_the_generated_token_even_if_it_ends(small):
    """lm-eval drops that entry, and sums the ones before it."""
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(EOS): 100}}
    assert len(small.complete([BOS, 300], **fields)["choices"][0]["logprobs"]["tokens"]) == 3


def test_scores_do_not_depend_on_chunks_company_or_the_cache(small):
    rng = np.random.default_rng(1)
    prompts = [
        [BOS, *rng.integers(FIRST_BYTE, 512, n - 1).tolist()] for n in (700, 513, 512, 514, 1)
    ]
    choices = small.complete(prompts, echo=True, logprobs=1, max_tokens=0)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores = choice["logprobs"]["token_logprobs"]
        assert len(scores) == len(prompt)
        for at in {1, 511, 512, 513, len(prompt) - 1} & set(range(1, len(prompt))):
            forced = {"logit_bias": {str(prompt[at]): 100}, "logprobs": 0, "max_tokens": 1}
            step = small.complete(prompt[:at], **forced)["choices"][0]["logprobs"]
            assert scores[at] == pytest.approx(step["token_logprobs"][0], abs=1e-5)


def test_multiple_choice_scores_are_llama_cpps(ntx, llama_cpp, tmp_path):
    """The request is lm-eval's. llama-server cannot echo, so it is asked token by token."""
    model = TinyModel(type="F32").write(tmp_path / "m.gguf")
    context, choices = [BOS, 300, 301, 302, 303], [[310, 311], [400], [450, 451, 452]]
    request = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}

    def their_score(tokens, token):
        whole = {"logit_bias": [[300, 100]]}  # it fails if it samples a lone byte
        step = theirs.ok("/completion", {"prompt": tokens, "n_predict": 1, "n_probs": 512} | whole)
        top = step["completion_probabilities"][0]["top_logprobs"]
        return next(entry["logprob"] for entry in top if entry["id"] == token)

    with llama_server(llama_cpp, model) as theirs, Server(ntx, "-m", model, *CPU) as ours:
        answers = ours.complete([context + choice for choice in choices], **request)["choices"]
        for choice, answer in zip(choices, answers, strict=True):
            expected = [their_score(context + choice[:i], token) for i, token in enumerate(choice)]
            scores = answer["logprobs"]["token_logprobs"][len(context) : -1]
            assert scores == pytest.approx(expected, abs=0.02)


def test_timings_come_with_the_last_chunk(small):
    for options in ({}, {"stream_options": {"include_usage": True}}):
        body = {"messages": HELLO, "max_tokens": 4, "ignore_eos": True} | options
        *chunks, last = small.stream(CHAT, body)
        assert not any("timings" in chunk for chunk in chunks)
        assert last["timings"]["predicted_n"] == 4 and last["timings"]["predicted_per_second"] > 0
