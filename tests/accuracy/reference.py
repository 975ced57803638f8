"""The forward pass in float64, and how far from it an engine may be.

No tolerance here is a chosen number. The pass runs twice: exactly, and with the roundings that
engines make for speed (8-bit activations, attention on halves). An engine that rounds as finely,
in whatever order, lands about as far from the exact logits as the second run does.
"""

from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.support.tiny import Tensor

# Two runs with independent rounding errors of one size differ by some tens of percent in how far
# they land, since each distance averages over a whole row of logits. A fault is many times larger.
MARGIN = 2
HALF_BITS, BF16_BITS = 11, 8
QUERIES_AT_ONCE = 64  # keeps a long context's scores in the CPU's cache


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
    block_size, _ = GGML_QUANT_SIZES[GGMLQuantizationType[weight_type]]
    if block_size > 1:
        return to_int8(x, block_size)
    return to_bits(x, BF16_BITS if weight_type == "BF16" else HALF_BITS)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


class Forward:
    LIMIT = 7  # of the gates and ups of gpt-oss

    def __init__(self, model, rounding=False):
        self.model, self.rounding = model, rounding
        self.metadata = model.all_metadata()
        self.epsilon = self.key("attention.layer_norm_rms_epsilon")
        self.tensors = {k.removesuffix(".weight"): v for k, v in model.all_tensors().items()}
        self.values = {name: tensor.values() for name, tensor in self.tensors.items()}
        for table in (self.tensors, self.values):
            table.setdefault("output", table["token_embd"])
        self.scores = []  # the routers' in the last pass, as [layer][token][expert]

    def key(self, name, default=None):
        return self.metadata.get(f"{self.model.architecture}.{name}", default)

    def logits(self, tokens):
        x, self.scores = self.values["token_embd"][tokens], []
        block = self.mixture if self.model.n_experts else self.feed_forward
        for layer in range(self.model.n_layers):
            x = x + self.attention(f"blk.{layer}", x, self.window(layer))
            x = x + block(f"blk.{layer}", x)
        return self.times("output", self.norm("output_norm", x))

    def norm(self, name, x):
        if name not in self.values:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.values[name]

    def times(self, name, x, expert=...):
        if self.rounding:
            x = round_activations(x, self.tensors[name].type)
        bias = self.values.get(f"{name}.bias")
        return x @ self.values[name][expert].T + (0 if bias is None else bias[expert])

    def half(self, x):
        return to_bits(x, HALF_BITS) if self.rounding else x

    def speeds_and_magnitude(self):
        """Radians a position for each pair, and how much longer a turn makes it."""
        model, scale = self.model, self.model.rope_scale or 1
        pairs = np.arange(model.head_size // 2)
        speeds = model.rope_base ** (-pairs / len(pairs)) / self.values.get("rope_freqs", 1)
        magnitude = self.key("rope.scaling.attn_factor", 1)
        if not model.yarn_ctx_size:
            return speeds / scale, magnitude
        # The pairs that go round 32 times and once in the original context.
        rounds = np.array([32, 1])
        ends = len(pairs) * np.emath.logn(model.rope_base, model.yarn_ctx_size / 2 / np.pi / rounds)
        factors = np.interp(pairs, [max(np.floor(ends[0]), 0), np.ceil(ends[1])], [1, 1 / scale])
        return speeds * factors, magnitude * (1 + 0.1 * np.log(scale))

    def rotate(self, x):
        """x is [head][position][head_size]. Each pair turns as one complex number."""
        speeds, magnitude = self.speeds_and_magnitude()
        angles = np.outer(np.arange(x.shape[1]), speeds)
        if self.rounding:
            angles = angles.astype(np.float32)
        real, imaginary = self.pairs(x)
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * magnitude
        return np.concatenate([turned.real, turned.imag], -1)  # any order gives the same scores

    def pairs(self, x):
        is_llama = self.model.architecture == "llama"
        return (x[..., ::2], x[..., 1::2]) if is_llama else np.split(x, 2, -1)

    def window(self, layer):
        return self.model.window if self.model.architecture == "gpt-oss" and layer % 2 == 0 else 0

    def attention(self, layer, x, window):
        n_tokens, size = len(x), self.model.head_size
        x = self.norm(f"{layer}.attn_norm", x)
        q, k, v = (
            self.times(f"{layer}.attn_{role}", x).reshape(n_tokens, -1, size).swapaxes(0, 1)
            for role in "qkv"
        )
        q, k = self.norm(f"{layer}.attn_q_norm", q), self.norm(f"{layer}.attn_k_norm", k)
        q, k, v = self.half(self.rotate(q)), self.half(self.rotate(k)), self.half(v)
        sinks = self.values.get(f"{layer}.attn_sinks", np.full(len(q), -np.inf))
        y = np.empty_like(q)
        for head, sink in enumerate(sinks):
            kv_head = head // (len(q) // len(k))
            for first in range(0, n_tokens, QUERIES_AT_ONCE):
                end = first + QUERIES_AT_ONCE
                parts = q[head, first:end] / np.sqrt(size), k[kv_head, :end], v[kv_head, :end]
                y[head, first:end] = self.attend(*parts, sink, window)
        return self.times(f"{layer}.attn_output", np.concatenate(y, axis=-1))

    def attend(self, q, k, v, sink, window):
        """One head's output. The last query is at the position of the last key."""
        scores, first = q @ k.T, len(k) - len(q)
        scores[~np.tri(*scores.shape, k=first, dtype=bool)] = -np.inf
        if window:
            scores[np.tri(*scores.shape, k=first - window, dtype=bool)] = -np.inf
        top = scores.max(-1, keepdims=True)
        shares = np.exp(scores - top)
        return self.half(shares) @ v / (shares.sum(-1, keepdims=True) + np.exp(sink - top))

    def gating(self, gate, up):
        if self.model.architecture != "gpt-oss":
            return gate * sigmoid(gate) * up
        gate, up = np.minimum(gate, self.LIMIT), np.clip(up, -self.LIMIT, self.LIMIT)
        return gate * sigmoid(1.702 * gate) * (up + 1)

    def network(self, name, x, expert=...):
        """`name` has {} where its three matrices differ."""
        gate, up = (self.times(name.format(role), x, expert) for role in ("gate", "up"))
        return self.times(name.format("down"), self.gating(gate, up), expert)

    def feed_forward(self, layer, x):
        return self.network(f"{layer}.ffn_{{}}", self.norm(f"{layer}.ffn_norm", x))

    def expert_weights(self, scores):
        """[token][expert], with 0 for those that are not chosen."""
        least = np.sort(scores)[:, [-self.model.n_choices]]
        return softmax(np.where(scores >= least, scores, -np.inf))

    def mixture(self, layer, x):
        norm = "post_attention_norm" if self.model.architecture == "gpt-oss" else "ffn_norm"
        x = self.norm(f"{layer}.{norm}", x)
        self.scores.append(self.times(f"{layer}.ffn_gate_inp", x))
        y = np.zeros_like(x)
        for expert, weights in enumerate(self.expert_weights(self.scores[-1]).T):
            rows = weights > 0
            y[rows] += weights[rows, None] * self.network(f"{layer}.ffn_{{}}_exps", x[rows], expert)
        return y


def scaled(model, factors):
    """`model` with the tensors of its first layer multiplied by `factors`."""
    tensors = model.all_tensors()
    names = {f"blk.0.{role}.weight": factor for role, factor in factors.items()}
    changed = {n: Tensor.encode(tensors[n].values() * f, tensors[n].type) for n, f in names.items()}
    return replace(model, tensors=model.tensors | changed)


def distance(logits, exact):
    """The error of the worst row, relative to that row's size."""
    assert logits.shape == exact.shape
    return (np.linalg.norm(logits - exact, axis=-1) / np.linalg.norm(exact, axis=-1)).max()


def exact_and_tolerance(model, tokens):
    """The logits of every position, and the distance from them that rounding can explain."""
    exact = Forward(model).logits(tokens)
    return exact, MARGIN * distance(Forward(model, rounding=True).logits(tokens), exact)
