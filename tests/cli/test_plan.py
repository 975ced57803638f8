"""What `ntx plan` says of large models, and of those that read from storage."""

import contextlib
import errno
import re

import numpy as np
import pytest

from tests.cli.published import DEEPSEEK_V3, GEMMA_4_31B, KIMI_K2
from tests.support.budgets import least_vram
from tests.support.driver import ROOT, WorkerError, serving
from tests.support.tiny import TinyModel
from tests.support.tiny_gemma import TinyGemma

GIB = 1 << 30
CARD = ("--backend", "cuda", "--vram", "16G")


@pytest.fixture(autouse=True)
def typical_card(ntx):
    """Its rates are the same in every plan, which those of a real one are not."""
    ntx.env["CUDA_VISIBLE_DEVICES"] = ""


@contextlib.contextmanager
def written(model, folder):
    """The file is removed at once, so that nothing copies its hole."""
    path = model.write(folder / "model.gguf")
    try:
        yield path
    finally:
        path.unlink()


def test_gemma_4_31b_holds_32k_tokens_in_under_4_gib(ntx, tmp_path):
    with written(GEMMA_4_31B, tmp_path) as path:
        plan = ntx.json("plan", "-m", path, *CARD, "-c", 32768)
    whole_bytes, window_bytes = 10 * 32768 * 4 * 512 * 2 * 2, 50 * 1024 * 16 * 256 * 2 * 2
    assert whole_bytes + window_bytes < plan["context_kv_bytes"] < 4 * GIB


def test_the_least_budget_has_room_in_a_window_for_all_but_the_largest_trees(ntx, tmp_path):
    shape = {"hidden": 32, "ffn": 32, "n_heads": 8, "n_kv_heads": 8, "head_size": 256}
    model = TinyGemma(**shape, type="F16", window=64).write(tmp_path / "model.gguf")  # 1 MiB a page
    options = "--backend", "cpu", "--cpu-share", 0, "-c", 2176
    tokens = np.random.default_rng(1).integers(512, size=1024)
    with serving(ntx, model, *options, "--vram", least_vram(ntx, model, *options)) as worker:
        sequence = worker.sequence()
        sequence.feed(tokens[:100], n_rows=1)
        sequence.feed(tokens, n_rows=1)  # which is two passes
        worker.step(sequence.id, commit=len(tokens) - 1)

        def fan(n_nodes):
            nodes = [(token, ROOT) for token in tokens[:n_nodes]]
            return worker.step(sequence.id, nodes, commit=ROOT, rows=[0])

        expected = fan(1)
        with pytest.raises(WorkerError) as refusal:
            fan(1024)
        assert refusal.value.code == errno.ENOMEM
        np.testing.assert_array_equal(fan(512), expected)


@pytest.mark.parametrize(("model", "n_active"), [(DEEPSEEK_V3, 37e9), (KIMI_K2, 32e9)])
def test_the_largest_mixtures_get_a_sensible_plan_on_a_small_card(ntx, tmp_path, model, n_active):
    with written(model, tmp_path) as path:
        plan = ntx.json("plan", "-m", path, *CARD, "--ram", "128G", "--cpu-share", 0)
    experts, storage = plan["experts"], plan["storage"]
    hits, token_bytes = experts["expected_hits"], experts["weight_bytes_per_token"]
    routed_bytes = experts["bytes"] * experts["per_token"] / experts["per_layer"]
    assert token_bytes == pytest.approx(n_active * 4.5 / 8, rel=0.05)

    # What every token reads is in VRAM, and experts fill the rest of both memories.
    dense_in_vram_bytes = plan["weight_bytes"]["vram"] - hits["vram"] * experts["bytes"]
    assert dense_in_vram_bytes == pytest.approx(token_bytes - routed_bytes, rel=0.001)
    assert 15.9 * GIB < plan["vram_total_bytes"] <= 16 * GIB
    assert 127 * GIB < hits["ram"] * experts["bytes"] < plan["ram_total_bytes"] <= 128 * GIB
    assert plan["ctx_size"] == model.ctx_size

    # The drive sets the pace, and a hole says nothing of its rate.
    assert (storage["measured"], storage["gb_s"]) == (False, 3.5)
    drives_tok_s = 3.5e9 / (hits["storage"] * routed_bytes)
    assert 0.7 * drives_tok_s < plan["expected_decode_tok_s"] < drives_tok_s
    assert 1.5 < storage["twice_as_fast"]["decode_tok_s"] / plan["expected_decode_tok_s"] < 2


@pytest.mark.parametrize("model", [DEEPSEEK_V3, GEMMA_4_31B])
def test_what_more_ram_would_gain_is_what_a_plan_with_it_says(ntx, tmp_path, model):
    with written(model, tmp_path) as path:
        options = "-m", path, "--backend", "cuda", "--vram", "8G", "--cpu-share", 0, "--ram"
        storage = ntx.json("plan", *options, "3G")["storage"]
        twice, enough = storage["twice_the_ram"], storage["enough_ram"]
        assert twice["ram_bytes"] == 6 * GIB
        for more in twice, enough:
            plan = ntx.json("plan", *options, more["ram_bytes"])
            assert plan["expected_decode_tok_s"] == pytest.approx(more["decode_tok_s"], rel=0.02)
        assert plan["storage"] is None
        assert ntx.json("plan", *options, enough["ram_bytes"] - GIB)["storage"]
        said = ntx.ok("plan", *options, "3G").stdout
    assert re.search(r"\ndrive +not timed.*\nmore RAM +6.0 GiB would give .* spare the drive", said)


def test_a_file_with_weights_times_the_drive(ntx, tmp_path):
    model = TinyModel(n_layers=8, type="F32").write(tmp_path / "model.gguf")
    options = "-m", model, "--backend", "cpu", "-c", 64
    storage = ntx.json("plan", *options, "--ram", 0)["storage"]
    assert storage["measured"]
    assert storage["twice_the_ram"] is None
    assert (
        ntx.json("plan", *options, "--ram", storage["enough_ram"]["ram_bytes"])["storage"] is None
    )
    assert "more RAM" not in ntx.ok("plan", *options).stdout
