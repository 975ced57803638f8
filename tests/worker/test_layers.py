"""Judging the layers: skipping the dull ones, and drafting with the best."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy.reference import Forward
from tests.support.budgets import MIB, least_vram
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import assert_refused
from tests.support.tiny import Tensor, TinyModel

PLAIN = TinyModel(n_layers=8, ffn=1024)
DULL = [0, 2, 3, 5, 7]  # these add little to the residual stream
SKIPPED = [2, 3, 5]  # those in the middle
THRESHOLD = 0.98
TOKENS = np.random.default_rng(6).integers(PLAIN.n_vocab, size=48)


def with_dull_layers():
    names = [f"blk.{n}.{role}.weight" for n in DULL for role in ("attn_output", "ffn_down")]
    tensors = PLAIN.all_tensors()
    quiet = {name: Tensor.encode(tensors[name].values() / 100, "Q8_0") for name in names}
    return replace(PLAIN, tensors=quiet)


MODEL = with_dull_layers()


def only(layers):
    """A model that has just these of MODEL's layers."""
    tensors = {}
    for name, tensor in MODEL.all_tensors().items():
        if (layer := re.match(r"blk\.(\d+)", name)) and int(layer[1]) in layers:
            tensors[name.replace(layer[0], f"blk.{layers.index(int(layer[1]))}")] = tensor
    return replace(PLAIN, n_layers=len(layers), tensors=tensors)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("layers") / "model.gguf")


def generate(sequence):
    logits = np.concatenate([sequence.feed(TOKENS[:40], n_rows=2), sequence.decode(TOKENS[40:])])
    sequence.close()
    return logits


def logits_of(ntx, layers, tmp_path, backend):
    with serving(ntx, only(layers).write(tmp_path / "only.gguf"), "--backend", backend) as worker:
        return generate(worker.sequence())


def test_similarities_are_those_of_numpy(ntx, model):
    said = ntx.ok("-m", model, "-p", "a", "-n", 1, "--skip-threshold", 1, "-v").stderr
    assert "no layer is skipped" in said
    forward, expected = Forward(MODEL), []
    x = forward.tensors["token_embd"].values()[np.random.default_rng(7).integers(512, size=160)]
    for layer in range(MODEL.n_layers):
        y = x + forward.attention(f"blk.{layer}", x, window=0)
        y += forward.feed_forward(f"blk.{layer}", y)
        expected.append(np.mean((x * y).sum(1) / np.sqrt((x * x).sum(1) * (y * y).sum(1))))
        x = y
    # The two samples differ, and a mean over 160 random tokens is good to about 0.01.
    measured = [float(value) for value in re.findall(r"has a similarity of ([\d.-]+)", said)]
    np.testing.assert_allclose(measured, expected, atol=0.04)


def test_a_real_vocabulary_holds_the_whole_sample(ntx, real_model):
    said = ntx.ok("-m", real_model, "-p", "a", "-n", 1, "--self-spec", "-v").stderr
    assert re.search(r"holds (\d+) of the sample's \1 words", said)


def test_it_says_what_it_skips(ntx, model):
    said = ntx.ok("-m", model, "-p", "a", "-n", 1, "--skip-threshold", THRESHOLD).stderr
    assert re.search(r"skipping 3 of 8 layers, so the output differs.*: 2-3, 5\n", said)


def test_a_command_cannot_change_what_the_worker_skips(ntx, model):
    """Its KV cache would then hold prefixes of two different models."""
    with ntx.up(model):
        assert_refused(ntx.run("-p", "a", "--skip-threshold", THRESHOLD), "--skip-threshold", "up")


@pytest.mark.parametrize("value", ["0", "1.5", "nan"])
def test_a_threshold_that_makes_no_sense(ntx, model, value):
    assert_refused(ntx.run("-m", model, "-p", "a", "--skip-threshold", value), "--skip-threshold")


@pytest.mark.parametrize("ram", ["1G", 0])
def test_skipped_layers_do_nothing_and_move_no_bytes(ntx, model, tmp_path, backend, ram):
    kept = [layer for layer in range(MODEL.n_layers) if layer not in SKIPPED]
    expected = logits_of(ntx, kept, tmp_path, backend)
    options = "--backend", backend, "-c", 64, "--cpu-share", 0, "--ram", ram
    options += "--vram", least_vram(ntx, model, *options) + MIB
    whole = ntx.json("plan", "-m", model, *options)["weight_bytes"]
    layer_bytes = sum(t.data.nbytes for n, t in PLAIN.all_tensors().items() if "blk.0." in n)

    with serving(ntx, model, *options, "--skip-threshold", THRESHOLD) as worker:
        plan, before = worker.placement(), worker.stats()
        assert plan["skipped_layers"] == SKIPPED
        assert_same_bits(generate(worker.sequence()), expected)
        after = worker.stats()
        worker.unload()
        assert_same_bits(generate(worker.sequence()), expected)

    # What VRAM held of them has gone to the others, so all of the saving is on the link.
    held = plan["weight_bytes"]
    assert held["vram"] > whole["vram"] - layer_bytes / 4
    streamed_bytes = whole["ram"] + whole["storage"] - 2.75 * layer_bytes
    assert held["ram"] + held["storage"] < streamed_bytes
    n_passes = after["passes"] - before["passes"]
    assert 0 < after["h2d_bytes"] - before["h2d_bytes"] < (n_passes + 0.5) * streamed_bytes


def test_the_model_drafts_with_its_best_layers(ntx, model, tmp_path):
    best = [layer for layer in range(MODEL.n_layers) if layer not in DULL]
    expected = logits_of(ntx, best, tmp_path, "cpu")
    whole = logits_of(ntx, list(range(MODEL.n_layers)), tmp_path, "cpu")
    options = "--backend", "cpu", "-c", 64, "--self-spec"
    with serving(ntx, model, *options, "--vram", "1G") as worker:
        sequence = worker.sequence(draft=True)
        rows = [sequence.feed(TOKENS[:40], n_rows=2)]
        assert_same_bits(rows[0], whole[:2])

        # Layers leave VRAM under the open sequence, which goes on without them.
        vram = worker.placement()["vram_total_bytes"]
        while worker.replan(vram=vram)["n_draft_layers"] > len(best):
            vram -= MIB // 4
        before = worker.stats()["h2d_bytes"]
        assert np.isfinite(sequence.decode(TOKENS[40:])).all()
        assert worker.stats()["h2d_bytes"] == before
        sequence.close()
        assert_same_bits(generate(worker.sequence(draft=True)), expected)
        assert_same_bits(generate(worker.sequence()), whole)

        worker.replan(vram=1 << 30)
        assert_same_bits(generate(worker.sequence(draft=True)), whole)
