"""What `ntx plan`, `bench`, `top` and `serve` say of a mixture's experts."""

import contextlib
import re

import pytest

from tests.serve.server import Server
from tests.support.budgets import least_vram
from tests.support.programs import assert_refused, wait_until
from tests.support.tiny import TinyModel

CPU = ("--backend", "cpu", "-c", 512, "--threads", 1)
N_LAYERS, N_EXPERTS, N_CHOICES, HIDDEN, FFN = 4, 40, 2, 128, 128
EXPERT_BYTES = 3 * HIDDEN * FFN * 4
ALL_EXPERT_BYTES = N_LAYERS * N_EXPERTS * EXPERT_BYTES
TOKEN_BYTES = N_LAYERS * N_CHOICES * EXPERT_BYTES
TIERS = ("vram", "ram", "storage")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model = TinyModel(
        architecture="qwen3moe",
        type="F32",
        n_layers=N_LAYERS,
        n_experts=N_EXPERTS,
        n_choices=N_CHOICES,
        hidden=HIDDEN,
        ffn=FFN,
    )
    return model.write(tmp_path_factory.mktemp("mixture") / "mixture.gguf")


@pytest.fixture
def tight(ntx, mixture):
    """Options with which VRAM holds about a quarter of the experts."""
    return *CPU, "--vram", least_vram(ntx, mixture, *CPU) + ALL_EXPERT_BYTES // 4


def decoding(ntx, *options):
    return ntx.json("bench", "-p", 0, "-n", 300, "-r", 1, *options)["experts"]["decode"]


def test_the_plan_projects_what_uniform_routing_then_finds(ntx, mixture, tight):
    options = "-m", mixture, *tight, "--ram", ALL_EXPERT_BYTES // 3, "--cpu-share", 0
    plan = ntx.json("plan", *options)["experts"]
    assert (plan["per_layer"], plan["per_token"]) == (N_EXPERTS, N_CHOICES)
    assert plan["bytes"] == ALL_EXPERT_BYTES
    assert re.search(
        r"experts +2 of 40 .*\n +projected .*% in VRAM", ntx.ok("plan", *options).stdout
    )

    found = decoding(ntx, *options, "--routing", "uniform")
    hits = found["hits"]
    for tier in TIERS:  # of 2,400 choices, so the standard error is at most 0.01
        assert 0.1 < hits[tier] == pytest.approx(plan["expected_hits"][tier], abs=0.06)
    assert found["missed_bytes_per_token"] == pytest.approx((1 - hits["vram"]) * TOKEN_BYTES)
    assert found["missed_storage_bytes_per_token"] == pytest.approx(hits["storage"] * TOKEN_BYTES)
    # Reads are widened to whole blocks.
    assert found["h2d_bytes_per_token"] == pytest.approx(found["missed_bytes_per_token"], rel=0.1)
    assert found["storage_bytes_per_token"] == pytest.approx(hits["storage"] * TOKEN_BYTES, rel=0.1)


def test_uniform_routing_does_not_repeat_itself_from_one_repetition_to_the_next(
    ntx, mixture, tight
):
    expected = ntx.json("plan", "-m", mixture, *tight)["experts"]["expected_hits"]["vram"]
    found = decoding(ntx, "-m", mixture, *tight, "--routing", "uniform", "-n", 2, "-r", 100)
    assert found["hits"]["vram"] == pytest.approx(expected, abs=0.06)


def test_the_cache_follows_skewed_routing_and_fixed_experts_do_not(ntx, mixture, tight):
    options = "-m", mixture, *tight, "--routing", "skewed"
    cached, fixed = decoding(ntx, *options), decoding(ntx, *options, "--fixed-experts")
    assert fixed["missed_bytes_per_token"] > 2 * cached["missed_bytes_per_token"]


def test_bench_counts_each_part_apart(ntx, mixture, tight):
    command = "bench", "-m", mixture, *tight, "-p", 256, "-n", 16, "-r", 1, "--routing", "uniform"
    experts = ntx.json(*command)["experts"]
    assert (experts["routing"], experts["fixed"]) == ("uniform", False)
    # A pass fetches an expert once for all of its tokens.
    assert 0 < experts["prefill"]["missed_bytes_per_token"] <= ALL_EXPERT_BYTES / 256
    missed_bytes = (1 - experts["decode"]["hits"]["vram"]) * TOKEN_BYTES
    assert experts["decode"]["missed_bytes_per_token"] == pytest.approx(missed_bytes)
    part = r" .*\n +hits: .*% in VRAM.*\n +a token: .*\n"
    assert re.match(f"prefill{part}decode{part}routing +uniform", ntx.ok(*command).stdout)


def test_bench_sets_each_parts_reads_beside_the_ceiling(ntx, mixture, tight):
    said = ntx.ok(
        "bench", "-m", mixture, *tight, "--ram", ALL_EXPERT_BYTES // 4, "-p", 64, "-n", 4, "-r", 1
    ).stdout
    lines = re.findall(r"storage +([\d.]+) GB/s (.*), (\d+)% of the ([\d.]+) GB/s ceiling", said)
    assert [when for _, when, _, _ in lines] == ["in prefill", "while decoding"]
    for gb_s, _, percent, ceiling in lines:
        assert float(gb_s) == pytest.approx(
            int(percent) / 100 * float(ceiling),
            abs=0.01 + float(ceiling) / 100 + int(percent) / 1e4,
        )


def test_bench_times_small_reads_where_n_gram_rows_share_the_drive(ntx, tmp_path):
    options = "bench", "-p", 0, "-n", 2, "-r", 1, "--backend", "cpu", "-c", 256, "--ram"
    model = TinyModel(architecture="qwen4exp", n_experts=16).write(tmp_path / "ngrams.gguf")
    assert ntx.json(*options, "32M", "-m", model)["storage_ceiling_blocks_s"] > 0
    assert ntx.json(*options, "2G", "-m", model)["storage_ceiling_blocks_s"] is None


def test_bench_tells_of_a_text_that_runs_in_circles(ntx, mixture):
    def repeats(*sampling):
        command = "bench", "-m", mixture, *CPU, "-p", 0, "-n", 100, "-r", 1, "-s", 1, *sampling
        return ntx.json(*command)["experts"]["repeated_tokens"]

    assert repeats("--temp", 1000, "--top-k", 0, "--top-p", 1) < 0.2 < repeats("--temp", 0)


def test_top_and_the_servers_metrics_count_each_choice(ntx, mixture, tight):
    with ntx.up(mixture, *tight), Server(ntx, "--no-spec") as server:
        assert ntx.json("status", "--interval", 0.01)["hits"] is None
        n_tokens = server.complete(max_tokens=5, ignore_eos=True)["usage"]["total_tokens"] - 1
        hits = ntx.json("status", "--interval", 0.01)["hits"]
        assert re.search(r"\nhits +[\d.]+% in VRAM", ntx.ok("top", "-d", 0.01).stdout)
        metrics = server.metrics()
    choices = [metrics[f'expert_choices_total{{tier="{tier}"}}'] for tier in TIERS]
    assert sum(choices) == n_tokens * N_LAYERS * N_CHOICES
    assert [hits[tier] for tier in TIERS] == pytest.approx([n / sum(choices) for n in choices])


def test_guesses_are_verified_without_changing_the_text(ntx, mixture, tight):
    command = "run", "-p", "ab" * 8, "-n", 80, "-t", 0, "--ignore-eos"
    with ntx.up(mixture, *tight):
        plain = ntx.json(*command, "--no-spec")
        adapting, fixed = ntx.json(*command), ntx.json(*command, "--draft-nodes", 8)
    assert plain["output_ids"] == adapting["output_ids"] == fixed["output_ids"]
    assert fixed["stats"]["decode_passes"] < plain["stats"]["decode_passes"]


@contextlib.contextmanager
def daemon(ntx, name, *arguments):
    with ntx.start(*arguments, program=f"ntx-{name}") as process:
        try:
            assert wait_until((ntx.run_dir / f"{name}.sock").exists)
            yield
        finally:
            process.terminate()


def test_only_those_who_measure_accept_a_worker_with_other_routing(ntx, mixture):
    with daemon(ntx, "ioserver", mixture), daemon(ntx, "gpuworker", *CPU, "--routing", "uniform"):
        for command in (["run", "-p", "a"], ["serve", "--port", 0], ["perplexity"]):
            assert_refused(ntx.run(*command), "--routing uniform", status=1)
        assert ntx.json("bench", "-p", 0, "-n", 2, "-r", 1)["experts"]["routing"] == "uniform"
        assert ntx.json("status", "--interval", 0.01)["gpuworker"]["passes"] > 0
        direct = "bench", "--worker", ntx.run_dir / "gpuworker.sock", "--routing", "skewed"
        assert_refused(ntx.run(*direct, program="ntx-frontend"), "not started with", status=2)
