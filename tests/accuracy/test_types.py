"""Logits against llama.cpp's, for the types of few bits and of code tables."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.accuracy.oracle import make_case
from tests.accuracy.passes import check_a_prompt_and_decoding
from tests.accuracy.reference import Forward, distance
from tests.support.driver import assert_same_bits, serving
from tests.support.tensors import E4M3, nearest_e4m3, write_gguf
from tests.support.tiny import MIN_VOCAB, SMALL_TYPES, Tensor, TinyModel
from tests.support.tiny_gemma import TinyGemma

# A model's type is that of every matrix, the embedding table too.
small = partial(TinyModel, n_layers=1, n_vocab=320)
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
PLACES = ("token_embd", "output", *MATRICES, *(f"blk.1.{role}" for role in MATRICES[3:]))
NARROW = {"hidden": 96, "ffn": 160, "n_heads": 3, "n_kv_heads": 1}
MODELS = {
    **{type: small(type=type) for type in SMALL_TYPES},
    "all in one model": small(n_layers=2, types=dict(zip(PLACES, SMALL_TYPES, strict=True))),
    **{f"odd rows in {t}": small(type=t, tied=True, **NARROW) for t in ("MXFP4", "IQ4_NL")},
    "odd rows in NVFP4": small(type="NVFP4", **NARROW | {"hidden": 192, "ffn": 320}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_llama_cpp(ntx, backend, request, tmp_path, name):
    case = make_case(request, MODELS[name], tmp_path)
    with serving(ntx, case.path, "--backend", backend) as worker:
        check_a_prompt_and_decoding(worker, case)


def test_the_tolerance_rejects_one_wrong_sign_in_32(request, tmp_path):
    model = MODELS["IQ3_S"]
    case = make_case(request, model, tmp_path)
    case.check(Forward(model).logits(case.tokens))

    weights = model.all_tensors()["blk.0.ffn_up.weight"].values()
    weights[:, 7::32] *= -1
    faulty = replace(model, tensors={"blk.0.ffn_up.weight": Tensor.encode(weights)})
    assert distance(Forward(faulty).logits(case.tokens), case.theirs) > 2 * case.tolerance


def with_matrix_scales(model):
    """The same weights, with a power of two moved from each matrix's blocks to its `.scale`."""
    rng, plain, tensors = np.random.default_rng(1), model.all_tensors(), {}
    for name, tensor in plain.items():
        if tensor.type != "NVFP4":
            continue
        blocks = tensor.data.reshape(-1, tensor.data.shape[-2] * tensor.data.shape[-1] // 36, 36)
        blocks, factors = blocks.copy(), 2.0 ** rng.integers(1, 12, len(blocks))
        blocks[..., :4] = nearest_e4m3(E4M3[blocks[..., :4]] * factors[:, None, None])
        stem = name.removesuffix(".weight")
        tensors[name] = Tensor(blocks.reshape(tensor.data.shape), "NVFP4")
        own = plain[f"{stem}.scale"].values() if f"{stem}.scale" in plain else 1
        tensors[f"{stem}.scale"] = Tensor.encode(own / factors)
        tensors[f"{stem}.input_scale"] = Tensor.encode(rng.uniform(1, 2, len(factors)))
    return plain | tensors


def nvfp4(family=TinyModel, **fields):
    return family(type="NVFP4", types={"token_embd": "Q8_0"}, ffn=64, n_vocab=320, **fields)


SCALED = {
    **{name: nvfp4(architecture=name) for name in ("llama", "gpt-oss", "qwen3next")},
    "gemma4": nvfp4(TinyGemma, n_experts=4),
    "joined": nvfp4(architecture="qwen35moe", joined=("attn_qkv", "ffn_gate_up_exps")),
}


@pytest.mark.parametrize("name", SCALED)
def test_the_scales_beside_nvfp4_matrices_change_no_bit(ntx, tmp_path, name):
    model, path = SCALED[name], tmp_path / "model.gguf"
    steps = np.split(np.random.default_rng(2).integers(MIN_VOCAB, size=20), [16, 19])

    def logits(tensors):
        write_gguf(path, model.all_metadata(), tensors)
        with serving(ntx, path, "--backend", "cpu") as worker:
            sequence = worker.sequence()
            return np.concatenate([sequence.feed(tokens) for tokens in steps])

    assert_same_bits(logits(with_matrix_scales(model)), logits(model.all_tensors()))
