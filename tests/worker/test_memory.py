"""With less memory than it would like, ntx runs all the same and says what it did instead."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests.support.cgroup import memory_limit
from tests.support.programs import assert_refused
from tests.support.tiny import Tensor, TinyModel

MIB = 1 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """About 350 MB, of which the layers are all but 2."""
    shape = TinyModel(n_layers=1, hidden=1024, ffn=4096, n_heads=8, type="F16")
    tensors = {  # turning the first layer's weights is much quicker than drawing new ones
        name.replace("blk.0.", f"blk.{layer}."): Tensor(np.roll(tensor.data, layer), tensor.type)
        for name, tensor in shape.all_tensors().items()
        for layer in range(12 if name.startswith("blk.") else 1)
    }
    return replace(shape, n_layers=12, tensors=tensors).write(
        tmp_path_factory.mktemp("memory") / "model.gguf"
    )


def generate(ntx, model, *options, **how):
    words = "-m", model, "-p", "the", "-n", 3, "-t", 0, "-c", 64, "--logprobs", 3, "--json"
    return ntx.run(*words, *options, **how)


def logprobs(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["logprobs"]


@pytest.fixture
def expected(ntx, model):
    return logprobs(generate(ntx, model, "--backend", "cpu"))


@pytest.mark.parametrize("pool", [(), ("--vram", "80M")], ids=["plain", "with a device pool"])
def test_a_cgroup_limit_far_below_the_free_memory(ntx, model, expected, pool):
    with memory_limit(256 * MIB) as enter:
        result = generate(ntx, model, "--backend", "cpu", *pool, prefix=enter)
    assert logprobs(result) == expected
    assert "read from storage" in result.stderr


def test_the_automatic_context_can_be_filled_under_a_cgroup_limit(ntx, tmp_path):
    wide = TinyModel(n_layers=32, hidden=32, ffn=32, n_heads=8, n_kv_heads=8, head_size=64)
    words = "-m", wide.write(tmp_path / "model.gguf"), "--backend", "cpu", "--ignore-eos"
    with memory_limit(160 * MIB) as enter:
        n_tokens = ntx.json("plan", *words[:-1], prefix=enter)["ctx_size"] - 130  # two pages may go
        answer = ntx.json(*words, "-p", "x" * n_tokens, "-n", -1, prefix=enter)
    assert answer["finish_reason"] == "length"
    assert 512 < len(answer["prompt_ids"] + answer["output_ids"]) < wide.ctx_size


def test_a_dev_shm_of_64_mb(ntx, model, expected):
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    docker_like = "unshare", "--mount", "sh", "-c", script, "sh"
    if subprocess.run([*docker_like, "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    result = generate(ntx, model, "--backend", "cpu", "--vram", "80M", prefix=docker_like)
    assert logprobs(result) == expected
    assert result.stderr.count("/dev/shm") == 1


def least_budget(ntx, model, option, *options):
    result = ntx.run("-m", model, "-p", "a", "-c", 64, *options, option, "1M")
    line = assert_refused(result, "the least that works", status=1)
    return int(re.search(rf"{option} (\d+)M", line).group(1))


def test_too_little_vram_is_refused_with_the_least_that_works(ntx, model, backend):
    least = least_budget(ntx, model, "--vram", "--backend", backend)
    result = generate(ntx, model, "--backend", backend, "--vram", f"{least}M", "--cpu-share", 0)
    assert logprobs(result) == logprobs(generate(ntx, model, "--backend", backend))
    assert generate(ntx, model, "--backend", backend, "--vram", f"{least - 1}M").returncode == 1


def test_too_little_ram_is_refused_with_the_least_that_works(ntx, model, expected):
    least = least_budget(ntx, model, "--ram", "--backend", "cpu")
    assert logprobs(generate(ntx, model, "--backend", "cpu", "--ram", f"{least}M")) == expected
    assert generate(ntx, model, "--backend", "cpu", "--ram", f"{least - 1}M").returncode == 1


def test_memory_that_is_not_pinned_gives_the_same_logits(ntx, model, backend):
    least = least_budget(ntx, model, "--vram", "--backend", backend)
    streamed = "--backend", backend, "--vram", f"{least + 50}M", "--ram", "200M", "--cpu-share", 0
    result = generate(ntx, model, *streamed, "--pin-limit", "60M")
    assert logprobs(result) == logprobs(generate(ntx, model, "--backend", backend))
    assert result.stderr.count("cannot pin more than") == 1


def test_the_pin_limit_counts_the_buffers_too(ntx, model, backend):
    result = generate(ntx, model, "--backend", backend, "--pin-limit", "64K")
    assert result.returncode == 1
    assert re.search("buffers need at least .* --pin-limit is 64", result.stderr)


def test_a_context_larger_than_the_memory_is_refused(ntx, tmp_path):
    wide = TinyModel(n_layers=16, hidden=32, ffn=32, n_heads=64, n_kv_heads=64, head_size=256)
    path = wide.write(tmp_path / "model.gguf")  # a token takes 1 MiB of KV cache
    result = ntx.run("-m", path, "-p", "a", "--backend", "cpu", "-c", 1 << 20)
    assert_refused(result, "1.0 TiB", "--ctx-size", status=1)


def test_the_least_budget_of_a_plan_works_for_a_plan(ntx, model):
    line = assert_refused(ntx.run("plan", "-m", model, "--vram", "1M"), "the least that works")
    least = int(re.search(r"--vram (\d+)M", line).group(1))
    assert ntx.json("plan", "-m", model, "--vram", f"{least}M")["vram_total_bytes"] <= least * MIB
