"""On the CPU, no bit of the newer families' logits depends on how or where they are computed."""

from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy.recorded import MODELS, deepseek, deepseek4, gemma, glm, glm_flash, inkling
from tests.support.budgets import least_vram
from tests.support.driver import ROOT, assert_same_bits, chain, serving
from tests.support.tiny import MIN_VOCAB

TOKENS = np.random.default_rng(8).integers(MIN_VOCAB, size=210)
LARGER = {"type": "Q8_0", "n_layers": 6, "hidden": 256}  # so that there is something to stream
SUBJECTS = {
    "gemma4": gemma(**LARGER, head_size=256, ffn=768, n_heads=2),
    "gemma4-experts": gemma(**LARGER, n_experts=8),
    "deepseek2": deepseek(**LARGER, n_heads=6),
    "inkling2": inkling(**LARGER, head_size=64),
    "inkling2-loop": inkling(**LARGER, architecture="inkling2_loop", loop=(2, 4, 3), n_experts=8),
    "glm-dsa": glm(**LARGER, index_budget=100, sharing_layers=(1, 2, 5)),
    "glm5-next": glm_flash(**LARGER, index_budget=100),
    "deepseek4": deepseek4(**LARGER, index_budget=100, block_sizes=(4, 128, 4, 4, 128, 4)),
    "minimax-m2": MODELS["minimax-m2"],
    "glm4moe": replace(MODELS["glm4moe-groups"], **LARGER),
    "mistral3": replace(MODELS["mistral3"], **LARGER, ffn=768),
    "qwen35moe": replace(MODELS["qwen35moe"], **LARGER, mtp=None),
}


def in_steps(worker):
    sequence = worker.sequence()
    return np.concatenate(
        [sequence.feed(part) for part in np.split(TOKENS, [1, 2, 7, 70, 208, 209])]
    )


def as_a_tree(worker):
    """Its last 40 tokens, each with an elder sibling but for the 10 that follow the commit."""
    sequence, _ = worker.open()
    worker.step(sequence, chain(TOKENS[:-40]), n_keep=0, n_certain=len(TOKENS) - 40)
    nodes, path = [], [ROOT]
    for token in TOKENS[-40:-10]:
        nodes += [(token + 1, path[-1]), (token, path[-1])]
        path.append(len(nodes) - 1)
    rows = worker.step(sequence, nodes, commit=len(TOKENS) - 41, rows=path[1:])
    rest = worker.step(sequence, chain(TOKENS[-10:]), commit=path[-1], rows=range(10))
    return np.concatenate([rows, rest])


def after_a_cached_prefix(worker):
    for tokens in ([*TOKENS[:150], 5, 6], TOKENS):
        sequence, n_cached = worker.open(tokens, marks=[140])
        count = len(tokens) - n_cached
        rows = worker.step(sequence, chain(tokens[n_cached:]), rows=range(count), n_certain=count)
        worker.step(sequence, commit=count - 1)
        worker.close(sequence)
    assert n_cached >= 128
    return rows


@pytest.mark.parametrize("name", SUBJECTS)
def test_batches_trees_prefixes_and_placement(ntx, tmp_path, name):
    path, options = SUBJECTS[name].write(tmp_path / "model.gguf"), ("--backend", "cpu", "-c", 256)
    with serving(ntx, path, *options) as worker:
        expected = worker.sequence().feed(TOKENS)
        for way in (after_a_cached_prefix, in_steps, as_a_tree):
            rows = way(worker)
            assert_same_bits(rows, expected[-len(rows) :])

    for placement in (("--ram", 0), ("--cpu-share", 0.5, "--threads", 3), ("--cpu-share", 1)):
        vram = least_vram(ntx, path, *options, *placement)
        with serving(ntx, path, *options, *placement, "--vram", vram) as worker:
            assert_same_bits(in_steps(worker), expected)
            assert worker.stats()["h2d_bytes"] > worker.describe()["weight_bytes"]["vram"]
