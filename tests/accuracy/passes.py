"""The ways in which a text reaches the worker. A `case` has its tokens, and checks its logits."""

import os
import signal

import numpy as np

from tests.accuracy.oracle import N_TOKENS
from tests.support.driver import ROOT, chain


def check_a_prompt_and_decoding(worker, case):
    sequence = worker.sequence()
    steps = np.split(case.tokens, [70, 75, *range(100, N_TOKENS)])
    case.check(np.concatenate([sequence.feed(tokens) for tokens in steps]))
    case.check(worker.sequence().decode(case.tokens[:30]))


def check_a_tree(worker, case, n_before, depth):
    """The text runs through a tree, in which each of its tokens has an elder sibling."""
    sequence, _ = worker.open()
    worker.step(sequence, chain(case.tokens[:n_before]), n_keep=0, n_certain=n_before)
    nodes, path = [], [ROOT]
    for token in case.tokens[n_before : n_before + depth]:
        nodes += [(token + 1, path[-1]), (token, path[-1])]
        path.append(len(nodes) - 1)
    case.check(worker.step(sequence, nodes, commit=n_before - 1, rows=path[1:]), n_before)

    end = n_before + depth
    after = chain(case.tokens[end : end + 3])
    case.check(worker.step(sequence, after, commit=path[-1], rows=range(3)), end)


def check_sequences_in_one_pass(worker, case):
    # The tokens before the pass, those in it, and how many of these are certain.
    spans = [(3, 1, 1), (90, 1, 0), (20, 9, 9), (60, 6, 2), (40, 1, 1)]
    ids = [worker.open()[0] for _ in spans]
    for sequence, (n_before, *_) in zip(ids, spans, strict=True):
        worker.step(sequence, chain(case.tokens[:n_before]), n_keep=0, n_certain=n_before)
    pid = worker.stats()["worker_pid"]
    os.kill(pid, signal.SIGSTOP)  # so that it finds all the steps waiting
    try:
        waits = [
            worker.begin(
                sequence,
                chain(case.tokens[at : at + n]),
                commit=at - 1,
                rows=range(n),
                n_certain=n_certain,
            )
            for sequence, (at, n, n_certain) in zip(ids, spans, strict=True)
        ]
    finally:
        os.kill(pid, signal.SIGCONT)
    for wait, (at, *_) in zip(waits, spans, strict=True):
        case.check(wait(), at)
