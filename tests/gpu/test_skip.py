"""Skipping a quarter of a streamed model's layers pays. Variables are as for the large models."""

import json
import os
import re

import pytest

from tests.gpu.test_large_models import BACKEND, VRAM


def bench(ntx, model, threshold):
    """Tokens a second, and what the programs said."""
    options = "--backend", BACKEND, "--vram", VRAM, "--skip-threshold", threshold, "--no-spec"
    sizes = "-p", 16, "-n", 10, "-r", 1
    result = ntx.ok("bench", "-m", model, *options, *sizes, "-v", "--json", timeout_s=120)
    return json.loads(result.stdout)["decode_tok_s"], result.stderr


def test_skipping_a_quarter_of_the_layers_gives_1_6_times_the_speed(ntx, capsys):
    model = os.environ.get("NTX_TEST_LARGE_70B") or pytest.skip("NTX_TEST_LARGE_70B is not set")

    # A threshold of 1 skips nothing, and the similarities that it shows say which would.
    whole_tok_s, said = bench(ntx, model, 1)
    n_layers = said.count("has a similarity of")
    middle = sorted(map(float, re.findall(r"has a similarity of ([\d.-]+)$", said, re.MULTILINE)))
    n_skipped = n_layers // 4
    threshold = (middle[-n_skipped - 1] + middle[-n_skipped]) / 2

    skipping_tok_s, said = bench(ntx, model, f"{threshold:.7f}")
    line = re.search(r"skipping .*", said)[0]
    with capsys.disabled():
        print(f"\n{whole_tok_s:.2f} tok/s, and {skipping_tok_s:.2f} above {threshold:.7f}: {line}")
    assert line.startswith(f"skipping {n_skipped} of {n_layers} layers")
    if BACKEND == "cpu":
        pytest.skip("on the CPU, computing is slower than the link")
    assert skipping_tok_s >= 1.6 * whole_tok_s
