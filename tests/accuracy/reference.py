"""The forward pass in float64, and how far from it an engine may be.

No tolerance here is a chosen number. The pass runs twice: exactly, and with the roundings that
engines make for speed (8-bit activations, attention on halves). An engine that rounds as finely,
in whatever order, lands about as far from the exact logits as the second run does.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from operator import xor

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.support.tiny import (
    DELTA_HEAD_SIZE,
    HYBRIDS,
    INDEX_BLOCK,
    INDEX_SIZE,
    LLAMAS,
    N_TAPS,
    NGRAM_TABLE,
    SIGMOIDS,
    Tensor,
)
from tests.support.tiny_inkling import INPUTS

# Two runs with independent rounding errors of one size differ by some tens of percent in how far
# they land, since each distance averages over a whole row of logits. A fault is many times larger.
MARGIN = 2
HALF_BITS, BF16_BITS = 11, 8
QUERIES_AT_ONCE = 64  # keeps a long context's scores in the CPU's cache
CLASSES = {}  # by architecture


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


def silu(x):
    return x * sigmoid(x)


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


def convolve(taps, x):
    """Each channel over time. The last tap weighs the token itself."""
    padded = np.pad(x, [(taps.shape[1] - 1, 0), (0, 0)])
    return sum(tap * padded[at : at + len(x)] for at, tap in enumerate(taps.T))


class Forward:
    LIMIT = 7  # of the gates and ups of gpt-oss

    def __init_subclass__(cls, of=()):
        """Some families differ so much that they have a class of their own."""
        CLASSES.update(dict.fromkeys(of, cls))

    def __new__(cls, model, rounding=False):
        return super().__new__(CLASSES.get(model.architecture, cls) if cls is Forward else cls)

    def __init__(self, model, rounding=False):
        self.model, self.rounding = model, rounding
        self.metadata = model.all_metadata()
        self.epsilon = self.key("attention.layer_norm_rms_epsilon")
        self.tensors = {k.removesuffix(".weight"): v for k, v in model.weights().items()}
        self.values = {name: tensor.values() for name, tensor in self.tensors.items()}
        for table in (self.tensors, self.values):
            table.setdefault("output", table["token_embd"])
        self.scores = []  # the routers' in the last pass, as [layer][token][expert]
        self.block_scores = {}  # the indexers', as [token][block] for each layer's name
        self.leader = None  # a pass whose choices of blocks a lightning indexer repeats

    def key(self, name, default=None):
        return self.metadata.get(f"{self.model.architecture}.{name}", default)

    def logits(self, tokens):
        h = self.last_norm("output_norm", "output_hc", self.residuals(tokens))
        return self.times("output", h) / self.key("logit_scale", 1)

    def last_norm(self, name, prefix, x):
        return self.norm(name, x) if self.model.n_streams() == 1 else self.read(prefix, x)[0]

    def residuals(self, tokens):
        """What the last layer leaves."""
        x, self.scores = self.values["token_embd"][tokens] * self.key("embedding_scale", 1), []
        x, self.block_scores = np.tile(x, self.model.n_streams()), {}
        for number in range(self.model.n_layers):
            if number in self.key("ple.layers", ()):
                x = x + self.ngram_layer(f"blk.{number}", tokens, x)
            x = self.layer(number, x)
        return x

    def layer(self, number, x):
        layer, attention = f"blk.{number}", partial(self.attention, window=self.window(number))
        mixer = self.delta_net if self.model.is_recurrent(number) else attention
        network = self.mixture if f"{layer}.ffn_gate_inp" in self.values else self.feed_forward
        for prefix, block in (("hc_attn", mixer), ("hc_ffn", network)):
            if self.model.n_streams() == 1:
                x = x + self.key("residual_scale", 1) * block(layer, x)
                continue
            mean, normed = self.read(f"{layer}.{prefix}", x)
            weights = self.stream_weights(self.times(f"{layer}.{prefix}_inject", normed))
            x = x + (weights[..., None] * block(layer, mean)[:, None]).reshape(x.shape)
        return x

    def streams(self, x):
        """The residual has them side by side. This is [token][stream][hidden]."""
        return x.reshape(len(x), -1, self.model.hidden)

    def stream_norm(self, name, x):
        x = self.streams(x)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return x.reshape(len(x), -1) * self.values[name]

    def read(self, prefix, x):
        """A block's input, and the normed streams."""
        normed = self.stream_norm(f"{prefix}_norm", x)
        low = silu(self.times(f"{prefix}_down", normed) / self.model.n_streams())
        return self.streams(normed * sigmoid(self.times(f"{prefix}_up", low))).mean(1), normed

    def stream_weights(self, injections):
        return 2 * sigmoid(injections / self.model.n_streams())

    def ngram_context(self, tokens, size):
        """The last of `tokens`, and then those before it as far as a boundary."""
        boundary = self.key("ple.eos_token_id")
        earlier = takewhile(lambda token: token != boundary, reversed(tokens[-size:-1]))
        return [tokens[-1], *earlier, *[boundary] * size][:size]

    def ngram_rows(self, tokens):
        """Those of the last token."""
        names = "layer_multipliers", "head_offsets", "head_vocab_sizes"
        multipliers, offsets, sizes = (self.key(f"ple.{name}")[0] for name in names)
        context = self.ngram_context(tokens, len(multipliers))
        terms = [int(token) * m % 2**64 for token, m in zip(context, multipliers, strict=True)]
        hashes = [h for h in accumulate(terms, xor) for _ in range(self.key("ple.heads_per_ngram"))]
        return [h % n + at for h, n, at in zip(hashes[-len(sizes) :], sizes, offsets, strict=True)]

    def ngram_gate(self, scores):
        return sigmoid(np.sign(scores) * np.sqrt(np.abs(scores)))

    def ngram_convolve(self, layer, x):
        """Tokens that lie a multiple of the longest n-gram apart form a sequence of their own."""
        y, step = np.empty_like(x), self.key("ple.ngram_size")
        for first in range(step):
            y[first::step] = convolve(self.values[f"{layer}.ple_conv1d"], x[first::step])
        return y

    def ngram_layer(self, layer, tokens, x):
        rows = [self.ngram_rows(tokens[: end + 1]) for end in range(len(tokens))]
        embedded = self.values[NGRAM_TABLE][rows].reshape(len(tokens), -1)
        keys = self.stream_norm(f"{layer}.ple_norm_key", self.times(f"{layer}.ple_key", embedded))
        products = self.streams(keys * self.stream_norm(f"{layer}.ple_norm_query", x))
        gates = self.ngram_gate(products.sum(-1, keepdims=True) / np.sqrt(self.model.hidden))
        u = (gates * self.times(f"{layer}.ple_value", embedded)[:, None]).reshape(x.shape)
        return u + silu(self.ngram_convolve(layer, self.stream_norm(f"{layer}.ple_norm_conv", u)))

    def mtp_logits(self, tokens, guesses=()):
        """The MTP block's, with a row for each of `tokens` and then for each of `guesses`.

        A row is computed from its token and the state h of the token before, and predicts the
        token after. Up to the last of `tokens` h is the model's, or 0 at the start. A guess has not
        been through the model, so it takes what the block itself made of the token before.
        """
        h = self.mtp_state("output_norm", self.residuals(tokens))
        h, text = np.vstack([np.zeros_like(h[0]), h[:-1]]), [*tokens, *guesses]
        n_scores, norm = len(self.scores), self.mtp_tensor("shared_head_norm", "output_norm")
        for end in range(len(tokens), len(text) + 1):
            del self.scores[n_scores:]
            x = self.layer(self.model.n_layers, self.mtp_input(text[:end], h))
            h = np.vstack([h, self.mtp_state(norm, x[-1])])
        x = self.last_norm(norm, f"blk.{self.model.n_layers}.nextn.hc_head", x)
        return self.times(self.mtp_tensor("shared_head_head", "output"), x)

    def mtp_tensor(self, role, otherwise=None):
        name = f"blk.{self.model.n_layers}.nextn.{role}"
        return name if name in self.values else otherwise

    def mtp_state(self, norm, x):
        return self.norm(norm, x)

    def mtp_input(self, tokens, h):
        embedded = self.values[self.mtp_tensor("embed_tokens", "token_embd")][tokens]
        e = np.tile(self.norm(self.mtp_tensor("enorm"), embedded), self.model.n_streams())
        both = self.streams(e), self.streams(self.stream_norm(self.mtp_tensor("hnorm"), h))
        return self.times(self.mtp_tensor("eh_proj"), np.concatenate(both, -1)).reshape(h.shape)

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

    def speeds_and_magnitude(self, base=None):
        """Radians a position for each pair, and how much longer a turn makes it."""
        model, scale, base = self.model, self.model.rope_scale or 1, base or self.model.rope_base
        pairs = np.arange(model.n_turned() // 2)
        speeds = base ** (-pairs / len(pairs)) / self.values.get("rope_freqs", 1)
        magnitude = self.key("rope.scaling.attn_factor", 1)
        if not model.yarn_ctx_size:
            return speeds / scale, magnitude
        # The pairs that go round so often in the original context.
        fast, slow = (self.key(f"rope.scaling.yarn_beta_{end}") for end in ("fast", "slow"))
        rounds = np.array([fast or 32, slow or 1])
        magnitude /= 1 + 0.1 * self.key("rope.scaling.yarn_log_multiplier", 0) * np.log(scale)
        ends = len(pairs) * np.emath.logn(base, model.yarn_ctx_size / 2 / np.pi / rounds)
        factors = np.interp(pairs, [max(np.floor(ends[0]), 0), np.ceil(ends[1])], [1, 1 / scale])
        return speeds * factors, magnitude * (1 + 0.1 * np.log(scale))

    def rotate(self, x, step=1, speeds_and_magnitude=None):
        """x is [head][position / step][size]. Each pair turns as one complex number."""
        speeds, magnitude = speeds_and_magnitude or self.speeds_and_magnitude()
        angles = np.outer(step * np.arange(x.shape[1]), speeds)
        if self.rounding:
            angles = angles.astype(np.float32)
        x, rest = np.split(x, [2 * len(speeds)], -1)
        real, imaginary = self.pairs(x)
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * magnitude
        return np.concatenate([turned.real, turned.imag, rest], -1)  # the order changes no score

    def pairs(self, x):
        is_llama = self.model.architecture in LLAMAS
        return (x[..., ::2], x[..., 1::2]) if is_llama else np.split(x, 2, -1)

    def window(self, layer):
        return self.model.window if self.model.architecture == "gpt-oss" and layer % 2 == 0 else 0

    def block_keys(self, layer, keys):
        """From the tokens' own, which are [block][token][size]."""
        pooled = self.norm(f"{layer}.indexer.k_norm", keys.mean(1))
        return self.rotate(pooled[None], INDEX_BLOCK)[0]

    def rate_blocks(self, products):
        return np.maximum(products, 0).sum(0)

    def visible(self, layer, x):
        """[token][token]: all earlier ones, or those that the layer's indexer chooses."""
        earlier = np.tri(len(x), dtype=bool)
        if f"{layer}.indexer.q_proj" not in self.values:
            return earlier
        q = self.times(f"{layer}.indexer.q_proj", x).reshape(len(x), -1, INDEX_SIZE).swapaxes(0, 1)
        k = self.half(self.times(f"{layer}.indexer.k_proj", x))
        k = np.pad(k, [(0, -len(k) % INDEX_BLOCK), (0, 0)]).reshape(-1, INDEX_BLOCK, INDEX_SIZE)
        q = self.rotate(self.norm(f"{layer}.indexer.q_norm", q))
        scores = self.rate_blocks(q @ self.half(self.block_keys(layer, k)).T)

        is_whole = np.arange(len(k)) < (np.arange(len(x))[:, None] + 1) // INDEX_BLOCK
        scores = self.block_scores[layer] = np.where(is_whole, scores, -1)
        ranks = np.argsort(np.argsort(-scores, kind="stable"))
        chosen = ~is_whole | (ranks < self.model.index_budget // INDEX_BLOCK)
        return earlier & np.repeat(chosen, INDEX_BLOCK, 1)[:, : len(x)]

    def attention(self, layer, x, window):
        n_tokens, size = len(x), self.model.head_size
        x = self.norm(f"{layer}.attn_norm", x)
        q, k, v = (
            self.times(f"{layer}.attn_{role}", x).reshape(n_tokens, -1, size).swapaxes(0, 1)
            for role in "qkv"
        )
        q, gate = self.queries_and_gates(q)
        q, k = (self.norm_heads(f"{layer}.attn_{n}_norm", x) for n, x in (("q", q), ("k", k)))
        q = q * self.query_scales(np.arange(n_tokens))[:, None]
        q, k, v = self.half(self.rotate(q)), self.half(self.rotate(k)), self.half(v)
        sinks = self.values.get(f"{layer}.attn_sinks", np.full(len(q), -np.inf))
        y, scale = np.empty_like(q), self.key("attention.scale", size**-0.5)
        visible = self.visible(layer, x)
        if window:
            visible &= ~np.tri(n_tokens, k=-window, dtype=bool)
        for head, sink in enumerate(sinks):
            kv_head = head // (len(q) // len(k))
            for first in range(0, n_tokens, QUERIES_AT_ONCE):
                end = first + QUERIES_AT_ONCE
                parts = q[head, first:end] * scale, k[kv_head, :end], v[kv_head, :end]
                y[head, first:end] = self.attend(*parts, sink, visible[first:end, :end])
        return self.times(f"{layer}.attn_output", np.concatenate(y * gate, axis=-1))

    def norm_heads(self, name, x):
        """x is [head][position][head_size]."""
        if self.model.architecture != "minimax-m2":
            return self.norm(name, x)
        return np.array(np.split(self.norm(name, np.hstack(x)), len(x), -1))

    def query_scales(self, positions):
        steps = positions // (self.model.yarn_ctx_size or self.model.ctx_size)
        return 1 + self.key("attention.temperature_scale", 0) * np.log1p(steps)

    def queries_and_gates(self, heads):
        """A hybrid's projection gives two heads for each: the query, and a gate for the output."""
        if self.model.architecture not in HYBRIDS:
            return heads, 1
        return heads[::2], sigmoid(heads[1::2])

    def attend(self, q, k, v, sink, visible):
        """One head's output."""
        scores = np.where(visible, q @ k.T, -np.inf)
        top = scores.max(-1, keepdims=True)
        shares = np.exp(scores - top)
        return self.half(shares) @ v / (shares.sum(-1, keepdims=True) + np.exp(sink - top))

    def delta_net(self, layer, x):
        x = self.norm(f"{layer}.attn_norm", x)
        mixed = silu(self.convolve(layer, self.times(f"{layer}.attn_qkv", x)))
        heads, n_keys = mixed.reshape(len(x), -1, DELTA_HEAD_SIZE), self.model.n_key_heads
        q, k, v = np.split(heads, [n_keys, 2 * n_keys], 1)
        q, k = self.unit(q)[:, self.key_heads()], self.unit(k)[:, self.key_heads()]
        beta = sigmoid(self.times(f"{layer}.ssm_beta", x))
        alpha = self.times(f"{layer}.ssm_alpha", x) + self.values[f"{layer}.ssm_dt.bias"]
        decay = np.exp(self.values[f"{layer}.ssm_a"] * np.logaddexp(0, alpha))
        y = self.recur(
            self.half(q) / np.sqrt(DELTA_HEAD_SIZE), *map(self.half, (k, v)), beta, decay
        )
        gate = self.times(f"{layer}.attn_gate", x).reshape(y.shape)
        y = self.gated_norm(f"{layer}.ssm_norm", y, gate)
        return self.times(f"{layer}.ssm_out", y.reshape(len(x), -1))

    def convolve(self, layer, x):
        return convolve(self.values[f"{layer}.ssm_conv1d"], x)

    def unit(self, x):
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + self.epsilon)

    def key_heads(self):
        """The key head of each value head."""
        heads, n_keys = np.arange(self.model.n_value_heads), self.model.n_key_heads
        is_grouped = self.model.architecture == "qwen3next"
        return heads // (len(heads) // n_keys) if is_grouped else heads % n_keys

    def recur(self, q, k, v, beta, decay):
        """All are [token][head]. A head's state is a matrix that maps keys to values."""
        state, y = np.zeros((v.shape[1], DELTA_HEAD_SIZE, DELTA_HEAD_SIZE)), np.empty_like(v)
        for t in range(len(v)):
            state *= decay[t, :, None, None]
            correction = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state += k[t, :, :, None] * correction
            y[t, :, None] = q[t, :, None] @ state
        return y

    def gated_norm(self, name, y, gate):
        return self.norm(name, y) * (sigmoid if self.model.architecture == "qwen4exp" else silu)(
            gate
        )

    def gating(self, gate, up):
        if self.model.architecture != "gpt-oss":
            return silu(gate) * up
        gate, up = np.minimum(gate, self.LIMIT), np.clip(up, -self.LIMIT, self.LIMIT)
        return gate * sigmoid(1.702 * gate) * (up + 1)

    def network(self, name, x, expert=...):
        """`name` has {} where its three matrices differ."""
        gate, up = (self.times(name.format(role), x, expert) for role in ("gate", "up"))
        return self.times(name.format("down"), self.gating(gate, up), expert)

    def feed_forward_norm(self, layer, x):
        """A model has it under one of two names."""
        return self.norm(f"{layer}.ffn_norm", self.norm(f"{layer}.post_attention_norm", x))

    def feed_forward(self, layer, x):
        return self.network(f"{layer}.ffn_{{}}", self.feed_forward_norm(layer, x))

    def shared_expert(self, layer, x):
        y, gate = self.network(f"{layer}.ffn_{{}}_shexp", x), f"{layer}.ffn_gate_inp_shexp"
        return y * sigmoid(self.times(gate, x))[:, None] if gate in self.values else y

    def expert_weights(self, scores):
        """[token][expert], with 0 for those that are not chosen."""
        least = np.sort(scores)[:, [-self.model.n_choices]]
        return softmax(np.where(scores >= least, scores, -np.inf))

    def group_scores(self, groups):
        return np.sort(groups)[..., -2:].sum(-1)

    def within_best_groups(self, ranks):
        """The other groups' experts fall behind the last choice by as much as those groups lost.

        So a near tie of groups shows as one of experts.
        """
        n_groups, n_best = (self.key(f"expert_group{key}_count", 1) for key in ("", "_used"))
        scores = self.group_scores(ranks.reshape(len(ranks), n_groups, -1))
        lost_by = (np.sort(scores)[:, [-n_best]] - scores).repeat(ranks.shape[1] // n_groups, 1)
        last = np.sort(np.where(lost_by > 0, -np.inf, ranks))[:, [-self.model.n_choices]]
        return np.where(lost_by > 0, last - lost_by / 2, ranks)

    def sigmoid_weights(self, layer, scores, is_chosen):
        weights = sigmoid(scores) * is_chosen
        if self.key("expert_weights_norm", self.model.architecture == "minimax-m2"):
            weights /= weights.sum(-1, keepdims=True)
        return weights * self.key("expert_weights_scale", 1)

    def ranks(self, layer, scores):
        return sigmoid(scores) + self.values[f"{layer}.exp_probs_b.bias"]

    def route(self, layer, x):
        """As expert_weights."""
        scores = self.times(f"{layer}.ffn_gate_inp", x)
        if self.model.architecture not in SIGMOIDS:
            self.scores.append(scores)
            return self.expert_weights(scores)
        self.scores.append(self.within_best_groups(self.ranks(layer, scores)))
        return self.sigmoid_weights(layer, scores, self.expert_weights(self.scores[-1]) > 0)

    def mixture(self, layer, x):
        x = self.feed_forward_norm(layer, x)
        y = self.shared_expert(layer, x) if self.model.shared_ffn else 0
        return y + self.experts(layer, x, self.route(layer, x))

    def experts(self, layer, x, all_weights):
        y = np.zeros_like(x)
        for expert, weights in enumerate(all_weights.T):
            rows = weights != 0
            y[rows] += weights[rows, None] * self.network(f"{layer}.ffn_{{}}_exps", x[rows], expert)
        return y


class Gemma(Forward, of=["gemma4"]):
    def logits(self, tokens):
        cap = self.key("final_logit_softcapping")
        return cap * np.tanh(super().logits(tokens) / cap)

    def key(self, name, default=None):
        return self.model.hidden**0.5 if name == "embedding_scale" else super().key(name, default)

    def layer(self, number, x):
        layer = f"blk.{number}"
        x = x + self.norm(
            f"{layer}.post_attention_norm", self.attention(layer, x, self.window(number))
        )
        y = self.network(f"{layer}.ffn_{{}}", self.norm(f"{layer}.ffn_norm", x))
        if self.model.n_experts:
            y = self.norm(f"{layer}.post_ffw_norm_1", y)
            y += self.norm(f"{layer}.post_ffw_norm_2", self.mixture(layer, x))
        return self.end_layer(layer, x, self.norm(f"{layer}.post_ffw_norm", y))

    def end_layer(self, layer, x, y):
        return (x + y) * self.values.get(f"{layer}.layer_output_scale", 1)

    def window(self, layer):
        return self.model.window * self.model.has_window(layer)

    def turn(self, x, window):
        n_pairs = x.shape[-1] // 2
        speeds = self.key("rope.freq_base_swa") ** (-np.arange(n_pairs) / n_pairs)
        return self.rotate(x, 1, (speeds, 1) if window else None)

    def head_values(self, layer, projected):
        return projected / np.sqrt((projected**2).mean(-1, keepdims=True) + self.epsilon)

    def attention(self, layer, x, window):
        x, size = self.norm(f"{layer}.attn_norm", x), len(self.values[f"{layer}.attn_q_norm"])
        q, k, v = (
            self.times(f"{layer}.attn_{role}", x).reshape(len(x), -1, size).swapaxes(0, 1)
            for role in ("qkv" if f"{layer}.attn_v" in self.values else "qkk")
        )
        q = self.half(self.turn(self.norm(f"{layer}.attn_q_norm", q), window))
        k = self.half(self.turn(self.norm(f"{layer}.attn_k_norm", k), window))
        v, group = self.half(self.head_values(layer, v)), len(q) // len(k)
        visible = np.tri(len(x), dtype=bool) & ~np.tri(len(x), k=-(window or len(x)), dtype=bool)
        y = [
            self.attend(q[h], k[h // group], v[h // group], -np.inf, visible) for h in range(len(q))
        ]
        return self.times(f"{layer}.attn_output", np.hstack(y))

    def gating(self, gate, up):
        gate = self.half(gate)  # llama.cpp looks it up in a table of halves
        curve = np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))
        return self.half(gate * (1 + curve) / 2) * up

    def mixture(self, layer, x):
        routed = self.norm(f"{layer}.ffn_gate_inp.scale", x) / np.sqrt(self.model.hidden)
        weights = self.route(layer, routed) * self.values.get(f"{layer}.ffn_down_exps.scale", 1)
        return self.experts(layer, self.norm(f"{layer}.pre_ffw_norm_2", x), weights)


class DeepSeek(Forward, of=["deepseek2"]):
    def temperature(self):
        """What YaRN multiplies whole queries and keys by, in place of its own magnitude."""
        multiplier = self.key("rope.scaling.yarn_log_multiplier", 0)
        return 1 + multiplier * np.log(self.model.rope_scale or 1)

    def speeds_and_magnitude(self):
        return super().speeds_and_magnitude()[0], 1

    def pairs(self, x):
        return x[..., ::2], x[..., 1::2]

    def split_query(self, q):
        """Into the part for the latent, and the one that turns."""
        return np.split(q, [-self.model.rope_size], -1)

    def score_scale(self):
        return self.temperature() ** 2 / np.sqrt(self.model.head_size)

    def attention(self, layer, x, window):
        x, name = self.norm(f"{layer}.attn_norm", x), f"{layer}.attn_{{}}".format
        if self.model.query_rank:
            q = self.times(name("q_b"), self.norm(name("q_a_norm"), self.times(name("q_a"), x)))
        else:
            q = self.times(name("q"), x)
        q, q_turned = self.split_query(q.reshape(len(x), self.model.n_heads, -1).swapaxes(0, 1))
        latent, turned = np.split(self.times(name("kv_a_mqa"), x), [self.model.latent_size], -1)
        latent = self.half(self.norm(name("kv_a_norm"), latent))
        keys = np.hstack([latent, self.half(self.rotate(turned[None])[0])])
        y, visible = [], self.visible(layer, x)
        for head, own_turned in enumerate(self.rotate(q_turned)):
            query = self.half(np.hstack([self.times(name("k_b"), q[head], head), own_turned]))
            mean = self.attend(query * self.score_scale(), keys, latent, -np.inf, visible)
            y.append(self.times(name("v_b"), mean, head))
        return self.times(name("output"), np.hstack(y))


class Inkling(Forward, of=["inkling2", "inkling2_loop"]):
    """In place of a residual it has a list: the embeddings, and the sum of each group of layers."""

    def logits(self, tokens):
        self.scores, looped = [], self.model.looped()
        before = [self.norm("token_embd_norm", self.values["token_embd"][tokens])]
        for number in range(looped.start):
            before = self.layer(number, before)
        sums = before
        for _ in range(self.key("loop.count", 0)):
            last_round, sums = self.last_round(sums, before), before
            for number in looped:
                sums = self.layer(number, sums, last_round)
        for number in range(looped.stop, self.model.n_layers):
            sums = self.layer(number, sums)
        x = self.norm("output_norm", self.mix(sums, self.values["output_res_query"]))
        logits = self.times("output", x)[:, : self.model.n_vocab]
        return self.cap(logits, "final_logit_softcapping")

    def last_round(self, sums, before):
        return sums[len(before) :]

    def cap(self, x, key):
        return self.key(key) * np.tanh(x / self.key(key))

    def plain_norm(self, x, epsilon=1e-6):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)

    def mix(self, sums, query):
        normed = self.plain_norm(np.stack(sums, 1))
        return (softmax(normed @ query / np.sqrt(len(query)))[..., None] * normed).sum(1)

    def with_message(self, layer, role, x, last_round):
        if not last_round:
            return x
        message = self.mix(last_round, self.values[f"{layer}.loop_msg_query"][INPUTS.index(role)])
        name = f"{layer}.loop_{role}_ctrl_{{}}".format
        low = self.times(name("down"), np.hstack([self.plain_norm(x), self.plain_norm(message)]))
        gain, forget = (np.tanh(self.times(name(gate), low)) for gate in ("gain", "forget"))
        return (1 - forget) * x + gain * message

    def layer(self, number, sums, last_round=()):
        layer, inputs = f"blk.{number}", []
        queries = self.values.get(f"{layer}.attn_res_query")
        for i, role in enumerate("qkv"):
            x = self.mix(sums, queries[i % len(queries)]) if number else sums[-1]
            x = self.norm(f"{layer}.attn_norm", self.with_message(layer, role, x, last_round))
            inputs.append(self.norm(f"{layer}.attn_{role}_inp_norm", x))
        y = self.short_convolution(f"{layer}.attn_post_conv", self.attention(number, *inputs))
        sums = [*sums, y] if number % self.model.group_size == 0 else [*sums[:-1], sums[-1] + y]

        x = self.mix(sums, self.values[f"{layer}.ffn_res_query"])
        y = self.mixture(layer, self.with_message(layer, "ffn", x, last_round))
        return [*sums[:-1], sums[-1] + self.short_convolution(f"{layer}.ffn_post_conv", y)]

    def own_taps(self, name, source):
        """[token][head][lag]"""
        return self.times(f"{name}_proj", source).reshape(len(source), -1, N_TAPS)

    def short_convolution(self, name, x, source=None):
        y = x + convolve(self.values[name], x)
        if f"{name}_proj" not in self.values:
            return y / np.sqrt(N_TAPS + 1)
        taps = self.own_taps(name, source)
        taps = taps.repeat(x.shape[1] // taps.shape[1], 1)
        for lag in range(N_TAPS):
            y[lag:] += taps[lag:, :, lag] * x[: len(x) - lag]
        return y / np.sqrt(2 * N_TAPS + 1)

    def clip(self, x, key):
        return x * np.minimum(self.key(key) / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-6), 1)

    def query_scales(self, positions):
        ratios = np.maximum((positions + 1) / self.key("attention.log_scale_floor"), 1)
        return 1 + self.key("attention.log_scale_alpha") * np.log(ratios)

    def biases(self, by_distance, distances):
        """[token][token], from one head's [token][distance]."""
        extent = by_distance.shape[1]
        padded = np.pad(by_distance, [(0, 0), (0, 1)])
        return np.take_along_axis(padded, np.clip(distances, 0, extent), 1)

    def attention(self, number, x, for_k, for_v):
        name, n_tokens = f"blk.{number}.attn_{{}}".format, len(x)
        n_heads, n_kv_heads, size = self.model.heads(number)
        has_window, positions = self.model.has_window(number), np.arange(n_tokens)
        q, terms = (self.times(name(r), x).reshape(n_tokens, n_heads, -1) for r in ("q", "rel"))
        k, v = (
            self.short_convolution(name(f"{r}_conv"), self.times(name(r), source), source)
            for r, source in (("k", for_k), ("v", for_v))
        )
        k = self.half(self.clip(k.reshape(n_tokens, -1, size), "attention.qk_clip"))
        v = self.half(self.plain_norm(v.reshape(k.shape), self.epsilon))
        scales = 1 if has_window else self.query_scales(positions)[:, None, None]
        q = self.half(self.clip(q * self.values[name("q_clip")], "attention.qk_clip") * scales)
        terms = self.clip(terms * self.values[name("rel_clip")], "attention.relative_clip") * scales

        distances, y = positions[:, None] - positions, []
        visible = (distances >= 0) & (distances < (self.model.window if has_window else n_tokens))
        for head, sinks in enumerate(self.times(name("sink_proj"), x).T):
            kv_head = head // (n_heads // n_kv_heads)
            scores = q[:, head] @ k[:, kv_head].T / np.sqrt(size)
            scores += self.biases(terms[:, head] @ self.values[name("rel_bias")].T, distances)
            shares = softmax(np.column_stack([np.where(visible, scores, -np.inf), sinks]))
            y.append(self.half(shares[:, :-1]) @ v[:, kv_head])
        return self.times(name("output"), np.hstack(y) * sigmoid(self.times(name("gate"), x)))

    def gating(self, gate, up):
        capped = self.cap(gate, "activation.situ_beta") * sigmoid(gate)
        return capped * self.cap(up, "activation.situ_linear_beta")

    def route(self, layer, x):
        scores = x @ self.values[f"{layer}.ffn_gate_inp"].T
        self.scores.append(self.ranks(layer, scores))
        weights = sigmoid(scores) * (self.expert_weights(self.scores[-1]) > 0)
        return weights / weights.sum(-1, keepdims=True) * self.key("expert_weights_scale", 1)


def scaled(model, factors):
    """`model` with the tensors of its first layer multiplied by `factors`."""
    tensors = model.weights()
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


def mtp_exact_and_tolerance(model, tokens, guesses=()):
    """The same for Forward.mtp_logits."""
    exact, rounded = (Forward(model, r).mtp_logits(tokens, guesses) for r in (False, True))
    return exact, MARGIN * distance(rounded, exact)
