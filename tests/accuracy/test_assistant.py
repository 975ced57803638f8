"""Gemma 4's assistant drafts what llama.cpp's does, and nothing else passes for that."""

from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy.assistant import (
    ASSISTANT,
    DEPTH,
    RECORDING,
    STARTS,
    TARGET,
    TOKENS,
    Assistant,
    Target,
    write_pair,
)
from tests.accuracy.faults import halves_swapped
from tests.accuracy.recorded import COLUMNS
from tests.accuracy.reference import MARGIN, distance, exact_and_tolerance
from tests.support.driver import ROOT, chain, serving
from tests.support.programs import assert_refused, stopped
from tests.support.tiny import TinyModel


@pytest.fixture(scope="module")
def excess():
    """Gives the distances of drafts from the reference's and llama.cpp's, in tolerances."""
    exact, rounded = (Assistant(ASSISTANT, rounding).drafts() for rounding in (False, True))
    theirs = np.load(RECORDING)["logits"]
    return lambda drafts: [
        distance(drafts[:, kept], expected) / MARGIN / distance(rounded[:, kept], exact[:, kept])
        for kept, expected in ((slice(None), exact), (COLUMNS, theirs))
    ]


def test_drafts(ntx, backend, tmp_path, excess):
    """The sequences share passes at different depths, and each guess has an elder sibling."""
    path, digest = write_pair(tmp_path)
    assert digest == np.load(RECORDING)["digest"], "run tests.accuracy.assistant"
    with serving(ntx, path, "--backend", backend, "--draft-model", "mtp") as worker:
        ids, rows = [worker.open()[0] for _ in STARTS], [[] for _ in STARTS]
        for sequence, start in zip(ids, STARTS, strict=True):
            worker.step(sequence, [*chain(TOKENS[:start]), (7, ROOT)])

        def begin(i, depth):
            token = TOKENS[STARTS[i] + depth]
            if depth == 0:
                return worker.begin(
                    ids[i], [(token, ROOT)], commit=STARTS[i] - 1, rows=[0], mtp=True
                )
            nodes = [(token + 1, 2 * depth - 2), (token, 2 * depth - 2)]
            return worker.begin(ids[i], nodes, rows=[2 * depth], mtp=True)

        pid = worker.stats()["worker_pid"]
        for turn in range(DEPTH + len(STARTS) - 1):
            with stopped(pid):
                waits = {i: begin(i, turn - i) for i in range(len(ids)) if 0 <= turn - i < DEPTH}
            for i, wait in waits.items():
                rows[i].append(wait()[0])
        after = worker.step(ids[-1], chain(TOKENS[STARTS[-1] :]), commit=ROOT, rows=range(10))
    excesses = excess(np.concatenate(rows))
    print(excesses)
    assert max(excesses) <= 1
    exact, tolerance = exact_and_tolerance(TARGET, TOKENS)
    assert distance(after, exact[-10:]) <= tolerance


def misread(**changes):
    faulty = Assistant(ASSISTANT)
    for role, change in changes.items():
        faulty.values |= {n: change(v) for n, v in faulty.values.items() if n.endswith(role)}
    return faulty


def overriding(**members):
    return type("Faulty", (Assistant,), members)(ASSISTANT)


class FirstLayers(Target):
    def keep(self, window, cache):
        self.caches.setdefault(window, cache)


class BeforeTheNorm(Target):
    def states(self, tokens):
        self.caches = {}
        return self.residuals(tokens)


def test_the_tolerance_rejects_each_fault(excess):
    faults = {
        "state before embedding": misread(pre_projection=halves_swapped),
        "no scales of the layers": misread(layer_output_scale=np.ones_like),
        "no gains of the queries": misread(attn_q_norm=lambda gains: gains * 0 + gains.mean()),
        "its own width as the scale": overriding(embedding_scale=lambda a: a.model.hidden**0.5),
        "a position for each guess": overriding(position=lambda a: a.n_committed + a.depth),
        "the last token's position": overriding(position=lambda a: a.n_committed - 1),
        "a longer window": overriding(first_seen=lambda a, w: w and max(a.n_committed - w, 0)),
        "its state unnormed": overriding(
            next_state=lambda a, x: a.times("nextn.post_projection", x)
        ),
        "the first layers' keys": overriding(TARGET=FirstLayers),
        "the target's state unnormed": overriding(TARGET=BeforeTheNorm),
    }
    excesses = {name: min(excess(faulty.drafts())) for name, faulty in faults.items()}
    print({name: round(float(times), 1) for name, times in excesses.items()})
    assert min(excesses.values()) > 2


@pytest.mark.parametrize(
    ("target", "changes", "words"),
    [
        (TARGET, {"target_hidden": 256}, "another size"),
        (TARGET, {"n_kv_heads": 1}, "another size"),
        (TARGET, {"window": 32}, "another size"),
        (TARGET, {"rope_base": 1e4}, "another size"),
        (TARGET, {"tensors": {"blk.0.attn_k.weight": np.ones((512, 64))}}, "attn_k.weight"),
        (replace(TARGET, n_layers=3), {}, "none in the last"),
        (TinyModel(n_vocab=TARGET.n_vocab), {}, "not for a llama model"),
    ],
)
def test_one_that_does_not_fit_is_refused(ntx, tmp_path, target, changes, words):
    path = target.write(tmp_path / "model.gguf")
    assistant = replace(ASSISTANT, **changes).write_beside(path)
    assert_refused(ntx.run("plan", "-m", path, "--draft-model", assistant), words)
    assert_refused(ntx.run("plan", "-m", assistant), "only a model's MTP layer")
