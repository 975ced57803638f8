"""Mistakes that an engine might make. Each is a function from a model to its faulty Forward."""

from dataclasses import replace
from functools import partial

import numpy as np

from tests.accuracy.reference import (
    DeepSeek,
    Forward,
    Gemma,
    Inkling,
    convolve,
    sigmoid,
    silu,
    softmax,
)
from tests.support.tiny import DELTA_HEAD_SIZE, INDEX_BLOCK


def changed(**fields):
    return lambda model: Forward(replace(model, **fields))


def with_key(name, value):
    """None leaves the key out."""
    return lambda m: changed(metadata=m.metadata | {f"{m.architecture}.{name}": value})(m)


def without(role, model):
    names = [name for name in model.weights() if name.endswith(role)]
    assert names
    return Forward(replace(model, tensors=model.tensors | dict.fromkeys(names)))


def lacking(*roles):
    return {f"no {role}": partial(without, role) for role in roles}


def misread(role, change):
    """Each tensor of that role is taken as change(values)."""

    def faulty(model):
        forward = Forward(model)
        names = [name for name in forward.values if name.endswith(f".{role}")]
        assert names
        forward.values |= {name: change(forward.values[name]) for name in names}
        return forward

    return faulty


def swapped(one, other):
    def faulty(model):
        forward = Forward(model)
        pairs = [(n, n.removesuffix(one) + other) for n in forward.values if n.endswith(f".{one}")]
        assert pairs
        for a, b in pairs:
            forward.values[a], forward.values[b] = forward.values[b], forward.values[a]
        return forward

    return faulty


def halves_swapped(matrix):
    return np.roll(matrix, matrix.shape[-1] // 2, -1)


class Unnormalized(Forward):
    def expert_weights(self, scores):
        return np.where(super().expert_weights(scores) > 0, softmax(scores), 0)


class ExpertsInAByte(Forward):
    def network(self, name, x, expert=...):
        return super().network(name, x, expert if expert is ... else expert % 256)


class BiasInTheWeights(Forward):
    def sigmoid_weights(self, layer, scores, is_chosen):
        right = super().sigmoid_weights(layer, scores, is_chosen)
        biased = self.ranks(layer, scores) * is_chosen
        return biased * (right.sum(-1) / biased.sum(-1))[:, None]


class BiasBeforeTheSigmoid(Forward):
    def ranks(self, layer, scores):
        return sigmoid(scores + self.values[f"{layer}.exp_probs_b.bias"])


class SoftmaxOfTheChosen(Forward):
    def sigmoid_weights(self, layer, scores, is_chosen):
        total = super().sigmoid_weights(layer, scores, is_chosen).sum(-1, keepdims=True)
        return total * softmax(np.where(is_chosen, scores, -np.inf))


class GroupsByTheirBest(Forward):
    def group_scores(self, groups):
        return groups.max(-1)


class GroupsByTheirSum(Forward):
    def group_scores(self, groups):
        return groups.sum(-1)


class ScaledSharedExpert(Forward):
    def shared_expert(self, layer, x):
        return super().shared_expert(layer, x) * self.key("expert_weights_scale")


class NormOfEachHead(Forward):
    def norm_heads(self, name, x):
        gains = self.values[name].reshape(len(x), 1, -1)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * gains


class TemperatureWithoutSteps(Forward):
    def query_scales(self, positions):
        growth = self.key("attention.temperature_scale")
        return 1 + growth * np.log1p(positions / self.model.yarn_ctx_size)


class TemperatureOfTheNextToken(Forward):
    def query_scales(self, positions):
        return super().query_scales(positions + 1)


class SiluInGemma(Gemma):
    gating = Forward.gating


class ScaledBlockAlone(Gemma):
    def end_layer(self, layer, x, y):
        return x + super().end_layer(layer, 0, y)


class UnnormedValues(Gemma):
    def head_values(self, layer, projected):
        return projected


class ValuesWithTheKeysGain(Gemma):
    def head_values(self, layer, projected):
        if f"{layer}.attn_v" in self.values:
            return super().head_values(layer, projected)
        return self.norm(f"{layer}.attn_k_norm", projected)


class UnscaledEmbeddings(Gemma):
    key = Forward.key


class TurnedPartFirst(DeepSeek):
    def split_query(self, q):
        return np.split(q, [self.model.rope_size], -1)[::-1]


class ScaleOfTheLatent(DeepSeek):
    def score_scale(self):
        return self.temperature() ** 2 / np.sqrt(self.key("attention.key_length"))


class LatentHalvesPaired(DeepSeek):
    pairs = Forward.pairs


class TemperatureOnce(DeepSeek):
    def score_scale(self):
        return super().score_scale() / self.temperature()


class TemperatureInRopeToo(DeepSeek):
    def speeds_and_magnitude(self):
        return super().speeds_and_magnitude()[0], self.temperature()


class NeighboursPaired(Forward):
    def pairs(self, x):
        return x[..., ::2], x[..., 1::2]


class HalvesPaired(Forward):
    def pairs(self, x):
        return np.split(x, 2, -1)


class SpeedsOfAWholeHead(Forward):
    def speeds_and_magnitude(self):
        speeds, magnitude = super().speeds_and_magnitude()
        return speeds ** (self.model.n_turned() / self.model.head_size), magnitude


class SharedExpertAfterTheScale(Forward):
    def shared_expert(self, layer, x):
        return super().shared_expert(layer, x) / self.key("residual_scale")


class UngatedAttention(Forward):
    def queries_and_gates(self, heads):
        return heads[::2], 1


class GatesAfterAllQueries(Forward):
    def queries_and_gates(self, heads):
        queries, gates = np.split(heads, 2)
        return queries, sigmoid(gates)


class SiluOnAttention(Forward):
    def queries_and_gates(self, heads):
        return heads[::2], silu(heads[1::2])


class OtherHeadOrder(Forward):
    def key_heads(self):
        heads, n_keys = np.arange(self.model.n_value_heads), self.model.n_key_heads
        tiled, grouped = heads % n_keys, heads // (len(heads) // n_keys)
        return grouped if np.array_equal(super().key_heads(), tiled) else tiled


class HistoryLostAtAStep(Forward):
    def convolve(self, layer, x):
        return np.vstack([Forward.convolve(self, layer, part) for part in np.split(x, [70])])


class StateLostAtAChunk(Forward):
    def recur(self, *inputs):
        parts = zip(*(np.split(x, [64]) for x in inputs), strict=True)
        return np.vstack([Forward.recur(self, *part) for part in parts])


class UnscaledQueries(Forward):
    def recur(self, q, *rest):
        return super().recur(q * np.sqrt(DELTA_HEAD_SIZE), *rest)


class QueriesForKeys(Forward):
    def recur(self, q, k, *rest):
        return super().recur(k / np.sqrt(DELTA_HEAD_SIZE), q * np.sqrt(DELTA_HEAD_SIZE), *rest)


class DecayAfterTheUpdate(Forward):
    def recur(self, q, k, v, beta, decay):
        return super().recur(q, k, v, beta, np.roll(decay, 1, 0))


class UngatedDeltaNet(Forward):
    def gated_norm(self, name, y, gate):
        return self.norm(name, y)


class SigmoidOnTheDeltaNet(Forward):
    def gated_norm(self, name, y, gate):
        return self.norm(name, y) * sigmoid(gate)


class GateBeforeTheNorm(Forward):
    def gated_norm(self, name, y, gate):
        return self.norm(name, y * silu(gate))


class StateBeforeTheNorm(Forward):
    def mtp_state(self, norm, x):
        return x if norm == "output_norm" and x.ndim == 2 else self.norm(norm, x)


class GuessedStateBeforeTheNorm(Forward):
    def mtp_state(self, norm, x):
        return x if x.ndim == 1 else self.norm(norm, x)


class StateOfTheSameToken(Forward):
    def mtp_input(self, tokens, h):
        return super().mtp_input(tokens, np.vstack([h[1:], h[-1]]))


class FirstStateLeftOver(Forward):
    def mtp_input(self, tokens, h):
        return super().mtp_input(tokens, np.vstack([h[1], h[1:]]))


class SiluOnTheDeltaNet(Forward):
    def gated_norm(self, name, y, gate):
        return self.norm(name, y) * silu(gate)


class OneNormForAllStreams(Forward):
    def stream_norm(self, name, x):
        return self.norm(name, x)


class UnscaledInjections(Forward):
    def stream_weights(self, injections):
        return 2 * sigmoid(injections)


class NgramsPastABoundary(Forward):
    def ngram_context(self, tokens, size):
        return [*reversed(tokens[-size:]), *[self.key("ple.eos_token_id")] * size][:size]


class NgramsLostAtAStep(Forward):
    def ngram_rows(self, tokens):
        return super().ngram_rows(tokens[70:] if len(tokens) > 70 else tokens)


class NgramGateWithoutTheRoot(Forward):
    def ngram_gate(self, scores):
        return sigmoid(scores)


class AdjacentTaps(Forward):
    def ngram_convolve(self, layer, x):
        return convolve(self.values[f"{layer}.ple_conv1d"], x)


class NgramHistoryLostAtAStep(Forward):
    def ngram_convolve(self, layer, x):
        return np.vstack([Forward.ngram_convolve(self, layer, part) for part in np.split(x, [70])])


class BlocksTurnedToTheirEnd(Forward):
    def block_keys(self, layer, keys):
        pooled = self.norm(f"{layer}.indexer.k_norm", keys.mean(1))
        return self.rotate(np.repeat(pooled, INDEX_BLOCK, 0)[None])[
            0, INDEX_BLOCK - 1 :: INDEX_BLOCK
        ]


class BlocksByTheirLastKey(Forward):
    def block_keys(self, layer, keys):
        return super().block_keys(layer, keys[:, -1:])


class NoRelu(Forward):
    def rate_blocks(self, products):
        return products.sum(0) - products.sum(0).min()


class StateOfTheFirstStream(Forward):
    def mtp_input(self, tokens, h):
        return super().mtp_input(tokens, np.tile(self.streams(h)[:, 0], self.model.n_streams()))


HEAD_NORMS = lacking("attn_q_norm.weight", "attn_k_norm.weight")
QKV_BIASES = lacking("attn_q.bias", "attn_k.bias", "attn_v.bias")
ROUTING = {"unnormalized": Unnormalized, "one choice": changed(n_choices=1)}
GRANITE = {
    **{
        f"no {key}": with_key(key, None)
        for key in ("embedding_scale", "residual_scale", "attention.scale", "logit_scale")
    },
    "logits multiplied": with_key("logit_scale", 1 / 6),
    "pairs": HalvesPaired,
}
SIGMOID_ROUTING = {
    "no bias of the ranks": misread("exp_probs_b.bias", np.zeros_like),
    "bias in the weights": BiasInTheWeights,
    "bias before the sigmoid": BiasBeforeTheSigmoid,
    "softmax of the chosen": SoftmaxOfTheChosen,
    "one choice": changed(n_choices=1),
}
HALF_A_HEAD = {
    "the whole head turns": lambda model: changed(rope_size=model.head_size)(model),
    "speeds of a whole head": SpeedsOfAWholeHead,
    "pairs": NeighboursPaired,
}
GLM = {
    **SIGMOID_ROUTING,
    **HALF_A_HEAD,
    "no scale of the weights": with_key("expert_weights_scale", None),
    "scaled shared expert": ScaledSharedExpert,
    "no shared expert": misread("ffn_down_shexp", np.zeros_like),
    "no dense layers": misread("ffn_down", np.zeros_like),
}
GROUPS = {
    "no groups": with_key("expert_group_used_count", 4),
    "groups by their best": GroupsByTheirBest,
    "groups by their sum": GroupsByTheirSum,
}
UNNORMALIZED = {"unnormalized": with_key("expert_weights_norm", False)}
MISTRAL = {
    **{
        f"no {key}": with_key(f"rope.scaling.yarn_{key}", None)
        for key in ("log_multiplier", "beta_fast", "beta_slow")
    },
    "no temperature": with_key("attention.temperature_scale", None),
    "temperature without steps": TemperatureWithoutSteps,
    "temperature of the next token": TemperatureOfTheNextToken,
    "pairs": HalvesPaired,
}
NO_SHARED_EXPERT = {"no shared expert": changed(shared_ffn=0)}
SHARED_EXPERT = NO_SHARED_EXPERT | lacking("ffn_gate_inp_shexp.weight")
GATED_ATTENTION = {
    **HEAD_NORMS,
    **HALF_A_HEAD,
    "no gate on attention": UngatedAttention,
    "gates after all queries": GatesAfterAllQueries,
    "SiLU on attention": SiluOnAttention,
}
HEAD_ORDER = {"order of value heads": OtherHeadOrder}
GROSS = {  # what shows even through 8-bit activations
    **HEAD_ORDER,
    "taps reversed": misread("ssm_conv1d", np.fliplr),
    "beta for alpha": swapped("ssm_beta", "ssm_alpha"),
    "no gate on the delta net": UngatedDeltaNet,
}
DELTA_NET = {
    **GROSS,
    **lacking("ssm_norm.weight"),
    "no ssm_dt.bias": misread("ssm_dt.bias", np.zeros_like),
    "ssm_a as a logarithm": misread("ssm_a", lambda a: -np.exp(a)),
    "no decay": misread("ssm_a", np.zeros_like),
    "decay after the update": DecayAfterTheUpdate,
    "history lost at a step": HistoryLostAtAStep,
    "state lost at a chunk": StateLostAtAChunk,
    "unscaled queries": UnscaledQueries,
    "queries for keys": QueriesForKeys,
    "sigmoid on the delta net": SigmoidOnTheDeltaNet,
    "gate before the norm": GateBeforeTheNorm,
}
MTP = {
    "state before the norm": StateBeforeTheNorm,
    "a guess's state before the norm": GuessedStateBeforeTheNorm,
    "state of the same token": StateOfTheSameToken,
    "first state left over": FirstStateLeftOver,
    "state before embedding": misread("eh_proj", halves_swapped),
    "enorm for hnorm": swapped("enorm", "hnorm"),
}
STREAMS = {
    "one norm for all streams": OneNormForAllStreams,
    "unscaled injections": UnscaledInjections,
    "no injections": misread("hc_attn_inject", np.zeros_like),
    "no gates on the streams": misread("hc_ffn_up", np.zeros_like),
    "SiLU on the delta net": SiluOnTheDeltaNet,
}
NGRAMS = {
    "n-grams past a boundary": NgramsPastABoundary,
    "n-grams lost at a step": NgramsLostAtAStep,
    "no root in the gate": NgramGateWithoutTheRoot,
    "adjacent taps": AdjacentTaps,
    "n-gram taps reversed": misread("ple_conv1d", np.fliplr),
    "n-gram history lost at a step": NgramHistoryLostAtAStep,
    "the keys' norm for the convolution's": swapped("ple_norm_key", "ple_norm_conv"),
}
INDEXER = {
    "dense attention": changed(index_budget=4096),
    "a block too few": changed(index_budget=28),
    "blocks turned to their end": BlocksTurnedToTheirEnd,
    "blocks by their last key": BlocksByTheirLastKey,
    "no relu": NoRelu,
    **lacking("indexer.k_norm.weight"),
}


class OwnTapsOldestFirst(Inkling):
    def own_taps(self, name, source):
        return super().own_taps(name, source)[..., ::-1]


class ShortHistoryLostAtAStep(Inkling):
    def short_convolution(self, name, x, source=None):
        convolved = super().short_convolution
        parts = slice(70), slice(70, None)
        return np.vstack([convolved(name, x[p], x if source is None else source[p]) for p in parts])


class LastBiasBeyondTheTable(Inkling):
    def biases(self, by_distance, distances):
        return super().biases(by_distance, np.minimum(distances, by_distance.shape[1] - 1))


class DistancesFromOne(Inkling):
    def biases(self, by_distance, distances):
        return super().biases(by_distance, distances + 1)


class ScalesFromPositionZero(Inkling):
    def query_scales(self, positions):
        return super().query_scales(positions - 1)


class MessagesFromBeforeTheLoop(Inkling):
    def last_round(self, sums, before):
        return sums[len(before) - 1 :] if sums is not before else ()


class MessagesFromTheOutputAlone(Inkling):
    def last_round(self, sums, before):
        return super().last_round(sums, before)[-1:]


INKLING = {
    **lacking("token_embd_norm.weight", "attn_k_inp_norm.weight", "attn_v_conv_proj.weight"),
    **{
        f"no {role}": misread(role, np.zeros_like)
        for role in ("attn_sink_proj", "attn_gate", "ffn_res_query", "exp_probs_b.bias")
    },
    **{f"no {role}": misread(role, np.ones_like) for role in ("attn_q_clip", "attn_rel_clip")},
    **{
        f"no {key}": with_key(key, 1e9)
        for key in (
            "attention.qk_clip",
            "attention.relative_clip",
            "attention.log_scale_floor",
            "activation.situ_beta",
            "activation.situ_linear_beta",
            "final_logit_softcapping",
        )
    },
    "unscaled experts": with_key("expert_weights_scale", None),
    "taps reversed": misread("attn_k_conv", np.fliplr),
    "own taps reversed": OwnTapsOldestFirst,
    "history lost at a step": ShortHistoryLostAtAStep,
    "the last bias beyond the table": LastBiasBeyondTheTable,
    "distances from 1": DistancesFromOne,
    "scales from position 0": ScalesFromPositionZero,
    "one mix for q, k and v": misread("attn_res_query", lambda queries: queries[:1]),
    "groups of 3": changed(group_size=3),
    "a window of one more": changed(window=25),
}
LOOP = {
    "a round too few": with_key("loop.count", 2),
    "gain for forget": swapped("loop_v_ctrl_gain", "loop_v_ctrl_forget"),
    "the message first": misread("loop_k_ctrl_down", halves_swapped),
    "one query for all messages": misread("loop_msg_query", lambda queries: queries[[0] * 4]),
    "messages from before the loop": MessagesFromBeforeTheLoop,
    "messages from the output alone": MessagesFromTheOutputAlone,
}
GEMMA = {
    **lacking("post_attention_norm.weight", "post_ffw_norm.weight", "attn_k_norm.weight"),
    **lacking("layer_output_scale.weight", "rope_freqs.weight"),
    "SiLU": SiluInGemma,
    "the layer's scale on its last block": ScaledBlockAlone,
    "unnormed values": UnnormedValues,
    "unscaled embeddings": UnscaledEmbeddings,
    "no soft cap": with_key("final_logit_softcapping", 1e9),
    "one base of RoPE": with_key("rope.freq_base_swa", 1e6),
    "a window of one more": changed(window=25),
}
GEMMA_EXPERTS = {
    **lacking("ffn_down_exps.scale", "post_ffw_norm_1.weight", "post_ffw_norm_2.weight"),
    "SiLU": SiluInGemma,
    "the dense block's norm for the experts'": swapped("ffn_norm", "pre_ffw_norm_2"),
    "no gain for the router": misread("ffn_gate_inp.scale", lambda g: np.full_like(g, g.mean())),
    "keys as values": changed(keys_as_values=True),
}
LATENT = {
    **lacking("attn_q_a_norm.weight", "attn_kv_a_norm.weight"),
    "the turned part first": TurnedPartFirst,
    "the scale of the latent": ScaleOfTheLatent,
    "pairs": LatentHalvesPaired,
    "one head's way into the latent": misread("attn_k_b", lambda w: w[[0] * len(w)]),
    "no shared expert": misread("ffn_down_shexp", np.zeros_like),
}

# By the name of a recording.
FAULTS = {
    "inkling2": INKLING,
    "inkling2-loop": LOOP,
    "gemma4": GEMMA | {"values with the keys' gain": ValuesWithTheKeysGain},
    "gemma4-experts": GEMMA_EXPERTS,
    "deepseek2": LATENT,
    "deepseek2-yarn": {
        "no groups": GROUPS["no groups"],
        "no temperature": with_key("rope.scaling.yarn_log_multiplier", None),
        "the temperature once": TemperatureOnce,
        "the temperature in RoPE too": TemperatureInRopeToo,
    },
    "granite": GRANITE | QKV_BIASES | lacking("attn_output.bias"),
    "granitemoe": GRANITE | ROUTING,
    "granitemoe-shared": NO_SHARED_EXPERT | {"unscaled": SharedExpertAfterTheScale},
    "glm4moe": GLM | QKV_BIASES | UNNORMALIZED,
    "glm4moe-groups": GLM
    | GROUPS
    | HEAD_NORMS
    | {"normalized": with_key("expert_weights_norm", True)},
    "minimax-m2": {
        **SIGMOID_ROUTING,
        **UNNORMALIZED,
        **HALF_A_HEAD,
        **HEAD_NORMS,
        "a norm of each head": NormOfEachHead,
    },
    "mistral3": MISTRAL,
    "qwen35": GATED_ATTENTION | DELTA_NET | lacking("post_attention_norm.weight"),
    "qwen35-quantized": GROSS,
    "qwen35moe": HEAD_ORDER | ROUTING | SHARED_EXPERT,
    "qwen3next": GROSS | ROUTING | SHARED_EXPERT,
    "qwen3next-512-experts": {"8 choices": changed(n_choices=8), "in a byte": ExpertsInAByte},
    "qwen4exp": STREAMS | NGRAMS | INDEXER,
}
MTP_FAULTS = {
    "deepseek2": {name: MTP[name] for name in ("state before embedding", "enorm for hnorm")},
    "glm4moe": MTP | lacking("embed_tokens.weight", "shared_head_head.weight"),
    "qwen35": MTP | lacking("shared_head_norm.weight"),
    "qwen35moe": lacking("embed_tokens.weight", "shared_head_head.weight"),
    "qwen4exp": {
        "state of the first stream": StateOfTheFirstStream,
        "state before embedding": misread("eh_proj", halves_swapped),
        "no gates on its head's streams": misread("hc_head_up", np.zeros_like),
    },
}
