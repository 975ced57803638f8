"""Logits of tiny models against a float64 forward pass and against llama.cpp."""

import hashlib
import subprocess
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.accuracy.reference import Forward, distance, exact_and_tolerance, scaled
from tests.support.driver import serving
from tests.support.tiny import MIN_VOCAB, TYPES, TinyModel

# Past one page of the KV cache; a batch such as a draft; and plain decoding.
STEPS = (70, 5, 1, 1, 1, 1)
TOKENS = np.random.default_rng(1).integers(MIN_VOCAB, size=sum(STEPS))

MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
PLACES = ("token_embd", "output", *MATRICES, "blk.1.attn_k", "blk.1.ffn_up")
NARROW = {"hidden": 96, "ffn": 160, "n_heads": 3, "n_kv_heads": 1, "n_vocab": 331}
# Without 8-bit activations the tolerance is twenty times smaller.
precise = partial(TinyModel, type="F16")
MODELS = {
    **{type: TinyModel(type=type) for type in TYPES},
    "all types in one model": TinyModel(types=dict(zip(PLACES, TYPES, strict=True))),
    "tied embeddings": precise(tied=True),
    "tied K-quant embeddings": TinyModel(tied=True, type="Q6_K"),
    "rope_freqs": precise(rope_freqs=True, rope_base=500000),
    "linear scaling": precise(rope_scale=4),
    "large epsilon": precise(metadata={"llama.attention.layer_norm_rms_epsilon": 0.01}),
    "head larger than hidden / heads": precise(head_size=128),
    "head smaller than hidden / heads": precise(head_size=40),
    "largest head": precise(head_size=256, n_heads=2, n_kv_heads=1),
    "head of 100": precise(hidden=200, ffn=264, n_heads=2),
    "1 query head a KV head": precise(n_kv_heads=4),
    "3 query heads a KV head": precise(hidden=384, n_heads=6),
    "7 query heads a KV head": precise(hidden=448, n_heads=7, n_kv_heads=1),
    "12 query heads a KV head": precise(n_heads=24, head_size=128),  # Qwen3-Coder-480B
    "16 query heads a KV head": precise(n_heads=16, n_kv_heads=1, head_size=128),  # Qwen3-235B
    **{f"odd rows in {t}": TinyModel(type=t, **NARROW) for t in ("BF16", "Q5_0", "Q8_0")},
}


@pytest.fixture
def logits_of(ntx, backend, tmp_path):
    def run(model, *options):
        path = model.write(tmp_path / "model.gguf")
        with serving(ntx, path, "--backend", backend, *options) as worker:
            sequence = worker.sequence()
            steps = np.split(TOKENS, np.cumsum(STEPS)[:-1])
            return np.concatenate([sequence.feed(tokens) for tokens in steps])

    return run


def assert_right(logits, model):
    exact, tolerance = exact_and_tolerance(model, TOKENS)
    print(f"distance {distance(logits, exact):.2g}, tolerance {tolerance:.2g}")
    assert distance(logits, exact) <= tolerance


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_float64(logits_of, name):
    assert_right(logits_of(MODELS[name]), MODELS[name])


def test_matmul_chooses_a_gpus_tensor_cores(logits_of, backend):
    model = MODELS["Q4_K"]
    f16, int8, auto = (logits_of(model, "--matmul", path) for path in ("f16", "int8", "auto"))
    for logits in (f16, int8, auto):
        assert_right(logits, model)
    assert np.array_equal(f16, int8) == (backend == "cpu")
    assert np.array_equal(auto, logits_of(model))


def test_vectors_that_are_loaded_in_several_lots(logits_of):
    """The output's bias is so long that a lot has room for only 16 layers."""
    bias = np.random.default_rng(2).normal(0, 0.5, 1 << 16)
    shape = {"n_layers": 18, "hidden": 32, "ffn": 32, "n_vocab": len(bias), "tied": True}
    model = precise(architecture="qwen2", tensors={"output.bias": bias}, **shape)
    assert_right(logits_of(model), model)


def test_the_tolerance_rejects_small_faults(logits_of):
    model = TinyModel(rope_freqs=True, rope_scale=1.25)
    faults = {
        "rope_freqs ignored": replace(model, rope_freqs=False),
        "scaling ignored": replace(model, rope_scale=None),
        "another base": replace(model, rope_base=20000),
        "another epsilon": replace(
            model, metadata={"llama.attention.layer_norm_rms_epsilon": 1e-3}
        ),
        "scores a tenth too high": scaled(model, {"attn_q": 1.1}),
        "one block of each row lost": scaled(model, {"ffn_down": np.arange(model.ffn) >= 32}),
    }
    logits = logits_of(model)
    assert_right(logits, model)
    for name, faulty in faults.items():
        exact, tolerance = exact_and_tolerance(faulty, TOKENS)
        assert distance(logits, exact) > tolerance, name


@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_activations_beyond_the_range_of_a_half_stay_right(logits_of, type):
    model = scaled(TinyModel(type=type), {"ffn_gate": 1000, "ffn_up": 1000})
    assert_right(logits_of(model), model)


# With scores this large a rounding picks another key, so only finiteness can be asked for.
@pytest.mark.parametrize(
    "factors",
    [{"attn_q": 500, "attn_k": 500}, {"attn_q": 1e5, "attn_k": 1e5, "attn_v": 1e5}],
    ids=["scores", "queries, keys and values"],
)
def test_attention_beyond_the_range_of_a_half_stays_finite(logits_of, factors):
    logits = logits_of(scaled(TinyModel(), factors))
    assert np.isfinite(logits).all()
    assert logits.std(axis=-1).min() > 0.5  # the output matrix gives a normalized input about 1


def run_llama_cpp(llama_cpp, path, n_tokens):
    """Some tokens, and llama.cpp's logits for the last of them."""
    # A token for each character, after <s> and a space.
    text = "".join(np.random.default_rng(2).choice(list("0123456789ABCDEFGHIJ"), n_tokens - 2))
    # llama.cpp's flash attention on the CPU sums in halves, so it is the lesser reference.
    options = ["-c", "4096", "-b", "4096", "-fa", "off", "-t", "1", "--no-warmup", "--save-logits"]
    command = [llama_cpp / "llama-debug", "-m", path, "-p", text, *options]
    subprocess.run([*command, "--logits-output-dir", path.parent], check=True)
    tokens = np.fromfile(path.with_name(f"llamacpp-{path.stem}-tokens.bin"), np.int32)
    assert len(tokens) == n_tokens
    return tokens, np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in TYPES])
def test_the_reference_reads_models_as_llama_cpp_does(llama_cpp, tmp_path, name):
    tokens, theirs = run_llama_cpp(llama_cpp, MODELS[name].write(tmp_path / "model.gguf"), 20)
    exact, tolerance = exact_and_tolerance(MODELS[name], tokens)
    assert distance(theirs, exact[-1]) <= tolerance


# How Llama 3.1 and gpt-oss reach far, and the nearest thing to it that would be wrong.
FAR = {
    "rope_freqs": ({"rope_freqs": True, "rope_base": 500000}, {"rope_freqs": False}),
    "YaRN": (
        {"architecture": "qwen3", "rope_base": 150000, "rope_scale": 32, "yarn_ctx_size": 4096},
        {"yarn_ctx_size": 2048},
    ),
}


@pytest.mark.parametrize("name", FAR)
def test_scaled_rope_matches_llama_cpp_at_position_4000(
    ntx, backend, request, download_cache, tmp_path, name
):
    fields, fault = FAR[name]
    model = precise(hidden=128, n_heads=2, n_kv_heads=1, **fields)
    # The larger gain sharpens attention, which over 4,000 keys would average positions away.
    model = scaled(model, {"attn_norm": 2})
    path = model.write(tmp_path / "model.gguf")
    # Kept under a digest of the model, so that a machine without llama.cpp can be given it.
    kept = download_cache / f"llama-logits-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.npz"
    if not kept.exists():
        np.savez(kept, *run_llama_cpp(request.getfixturevalue("llama_cpp"), path, 4001))
    tokens, theirs = np.load(kept).values()
    with serving(ntx, path, "--backend", backend) as worker:
        sequence = worker.sequence()
        sequence.feed(tokens[:-1], n_rows=0)
        (ours,) = sequence.feed(tokens[-1:])

    _, tolerance = exact_and_tolerance(model, tokens)
    faulty = Forward(replace(model, **fault)).logits(tokens)
    print(f"distance {distance(ours, theirs):.2g}, tolerance {tolerance:.2g}")
    assert distance(ours, theirs) <= tolerance < distance(faulty[-1], theirs)
