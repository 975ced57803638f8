"""Remakes tests/accuracy/recordings/ with a build of llama.cpp f5e6915c2.

python3 -m tests.accuracy.record PATH/libllama.so [NAME ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.accuracy.libllama import Library
from tests.accuracy.oracle import N_GUESSES, choose_tokens
from tests.accuracy.recorded import (
    COLUMNS,
    LAYOUTS,
    MODELS,
    RECORDINGS,
    Recording,
    digest,
    laid_out,
)
from tests.support.tiny import companion_path


def run(library, model, path, tokens):
    """llama.cpp's logits, and those of the MTP block as its drafter feeds it."""
    with library.open(model, path) as target:
        results = {"logits": target.feed(tokens)}
        if not model.mtp:
            return results
        states = target.states(len(tokens))
    states = np.vstack([np.zeros_like(states[0]), states])
    path = companion_path(path) if model.mtp == "companion" else path
    with library.open(model, path, is_mtp=True) as block:
        rows = [block.feed(tokens[:-N_GUESSES], states)]
        for guess in tokens[-N_GUESSES:]:
            rows.append(block.feed([guess], block.states(len(rows[-1]))[-1:]))
    return results | {"mtp_logits": np.vstack(rows)}


def record(library, name, folder):
    """The layouts share one recording, once llama.cpp's logits for each have agreed with it."""
    tokens, digests, runs = choose_tokens(MODELS[name]), [], []
    for layout in LAYOUTS[name]:
        model = laid_out(name, layout)
        path = model.write(folder / "model.gguf")
        digests.append(digest(model, path))
        runs.append(run(library, model, path, tokens))
    kept = {key: logits[:, COLUMNS] for key, logits in runs[0].items()}
    recorded = Recording(name, {"digests": digests, "tokens": tokens} | kept)
    for layout, results in zip(LAYOUTS[name], runs, strict=True):
        print(f"{name} ({layout})")
        recorded.target.check(results["logits"])
        if recorded.model.mtp:
            recorded.mtp.check(results["mtp_logits"])
    np.savez_compressed(RECORDINGS / f"{name}.npz", **recorded.arrays)


def main(path, *names):
    library = Library(path)
    with tempfile.TemporaryDirectory() as folder:
        for name in names or MODELS:
            record(library, name, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
