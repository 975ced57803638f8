"""A tiny model, a text, and llama.cpp's logits at each position of it."""

import hashlib
import os
import string
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.accuracy.reference import MARGIN, Forward, distance, exact_and_tolerance
from tests.support.tiny import BOS, FIRST_BYTE, MIN_VOCAB, PIECES, TinyModel

N_TOKENS = 110  # past a page of the KV cache, and several windows
N_LONG_TOKENS = 270  # for DeepSeek V4: past two blocks of 128
N_GUESSES = 4  # the last of them, to an MTP block
START = [BOS, MIN_VOCAB - len(PIECES)]  # llama.cpp begins a text with <s> and a space
ALPHABET = [FIRST_BYTE + ord(c) for c in string.ascii_uppercase + string.digits]  # no piece's parts


def router_scores(forward, tokens):
    """[layer][token][expert], with the MTP block as the last layer."""
    forward.logits(tokens)
    scores, blocks = forward.scores, forward.block_scores
    if forward.model.mtp:
        forward.mtp_logits(*np.split(tokens, [-N_GUESSES]))
        scores.append(forward.scores[-1])
        forward.block_scores |= blocks  # the model's own, for the guesses too
    return np.array(scores)


def is_near_tie(exact, rounded, n_choices, is_of_keys=False):
    """For each token of scores that are [layer][token][candidate]."""
    # Both scores of a pair may be off. The median token's, since a tie upsets some tokens' scores.
    errors = np.median(np.abs(rounded - exact).max(-1), axis=-1, keepdims=True)
    if is_of_keys:  # a tie upsets one for all later tokens; the worst is about 4 times the median
        errors = [[4 * np.median(apart[apart > 0])] for apart in np.abs(rounded - exact)]
    ranked = np.sort(exact)
    gaps = ranked[..., -n_choices] - ranked[..., -n_choices - 1]
    return (gaps < 3 * MARGIN * np.array(errors)).any(0)


def near_ties(exact, rounded, tokens):
    """The positions at which rounding might choose another expert or block, and rightly so."""
    scores, n_choices = router_scores(exact, tokens), exact.model.n_choices
    is_tied = is_near_tie(scores, router_scores(rounded, tokens), n_choices)
    if exact.block_scores:
        blocks = (np.array(list(f.block_scores.values())) for f in (exact, rounded))
        budget, size = exact.model.index_budget, exact.model.index_block()
        has_choice = np.arange(len(tokens)) + 1 >= budget + size
        is_tied |= has_choice & is_near_tie(*blocks, budget // size, is_of_keys=True)
    return np.flatnonzero(is_tied)


def choose_tokens(model, start=()):
    """Random ones after `start`, for each of which every router's choice is clear."""
    rng = np.random.default_rng(5)
    count = N_LONG_TOKENS if model.architecture == "deepseek4" else N_TOKENS
    tokens = np.array([*start, *rng.choice(ALPHABET, count - len(start))])
    passes = Forward(model), Forward(model, rounding=True)
    passes[1].leader = passes[0]  # or one tie would upset the next layer's scores throughout
    n_settled = 0  # these stay, though later tokens move the estimate of errors a little
    while model.n_experts:
        ties = near_ties(*passes, tokens)
        if not len(ties := ties[ties >= n_settled]):
            break
        n_settled = ties[0]
        assert n_settled >= len(start), "give the model another seed"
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


def make_case(request, model, folder):
    path = model.write(folder / "model.gguf")
    # Kept under a digest of the model, so that a machine without llama.cpp can be given it.
    digest = hashlib.sha256(path.read_bytes() + bytes(N_TOKENS)).hexdigest()
    kept = request.getfixturevalue("download_cache") / f"llama-logits-{digest[:16]}.npz"
    if not kept.exists():
        llama_cpp, tokens = request.getfixturevalue("llama_cpp"), choose_tokens(model, START)
        logits, partial = run_llama_cpp(llama_cpp, path, tokens), f"{kept}.{os.getpid()}.npz"
        np.savez(partial, tokens, logits)
        Path(partial).rename(kept)
    tokens, theirs = np.load(kept).values()
    return Case(model, path, tokens, theirs, exact_and_tolerance(model, tokens)[1])
