"""What is seen of speculation: the closing line, `ntx bench`, the scorer, a draft unloaded."""

import re

import pytest

from tests.cli.models import write_scripted
from tests.generate.scenes import CPU
from tests.serve.server import Server
from tests.spec.models import streaming
from tests.spec.score import count_passes
from tests.support.driver import Worker, serving

ENDLESS = ("-p", "hello", "-t", 0, "--ignore-eos")


def test_lookup_is_the_default_only_for_streamed_weights(ntx, target):
    def closing_line(*options):
        return ntx.ok("-m", target, *ENDLESS, "-n", 200, "--draft-nodes", 8, *options).stderr

    streamed = streaming(ntx, target, "-c", 256, *CPU)
    assert float(re.search(r"tok/s, (\S+) tokens a pass\n", closing_line(*streamed))[1]) > 1.2
    assert "a pass" not in closing_line(*streamed, "--no-spec")
    assert "a pass" not in closing_line(*CPU)


def test_lookup_starts_when_weights_leave_vram(ntx, target):
    options = ("-c", 256, *CPU)
    budget = streaming(ntx, target, *options)[len(options) :][:2]
    with ntx.up(target, *options, "--vram", "1G"), Server(ntx, "--draft-nodes", 8) as server:
        request = {"prompt": "hello", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
        text = server.text(**request)
        assert server.metrics()["decode_passes_total"] == 199
        ntx.ok("replan", *budget)
        assert server.text(**request) == text
        assert server.metrics()["decode_passes_total"] < 199 + 170


@pytest.mark.parametrize("depth", [1, 3, 20])
def test_a_right_chain_yields_its_depth_and_one_more(ntx, tmp_path, depth):
    write_scripted(model := tmp_path / "m.gguf", [" tick", " tock", " tuck"])
    shape = ("--draft-k", depth, "--draft-nodes", depth + 1)
    options = ("--draft-model", model, *ENDLESS, "-n", 1 + 4 * (depth + 1), *shape, *CPU)
    assert ntx.json("-m", model, *options)["stats"]["decode_passes"] == 4


@pytest.mark.alone
def test_a_useless_draft_is_unloaded(ntx, target, useless_draft):
    with ntx.up(target, "--draft-model", useless_draft, *CPU), Worker(ntx) as worker:
        result = ntx.ok(*ENDLESS, "-n", 300, "-v")
        stats = worker.stats()

    assert "the draft does not pay" in result.stderr
    assert 0 < stats["draft_passes"] < 0.5 * stats["passes"]


def test_bench_guesses_only_if_asked(ntx, target):
    options = ("bench", "-p", 0, "-n", 100, "-r", 1, "-t", 0, "-s", 0)
    with ntx.up(target, *streaming(ntx, target, "-c", 256, *CPU)):
        plain = ntx.json(*options)
        guessed = ntx.json(*options, "--lookup", "--draft-nodes", 8)
        assert ntx.json(*options, "--draft-nodes", 8)["nodes_per_pass"] > 1
    assert plain["tokens_per_pass"] == plain["nodes_per_pass"] == 1
    assert 0 < plain["round_trip_ms"] < plain["pass_ms"]
    assert guessed["nodes_per_pass"] > guessed["tokens_per_pass"] > 1
    assert guessed["decode_tok_s"] * guessed["pass_ms"] == pytest.approx(
        1000 * guessed["tokens_per_pass"]
    )


def test_bench_times_whole_cycles_of_the_given_shape(ntx, target, useless_draft):
    options = ("bench", "-p", 0, "-n", 3, "-r", 2, "--draft-nodes", 256, "--draft-k", 16)
    with ntx.up(target, "--draft-model", useless_draft, *CPU):
        result = ntx.json(*options)
        assert "from 256.0 nodes, after 16.0 draft steps" in ntx.ok(*options, "-r", 1).stdout
    assert (result["nodes_per_pass"], result["draft_steps_per_pass"]) == (256, 16)
    assert result["draft_nodes_per_pass"] >= 1 + 15 * 16


@pytest.mark.parametrize("lookup", [False, True])
def test_the_scorer_counts_the_passes_of_a_real_run(ntx, target, draft, lookup):
    options = ("-p", "hello", "-n", 80, "-t", 0.7, "--seed", 3, *["--lookup"] * lookup)
    with ntx.up(target, *CPU, *("--draft-model", draft) * (not lookup)):
        run = ntx.json(*options, "--draft-nodes", 24, "--draft-k", 6)
        answer = run | {"temperature": 0.7}
        n_passes = count_passes(ntx, answer, lookup=lookup, nodes=24, depth=6)
    assert n_passes == run["stats"]["decode_passes"] < 79


def test_the_scorers_chain_needs_a_pass_for_each_wrong_guess(ntx, target, draft):
    with ntx.up(target, *CPU, "--draft-model", draft):
        run = ntx.json("-p", "hello", "-n", 80, "-t", 0, "--no-spec")
        n_passes = count_passes(ntx, run | {"temperature": 0})
    with serving(ntx, draft, *CPU) as worker:
        logits = worker.sequence().feed(run["prompt_ids"] + run["output_ids"][:-2], n_rows=78)
    assert n_passes == 1 + sum(logits.argmax(1) != run["output_ids"][1:-1])
