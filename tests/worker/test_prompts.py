"""A prompt's workspace borrows VRAM from the weights and gives it back. No bit depends on that."""

import numpy as np
import pytest

from tests.accuracy.recorded import MODELS
from tests.support.budgets import MIB, least_vram
from tests.support.build import IS_SANITIZED
from tests.support.driver import ROOT, Worker, assert_same_bits, chain, serving
from tests.support.places import BUILD
from tests.support.programs import wait_until
from tests.support.tiny import MIN_VOCAB, TinyModel
from tests.worker.test_shortage import Card, compile_preload

TOKENS = np.random.default_rng(7).integers(MIN_VOCAB, size=2200).tolist()
CPU = "--backend", "cpu", "--cpu-share", 0, "-c", 2304
SMALL = {"type": "Q8_0", "hidden": 64, "ffn": 64, "n_heads": 2, "n_kv_heads": 1, "n_vocab": 320}
MIXTURE = TinyModel(**SMALL, architecture="qwen3moe", n_layers=4, n_experts=128)  # 12 MiB of slots

preloads = pytest.mark.skipif(IS_SANITIZED, reason="sanitizers take over these calls themselves")


def answer(worker, tokens):
    """(the logits of a prompt's end and of two more tokens, the prompt's passes)"""
    sequence, before = worker.sequence(), worker.stats()["passes"]
    rows = sequence.feed(tokens[:-2], n_rows=2)
    n_passes = worker.stats()["passes"] - before
    rows = np.concatenate([rows, sequence.decode(tokens[-2:])])
    sequence.close()
    return rows, n_passes


def in_vram(worker):
    return worker.placement()["weight_bytes"]["vram"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return MIXTURE.write(tmp_path_factory.mktemp("prompts") / "mixture.gguf")


@pytest.fixture
def expected(ntx, mixture):
    with serving(ntx, mixture, *CPU) as worker:
        rows, n_passes = answer(worker, TOKENS)
    assert n_passes == 5
    return rows


@pytest.fixture
def card(tmp_path):
    return Card(compile_preload("small_card.c", tmp_path), tmp_path)


@pytest.mark.parametrize(
    "model",
    [
        TinyModel(**SMALL),
        TinyModel(**SMALL, architecture="gpt-oss"),
        TinyModel(**SMALL, architecture="qwen4exp", mtp="inside", mtp_extras=("embed_tokens",)),
        *(MODELS[name] for name in ("glm-dsa", "glm5-next", "deepseek4", "inkling2")),
    ],
    ids=lambda model: model.architecture,
)
def test_a_large_pass_gives_the_bits_of_small_ones(ntx, tmp_path, model):
    path, tokens = model.write(tmp_path / "model.gguf"), TOKENS[:1100]

    def run(*options):
        drafting = ("--draft-model", "mtp") if model.mtp else ()
        with serving(ntx, path, *CPU, *drafting, *options) as worker:
            sequence, n = worker.open()[0], len(tokens)
            rows = [worker.step(sequence, chain(tokens), rows=[n - 1], n_keep=1, n_certain=n)]
            n_passes = worker.stats()["passes"]
            for mtp in {False, bool(model.mtp)}:
                commit = ROOT if len(rows) > 1 else n - 1
                rows.append(worker.step(sequence, [(5, ROOT)], commit=commit, rows=[0], mtp=mtp))
            return np.concatenate(rows), n_passes

    (small, n_small), (large, n_large) = run(), run("--pass-tokens", 2048)
    assert (n_small, n_large) == (3, 1)
    assert_same_bits(large, small)


@preloads
def test_experts_lend_their_vram_to_a_prompt_and_get_it_back(ntx, mixture, expected, card):
    """The card has just the budget, which any more workspace would exceed."""
    options = *CPU, "--pass-tokens", 2304
    vram = least_vram(ntx, mixture, *options) + 2 * MIB
    beside_512 = ntx.json("plan", "-m", mixture, *CPU, "--vram", vram)["weight_bytes"]
    assert beside_512["ram"] > 0
    card.leave(vram)
    with ntx.up(mixture, *options, "--vram", vram, env=card.env), Worker(ntx) as worker:
        assert in_vram(worker) == beside_512["vram"]
        rows, n_passes = answer(worker, TOKENS)
        assert wait_until(lambda: in_vram(worker) == beside_512["vram"])
        assert "another program" not in (ntx.run_dir / "ntx.log").read_text()
    assert n_passes == 1
    assert_same_bits(rows, expected)


@preloads
def test_a_prompt_finds_the_free_vram_taken(ntx, mixture, expected, card):
    """All experts fit beside the least workspace, and what is left over goes to another program."""
    vram = ntx.json("plan", "-m", mixture, *CPU, "--vram", "1G")["vram_total_bytes"] + 2 * MIB
    options = *CPU, "--pass-tokens", 2304, "--vram", vram
    with ntx.up(mixture, *options, env=card.env), Worker(ntx) as worker:
        assert worker.placement()["weight_bytes"]["ram"] < MIB
        card.leave(0)
        rows, n_passes = answer(worker, TOKENS)
        assert "another program" in (ntx.run_dir / "ntx.log").read_text()
    assert n_passes == 1
    assert_same_bits(rows, expected)


@preloads
def test_a_slow_drive_makes_passes_larger(ntx, mixture, expected, tmp_path):
    options = *CPU, "--io", "buffered", "--ram", "4M"
    env = {"LD_PRELOAD": compile_preload("slow_drive.c", tmp_path)}
    prefix = [BUILD / "tests/io/without_uring"]
    with ntx.up(mixture, *options, env=env, prefix=prefix), Worker(ntx) as worker:
        rows, n_passes = answer(worker, TOKENS)
    assert n_passes <= 2
    assert_same_bits(rows, expected)
