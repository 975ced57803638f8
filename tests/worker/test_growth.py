"""Context costs VRAM only when it is used: weights make way for the KV cache, and come back."""

import json

import numpy as np
import pytest

from tests.serve.server import TEXT, Server
from tests.support.budgets import MIB, least_vram
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import wait_until
from tests.support.tiny import TinyModel

TINY = TinyModel(n_layers=16, n_kv_heads=4, ctx_size=1 << 17)  # 10 MiB, and 16 KiB a token
TOKENS = np.random.default_rng(8).integers(TINY.n_vocab, size=800)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TINY.write(tmp_path_factory.mktemp("growth") / "model.gguf")


def test_the_automatic_context_is_the_models_own_as_far_as_it_fits(ntx, model):
    def plan(vram, *options):
        return ntx.json("plan", "-m", model, "--backend", "cpu", "--vram", vram, *options)

    roomy, tight = plan("4G"), plan("512M")
    assert roomy["ctx_size"] == TINY.ctx_size
    assert roomy["vram_total_bytes"] < 32 * MIB
    assert 480 * MIB < tight["ctx_size"] * (16 << 10) < 512 * MIB
    assert plan("512M", "--kv-type", "q8_0")["ctx_size"] > 1.8 * tight["ctx_size"]
    assert plan("512M", "--kv-size", 5000)["ctx_size"] == 5000


def test_a_small_budget_gives_a_small_context_and_says_so(ntx, model):
    words = "plan", "-m", model, "--backend", "cpu", "--json", "--vram"
    result = ntx.ok(*words, least_vram(ntx, model, "--backend", "cpu"))
    assert 512 <= (ctx_size := json.loads(result.stdout)["ctx_size"]) <= 576
    assert f"a context of only {ctx_size} tokens" in result.stderr
    assert "only" not in ntx.ok(*words, "128M").stderr


@pytest.mark.parametrize(("ram", "tier"), [("1G", "RAM"), (0, "storage")])
def test_it_says_once_that_the_context_displaces_weights(ntx, model, ram, tier):
    words = "-m", model, "--backend", "cpu", "-c", 400, "--ram", ram
    vram = ntx.json("plan", *words, "--vram", "1G")["vram_total_bytes"]
    for n_letters, n_notes in (3, 0), (300, 1):
        said = ntx.ok(*words, "--vram", vram, "-p", "x" * n_letters, "-n", 2).stderr
        assert said.count(f"pushing weights out to {tier}") == n_notes


@pytest.mark.parametrize("ram", [1 << 30, 4 * MIB])
def test_weights_leave_as_the_cache_grows_and_come_back(ntx, model, backend, ram):
    parts = np.split(TOKENS, 8)
    options = "--backend", backend, "-c", 832, "--cpu-share", 0, "--ram", ram
    options += "--cache-ram", "64M"
    with serving(ntx, model, *options, "--vram", "4G") as worker:
        sequence = worker.sequence()
        expected = [sequence.feed(part, n_rows=1) for part in parts]

    vram = least_vram(ntx, model, *options)
    with serving(ntx, model, *options, "--vram", vram) as worker:
        at_rest, sequence = worker.placement(), worker.sequence()
        for part, logits in zip(parts, expected, strict=True):
            assert_same_bits(sequence.feed(part, n_rows=1), logits)
            now = worker.placement()
            assert worker.stats()["kv_bytes"] <= now["kv_bytes"]
            assert now["vram_total_bytes"] <= vram
            assert now["ram_total_bytes"] <= ram
        assert now["weight_bytes"]["vram"] < at_rest["weight_bytes"]["vram"] / 2

        sequence.close()
        assert wait_until(lambda: worker.placement()["weight_bytes"] == at_rest["weight_bytes"])
        assert_same_bits(worker.sequence().feed(parts[0], n_rows=1), expected[0])
        if ram > TINY.n_layers * MIB:  # RAM had copies, so nothing was read after loading
            assert worker.stats()["read_bytes"] < 1.2 * model.stat().st_size


def test_the_context_follows_a_replan(ntx, model):
    def served():
        return server.get("/v1/models").json["data"][0]["max_model_len"]

    least = least_vram(ntx, model, "--backend", "cpu")
    planned = {
        vram: ntx.json("plan", "-m", model, "--backend", "cpu", "--vram", vram)["ctx_size"]
        for vram in (least, least + 16 * MIB)
    }
    with ntx.up(model, "--backend", "cpu", "--vram", least), Server(ntx) as server:
        body = {"prompt": TOKENS.tolist(), "max_tokens": 2}
        for vram, status in (least, 400), (least + 16 * MIB, 200), (least, 400):
            assert ntx.json("replan", "--vram", vram)["ctx_size"] == planned[vram]
            assert wait_until(lambda vram=vram: served() == planned[vram])
            assert server.post(TEXT, body).status == status


def test_no_order_of_moves_changes_a_logit_or_passes_a_budget(ntx, tmp_path):
    """The caches grow, the draft comes and goes, and the budgets change, all at random."""
    rng = np.random.default_rng(1)
    shape = TinyModel(n_layers=12, ffn=768)
    target, draft = shape.write(tmp_path / "t.gguf"), TinyModel().write(tmp_path / "d.gguf")
    options = "--backend", "cpu", "-c", 800, "--draft-model", draft, "--cache-ram", "16M"
    parts, least = np.split(TOKENS, 50), least_vram(ntx, target, *options)
    with serving(ntx, target, *options, "--vram", "1G") as worker:
        sequences = worker.sequence(), worker.sequence(draft=True)
        expected = [[sequence.feed(part, n_rows=1) for part in parts] for sequence in sequences]

    vram, ram, fed, seen = least, MIB, {}, set()
    with serving(ntx, target, *options, "--vram", vram, "--ram", ram) as worker:
        for _ in range(18):
            role, action = rng.integers(2), rng.integers(5)
            sequence, n_fed = fed.pop(role, None) or (worker.sequence(draft=role), 0)
            end = min(n_fed + rng.integers(20), len(parts))
            for i in range(n_fed, end):
                assert_same_bits(sequence.feed(parts[i], n_rows=1), expected[role][i])
            if action == 0 or (role == 1 and action < 3) or end == len(parts):
                sequence.close()
            else:
                fed[role] = sequence, end
            if action == 4:
                vram, ram = least + int(rng.integers(2 * MIB)), int(rng.integers(MIB // 4, 9 * MIB))
                worker.replan(vram, ram)
            now = worker.placement()
            assert worker.stats()["kv_bytes"] <= now["kv_bytes"]
            assert now["vram_total_bytes"] <= vram
            assert now["ram_total_bytes"] <= ram
            seen.add(tuple(now["weight_bytes"].values()))
    assert len(seen) >= 6


def test_prefixes_that_have_spilled_give_way_to_weights_in_ram(ntx, model):
    def host_bytes():
        return worker.placement()["ram_total_bytes"] + worker.stats()["cache_ram_bytes"]

    options, ram = ("--backend", "cpu", "-c", 64, "--kv-size", 2048), 12 * MIB
    with serving(ntx, model, *options, "--vram", "24M", "--ram", ram) as worker:
        parts = np.split(TOKENS[:768], 12)
        idle = [worker.sequence() for _ in range(4)]
        for sequence, part in zip(idle, parts, strict=False):
            sequence.feed(part, n_rows=0)
            sequence.close()
        worker.replan(vram=worker.placement()["vram_total_bytes"])
        assert worker.stats()["cache_ram_bytes"] >= 4 * MIB

        for part in parts[: worker.placement()["kv_tokens"] // 64]:
            worker.sequence().feed(part, n_rows=0)
            assert host_bytes() <= ram
        assert worker.placement()["weight_bytes"]["ram"] > 8 * MIB
        worker.replan(ram=ram // 2)
        assert host_bytes() <= ram // 2


def test_idle_checkpoints_leave_vram_before_weights_do(ntx, tmp_path):
    shape = TinyModel(architecture="qwen35", hidden=64, ffn=32, n_kv_heads=4, head_size=256)
    hybrid = shape.write(tmp_path / "hybrid.gguf")  # 4 KiB a token
    options = "--backend", "cpu", "-c", 2560, "--cache-ram", "64M", "--cpu-share", 0
    vram = ntx.json("plan", "-m", hybrid, *options, "--vram", "1G")["vram_total_bytes"] + 14 * MIB
    with serving(ntx, hybrid, *options, "--vram", vram) as worker:
        for start in range(8):
            sequence = worker.sequence()
            sequence.feed(TOKENS[start:][:20], n_rows=0)
            sequence.close()
        before = worker.stats()
        assert before["checkpoint_bytes"] - before["cache_ram_bytes"] > 5 * MIB
        worker.sequence().feed(np.tile(TOKENS, 3), n_rows=0)
        assert worker.stats()["h2d_bytes"] == before["h2d_bytes"]
        assert worker.stats()["checkpoint_bytes"] == before["checkpoint_bytes"]
