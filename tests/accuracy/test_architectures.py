"""Each architecture's logits against llama.cpp's, however the tokens reach the worker."""

from functools import cache, partial

import numpy as np
import pytest

from tests.accuracy.faults import (
    HEAD_NORMS,
    QKV_BIASES,
    ROUTING,
    NeighboursPaired,
    changed,
    lacking,
)
from tests.accuracy.oracle import make_case
from tests.accuracy.passes import (
    check_a_prompt_and_decoding,
    check_a_tree,
    check_sequences_in_one_pass,
)
from tests.accuracy.reference import Forward, distance, scaled
from tests.support.driver import serving
from tests.support.tiny import TinyModel

# Without 8-bit activations the tolerance is twenty times smaller.
precise = partial(TinyModel, type="F16", hidden=128, ffn=96, n_heads=4, n_vocab=320)
YARN = {"rope_scale": 8, "yarn_ctx_size": 256}
OUTPUT_BIAS = {"output.bias": np.random.default_rng(3).normal(0, 0.5, 320)}


def experts(gate_and_up, down, prefix=""):
    roles = {"gate": gate_and_up, "up": gate_and_up, "down": down}
    return {f"{prefix}ffn_{role}_exps": value for role, value in roles.items()}


def quantized(*types, **fields):
    """Only the last layer's experts are. A router after them would have few clear choices."""
    return precise(types=experts(*types, prefix="blk.1."), n_experts=4, **fields)


MODELS = {
    "llama with biases": precise(biases=True, metadata={"llama.rope.scaling.attn_factor": 1.25}),
    "Mixtral": precise(n_experts=8, seed=2),
    "qwen2": precise(architecture="qwen2", tensors=OUTPUT_BIAS),
    "qwen3": precise(
        architecture="qwen3",
        head_size=128,
        tied=True,
        metadata={"qwen3.rope.scaling.attn_factor": 0.8},
        **YARN,
    ),
    "qwen3moe": precise(architecture="qwen3moe", head_size=64, n_experts=12, n_choices=4),
    "qwen3moe in K-quants": quantized("Q4_K", "Q6_K", architecture="qwen3moe", hidden=256, ffn=256),
    # A tenth of the first layer's gates and ups lie beyond the limit.
    "gpt-oss": scaled(
        precise(architecture="gpt-oss", head_size=64, n_choices=3, **YARN), experts(4, 1 / 16)
    ),
    "gpt-oss in MXFP4": quantized("MXFP4", "MXFP4", architecture="gpt-oss"),
}


@pytest.fixture(scope="module")
def case_of(request, tmp_path_factory):
    return cache(lambda name: make_case(request, MODELS[name], tmp_path_factory.mktemp("case")))


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_llama_cpp(ntx, backend, case_of, name):
    case = case_of(name)
    with serving(ntx, case.path, "--backend", backend) as worker:
        check_a_prompt_and_decoding(worker, case)
        check_a_tree(worker, case, n_before=5, depth=4)
        check_a_tree(worker, case, n_before=50, depth=case.model.window + 8)
        check_sequences_in_one_pass(worker, case)


def test_a_mixture_split_in_the_middle_of_its_layers(ntx, backend, case_of, tmp_path):
    case = case_of("gpt-oss")
    path = case.model.write(tmp_path / "model.gguf", n_shards=7, bare_first_shard=True)
    with serving(ntx, path, "--backend", backend) as worker:
        case.check(worker.sequence().feed(case.tokens))


class Unclamped(Forward):
    LIMIT = np.inf


class WindowsEverywhere(Forward):
    def window(self, layer):
        return self.model.window


NO_YARN = {"linear": changed(yarn_ctx_size=None), "other context": changed(yarn_ctx_size=512)}
NO_FACTOR = {"no attn_factor": changed(metadata={})}
FAULTS = {
    "llama with biases": QKV_BIASES | lacking("attn_output.bias") | NO_FACTOR,
    "Mixtral": ROUTING,
    "qwen2": QKV_BIASES | lacking("output.bias") | {"pairs": NeighboursPaired},
    "qwen3": HEAD_NORMS | NO_YARN | NO_FACTOR | {"pairs": NeighboursPaired},
    "qwen3moe": HEAD_NORMS | ROUTING,
    "qwen3moe in K-quants": ROUTING,
    "gpt-oss": {
        **QKV_BIASES,
        **lacking("attn_output.bias", "attn_sinks.weight", "ffn_gate_inp.bias"),
        **lacking("ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"),
        **NO_YARN,
        **ROUTING,
        "unclamped": Unclamped,
        "window one longer": changed(window=TinyModel.window + 1),
        "window one shorter": changed(window=TinyModel.window - 1),
        "windows everywhere": WindowsEverywhere,
    },
    "gpt-oss in MXFP4": lacking("ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_tolerance_admits_the_reference_and_rejects_each_fault(case_of, name):
    case = case_of(name)
    case.check(Forward(case.model).logits(case.tokens))
    for fault, forward in FAULTS[name].items():
        apart = distance(forward(case.model).logits(case.tokens), case.theirs)
        assert apart > 2 * case.tolerance, fault
