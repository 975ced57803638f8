"""The speed of speculation and of batches on streamed models. Each test prints its figures.

models.py names the variables that give the models.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.generate.scenes import play, role
from tests.gpu.models import model_in
from tests.support.driver import Worker
from tests.support.programs import Ntx

BACKEND = os.environ.get("NTX_TEST_LARGE_BACKEND", "cuda")
VRAM = int(float(os.environ.get("NTX_TEST_LARGE_VRAM_GIB", 24)) * (1 << 30))
BUDGET = ("--backend", BACKEND, "--vram", VRAM)


def bench(ntx, n_tokens, *options):
    return ntx.json("bench", "-p", 0, "-n", n_tokens, "-r", 1, *options, timeout_s=300)


def assert_on_gpu(is_fast_enough):
    if BACKEND == "cpu":
        pytest.skip("on the CPU, computing is slower than the link")
    assert is_fast_enough


def streamed_beyond_plan(ntx, *options):
    """The weights outside VRAM, over those of a plan with no draft. Only near 1 is --no-spec a fair
    baseline."""
    with Worker(ntx) as worker:
        now = worker.describe()["weight_bytes"]
    alone = ("-m", model_in("NTX_TEST_LARGE_70B"), "--run-dir", ntx.home, *BUDGET, *options)
    planned = ntx.json("plan", *alone)["weight_bytes"]
    return (now["ram"] + now["storage"]) / (planned["ram"] + planned["storage"])


def up_with_draft(ntx, *options):
    target, draft = model_in("NTX_TEST_LARGE_70B"), model_in("NTX_TEST_LARGE_1B")
    return ntx.up(target, "--draft-model", draft, *BUDGET, *options)


class TestWithoutTheCpusShare:
    @pytest.fixture(scope="class")
    @classmethod
    def ntx(cls, tmp_path_factory):
        with Ntx(tmp_path_factory.mktemp("ntx")) as ntx, up_with_draft(ntx, "--cpu-share", 0):
            yield ntx

    def test_a_whole_cycle_takes_at_most_a_quarter_more_than_a_plain_pass(self, ntx, show):
        play(ntx, [role(0, 4, 17)], off=1)  # for the idle draft to leave VRAM
        plain = bench(ntx, 6, "--no-spec")
        beyond = streamed_beyond_plan(ntx, "--cpu-share", 0)
        cycle = bench(ntx, 6, "--draft-nodes", 256, "--draft-k", 16)
        show("plain", plain | {"streamed_beyond_plan": beyond})
        show("cycle", cycle | {"ratio": cycle["pass_ms"] / plain["pass_ms"]})
        assert (cycle["nodes_per_pass"], cycle["draft_steps_per_pass"]) == (256, 16)
        assert_on_gpu(beyond <= 1.02 and cycle["pass_ms"] <= 1.25 * plain["pass_ms"])

    def test_32_sequences_of_4_frontends_give_60_tokens_a_second(self, ntx, show):
        casts = [[role(8 * i + j, 4, 16) for j in range(8)] for i in range(4)]
        start = time.monotonic()
        with ThreadPoolExecutor(len(casts)) as pool:
            scenes = list(pool.map(lambda roles: play(ntx, roles, off=1), casts))
        n_tokens = sum(len(answer) for scene in scenes for answer in scene.answers)
        rate = n_tokens / (time.monotonic() - start)
        show("4 frontends of 8, with their start and prompts", {"tok_s": rate})
        assert_on_gpu(rate >= 60)

    def test_32_sequences_of_one_frontend_give_60_tokens_a_second(self, ntx, show):
        result = bench(ntx, 6, "--parallel", 32, "--no-spec")
        show("32 sequences", result)
        assert_on_gpu(result["decode_tok_s"] >= 60)


def test_a_useless_draft_costs_at_most_5_percent(ntx, show):
    with up_with_draft(ntx):
        adapted = bench(ntx, 24)
        beyond = streamed_beyond_plan(ntx)
        plain = bench(ntx, 24, "--no-spec")
    show(
        "useless draft",
        adapted | {"no_spec_tok_s": plain["decode_tok_s"], "streamed_beyond_plan": beyond},
    )
    assert_on_gpu(beyond <= 1.02 and adapted["decode_tok_s"] >= 0.95 * plain["decode_tok_s"])
