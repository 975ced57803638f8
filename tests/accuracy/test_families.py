"""The newer families and their MTP blocks, in each layout, against the reference and llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFValueType

from tests.accuracy.oracle import N_GUESSES, N_TOKENS
from tests.accuracy.passes import (
    check_a_prompt_and_decoding,
    check_a_tree,
    check_sequences_in_one_pass,
)
from tests.accuracy.recorded import (
    LAYOUTS,
    MODELS,
    deepseek,
    deepseek4,
    gemma,
    glm,
    glm_flash,
    inkling,
    precise,
    recording,
)
from tests.accuracy.reference import distance, exact_and_tolerance, mtp_exact_and_tolerance
from tests.support.driver import ROOT, assert_same_bits, chain, serving
from tests.support.tiny import MIN_VOCAB, NGRAM_TABLE, Tensor, TinyModel, companion_path

FILES = [(name, layout) for name in MODELS for layout in LAYOUTS[name]]
TOKENS = np.random.default_rng(6).integers(MIN_VOCAB, size=300)


@pytest.mark.parametrize(("name", "layout"), FILES)
def test_logits(ntx, backend, tmp_path, name, layout):
    case = recording(name)
    with serving(ntx, case.write(layout, tmp_path), "--backend", backend) as worker:
        check_a_prompt_and_decoding(worker, case)
        check_a_tree(worker, case, n_before=2, depth=4)  # within the convolution's reach
        check_a_tree(worker, case, n_before=50, depth=32)
        if len(case.tokens) > N_TOKENS:  # a block of 128 ends within the tree
            check_a_tree(worker, case, n_before=240, depth=24)
        check_sequences_in_one_pass(worker, case)


def check_drafts(worker, case):
    """One draft after each way in which the model may have taken its last tokens."""
    sequence, _ = worker.open()
    tokens, n_fed, last = case.tokens, 0, ROOT
    rest = len(tokens) - N_GUESSES - 81
    for count, is_certain in [(0, 1), (1, 1), (2, 0), (67, 1), (1, 1), (9, 0), (rest, 1)]:
        if count:
            nodes = chain(tokens[n_fed : n_fed + count])
            rejected = [] if is_certain else [(7, ROOT), (8, count - 1)]
            worker.step(sequence, nodes + rejected, commit=ROOT, n_certain=count * is_certain)
            n_fed, last = n_fed + count, count - 1
        row = worker.step(sequence, [(tokens[n_fed], ROOT)], commit=last, rows=[0], mtp=True)
        case.mtp.check(row, n_fed)

    # The last draft grows into a tree, in which each guess has an elder sibling.
    assert n_fed + 1 == len(tokens) - N_GUESSES
    for depth, token in enumerate(tokens[-N_GUESSES:]):
        nodes = [(token + 1, 2 * depth), (token, 2 * depth)]
        row = worker.step(sequence, nodes, rows=[2 * depth + 2], mtp=True)
        case.mtp.check(row, n_fed + 1 + depth)
    after = worker.step(sequence, chain(tokens[n_fed:]), commit=ROOT, rows=range(N_GUESSES + 1))
    case.check(after, n_fed)


@pytest.mark.parametrize(("name", "layout"), [file for file in FILES if MODELS[file[0]].mtp])
def test_logits_of_the_mtp_block(ntx, backend, tmp_path, name, layout):
    case = recording(name)
    options = "--backend", backend, "--draft-model", "mtp"
    with serving(ntx, case.write(layout, tmp_path), *options) as worker:
        check_drafts(worker, case)


def logits_of(ntx, backend, model, path):
    with serving(ntx, model.write(path), "--backend", backend) as worker:
        sequence = worker.sequence()
        steps = np.split(TOKENS, [200, 290, 297, 298, 299])
        return np.concatenate([sequence.feed(tokens) for tokens in steps])


def hybrid(**fields):
    return precise(architecture="qwen35", n_layers=2, attention_interval=2, **fields)


def with_decay(factor):
    model = hybrid()
    return replace(model, tensors={"blk.0.ssm_a": model.weights()["blk.0.ssm_a"].data * factor})


def with_ngram_rows(n_rows):
    """So many for each head. Every expert and block is chosen, so that none can tie."""
    wide = {"head_offsets": [n_rows * head for head in range(4)], "head_vocab_sizes": [n_rows] * 4}
    table = Tensor.random(np.random.default_rng(7), (4 * n_rows, 32), "F16", 0.2)
    return precise(
        architecture="qwen4exp",
        n_experts=2,
        index_budget=512,
        metadata={f"qwen4exp.ple.{k}": (v, GGUFValueType.UINT64) for k, v in wide.items()},
        tensors={f"{NGRAM_TABLE}.weight": table},
    )


def with_faint_router():
    """The router reads one column, which a large mean of the embeddings keeps positive."""
    model = inkling(n_layers=1, n_experts=2)
    tensors, first = model.weights(), np.eye(1, model.hidden)
    changed = {
        "token_embd.weight": tensors["token_embd.weight"].values() + first,
        "blk.0.attn_output.weight": tensors["blk.0.attn_output.weight"].values() * 0,
        "blk.0.ffn_res_query.weight": first[0] * 10,
        "blk.0.ffn_norm.weight": np.ones(model.hidden),
        "blk.0.ffn_gate_inp.weight": first * [[-1.8], [-1.9]],
    }
    return replace(model, tensors=changed)


def with_repeated_experts():
    """Files from which experts were pruned may list one twice for a token."""
    model = deepseek4(n_layers=1)
    table = np.random.default_rng(7).integers(3, size=(model.n_vocab, 2), dtype=np.int32)
    return replace(model, tensors={"blk.0.ffn_gate_tid2eid.weight": Tensor(table, "I32")})


CHOOSING_ALL = {"n_experts": 2, "index_budget": 512}  # so that nothing can tie
CONVERTED_V4_TYPES = {  # from a checkpoint in FP4, BF16 and FP8, of which the last becomes Q8_0
    **{f"ffn_{role}_exps": "MXFP4" for role in ("gate", "up", "down")},
    **{f"{of}_compressor_{role}": "BF16" for of in ("attn", "indexer") for role in ("kv", "gate")},
    **dict.fromkeys(("token_embd", "output", "ffn_gate_inp", "proj"), "BF16"),
}
SHAPES = {
    "quantized GLM-5.3-Flash": glm_flash(type="Q8_0", types={"fn": "Q8_0"}, **CHOOSING_ALL),
    "compressed keys with every delay": deepseek4(n_layers=5, block_sizes=(4,), **CHOOSING_ALL),
    "the heads and window of V4, quantized": deepseek4(
        type="Q8_0", block_sizes=(128,), head_size=512, rope_size=64, window=128, **CHOOSING_ALL
    ),
    "V4 in the converter's types": deepseek4(type="Q8_0", types=CONVERTED_V4_TYPES, **CHOOSING_ALL),
    "V4 with an MTP block that is only counted": deepseek4(
        **CHOOSING_ALL, metadata={"deepseek4.nextn_predict_layers": 1}
    ),
    "an expert that is listed twice": with_repeated_experts(),
    "quantized latent attention with whole queries": deepseek(
        type="Q8_0", n_experts=2, query_rank=0
    ),
    "the latent heads of V3": deepseek(n_heads=128, n_experts=2, head_size=48, rope_size=16),
    "quantized Inkling with a window above a page": inkling(
        type="Q8_0", n_layers=1, n_experts=2, window=100
    ),
    "Inkling with windows alone": inkling(n_layers=2, n_experts=2, head_size=20),
    "a loop over a group, up to the last layer": inkling(
        architecture="inkling2_loop", n_layers=4, n_experts=2, loop=(2, 4, 2)
    ),
    "a loop of one round": inkling(
        architecture="inkling2_loop", n_experts=2, group_size=1, loop=(1, 3, 1)
    ),
    "a router whose sigmoids are all but 0": with_faint_router(),
    "Gemma with windows alone": gemma(n_layers=1),
    "an n-gram table of twice its cache": with_ngram_rows(65537),
    "the heads of the 27B": hybrid(n_key_heads=16, n_value_heads=48, head_size=256, n_heads=12),
    "one delta-net head": hybrid(n_key_heads=1, n_value_heads=1),
    "no attention": replace(hybrid(), attention_interval=4),
    "no delta net": replace(hybrid(), attention_interval=1),
    "YaRN on a part of each head": hybrid(head_size=256, rope_scale=4, yarn_ctx_size=128),
    # Trained models have both kinds of head. A product of such decays is beyond a float's range.
    "heads that forget at once": with_decay(100),
    "heads that never forget": with_decay(1e-4),
    "an MTP block that was cut out": hybrid(
        metadata={"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    ),
    "Granite without its optional scales": precise(
        architecture="granite",
        metadata=dict.fromkeys(
            f"granite.{key}" for key in ("attention.scale", "embedding_scale", "residual_scale")
        ),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_other_shapes_match_float64(ntx, backend, tmp_path, name):
    exact, tolerance = exact_and_tolerance(SHAPES[name], TOKENS)
    apart = distance(logits_of(ntx, backend, SHAPES[name], tmp_path / "model.gguf"), exact)
    print(f"distance {apart:.2g}, tolerance {tolerance:.2g}")
    assert apart <= tolerance


def test_drafts_for_prompts_that_are_cut_into_passes_and_share_them(ntx, backend, tmp_path):
    model = hybrid(mtp="inside")
    texts = [np.tile(TOKENS, 8)[:2200], TOKENS[7:], TOKENS[3:9]]
    options = "--backend", backend, "--draft-model", "mtp"
    with serving(ntx, model.write(tmp_path / "model.gguf"), *options) as worker:
        sequences = [worker.sequence() for _ in texts]
        for sequence, text in zip(sequences, texts, strict=True):
            sequence.begin(text[:-1], n_rows=0)
        waits = []
        for sequence, text in zip(sequences, texts, strict=True):
            sequence.finish()
            step = {"commit": len(text) - 2, "rows": [0], "mtp": True}
            waits.append(worker.begin(sequence.id, [(text[-1], ROOT)], **step))
        drafts = [wait() for wait in waits]
        if backend == "cpu":  # a GPU's passes may be longer than any of the prompts
            assert worker.stats()["passes"] > 2 * len(texts)
    for draft, text in zip(drafts, texts, strict=True):
        exact, tolerance = mtp_exact_and_tolerance(model, text)
        assert distance(draft, exact[-1:]) <= tolerance


SAME_MODELS = {
    "the other name of GLM-5.3-Flash": (glm_flash(), glm_flash(architecture="glm5next")),
    "GLM-5.2 without its list of indexers": (
        glm(n_layers=7, sharing_layers=(3, 4, 5)),
        glm(n_layers=7, ctx_size=1 << 20),
    ),
}


@pytest.mark.parametrize("name", SAME_MODELS)
def test_two_ways_to_write_a_model(ntx, tmp_path, name):
    assert_same_bits(
        *(logits_of(ntx, "cpu", m, tmp_path / "model.gguf") for m in SAME_MODELS[name])
    )


def test_the_companion_of_v4_has_its_own_way_to_the_head(ntx, backend, tmp_path):
    model = deepseek4(n_layers=1, mtp="companion", **CHOOSING_ALL)
    own = replace(model, tensors={"output_hc_base.weight": np.array([3, -3, -3, 0])})
    path = model.write(tmp_path / "model.gguf")
    companion_path(own.write(tmp_path / "own.gguf")).replace(companion_path(path))
    with serving(ntx, path, "--backend", backend, "--draft-model", "mtp") as worker:
        sequence = worker.sequence()
        sequence.feed(TOKENS[:20])
        draft = worker.step(sequence.id, [(TOKENS[20], ROOT)], commit=19, rows=[0], mtp=True)
    exact, tolerance = mtp_exact_and_tolerance(own, TOKENS[:21])
    assert distance(draft, exact[-1:]) <= tolerance
    assert distance(draft, mtp_exact_and_tolerance(model, TOKENS[:21])[0][-1:]) > 2 * tolerance


def test_flash_next_converted_with_block_sizes_of_zero(ntx, tmp_path):
    right = replace(MODELS["qwen4exp"], mtp=None)
    blank = replace(right, metadata={"qwen4exp.attention.compress_ratios": [0, 0, 0]})
    assert_same_bits(*(logits_of(ntx, "cpu", m, tmp_path / "model.gguf") for m in (right, blank)))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3moe", "gpt-oss"])
def test_joining_q_k_and_v_changes_no_bit(ntx, tmp_path, architecture):
    apart = TinyModel(architecture=architecture, hidden=64, ffn=64)
    joined = replace(apart, joined=("attn_qkv", "attn_qkv.bias"))
    assert_same_bits(*(logits_of(ntx, "cpu", m, tmp_path / "model.gguf") for m in (apart, joined)))
