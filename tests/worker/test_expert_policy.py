"""What the caches of experts keep, as the traffic of passes shows it."""

import contextlib
import os
import stat

import numpy as np
import pytest

from tests.support.budgets import squeeze
from tests.support.driver import serving
from tests.support.tiny import TinyModel

N_LAYERS, N_EXPERTS, N_CHOICES = 16, 16, 2
PLENTY = 2 << 30
PADDED = 10 / 9  # such small experts fill nine tenths of their slots


def tiny(**options):
    shape = {"n_layers": N_LAYERS, "n_experts": N_EXPERTS, "n_choices": N_CHOICES, "ffn": 256}
    return TinyModel(architecture="qwen3moe", type="Q4_K", **shape, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny().write(tmp_path_factory.mktemp("policy") / "tiny.gguf")


def serving_in(ntx, path, vram, ram):
    return serving(ntx, path, "--backend", "cpu", "-c", 256, "--vram", vram, "--ram", ram)


def budgets_for(worker, in_vram, in_ram):
    """With room for those parts of the experts."""
    size = worker.describe()["expert_bytes"]
    vram, ram = squeeze(worker, "vram"), squeeze(worker, "ram")
    return vram + int(in_vram * size), ram + int(in_ram * size)


@contextlib.contextmanager
def caching(ntx, path, in_vram, in_ram):
    """A worker with such budgets, and the size of all experts."""
    with serving_in(ntx, path, PLENTY, PLENTY) as worker:
        worker.replan(*budgets_for(worker, in_vram, in_ram))
        yield worker, worker.describe()["expert_bytes"]


@contextlib.contextmanager
def counting(worker):
    """Yields what will hold the growth of the worker's counters, and the hit rate of each tier."""
    before, counts = worker.stats(), {}
    yield counts
    after = worker.stats()
    choices = {tier: count - before["choices"][tier] for tier, count in after["choices"].items()}
    counts |= {tier: count / sum(choices.values()) for tier, count in choices.items()}
    counts |= {name: after[name] - before[name] for name in ("h2d_bytes", "read_bytes")}


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(512, size=count)


def test_a_prompt_does_not_push_out_what_it_is_about_to_need(ntx, model):
    with caching(ntx, model, 0.6, 2) as (worker, size):
        missing_bytes = worker.placement()["expected_hits"]["ram"] * size * PADDED
        for seed in range(3):
            with counting(worker) as counts:
                sequence = worker.sequence()
                sequence.feed(random_tokens(seed, 100), 1)
            sequence.close()
            # The layers on their way displace a few more. Recency alone would move them all.
            assert counts["h2d_bytes"] < 1.5 * missing_bytes
            assert counts["read_bytes"] == 0


def test_what_was_just_used_is_at_hand(ntx, model):
    with caching(ntx, model, 0.3, 2) as (worker, _):
        with counting(worker) as first:
            worker.sequence().feed([300])
        with counting(worker) as second:
            worker.sequence().feed([300])
    assert first["vram"] < 0.5
    assert second["vram"] == 1


def test_two_tiers_that_hold_all_between_them_spare_the_storage(ntx, model):
    with caching(ntx, model, 0.6, 0.7) as (worker, _), counting(worker) as counts:
        worker.sequence().decode(random_tokens(0, 40))
    assert counts["storage"] == 0


def test_short_memory_holds_no_expert_twice(ntx, model):
    with caching(ntx, model, 0.35, 0.35) as (worker, _), counting(worker) as counts:
        worker.sequence().decode(random_tokens(0, 60))
        expected = worker.placement()["expected_hits"]["storage"]
    second_copies = N_CHOICES / (N_LAYERS * N_EXPERTS)
    assert 0 < counts["storage"] <= expected - second_copies < 1 - 0.7 / PADDED


def test_layers_of_other_types_give_up_what_they_do_not_use(ntx, tmp_path):
    """Odd layers have larger experts, and a router that always chooses the same two."""
    odd = range(1, N_LAYERS, 2)
    path = tiny(
        types={f"blk.{layer}.ffn_down_exps": "Q6_K" for layer in odd},
        tensors={f"blk.{layer}.ffn_gate_inp.weight": np.zeros((N_EXPERTS, 256)) for layer in odd},
    ).write(tmp_path / "tiny.gguf")
    with caching(ntx, path, 0.65, 2) as (worker, _):
        rates = []
        for seed in range(5):
            with counting(worker) as counts:
                sequence = worker.sequence()
                sequence.feed(random_tokens(seed, 200), 1)
            sequence.close()
            rates.append(counts["vram"])
    assert rates[2] < 0.95  # the sizes are looked at every 512 tokens
    assert rates[4] > 0.98


def test_a_prompt_that_uses_few_experts_fetches_no_others(ntx, tmp_path):
    """Every router chooses the same two, which the cache is too small to keep."""
    routers = {f"blk.{i}.ffn_gate_inp.weight": np.zeros((N_EXPERTS, 256)) for i in range(N_LAYERS)}
    path = tiny(tensors=routers).write(tmp_path / "tiny.gguf")
    with caching(ntx, path, 0.04, 2) as (worker, size), counting(worker) as counts:
        worker.sequence().feed(random_tokens(0, 100), 1)
    assert 0 < counts["h2d_bytes"] <= size * PADDED * N_CHOICES / N_EXPERTS


@pytest.fixture
def start(ntx, model):
    """Starts a worker that holds half of the experts, and gives one token's hit rates."""
    with serving_in(ntx, model, PLENTY, PLENTY) as worker:
        budgets = budgets_for(worker, 0.3, 0.2)

    def run(path=model):
        with serving_in(ntx, path, *budgets) as worker, counting(worker) as counts:
            worker.sequence().feed([300])
        return counts

    return run


def records(ntx):
    return sorted(ntx.home.glob(".local/state/ntx/experts/*"))


def test_a_start_has_at_hand_what_the_last_one_used(ntx, start, model, tmp_path):
    assert records(ntx) == []  # no token has run
    assert start()["storage"] > 0
    assert start()["vram"] == 1
    (record,) = records(ntx)
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert stat.S_IMODE(record.parent.stat().st_mode) == 0o700
    first_line, rest = record.read_bytes().split(b"\n", 1)
    counts = np.frombuffer(rest[:-8], "<u2").reshape(N_LAYERS, N_EXPERTS) / 8
    assert first_line == b"ntx-use-counts 1"
    assert (np.sort(counts) == [0] * (N_EXPERTS - N_CHOICES) + [2] * N_CHOICES).all()

    other = tmp_path / "other.gguf"
    other.write_bytes(model.read_bytes())
    assert start(other)["storage"] > 0
    (others,) = set(records(ntx)) - {record}
    others.write_bytes(record.read_bytes())
    assert start(other)["storage"] > 0


def test_a_plan_expects_the_favourites_of_earlier_runs(ntx, tmp_path):
    """Every router chooses the same two."""
    routers = {f"blk.{i}.ffn_gate_inp.weight": np.zeros((N_EXPERTS, 256)) for i in range(N_LAYERS)}
    path = tiny(tensors=routers).write(tmp_path / "tiny.gguf")
    with serving_in(ntx, path, PLENTY, PLENTY) as worker:
        vram, ram = budgets_for(worker, 0.3, 0.2)
    options = "-m", path, "--backend", "cpu", "-c", 256, "--vram", vram, "--ram", ram
    before = ntx.json("plan", *options)
    ntx.ok("run", *options, "-p", "a", "-n", 16, "--ignore-eos")
    after = ntx.json("plan", *options)
    assert before["experts"]["expected_hits"]["storage"] > 0.4
    assert after["experts"]["expected_hits"]["vram"] == pytest.approx(1)
    assert after["weight_bytes"] == before["weight_bytes"]
    assert "projected from earlier runs" in ntx.ok("plan", *options).stdout


def test_use_counts_that_cannot_be_trusted_are_ignored_and_replaced(ntx, start):
    cold = start()
    (record,) = records(ntx)
    good = record.read_bytes()
    torn = good[:100] + bytes([good[100] ^ 1]) + good[101:]
    for bad in (good[:-1], torn, good.replace(b"counts 1", b"counts 2")):
        record.write_bytes(bad)
        assert start() == cold
        assert record.read_bytes() == good
    record.unlink()
    os.mkfifo(record)
    assert start() == cold
