"""Logits keep every bit wherever the weights live, however they are read, and while they move.

On the CPU back end --vram makes a pool of that size stand for the GPU's memory.
"""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy.reference import distance, exact_and_tolerance
from tests.support.driver import assert_same_bits, serving
from tests.support.programs import Ntx
from tests.support.tiny import TinyModel

TINY = TinyModel(
    n_layers=12, hidden=512, ffn=1536, n_heads=8, type="Q4_K", types={"attn_v": "Q6_K"}
)
HYBRID = replace(TINY, architecture="qwen35", joined=("attn_qkv_gate", "ssm_beta_alpha"))
TOKENS = np.random.default_rng(3).integers(TINY.n_vocab, size=72)
PROMPT, DECODED = TOKENS[:60], TOKENS[60:]  # decoding enters a new page of the KV cache
PLENTY = 2 << 30

TIERS = {
    "resident": {"vram"},
    "half in RAM": {"vram", "ram"},
    "half in storage": {"vram", "storage"},
    "three tiers": {"vram", "ram", "storage"},
}


def generate(worker):
    sequence = worker.sequence()
    return np.concatenate([sequence.feed(PROMPT, n_rows=4), sequence.decode(DECODED)])


class Subject:
    """A model on a back end, the budgets of each of TIERS, and its logits when resident."""

    def __init__(self, ntx, path, backend):
        self.path, self.backend = path, backend
        with serving(ntx, path, *self.options(PLENTY, PLENTY)) as worker:
            # Of a resident model, only the embedding table is on the host.
            self.table_bytes = worker.describe()["weight_bytes"]["ram"]
            before = worker.stats()
            self.logits = generate(worker)
            for counter in ("h2d_bytes", "read_bytes"):
                assert worker.stats()[counter] == before[counter]

        vram = self._halving_budget(ntx, "vram", "ram", lambda size: (size, PLENTY))
        ram = self._halving_budget(ntx, "ram", "storage", lambda size: (vram, size))
        self.budgets = {
            "resident": (PLENTY, PLENTY),
            "half in RAM": (vram, PLENTY),
            "half in storage": (vram, 0),
            "three tiers": (vram, ram),
        }

    def tiers_in_use(self, plan):
        """Those that hold more than the embedding table."""
        return {t for t, size in plan["weight_bytes"].items() if size not in (0, self.table_bytes)}

    def options(self, vram, ram, cpu_share=0):
        budgets = "--vram", vram, "--ram", ram, "--cpu-share", cpu_share
        return "--backend", self.backend, "-c", 256, *budgets

    def _halving_budget(self, ntx, tier, next_tier, budgets):
        """Bisects for the size at which `tier` and `next_tier` hold about as much."""
        low, high = 0, PLENTY
        while high - low > 4096:
            size = (low + high) // 2
            result = ntx.run("plan", "--json", "-m", self.path, *self.options(*budgets(size)))
            held = json.loads(result.stdout).get("weight_bytes")  # none if the size is refused
            here, there = (held[tier], held[next_tier] - self.table_bytes) if held else (0, 1)
            share = here / (here + max(there, 1))
            if 0.35 < share < 0.65:
                return size
            low, high = (size, high) if share < 0.5 else (low, size)
        pytest.fail(f"no budget puts half of the weights in {tier}: {result}")


@pytest.fixture(scope="module", params=["tiny", "hybrid", "real"])
def subject(request, backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    tiny = {"tiny": TINY, "hybrid": HYBRID}.get(request.param)
    path = tiny.write(folder / "tiny.gguf") if tiny else request.getfixturevalue("real_model")
    with Ntx(folder) as ntx:
        return Subject(ntx, path, backend)


def check(ntx, subject, setup, *options, path=None):
    """Generates in one set-up, and returns the worker's description."""
    budgets = subject.options(*subject.budgets[setup])
    with serving(ntx, path or subject.path, *budgets, *options) as worker:
        plan, before = worker.describe(), worker.stats()
        assert subject.tiers_in_use(plan) == TIERS[setup]
        assert_same_bits(generate(worker), subject.logits)
        after = worker.stats()

    # Every pass moved its weights, but for the few that were on their way before we looked.
    held, n_passes = plan["weight_bytes"], len(DECODED)
    stored_bytes = held["storage"] - subject.table_bytes
    assert after["h2d_bytes"] - before["h2d_bytes"] >= n_passes * (held["ram"] + stored_bytes)
    assert after["read_bytes"] - before["read_bytes"] >= n_passes * stored_bytes
    return plan


def test_automatic_placement(ntx, subject):
    with serving(ntx, subject.path, "--backend", subject.backend) as worker:
        assert_same_bits(generate(worker), subject.logits)


@pytest.mark.parametrize("setup", ["half in RAM", "half in storage", "three tiers"])
def test_tiers(ntx, subject, setup):
    check(ntx, subject, setup)


@pytest.mark.parametrize("subject", ["tiny"], indirect=True)
@pytest.mark.parametrize(("setup", "share"), [("half in RAM", 0.4), ("three tiers", 1)])
def test_the_cpu_takes_a_share_of_small_batches(ntx, subject, setup, share):
    with serving(ntx, subject.path, *subject.options(*subject.budgets[setup], share)) as worker:
        held = worker.describe()["weight_bytes"]
        logits = generate(worker)
        sequence = worker.sequence()
        sequence.decode(DECODED[:1])
        before = worker.stats()["h2d_bytes"]
        sequence.decode(DECODED)
        moved_bytes = (worker.stats()["h2d_bytes"] - before) / len(DECODED)
        assert_same_bits(worker.sequence().feed(PROMPT, n_rows=4), subject.logits[:4])

    # It takes whole blocks, of which there are only a few, and attention never.
    ram_bytes = held["ram"] - (0 if held["storage"] else subject.table_bytes)
    saved_bytes = held["ram"] + held["storage"] - subject.table_bytes - moved_bytes
    assert share / 2 < saved_bytes / ram_bytes < share * 1.5
    if subject.backend == "cpu":
        assert_same_bits(logits, subject.logits)
    else:
        exact, tolerance = exact_and_tolerance(TINY, TOKENS)
        assert distance(logits, subject.logits) > 0
        assert distance(logits, exact[-len(logits) :]) <= tolerance


@pytest.mark.parametrize("method", ["direct", "buffered", "mmap"])
def test_io_methods(ntx, subject, method):
    if method == "direct":
        try:
            os.close(os.open(subject.path, os.O_RDONLY | os.O_DIRECT))
        except OSError:
            pytest.skip(f"the file system of {subject.path} refuses O_DIRECT")
    assert check(ntx, subject, "three tiers", "--io", method)["io_method"] == method


@pytest.mark.parametrize("subject", ["tiny"], indirect=True)
@pytest.mark.parametrize(
    "layout",
    [
        {"n_shards": 5},
        {"n_shards": 3, "bare_first_shard": True},
        {"alignment": 8},
        {"alignment": 8192},
        {"version": 2},
    ],
    ids=str,
)
def test_file_layouts(ntx, subject, layout, tmp_path):
    check(ntx, subject, "three tiers", path=TINY.write(tmp_path / "model.gguf", **layout))


@pytest.mark.parametrize("subject", ["real"], indirect=True)
def test_shards_from_llama_cpp(ntx, subject, llama_cpp, tmp_path):
    split = [llama_cpp / "llama-gguf-split", "--split-max-tensors", "100"]
    subprocess.run([*split, subject.path, tmp_path / "model"], check=True)
    check(ntx, subject, "three tiers", path=tmp_path / "model-00001-of-00003.gguf")


@pytest.mark.parametrize(
    "setups",
    [
        ("resident", "half in RAM", "three tiers", "half in storage", "half in RAM", "resident"),
        (
            "half in storage",
            "resident",
            "half in storage",
            "three tiers",
            "resident",
            "three tiers",
        ),
    ],
    ids=["from resident", "from storage"],
)
def test_replanning_in_the_middle_of_a_generation(ntx, subject, setups):
    with serving(ntx, subject.path, *subject.options(*subject.budgets[setups[0]])) as worker:
        sequence = worker.sequence()
        rows = [sequence.feed(PROMPT, n_rows=4)]
        for setup, tokens in zip(setups, np.split(DECODED, len(setups)), strict=True):
            assert subject.tiers_in_use(worker.replan(*subject.budgets[setup])) == TIERS[setup]
            rows.append(sequence.decode(tokens))
    assert_same_bits(np.concatenate(rows), subject.logits)
