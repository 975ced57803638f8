"""The `llama` forward pass in float64, and how far from it an engine may be.

No tolerance here is a chosen number. The pass runs twice: exactly, and with the roundings that
engines make for speed (8-bit activations, attention on halves). An engine that rounds as finely,
in whatever order, lands about as far from the exact logits as the second run does.
"""

import numpy as np

# Two runs with independent rounding errors of one size differ by some tens of percent in how far
# they land, since each distance averages over a whole row of logits. A fault is many times larger.
MARGIN = 2
HALF_BITS, BF16_BITS = 11, 8


def to_bits(x, n_bits):
    """Rounds the significand, but keeps the range."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2**n_bits), exponent - n_bits)


def to_int8(x, block_size):
    blocks = x.reshape(-1, block_size)
    step = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.finfo(float).tiny)
    return (np.round(blocks / step) * step).reshape(x.shape)


def round_activations(x, weight_type):
    """As llama.cpp rounds the input of a matrix; tensor cores take F32 to a half's precision."""
    if weight_type.startswith("Q"):
        return to_int8(x, 256 if weight_type.endswith("K") else 32)
    return to_bits(x, BF16_BITS if weight_type == "BF16" else HALF_BITS)


class Forward:
    def __init__(self, model, rounding=False):
        self.model, self.rounding = model, rounding
        self.epsilon = model.all_metadata()["llama.attention.layer_norm_rms_epsilon"]
        self.tensors = {k.removesuffix(".weight"): v for k, v in model.all_tensors().items()}

    def logits(self, tokens):
        x = self.tensors["token_embd"].values()[tokens]
        for layer in range(self.model.n_layers):
            x = x + self.attention(f"blk.{layer}", x)
            x = x + self.feed_forward(f"blk.{layer}", x)
        output = "output" if "output" in self.tensors else "token_embd"
        return self.times(output, self.norm("output_norm", x))

    def norm(self, name, x):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.epsilon) * self.tensors[name].values()

    def times(self, name, x):
        matrix = self.tensors[name]
        return (round_activations(x, matrix.type) if self.rounding else x) @ matrix.values().T

    def half(self, x):
        return to_bits(x, HALF_BITS) if self.rounding else x

    def rotate(self, x):
        """x is [head][position][head_size]. Each two neighbours turn as one complex number."""
        size = self.model.head_size
        speeds = self.model.rope_base ** (-np.arange(0, size, 2) / size)
        if "rope_freqs" in self.tensors:
            speeds /= self.tensors["rope_freqs"].values()
        angles = np.outer(np.arange(x.shape[1]) / (self.model.rope_scale or 1), speeds)
        if self.rounding:
            angles = angles.astype(np.float32)
        return (x.copy().view(complex) * np.exp(1j * angles)).view(float)

    def attention(self, layer, x):
        n_tokens, size = len(x), self.model.head_size
        x = self.norm(f"{layer}.attn_norm", x)
        q, k, v = (
            self.times(f"{layer}.attn_{role}", x).reshape(n_tokens, -1, size).swapaxes(0, 1)
            for role in "qkv"
        )
        q, k, v = self.half(self.rotate(q)), self.half(self.rotate(k)), self.half(v)
        future = ~np.tri(n_tokens, dtype=bool)
        heads = []
        for head in range(len(q)):
            kv_head = head // (len(q) // len(k))
            scores = q[head] @ k[kv_head].T / np.sqrt(size)
            scores[future] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            heads.append(self.half(shares) @ v[kv_head] / shares.sum(-1, keepdims=True))
        return self.times(f"{layer}.attn_output", np.concatenate(heads, axis=-1))

    def feed_forward(self, layer, x):
        x = self.norm(f"{layer}.ffn_norm", x)
        gate, up = self.times(f"{layer}.ffn_gate", x), self.times(f"{layer}.ffn_up", x)
        return self.times(f"{layer}.ffn_down", gate * (1 + np.tanh(gate / 2)) / 2 * up)


def distance(logits, exact):
    """The error of the worst row, relative to that row's size."""
    assert logits.shape == exact.shape
    return (np.linalg.norm(logits - exact, axis=-1) / np.linalg.norm(exact, axis=-1)).max()


def exact_and_tolerance(model, tokens):
    """The logits of every position, and the distance from them that rounding can explain."""
    exact = Forward(model).logits(tokens)
    return exact, MARGIN * distance(Forward(model, rounding=True).logits(tokens), exact)
