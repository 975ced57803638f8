"""Another program takes VRAM that the plan counts on: weights move down, and come back later."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.budgets import MIB
from tests.support.build import IS_SANITIZED
from tests.support.programs import assert_refused, wait_until
from tests.support.tiny import TinyModel

pytestmark = pytest.mark.skipif(IS_SANITIZED, reason="sanitizers take over mmap themselves")

DENSE = TinyModel(n_layers=16, n_kv_heads=4)  # 10 MiB, and 16 KiB a token
MIXTURE = TinyModel(
    n_layers=16, n_kv_heads=4, ffn=64, architecture="qwen3moe", n_experts=16, n_choices=4
)
PLACED = "--backend", "cpu", "--vram", "1G", "--cpu-share", 0, "--cache-ram", "64M"
LONG, SHORT = "xy" * 200, "z"


class Card:
    """The other end of small_card.c."""

    def __init__(self, library, folder):
        self._words = np.memmap(folder / "card", np.int64, "w+", shape=2)
        self.env = {"LD_PRELOAD": library, "CARD_FILE": folder / "card"}
        self.leave(1 << 40)

    @property
    def mapped_bytes(self):
        return int(self._words[1])

    def leave(self, free_bytes):
        self._words[0] = self.mapped_bytes + free_bytes


def compile_preload(name, folder):
    path, source = folder / "preload.so", Path(__file__).with_name(name)
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_preload("small_card.c", tmp_path_factory.mktemp("card"))


@pytest.fixture
def card(library, tmp_path):
    return Card(library, tmp_path)


@pytest.fixture(scope="module", params=[DENSE, MIXTURE], ids=["dense", "mixture"])
def model(request, tmp_path_factory):
    return request.param.write(tmp_path_factory.mktemp("shortage") / "model.gguf")


def answer(ntx, prompt, *options, **how):
    return ntx.json("-p", prompt, "-n", 4, "-t", 0, "--logprobs", 3, *options, **how)["logprobs"]


def in_vram(ntx):
    return ntx.json("plan")["weight_bytes"]["vram"]


def test_a_long_prompt_moves_weights_down_and_they_return(ntx, model, card):
    expected = [answer(ntx, prompt, "-m", model, *PLACED) for prompt in (LONG, SHORT)]
    with ntx.up(model, *PLACED, env=card.env):
        at_rest = in_vram(ntx)
        card.leave(2 * MIB)
        assert answer(ntx, LONG) == expected[0]
        assert in_vram(ntx) < at_rest

        # The other program takes half of what the cache is about to give back.
        card.leave(-4 * MIB)
        assert wait_until(lambda: ntx.json("status")["gpuworker"]["cache_ram_bytes"] > 0)
        assert answer(ntx, SHORT) == expected[1]
        assert in_vram(ntx) < at_rest

        card.leave(1 << 30)
        assert wait_until(lambda: in_vram(ntx) == at_rest)
        assert answer(ntx, LONG) == expected[0]


def test_loading_makes_do_with_what_is_left(ntx, model, card):
    expected = answer(ntx, SHORT, "-m", model, *PLACED)
    plan = ntx.json("plan", "-m", model, *PLACED)
    card.leave(plan["vram_total_bytes"] - plan["weight_bytes"]["vram"] // 2)
    assert answer(ntx, SHORT, "-m", model, *PLACED, env=card.env) == expected


def test_a_prompt_that_cannot_fit_names_the_cause_and_harms_no_other(ntx, model, card):
    with ntx.up(model, *PLACED, env=card.env):
        expected = answer(ntx, SHORT)
        card.leave(0)
        assert_refused(ntx.run("-p", LONG * 8, "-n", 1), "other programs", "VRAM", status=1)
        assert answer(ntx, SHORT) == expected
