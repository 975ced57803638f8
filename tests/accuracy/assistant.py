"""Gemma 4's assistant in float64, and its logits under llama.cpp f5e6915c2, which this remakes:

python3 -m tests.accuracy.assistant PATH/libllama.so
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.accuracy.libllama import Library
from tests.accuracy.recorded import COLUMNS, RECORDINGS, gemma
from tests.accuracy.reference import Gemma
from tests.support.tiny import MIN_VOCAB, companion_path
from tests.support.tiny_assistant import TinyAssistant

# As in the real ones, the last two layers are of either kind, and earlier ones are too.
TARGET = gemma(n_layers=5, head_size=256, n_heads=2)
ASSISTANT = TinyAssistant.of(TARGET, n_heads=4)
TOKENS = np.random.default_rng(3).integers(MIN_VOCAB, size=110)
STARTS, DEPTH = (1, 3, 70, 100), 4  # after so many tokens, a chain of so many is drafted from
RECORDING = RECORDINGS / "gemma4-assistant.npz"


class Target(Gemma):
    """It keeps the keys and values of its last layer of each kind, as [head][token][size]."""

    def attention(self, layer, x, window):
        self.seen = []
        y = super().attention(layer, x, window)
        keys, values = zip(*self.seen, strict=True)
        self.keep(window, (np.array(keys), np.array(values)))
        return y

    def attend(self, q, k, v, sink, visible):
        self.seen.append((k, v))
        return super().attend(q, k, v, sink, visible)

    def keep(self, window, cache):
        self.caches[window] = cache

    def states(self, tokens):
        self.caches = {}
        return self.norm("output_norm", self.residuals(tokens))


class Assistant(Gemma):
    TARGET = Target

    def drafts(self):
        """DEPTH rows of logits for each of STARTS."""
        target, rows = self.TARGET(TARGET, self.rounding), []
        states, self.caches = target.states(TOKENS), target.caches
        for start in STARTS:
            h = states[start - 1]
            for depth, token in enumerate(TOKENS[start:][:DEPTH]):
                self.n_committed, self.depth = start, depth
                embedded = target.values["token_embd"][token] * self.embedding_scale()
                x = self.times("nextn.pre_projection", np.hstack([embedded, h])[None])
                for number in range(self.model.n_layers):
                    x = self.layer(number, x)
                rows.append(self.times("output", self.norm("output_norm", x))[0])
                h = self.next_state(x)[0]
        return np.array(rows)

    def embedding_scale(self):
        return TARGET.hidden**0.5

    def next_state(self, x):
        return self.times("nextn.post_projection", self.norm("output_norm", x))

    def position(self):
        return self.n_committed

    def first_seen(self, window):
        return max(self.n_committed + 1 - window, 0) if window else 0

    def attention(self, layer, x, window):
        seen = slice(self.first_seen(window), self.n_committed)
        keys, values = (side[:, seen] for side in self.caches[window])
        q = self.times(f"{layer}.attn_q", self.norm(f"{layer}.attn_norm", x))
        q = self.norm(f"{layer}.attn_q_norm", q.reshape(self.model.n_heads, 1, -1))
        q = self.half(self.turn(q.repeat(self.position() + 1, 1), window)[:, -1:])
        group = len(q) // len(keys)
        y = [
            self.attend(q[h], keys[h // group], values[h // group], -np.inf, True)
            for h in range(len(q))
        ]
        return self.times(f"{layer}.attn_output", np.hstack(y))


def write_pair(folder):
    """The target's path, and a digest of both files."""
    path = TARGET.write(folder / "model.gguf")
    both = path.read_bytes() + ASSISTANT.write_beside(path).read_bytes()
    return path, hashlib.sha256(both).hexdigest()


def run(library, path, n_committed):
    """As llama.cpp's drafter feeds it."""
    with (
        library.open(TARGET, path, keeps_states=True) as target,
        library.open(TARGET, companion_path(path), is_mtp=True, beside=target) as assistant,
    ):
        target.feed(TOKENS[:n_committed])
        state = target.states(n_committed)[-1:]
        for token in TOKENS[n_committed:][:DEPTH]:
            assistant.n_tokens = n_committed
            yield assistant.feed([token], state)[0]
            state = assistant.states(1)


def main(library_path):
    library = Library(library_path)
    with tempfile.TemporaryDirectory() as folder:
        path, digest = write_pair(Path(folder))
        logits = np.array([row for start in STARTS for row in run(library, path, start)])
    np.savez_compressed(RECORDING, digest=digest, logits=logits[:, COLUMNS])


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
