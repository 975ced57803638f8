"""Guesses, preemption and reused prefixes change no token of a mixture in small caches, even past
its sliding window. The draft is dense, and of another architecture."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.generate.scenes import CPU, alone, crowd, play, role
from tests.spec.models import write_target
from tests.support.budgets import MIB, least_vram
from tests.support.driver import Worker

CONTEXT = ("-c", 512, "--kv-size", 512)
GPT_OSS = {"architecture": "gpt-oss", "biases": True, "n_layers": 2, "n_experts": 32, "ffn": 64}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("spec") / "mixture.gguf", **GPT_OSS, window=3)


@pytest.fixture
def in_small_caches(ntx, mixture, tmp_path):
    draft = write_target(tmp_path / "draft.gguf", architecture="qwen3", n_layers=1)
    options = *CPU, *CONTEXT, "--draft-model", draft, "--cpu-share", 0, "--ram", "3M"
    return lambda: ntx.up(mixture, *options, "--vram", least_vram(ntx, mixture, *options) + MIB)


def assert_every_tier_served(ntx):
    with Worker(ntx) as worker:
        assert all(worker.stats()["choices"].values())


def test_guesses_and_preemption(ntx, mixture, in_small_caches):
    casts = [crowd(10 * i, 2, background=i % 2, temperature=0.3, n_top=1) for i in range(2)]
    with ntx.up(mixture, *CPU, *CONTEXT):
        expected = [alone(ntx, roles) for roles in casts]
    with in_small_caches(), ThreadPoolExecutor(len(casts)) as pool:
        scenes = list(pool.map(lambda roles: play(ntx, roles, n_nodes=12), casts))
        assert_every_tier_served(ntx)
    assert [scene.answers for scene in scenes] == expected
    assert any(scene.preemptions > 0 for scene in scenes)
    for scene in scenes:
        assert sum(map(len, scene.answers)) > 1.1 * sum(end["passes"] for end in scene.ends)


def test_behind_the_window_a_prefix_is_reused_where_prompts_have_parted(
    ntx, mixture, in_small_caches
):
    long = role(1, 200, 20, n_top=1)
    lengths = (190, 128, 64)
    branches = [long | {"prompt": long["prompt"][:n] + [5, 6]} for n in lengths]
    with ntx.up(mixture, *CPU, *CONTEXT), Worker(ntx) as worker:
        expected = []
        for branch in branches:
            worker.unload()
            expected.append(play(ntx, [branch], off=1))
    with in_small_caches():
        play(ntx, [long], n_nodes=12)
        for length, branch, fresh in zip(lengths, branches, expected, strict=True):
            first = branch | {"prompt": [*branch["prompt"][:length], 7, 8]}
            assert play(ntx, [first], n_nodes=12).ends[0]["cached"] == 0  # the old keys are gone
            scene = play(ntx, [branch], n_nodes=12)
            assert (fresh.ends[0]["cached"], scene.ends[0]["cached"]) == (0, length)
            assert scene.answers == fresh.answers
        assert_every_tier_served(ntx)
