"""`ntx bench` and `ntx perplexity`."""

import math
import re

import pytest

from tests.cli.models import N_VOCAB, SCRIPTED_LOGIT, byte_tokens, write_scripted
from tests.support.llama import PERPLEXITY, run_llama_perplexity
from tests.support.places import SOURCE
from tests.support.programs import assert_refused
from tests.support.tiny import TinyModel

CPU = ("--backend", "cpu")


def test_bench_gives_null_for_what_it_skips(ntx, tiny_model):
    with ntx.up(tiny_model):
        prefill = ntx.json("bench", "-p", 32, "-n", 0)
        decode = ntx.json("bench", "-p", 0, "-n", 8)
        text = ntx.ok("bench", "-r", 2).stdout
    assert prefill["prefill_tok_s"] > 0
    assert [prefill[k] for k in ("decode_tok_s", "pass_ms", "h2d_gb_s", "storage_gb_s")] == [
        None
    ] * 4
    assert decode["prefill_tok_s"] is None
    assert decode["storage_gb_s"] == 0
    assert re.match(r"prefill .* 512 tokens\)\ndecode .* 128 tokens\)\npass ", text)


def test_a_second_bench_does_not_replay_the_first_ones_tokens(ntx, tiny_model):
    def idle_tokens_after_bench():
        ntx.ok("bench", "-p", 128, "-n", 0, "-r", 1)
        return ntx.json("status", "--interval", 0.01)["gpuworker"]["kv_idle_tokens"]

    with ntx.up(tiny_model, *CPU):
        assert 2 * idle_tokens_after_bench() == idle_tokens_after_bench() == 512


def test_warming_up_runs_but_does_not_count_and_ceilings_can_be_left_out(ntx, tiny_model):
    with ntx.up(tiny_model, *CPU, "--ram", 0):
        options = "bench", "-p", 64, "-n", 0, "-r", 1
        text = ntx.ok(*options, "--warmup", 2, "--no-ceilings").stdout
        assert ntx.json("status", "--interval", 0.01)["gpuworker"]["kv_idle_tokens"] == 4 * 64
        assert "ceiling" in ntx.ok(*options).stdout
    assert "(-r 1, 64 tokens)" in text
    assert "ceiling" not in text


@pytest.mark.parametrize("switch", [("--routing", "uniform"), ("--fixed-experts",)])
def test_the_switches_for_experts_need_bench_a_mixture_and_private_daemons(ntx, tiny_model, switch):
    for command in ("run", "serve", "up", "perplexity"):
        assert_refused(ntx.run(command, "-m", tiny_model, *switch), "does not apply", status=2)
    assert_refused(ntx.run("bench", "-m", tiny_model, *switch, *CPU), switch[0], "dense", status=2)
    with ntx.up(tiny_model, *CPU):
        assert_refused(ntx.run("bench", *switch), switch[0], "attaches", status=2)
        assert ntx.json("bench", "-p", 0, "-n", 1, "-r", 1)["experts"] is None


@pytest.mark.alone
def test_bench_rates_agree_with_the_plan(ntx, tmp_path):
    # Its heads are so small that the contexts displace no weights to speak of.
    shape = TinyModel(n_layers=24, n_kv_heads=1, head_size=8, type="F32")
    with ntx.up(shape.write(tmp_path / "m.gguf"), "--vram", "24M", "--ram", 0, "-c", 512, *CPU):
        streamed = ntx.json("plan")["weight_bytes"]["storage"]
        result = ntx.json("bench", "-p", 8, "-n", 20, "-d", 70, "-r", 1, "--parallel", 4)
    pass_s = result["pass_ms"] / 1000
    # Four tokens a pass, but on a busy machine a sequence can come too late for one.
    assert 2 < round(result["decode_tok_s"] * pass_s, 6) <= 4
    # Less than a pass, of 20, is read ahead at either end.
    assert result["h2d_gb_s"] * 1e9 * pass_s == pytest.approx(streamed, rel=0.1)
    assert result["storage_gb_s"] * 1e9 * pass_s == pytest.approx(streamed, rel=0.1)
    assert result["h2d_ceiling_gb_s"] > 0
    assert result["storage_ceiling_gb_s"] > 0


def test_bench_finds_the_context_it_needs(ntx, endless_model):
    command = ("bench", "-m", endless_model, "-d", 4090, "-p", 0, "-n", 16, "-r", 1, *CPU)
    assert ntx.json(*command)["decode_tok_s"] > 0
    assert_refused(ntx.run(*command, "-c", 4100), 4106, 4100, status=1)
    many = "-p", 0, "-d", 100, "-n", 2, "-r", 1, "--parallel", 40
    assert ntx.json("bench", "-m", endless_model, *many, *CPU)["decode_tok_s"] > 0


@pytest.mark.parametrize("chunk", [16, 2500])
def test_perplexity_scores_the_second_half_of_each_chunk(ntx, tmp_path, chunk):
    """The model expects "#$%" for ever, so the text's surprises can be counted."""
    write_scripted(tmp_path / "m.gguf", byte_tokens("#$%"))
    text = "".join("&" if n % 7 == 0 else "#$%"[n % 3] for n in range(3 * chunk + 5))
    result = ntx.json("perplexity", "-m", tmp_path / "m.gguf", "-c", chunk, input=text)

    tokens = "^ " + text  # BOS and the leading space
    scored = [n for n in range(3 * chunk) if n % chunk > chunk // 2]
    n_expected = sum(tokens[n] == {"#": "$", "$": "%"}.get(tokens[n - 1], "#") for n in scored)
    log_sum = math.log(math.exp(SCRIPTED_LOGIT) + N_VOCAB - 1)
    mean_loss = log_sum - SCRIPTED_LOGIT * n_expected / len(scored)
    assert (result["chunks"], result["scored_tokens"]) == (3, len(scored))
    # Half precision on a GPU; one token more or less would move the smaller case by 5%.
    assert math.log(result["perplexity"]) == pytest.approx(mean_loss, rel=1e-3)


def test_perplexity_equals_llama_cpps(ntx, llama_cpp, tmp_path):
    model = TinyModel(type="F32").write(tmp_path / "m.gguf")
    text = tmp_path / "text.txt"
    text.write_text((SOURCE / "LICENSE").read_text().replace("\n", "</s>\\n\n"))
    options = ["-m", model, "-f", text, "-c", "64", "--chunks", "12"]
    value, error = re.search(
        PERPLEXITY, run_llama_perplexity(llama_cpp, *options, "-t", "1")
    ).groups()
    ours = ntx.json("perplexity", *options, *CPU)
    # Only rounding differs with F32 weights. Any change of method moves it by a percent or more.
    assert ours["perplexity"] == pytest.approx(float(value), rel=1e-3)
    assert ours["standard_error"] == pytest.approx(float(error), rel=1e-3)


def test_perplexity_needs_two_chunks(ntx, tiny_model):
    result = ntx.run("perplexity", "-m", tiny_model, *CPU, input="#" * 1000)
    assert_refused(result, 1002, 1024, status=1)
