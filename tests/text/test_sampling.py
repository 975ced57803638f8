"""The sampler draws from the distribution that llama.cpp's chain of samplers leaves."""

import json

import numpy as np
import pytest

N_VOCAB = 60
N_DRAWS = 40_000
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "bias": 0}
OFF |= {"repeat": 1, "frequency": 0, "presence": 0}
CASES = [
    {},
    {"temperature": 0},
    {"temperature": 0.4},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"bias": 4},
    {"repeat": 1.5},
    {"repeat": 0.8, "frequency": 0.3, "presence": -0.5},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    # Here any other order of the samplers would keep other tokens.
    {"temperature": 2, "top_k": 12, "top_p": 0.85, "min_p": 0.08, "bias": 3, "repeat": 1.3},
]


@pytest.mark.parametrize("options", CASES, ids=str)
def test_distribution_is_that_of_llama_cpp(ntx, llama, options):
    rng = np.random.default_rng(1)
    case = OFF | options | {"n_draws": N_DRAWS, "bias_token": 7}
    case["logits"] = rng.normal(0, 2, N_VOCAB).astype(np.float32).tolist()
    case["history"] = rng.integers(N_VOCAB, size=100).tolist()
    output = ntx.ok("sample", json.dumps(case), program="tests/text/probe").stdout
    counts = np.array(output.split(), int)

    expected = N_DRAWS * llama.probabilities(case)
    assert not counts[expected == 0].any()
    # Each count is binomial. Five deviations, and one draw for the rare tokens, leave a right
    # sampler about one chance in a thousand of failing any case on a new seed.
    deviation = np.sqrt(expected * (1 - expected / N_DRAWS))
    assert (abs(counts - expected) <= 5 * deviation + 1).all()
