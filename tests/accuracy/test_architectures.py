"""Each architecture's logits against llama.cpp's, however the tokens reach the worker."""

import hashlib
import os
import signal
import string
import subprocess
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.accuracy.reference import MARGIN, Forward, distance, exact_and_tolerance, scaled, softmax
from tests.support.driver import ROOT, chain, serving
from tests.support.tiny import BOS, FIRST_BYTE, MIN_VOCAB, PIECES, TinyModel

N_TOKENS = 110  # past a page of the KV cache, and several windows
START = [BOS, MIN_VOCAB - len(PIECES)]  # llama.cpp begins a text with <s> and a space
ALPHABET = [FIRST_BYTE + ord(c) for c in string.ascii_uppercase + string.digits]  # no piece's parts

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


def near_ties(exact, rounded, tokens):
    """The positions at which rounding might choose another expert, and rightly so."""
    exact.logits(tokens)
    rounded.logits(tokens)
    scores, n_choices = np.array(exact.scores), exact.model.n_choices
    # Both scores of a pair may be off. The median token's, since a tie upsets some tokens' scores.
    errors = np.median(np.abs(rounded.scores - scores).max(-1), axis=-1, keepdims=True)
    ranked = np.sort(scores)
    gaps = ranked[..., -n_choices] - ranked[..., -n_choices - 1]
    return np.flatnonzero((gaps < 3 * MARGIN * errors).any(0))


def choose_tokens(model):
    """Random ones, for each of which every router's choice is clear."""
    rng = np.random.default_rng(5)
    tokens = np.array([*START, *rng.choice(ALPHABET, N_TOKENS - len(START))])
    passes = Forward(model), Forward(model, rounding=True)
    while model.n_experts and len(ties := near_ties(*passes, tokens)):
        assert ties[0] >= len(START), "give the model another seed"
        tokens[ties] = rng.choice(ALPHABET, len(ties))
    return tokens


def run_llama_cpp(llama_cpp, path, tokens):
    """Its logits at every position."""
    text = bytes(int(token - FIRST_BYTE) for token in tokens[len(START) :]).decode()
    output = path.with_name("results.gguf")
    # llama.cpp's flash attention on the CPU sums in halves, so it is the lesser reference.
    options = ["-c", "256", "-fa", "off", "-t", "1", "--output", output]
    subprocess.run([llama_cpp / "llama-results", "-m", path, "-p", text, *options], check=True)
    results = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    np.testing.assert_array_equal(results["tokens"], tokens)
    return results["logits"].reshape(len(tokens), -1)


@dataclass
class Case:
    model: TinyModel
    path: Path
    tokens: np.ndarray
    theirs: np.ndarray
    tolerance: float

    def check(self, logits, first=0):
        """`logits` are those of the tokens from position `first` on."""
        apart = distance(logits, self.theirs[first : first + len(logits)])
        print(f"distance {apart:.2g}, tolerance {self.tolerance:.2g}")
        assert apart <= self.tolerance


@pytest.fixture(scope="module")
def case_of(request, download_cache, tmp_path_factory):
    @cache
    def make(name):
        model = MODELS[name]
        path = model.write(tmp_path_factory.mktemp("architecture") / "model.gguf")
        # Kept under a digest of the model, so that a machine without llama.cpp can be given it.
        digest = hashlib.sha256(path.read_bytes() + bytes(N_TOKENS)).hexdigest()
        kept = download_cache / f"llama-logits-{digest[:16]}.npz"
        if not kept.exists():
            llama_cpp, tokens = request.getfixturevalue("llama_cpp"), choose_tokens(model)
            np.savez(kept, tokens, run_llama_cpp(llama_cpp, path, tokens))
        tokens, theirs = np.load(kept).values()
        return Case(model, path, tokens, theirs, exact_and_tolerance(model, tokens)[1])

    return make


def check_a_prompt_and_decoding(worker, case):
    sequence = worker.sequence()
    steps = np.split(case.tokens, [70, 75, *range(100, N_TOKENS)])
    case.check(np.concatenate([sequence.feed(tokens) for tokens in steps]))
    case.check(worker.sequence().decode(case.tokens[:30]))


def check_a_tree(worker, case, n_before, depth):
    """The text runs through a tree, in which each of its tokens has an elder sibling."""
    sequence, _ = worker.open()
    worker.step(sequence, chain(case.tokens[:n_before]), n_keep=0)
    nodes, path = [], [ROOT]
    for token in case.tokens[n_before : n_before + depth]:
        nodes += [(token + 1, path[-1]), (token, path[-1])]
        path.append(len(nodes) - 1)
    case.check(worker.step(sequence, nodes, commit=n_before - 1, rows=path[1:]), n_before)

    end = n_before + depth
    after = chain(case.tokens[end : end + 3])
    case.check(worker.step(sequence, after, commit=path[-1], rows=range(3)), end)


def check_sequences_in_one_pass(worker, case):
    spans = [(3, 1), (90, 1), (20, 9), (60, 6), (40, 1)]  # tokens before, and in the pass
    ids = [worker.open()[0] for _ in spans]
    for sequence, (n_before, _) in zip(ids, spans, strict=True):
        worker.step(sequence, chain(case.tokens[:n_before]), n_keep=0)
    pid = worker.stats()["worker_pid"]
    os.kill(pid, signal.SIGSTOP)  # so that it finds all the steps waiting
    try:
        waits = [
            worker.begin(sequence, chain(case.tokens[at : at + n]), commit=at - 1, rows=range(n))
            for sequence, (at, n) in zip(ids, spans, strict=True)
        ]
    finally:
        os.kill(pid, signal.SIGCONT)
    for wait, (at, _) in zip(waits, spans, strict=True):
        case.check(wait(), at)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_llama_cpp(ntx, backend, case_of, name):
    case = case_of(name)
    with serving(ntx, case.path, "--backend", backend) as worker:
        check_a_prompt_and_decoding(worker, case)
        check_a_tree(worker, case, n_before=5, depth=4)
        check_a_tree(worker, case, n_before=50, depth=case.model.window + 8)
        check_sequences_in_one_pass(worker, case)


def without(role, model):
    names = [name for name in model.all_tensors() if name.endswith(role)]
    assert names
    return Forward(replace(model, tensors=model.tensors | dict.fromkeys(names)))


def lacking(*roles):
    return {f"no {role}": partial(without, role) for role in roles}


def changed(**fields):
    return lambda model: Forward(replace(model, **fields))


class Unclamped(Forward):
    LIMIT = np.inf


class Unnormalized(Forward):
    def expert_weights(self, scores):
        return np.where(super().expert_weights(scores) > 0, softmax(scores), 0)


class NeighboursPaired(Forward):
    def pairs(self, x):
        return x[..., ::2], x[..., 1::2]


class WindowsEverywhere(Forward):
    def window(self, layer):
        return self.model.window


QKV_BIASES = lacking("attn_q.bias", "attn_k.bias", "attn_v.bias")
HEAD_NORMS = lacking("attn_q_norm.weight", "attn_k_norm.weight")
NO_YARN = {"linear": changed(yarn_ctx_size=None), "other context": changed(yarn_ctx_size=512)}
NO_FACTOR = {"no attn_factor": changed(metadata={})}
ROUTING = {"unnormalized": Unnormalized, "one choice": changed(n_choices=1)}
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
