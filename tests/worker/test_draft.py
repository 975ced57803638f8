"""A second model beside the target: its logits, its vocabulary, and its memory."""

import errno
from dataclasses import replace

import numpy as np
import pytest
from gguf import TokenType

from tests.support.budgets import MIB, least_vram
from tests.support.driver import WorkerError, assert_same_bits, chain, serving
from tests.support.programs import assert_refused
from tests.support.tiny import BOS, TinyModel

TARGET = TinyModel(n_layers=12, ffn=1024)
DRAFT = TinyModel(n_layers=3, ffn=1024, n_kv_heads=1, seed=2)
TOKENS = np.random.default_rng(4).integers(TARGET.n_vocab, size=80)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return TARGET.write(tmp_path_factory.mktemp("target") / "target.gguf", n_shards=2)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return DRAFT.write(tmp_path_factory.mktemp("draft") / "draft.gguf", n_shards=2)


def generate(sequence):
    logits = np.concatenate([sequence.feed(TOKENS[:60], n_rows=2), sequence.decode(TOKENS[60:])])
    sequence.close()
    return logits


def alone(ntx, model, backend):
    with serving(ntx, model, "--backend", backend) as worker:
        return generate(worker.sequence())


def streamed(ntx, target, draft, backend):
    """Options with which about half of the target is in RAM."""
    options = "--backend", backend, "--draft-model", draft, "-c", 128, "--cpu-share", 0
    room = (4 if backend == "cpu" else 40) * MIB  # a GPU gives each unit a page of 2 MiB
    return *options, "--vram", least_vram(ntx, target, *options) + room


@pytest.mark.parametrize("ram", ["1G", 0])
def test_each_model_gives_its_own_logits_when_they_take_turns(ntx, target, draft, backend, ram):
    expected = [alone(ntx, model, backend) for model in (target, draft)]
    with serving(ntx, target, *streamed(ntx, target, draft, backend), "--ram", ram) as worker:
        sequences = worker.sequence(), worker.sequence(draft=True)
        rows = [[sequence.feed(TOKENS[:60], n_rows=2)] for sequence in sequences]
        for token in TOKENS[60:]:
            for sequence, own in zip(sequences, rows, strict=True):
                own.append(sequence.feed([token]))
        assert worker.stats()["draft_passes"] == worker.stats()["passes"] == 21
        assert worker.describe()["staging_bytes"] > 0
    for own, wanted in zip(rows, expected, strict=True):
        assert_same_bits(np.concatenate(own), wanted)


def test_an_idle_draft_leaves_vram_and_comes_back(ntx, target, draft, backend):
    options = streamed(ntx, target, draft, backend)
    with serving(ntx, target, *options) as worker:
        beside = worker.placement()
        drafted, held = generate(worker.sequence(draft=True)), worker.sequence(draft=True)
        expected = generate(worker.sequence())
        assert worker.placement()["weight_bytes"] == beside["weight_bytes"]

        held.close()
        assert_same_bits(generate(worker.sequence()), expected)
        away = worker.placement()
        gained_bytes = away["weight_bytes"]["vram"] - beside["weight_bytes"]["vram"]
        assert gained_bytes > beside["draft_bytes"] / 2
        assert away["vram_total_bytes"] <= options[-1]

        assert_same_bits(generate(worker.sequence(draft=True)), drafted)
        assert worker.placement()["weight_bytes"] == beside["weight_bytes"]
        worker.unload()
        assert_same_bits(generate(worker.sequence(draft=True)), drafted)


def test_a_plan_counts_the_draft(ntx, target, draft):
    words = "plan", "-m", target, "--backend", "cpu", "--vram", "1G"
    plain, drafting = ntx.json(*words), ntx.json(*words, "--draft-model", draft)
    draft_bytes = sum(t.data.nbytes for n, t in DRAFT.all_tensors().items() if "embd" not in n)
    assert drafting["vram_total_bytes"] > plain["vram_total_bytes"] + draft_bytes
    assert drafting["weight_bytes"] == plain["weight_bytes"]


def test_a_worker_without_a_draft_says_so(ntx, tiny_model):
    with serving(ntx, tiny_model) as worker, pytest.raises(WorkerError, match="--draft-model") as e:
        worker.open(draft=True)
    assert e.value.code == errno.ENOTSUP


def renamed(token, text):
    texts = [text for text, _ in DRAFT.vocabulary()]
    texts[token] = text
    return replace(DRAFT, metadata={"tokenizer.ggml.tokens": texts})


@pytest.mark.parametrize(
    ("model", "reasons"),
    [
        (renamed(300, "other"), ("token 300", "'other'", "'▁w300'")),
        (replace(DRAFT, n_vocab=1024), ("1024 tokens", "512", "padding")),
    ],
    ids=["another token", "more tokens"],
)
def test_another_vocabulary_is_refused(ntx, target, tmp_path, model, reasons):
    result = ntx.run("-m", target, "--draft-model", model.write(tmp_path / "d.gguf"), "-p", "a")
    assert_refused(result, "d.gguf", "another vocabulary", *reasons, status=1)


def padded(n_vocab):
    model = replace(DRAFT, n_vocab=n_vocab)
    types = [int(kind) for _, kind in model.vocabulary()[: TARGET.n_vocab]]
    types += [int(TokenType.UNUSED)] * (n_vocab - len(types))
    return replace(model, metadata={"tokenizer.ggml.token_type": types})


@pytest.mark.parametrize(
    "model",
    [padded(1024), replace(DRAFT, n_vocab=500), renamed(BOS, "<|begin|>")],
    ids=["padded", "less padded", "a special token renamed"],
)
def test_a_draft_speaks_in_the_targets_vocabulary(ntx, target, tmp_path, model, backend):
    path, known = model.write(tmp_path / "d.gguf"), TOKENS[TOKENS < 500][:3]
    n_common = min(model.n_vocab, TARGET.n_vocab)
    with serving(ntx, path, "--backend", backend) as worker:
        expected = worker.sequence().feed(known)[:, :n_common]
    with serving(ntx, target, "--draft-model", path, "--backend", backend) as worker:
        sequence = worker.sequence(draft=True)
        rows = sequence.feed(known)
        top, _ = worker.step(sequence.id, rows=[2], n_top=TARGET.n_vocab)
        assert np.isfinite(worker.step(sequence.id, chain([511], 3), rows=[3])).all()
    assert rows.shape[1] == TARGET.n_vocab
    # A GPU may add up a matrix with fewer rows in another order.
    np.testing.assert_allclose(rows[:, :n_common], expected, atol=1e-4)
    assert (rows[:, n_common:] < -1e20).all()
    assert list(top[0]["token"]) == list(np.argsort(-rows[2], kind="stable"))
