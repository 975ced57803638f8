"""`ntx run`: prompts, stopping, output and the context."""

import codecs
import json
import math
import re
import subprocess

import pytest

from tests.cli.models import N_VOCAB, SCRIPTED_LOGIT, Control, byte_tokens, write_scripted
from tests.cli.terminal import Terminal
from tests.support.programs import assert_refused
from tests.support.tiny import BOS, EOS, TinyModel

WORDS = [" one", " two", " three", " four"]


@pytest.fixture
def say(ntx, tmp_path):
    """Runs a scripted model, checks that plain output and JSON agree, and returns the JSON."""

    def run(script, *options, **model_options):
        path = tmp_path / "scripted.gguf"
        ids = write_scripted(path, script, **model_options)
        command = ("-m", path, "-p", "a", *options)
        result = ntx.json(*command)
        assert ntx.ok(*command).stdout == result["text"]
        return result | {"script": ids}

    return run


def ending(result):
    return result["text"], result["finish_reason"]


def test_the_end_of_text_stops(say):
    result = say([*WORDS, EOS])
    assert ending(result) == (" one two three four", "stop")
    assert result["output_ids"] == result["script"]
    assert result["stats"]["decode_passes"] == 4
    assert result["stats"]["cached_tokens"] == 0
    assert "logprobs" not in result


@pytest.mark.parametrize("name", ["<|eot_id|>", "<|eom_id|>", "<|im_end|>"])
def test_the_end_of_a_turn_stops(say, name):
    assert ending(say([" one", Control(name), " two"])) == (" one", "stop")


def test_ignore_eos_never_chooses_an_end(say):
    result = say([" one", EOS], "--ignore-eos", "-n", 20, "--temp", 0)
    assert len(result["output_ids"]) == 20
    assert EOS not in result["output_ids"]


@pytest.mark.parametrize(("options", "count"), [((), 256), (("-n", 1), 1), (("-n", 0), 0)])
def test_the_token_limit(say, options, count):
    result = say(WORDS, *options)
    assert ending(result) == ("".join((WORDS * 64)[:count]), "length")
    assert (result["stats"]["decode_tok_s"] is None) == (count < 2)


@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (["two three"], " one "),
        (["e tw"], " on"),
        (["hr"], " one two t"),
        ([" one"], ""),
        (["four", "two threx", "ree"], " one two th"),
    ],
)
def test_a_stop_string_across_or_inside_tokens(say, stops, text):
    assert ending(say(WORDS, *(f"--stop={stop}" for stop in stops))) == (text, "stop")


def test_text_held_for_a_stop_string_arrives_once(say):
    assert ending(say([*WORDS, EOS], "--stop", "four five")) == ("".join(WORDS), "stop")
    assert ending(say(WORDS, "--stop", "two three", "-n", 2)) == (" one two", "length")


@pytest.mark.parametrize(("limit", "text"), [(7, "歌🙂"), (5, "歌\ufffd"), (1, "\ufffd")])
def test_a_character_that_spans_tokens(say, limit, text):
    assert say(byte_tokens("歌🙂"), "-n", limit)["text"] == text


def test_any_text_survives_json(say):
    text = '"\\\0\n\x1b\u2028'
    assert say([*byte_tokens(text), EOS])["text"] == text


def test_padding_beyond_the_tokenizer_has_no_text(say):
    result = say([" one", N_VOCAB - 1, " two", EOS], n_padding=8)
    assert (result["text"], result["output_ids"]) == (" one two", result["script"])


def test_a_terminal_gets_no_commands_from_the_model(ntx, tmp_path):
    write_scripted(tmp_path / "m.gguf", [*byte_tokens("a\x1b[2J\u009b"), EOS])
    with Terminal(ntx, "-m", tmp_path / "m.gguf", "-p", "a") as terminal:
        assert terminal.finish() == 0
    *_, text, speed, last = terminal.screen()
    assert (text, last) == ("a␛[2J\ufffd", "")
    assert re.fullmatch(r"ntx: prompt \d+ tokens at \S+ tok/s; generated 8 at \S+ tok/s", speed)


def test_the_speed_line_keeps_clear_of_the_text(ntx, endless_model):
    command = ("-m", endless_model, "-p", "a", "-n", 2, "--backend", "cpu")
    merged = ntx.ok(*command, stderr=subprocess.STDOUT).stdout
    assert merged.startswith(" tick tock\nntx: prompt ")
    assert ntx.ok(*command, "-q", stderr=subprocess.STDOUT).stdout == " tick tock"


# Candidates or the whole row may travel, and the sampler must not matter.
@pytest.mark.parametrize("options", [("--temp", 0), ("--top-k", 0), ("--repeat-penalty", 1.1)])
def test_logprobs_are_the_models_own(ntx, endless_model, options):
    result = ntx.json("-m", endless_model, "-p", "a", "-n", 3, "--logprobs", 2, *options)
    log_sum = math.log(math.exp(SCRIPTED_LOGIT) + N_VOCAB - 1)
    assert [step[0]["id"] for step in result["logprobs"]] == result["output_ids"]
    for best, other in result["logprobs"]:
        # A few float roundings of a logit near 18, and half precision on a GPU.
        assert best["logprob"] == pytest.approx(SCRIPTED_LOGIT - log_sum, abs=1e-5)
        assert other["logprob"] == pytest.approx(-log_sum, rel=1e-3)


def test_logprobs_beyond_the_vocabulary_give_all_of_it(ntx, tmp_path):
    model = TinyModel(n_vocab=2000).write(tmp_path / "m.gguf")
    (row,) = ntx.json("-m", model, "-p", "a", "-n", 1, "--logprobs", 5000)["logprobs"]
    assert sorted(entry["id"] for entry in row) == list(range(2000))
    assert sum(math.exp(entry["logprob"]) for entry in row) == pytest.approx(1)


def test_seeds_options_and_the_models_own_sampling_values(ntx, tmp_path):
    model = TinyModel(metadata={"general.sampling.temp": 0.0}).write(tmp_path / "m.gguf")

    def output(*options):
        return ntx.json("-p", "the", "-n", 24, "--ignore-eos", *options)["output_ids"]

    with ntx.up(model):
        greedy = output()
        assert greedy == output("--temp", 0)
        for narrow in (("--top-k", 1), ("--top-p", 0), ("--min-p", 1)):
            assert output("--temp", 1, *narrow) == greedy
        assert output("--temp", 1, "--seed", 1) == output("--temp", 1, "--seed", 1) != greedy
        assert output("--temp", 1) != output("--temp", 1)


def test_tokens_that_the_file_suppresses_are_never_chosen(ntx, tmp_path):
    def first_token(suppressed, *options):
        metadata = {"tokenizer.ggml.suppress_tokens": suppressed}
        model = TinyModel(hidden=64, ffn=64, metadata=metadata).write(tmp_path / "m.gguf")
        return ntx.json("-m", model, "-p", "the", "-n", 1, "--logprobs", 3, *options)

    best, second, third = (entry["id"] for entry in first_token(None)["logprobs"][0])
    assert first_token([second, -1, best, 1 << 30], "--temp", 0)["output_ids"] == [third]
    others = [token for token in range(512) if token != third]
    assert first_token(others, "--temp", 2, "--top-k", 0)["output_ids"] == [third]


def test_prompts_at_the_edge_of_the_context(ntx, endless_model):
    def run(n_tokens):  # BOS, the leading space and one byte token each
        return ntx.run("-m", endless_model, "-c", 100, "-p", "#" * (n_tokens - 2), "--json")

    for n_tokens in (97, 99):
        done = run(n_tokens)
        result = json.loads(done.stdout)
        assert (len(result["prompt_ids"]), len(result["output_ids"])) == (n_tokens, 100 - n_tokens)
        assert result["finish_reason"] == "length"
        assert "context of 100 tokens is full" in done.stderr
    for n_tokens in (100, 101):
        refused = run(n_tokens)
        assert refused.returncode == 1
        error = json.loads(refused.stdout)["error"]
        assert re.search(rf"{n_tokens} tokens.* holds 100; give -c {n_tokens + 1}", error)


def test_a_prompt_reads_the_same_however_it_comes(ntx, tiny_model, tmp_path):
    text = "the café\n歌 🙂\n"
    windows = text.replace("\n", "\r\n")
    path = tmp_path / "prompt.txt"
    with ntx.up(tiny_model):
        expected = json.loads(ntx.ok("tokenize", input=text).stdout)
        assert ntx.json("-p", text, "-n", 1)["prompt_ids"] == expected
        for data in (
            text.encode(),
            codecs.BOM_UTF8 + windows.encode(),
            codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
            codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        ):
            path.write_bytes(data)
            assert ntx.json("-f", path, "-n", 1)["prompt_ids"] == expected
            assert ntx.json("-n", 1, input=data)["prompt_ids"] == expected


def test_unreadable_prompts_are_named(ntx, tiny_model, tmp_path):
    latin = tmp_path / "latin.txt"
    latin.write_bytes("un café noir".encode("latin-1"))
    command = ("-m", tiny_model)
    assert_refused(ntx.run(*command, "-f", latin), latin, "UTF-8", status=1)
    assert_refused(ntx.run(*command, "-f", tmp_path / "absent"), "absent", status=1)
    assert_refused(ntx.run(*command, "-f", tmp_path), tmp_path, status=1)
    assert_refused(ntx.run(*command, "-p", b"caf\xe9"), "-p", "UTF-8", status=2)


def test_notes_come_before_the_text_and_never_with_a_refusal(ntx, tmp_path):
    note = "trained"  # the worker's, for a context beyond the model's own
    short = tmp_path / "short.gguf"
    write_scripted(short, [" tick", " tock"], metadata={"llama.context_length": 4})
    command = ("-m", short, "-c", 8, "-n", 2, "--backend", "cpu")
    lines = ntx.ok(*command, "-p", "a", stderr=subprocess.STDOUT).stdout.splitlines()
    assert (note in lines[0], lines[1]) == (True, " tick tock")
    assert note not in assert_refused(ntx.run(*command, "-p", "#" * 20), 22, 8)
    assert note in ntx.ok("plan", "-m", short, "-c", 8).stderr


def test_an_empty_prompt_starts_from_bos(ntx, tiny_model, tmp_path):
    assert ntx.json("-m", tiny_model, "-n", 1)["prompt_ids"] == [BOS]
    metadata = {"tokenizer.ggml.add_bos_token": False}
    model = TinyModel(metadata=metadata).write(tmp_path / "m.gguf")
    assert ntx.json("-m", model, "-p", "", "-n", 1)["prompt_ids"] == [BOS]


def test_a_prompt_that_brings_its_bos_gets_no_second(ntx, tiny_model):
    assert ntx.json("-m", tiny_model, "-p", "<s>a", "-n", 1)["prompt_ids"].count(BOS) == 1


def test_a_bad_model_is_one_line(ntx, tiny_model, tmp_path):
    def refusal(model, *options):
        return assert_refused(ntx.run("-m", model, "-p", "a", *options))

    def variant(metadata):
        return TinyModel(metadata=metadata).write(tmp_path / "variant.gguf")

    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny_model.read_bytes()[:-1])
    assert "cut.gguf" in refusal(cut)
    assert "absent.gguf" in refusal(tmp_path / "absent.gguf")
    assert "mamba" in refusal(variant({"general.architecture": "mamba"}))
    assert "rwkv" in refusal(variant({"tokenizer.ggml.model": "rwkv"}))
    assert "--vram" in refusal(tiny_model, "--vram", "1K", "--backend", "cpu")


def test_weights_that_are_not_numbers_are_an_error(ntx, tmp_path):
    model = TinyModel(type="F32", tensors={"output_norm.weight": [math.nan] * 256})
    result = ntx.run("-m", model.write(tmp_path / "m.gguf"), "-p", "a", "--backend", "cpu")
    assert_refused(result, "logits", "damaged", status=1)
