"""Logits against llama.cpp's, for the types of few bits and of code tables."""

from dataclasses import replace
from functools import partial

import pytest

from tests.accuracy.oracle import make_case
from tests.accuracy.passes import check_a_prompt_and_decoding
from tests.accuracy.reference import Forward, distance
from tests.support.driver import serving
from tests.support.tiny import SMALL_TYPES, Tensor, TinyModel

# A model's type is that of every matrix, the embedding table too.
small = partial(TinyModel, n_layers=1, n_vocab=320)
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
PLACES = ("token_embd", "output", *MATRICES, "blk.1.ffn_up")
NARROW = {"hidden": 96, "ffn": 160, "n_heads": 3, "n_kv_heads": 1}
MODELS = {
    **{type: small(type=type) for type in SMALL_TYPES},
    "all in one model": small(n_layers=2, types=dict(zip(PLACES, SMALL_TYPES, strict=True))),
    **{f"odd rows in {t}": small(type=t, tied=True, **NARROW) for t in ("MXFP4", "IQ4_NL")},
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
