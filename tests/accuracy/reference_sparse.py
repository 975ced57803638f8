"""The forward pass in float64 of the families with a lightning indexer."""

import numpy as np

from tests.accuracy.reference import DeepSeek, Forward, convolve, sigmoid, silu, softmax
from tests.support.tiny import DELTA_HEAD_SIZE, INDEX_SIZE
from tests.support.tiny_sparse import FINE, N_STREAMS

HIDDEN = -1e9  # the score of a block that is not yet whole


class Glm(DeepSeek, of=["glm-dsa"]):
    def query_rank(self, layer, x):
        return self.norm(f"{layer}.attn_q_a_norm", self.times(f"{layer}.attn_q_a", x))

    def turn_index(self, x):
        """x is [head][position][INDEX_SIZE]."""
        return self.rotate(x)

    def key_norm(self, layer, keys):
        centred = keys - keys.mean(-1, keepdims=True)
        normed = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-6)
        name = f"{layer}.indexer.k_norm"
        return normed * self.values[name] + self.values[f"{name}.bias"]

    def index_keys(self, layer, x):
        """One for each whole block."""
        keys = self.key_norm(layer, self.times(f"{layer}.indexer.attn_k", x))
        return self.half(self.turn_index(keys[None])[0])

    def rate_heads(self, products):
        return np.maximum(products, 0)

    def whole_blocks(self, n_tokens, size):
        return np.arange(n_tokens // size) < (np.arange(n_tokens)[:, None] + 1) // size

    def best_blocks(self, layer, x):
        """[token][block]"""
        size = self.model.index_block()
        q = self.times(f"{layer}.indexer.attn_q_b", self.query_rank(layer, x))
        q = self.half(self.turn_index(q.reshape(len(x), -1, INDEX_SIZE).swapaxes(0, 1)))
        rates = self.rate_heads(q @ self.index_keys(layer, x).T)
        scores = np.einsum("htb,th->tb", rates, self.times(f"{layer}.indexer.proj", x))
        is_whole = self.whole_blocks(len(x), size)
        scores = self.block_scores[layer] = np.where(is_whole, scores, HIDDEN)
        if self.leader:
            scores = self.leader.block_scores[layer][: len(x), : len(x) // size]
        ranks = np.argsort(np.argsort(-scores, kind="stable"))
        return is_whole & (ranks < self.model.index_budget // size)

    def is_dense(self, layer):
        return layer == f"blk.{self.model.n_layers}"

    def visible(self, layer, x):
        earlier, size = np.tri(len(x), dtype=bool), self.model.index_block()
        if self.is_dense(layer):
            return earlier
        if f"{layer}.indexer.proj" in self.values:
            hidden = self.whole_blocks(len(x), size) & ~self.best_blocks(layer, x)
            self.choice = earlier & ~np.pad(hidden.repeat(size, 1), [(0, 0), (0, len(x) % size)])
        return self.choice


class WithStreams(Glm):
    def mixes(self, prefix, x):
        """[token][weight], with the scale of its kind."""
        normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        scales, bases = self.values[f"{prefix}_scale"], self.values[f"{prefix}_base"]
        kinds = np.minimum(np.arange(len(bases)) // N_STREAMS, 2)
        return self.times(f"{prefix}_fn", normed) * scales[kinds] + bases

    def read_streams(self, mixes, x):
        weights = sigmoid(mixes[:, :N_STREAMS]) + self.key("hyper_connection.epsilon")
        return np.einsum("ts,tsh->th", weights, self.streams(x))

    def carry(self, mixes):
        """[token][from][to]"""
        epsilon = self.key("hyper_connection.epsilon")
        carry = softmax(mixes.reshape(-1, N_STREAMS, N_STREAMS)) + epsilon
        for axis in [1, *[2, 1] * (self.key("hyper_connection.sinkhorn_iterations") - 1)]:
            carry /= carry.sum(axis, keepdims=True) + epsilon
        return carry

    def stream_weights(self, injections):
        return 2 * sigmoid(injections)

    def layer(self, number, x):
        layer = f"blk.{number}"
        network = self.mixture if f"{layer}.ffn_gate_inp" in self.values else self.feed_forward
        mixer = self.delta_net if self.model.is_recurrent(number) else self.attention
        for prefix, block in ((f"{layer}.hc_attn", mixer), (f"{layer}.hc_ffn", network)):
            if f"{prefix}_fn" not in self.values:
                x = x + block(layer, x)
                continue
            mixes = self.mixes(prefix, x)
            output = block(layer, self.read_streams(mixes, x))
            _, write, carry = np.split(mixes, [N_STREAMS, 2 * N_STREAMS], 1)
            carried = np.einsum("tsd,tsh->tdh", self.carry(carry), self.streams(x))
            x = (carried + self.stream_weights(write)[..., None] * output[:, None]).reshape(x.shape)
        return x

    def clamp(self, gate, up, limit):
        return silu(np.minimum(gate, limit)) * np.clip(up, -limit, limit)

    def network(self, name, x, expert=...):
        limit = self.key("swiglu_clamp_shexp" if expert is ... else "swiglu_clamp_exp")[0]
        gate, up = (self.times(name.format(role), x, expert) for role in ("gate", "up"))
        return self.times(name.format("down"), self.clamp(gate, up, limit), expert)

    def blocks(self, x, size):
        """[block][token][channel] of the whole ones."""
        return self.half(x[: len(x) // size * size]).reshape(-1, size, x.shape[1])

    def pool(self, values, gates):
        return (softmax(gates.swapaxes(1, 2)).swapaxes(1, 2) * values).sum(1)


class GlmFlash(WithStreams, of=["glm5-next", "glm5next"]):
    def last_norm(self, name, prefix, x):
        return self.mtp_state(name, x)

    def mtp_state(self, norm, x):
        return self.norm(norm, x.reshape(*x.shape[:-1], -1, self.model.hidden).mean(-2))

    def mtp_input(self, tokens, h):
        embedded = self.values[self.mtp_tensor("embed_tokens", "token_embd")][tokens]
        both = self.norm(self.mtp_tensor("enorm"), embedded), self.norm(self.mtp_tensor("hnorm"), h)
        return self.times(self.mtp_tensor("eh_proj"), np.hstack(both))

    def is_dense(self, layer):
        return False

    def split_query(self, q):
        return q, q[..., :0]

    def rotate(self, x, *_):
        return x

    def attention(self, layer, x):
        return super().attention(layer, x, 0)

    def index_keys(self, layer, x):
        values = self.blocks(super().index_keys(layer, x), FINE)
        gates = self.blocks(self.times(f"{layer}.indexer_compressor_gate", x), FINE)
        return self.half(self.pool(values, gates + self.values[f"{layer}.indexer_compressor_ape"]))

    def log_decays(self, layer, alpha):
        """Both are [token][head][key]."""
        a, least = self.values[f"{layer}.ssm_a"][:, None], self.key("kda.gate_lower_bound")
        return least * sigmoid(-a * alpha) if least else a * np.logaddexp(0, alpha)

    def fade(self, state, decay):
        """The state is [head][key][value]."""
        return state * decay[:, :, None]

    def delta_net(self, layer, x):
        x, name = self.norm(f"{layer}.attn_norm", x), f"{layer}.ssm_{{}}".format
        shape = len(x), -1, DELTA_HEAD_SIZE
        taps = {role: self.values[name(f"conv1d_{role}")][0, :, 0] for role in "qkv"}
        q, k, v = (
            silu(convolve(taps[r], self.times(f"{layer}.attn_{r}", x))).reshape(shape)
            for r in "qkv"
        )
        q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        alpha, gate = (self.times(name(f"{r}_b"), self.times(name(f"{r}_a"), x)) for r in "fg")
        decay = np.exp(
            self.log_decays(layer, (alpha + self.values[name("dt.bias")]).reshape(shape))
        )
        beta = sigmoid(self.times(name("beta"), x))

        state, y = np.zeros((v.shape[1], DELTA_HEAD_SIZE, DELTA_HEAD_SIZE)), np.empty_like(v)
        for t in range(len(x)):
            state = self.fade(state, decay[t])
            state += (
                k[t, :, :, None] * beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            )
            y[t, :, None] = q[t, :, None] @ state / np.sqrt(DELTA_HEAD_SIZE)
        y = self.gated_norm(name("norm"), y, gate.reshape(shape))
        return self.times(f"{layer}.attn_output", y.reshape(len(x), -1))

    def gated_norm(self, name, y, gate):
        return self.norm(name, y) * sigmoid(gate)


class DeepSeek4(WithStreams, of=["deepseek4"]):
    def residuals(self, tokens):
        self.tokens = tokens
        return super().residuals(tokens)

    def last_norm(self, name, prefix, x):
        return self.norm(name, self.read_streams(self.mixes("output_hc", x), x))

    def mtp_state(self, norm, x):
        return x

    def stream_norm(self, name, x):
        return self.norm(name, self.streams(x)).reshape(x.shape)

    def speeds(self, is_compressed):
        n_pairs = self.model.rope_size // 2
        if not is_compressed:
            return self.model.rope_base ** (-np.arange(n_pairs) / n_pairs)
        return Forward.speeds_and_magnitude(self, self.key("attention.compress_rope_freq_base"))[0]

    def turn(self, x, positions, is_compressed=True):
        """The end of each head of [...][position][size]."""
        angles = np.outer(positions, self.speeds(is_compressed))
        rest, end = np.split(x, [-self.model.rope_size], -1)
        turned = (end[..., ::2] + 1j * end[..., 1::2]) * np.exp(1j * angles)
        return np.concatenate(
            [rest, np.stack([turned.real, turned.imag], -1).reshape(end.shape)], -1
        )

    def turn_index(self, x):
        return self.turn(x, np.arange(x.shape[1]))

    def overlap(self, blocks, nothing):
        """Each block's own second halves, after the first halves of the block before."""
        for_next, own = np.split(blocks, 2, -1)
        return np.hstack([np.vstack([np.full_like(own[:1], nothing), for_next[:-1]]), own])

    def block_positions(self, count, size):
        return np.arange(count) * size

    def compress(self, name, x):
        bias = self.values[f"{name}_ape"]
        size = len(bias)
        values, gates = (self.blocks(self.times(f"{name}_{r}", x), size) for r in ("kv", "gate"))
        gates = gates + bias
        if size == FINE:
            values, gates = self.overlap(values, 0), self.overlap(gates, -np.inf)
        keys = self.norm(f"{name}_norm", self.pool(values, gates))
        return self.half(self.turn(keys, self.block_positions(len(keys), size)))

    def index_keys(self, layer, x):
        return self.compress(f"{layer}.indexer_compressor", x)

    def query_heads(self, q):
        return q / np.sqrt((q * q).mean(-1, keepdims=True) + self.epsilon)

    def turn_back(self, y, is_compressed):
        return self.turn(y, -np.arange(y.shape[1]), is_compressed)

    def attention(self, layer, x):
        x, name = self.norm(f"{layer}.attn_norm", x), f"{layer}.attn_{{}}".format
        n_tokens, size = len(x), self.model.block_size(int(layer.removeprefix("blk.")))
        q = self.times(name("q_b"), self.query_rank(layer, x)).reshape(
            n_tokens, self.model.n_heads, -1
        )
        q = self.half(self.turn(self.query_heads(q).swapaxes(0, 1), np.arange(n_tokens), size))
        keys = self.norm(name("kv_a_norm"), self.times(name("kv"), x))
        keys = self.half(self.turn(keys, np.arange(n_tokens), size))
        visible = np.tri(n_tokens, dtype=bool) & ~np.tri(n_tokens, k=-self.model.window, dtype=bool)
        if size:
            keys = np.vstack([keys, self.compress(name("compressor"), x)])
            blocks = (
                self.best_blocks(layer, x) if size == FINE else self.whole_blocks(n_tokens, size)
            )
            visible = np.hstack([visible, blocks])

        heads = zip(q / np.sqrt(self.model.head_size), self.values[name("sinks")], strict=True)
        y = np.array([self.attend(query, keys, keys, sink, visible) for query, sink in heads])
        groups = np.split(np.hstack(self.turn_back(y, size)), self.model.n_groups, 1)
        rank = self.model.group_rank
        ranks = [
            self.times(name("output_a"), g, slice(i * rank, (i + 1) * rank))
            for i, g in enumerate(groups)
        ]
        return self.times(name("output_b"), np.hstack(ranks))

    def weigh(self, scores):
        return np.sqrt(np.logaddexp(0, scores))

    def route(self, layer, x):
        weights = self.weigh(self.times(f"{layer}.ffn_gate_inp", x))
        if f"{layer}.ffn_gate_tid2eid" in self.values:
            listed = self.values[f"{layer}.ffn_gate_tid2eid"][self.tokens]
            weights *= np.eye(self.model.n_experts)[listed].sum(1)
        else:
            self.scores.append(weights + self.values[f"{layer}.exp_probs_b.bias"])
            weights *= self.expert_weights(self.scores[-1]) > 0
        return weights / weights.sum(-1, keepdims=True) * self.key("expert_weights_scale")
