"""As faults.py, for the families with a lightning indexer."""

import numpy as np

from tests.accuracy.faults import MTP, changed, lacking, misread, swapped, with_key
from tests.accuracy.reference import Forward, sigmoid, silu, softmax
from tests.accuracy.reference_sparse import DeepSeek4, Glm, GlmFlash
from tests.support.tiny_sparse import N_STREAMS


def overriding(base, **methods):
    return type("Faulty", (base,), methods)


def zeros(*roles):
    return {f"no {role}": misread(role, np.zeros_like) for role in roles}


def indexer_faults(base):
    return {
        "dense attention": changed(index_budget=4096),
        "a block too few": lambda m: changed(index_budget=m.index_budget - m.index_block())(m),
        "no relu": overriding(base, rate_heads=lambda _, products: products),
        "no weights of the heads": misread("indexer.proj", lambda w: w[[0] * len(w)]),
    }


def key_norm_faults(base):
    def by_root_mean_square(self, layer, keys):
        name = f"{layer}.indexer.k_norm"
        return self.norm(name, keys) + self.values[f"{name}.bias"]

    def dense_without_an_indexer(self, layer):
        return f"{layer}.indexer.proj" not in self.values

    return zeros("indexer.k_norm.bias") | {
        "RMSNorm of the indexer's keys": overriding(base, key_norm=by_root_mean_square),
        "no shared choice": overriding(base, is_dense=dense_without_an_indexer),
    }


def stream_faults(base):
    def transposed(self, mixes):
        return base.carry(self, mixes).swapaxes(1, 2)

    def softmax_to_read(self, mixes, x):
        return np.einsum("ts,tsh->th", softmax(mixes[:, :N_STREAMS]), self.streams(x))

    def clamped_after_silu(_, gate, up, limit):
        return np.minimum(silu(gate), limit) * np.clip(up, -limit, limit)

    return zeros("hc_attn_base", "hc_ffn_fn") | {
        "carried the other way": overriding(base, carry=transposed),
        "one round of Sinkhorn": with_key("hyper_connection.sinkhorn_iterations", 1),
        "one scale for all mixes": misread("hc_attn_scale", lambda scales: scales[[0, 0, 0]]),
        "a softmax to read with": overriding(base, read_streams=softmax_to_read),
        "written without the 2": overriding(base, stream_weights=lambda _, x: sigmoid(x)),
        "unclamped experts": with_key("swiglu_clamp_exp", [1e9]),
        "the experts' clamp for the shared one": with_key("swiglu_clamp_shexp", [0.75]),
        "clamped after SiLU": overriding(base, clamp=clamped_after_silu),
    }


def halves_paired(self, x):
    real, imaginary = np.split(x[..., : self.model.rope_size], 2, -1)
    adjacent = np.stack([real, imaginary], -1).reshape(*x.shape[:-1], -1)
    return self.rotate(np.concatenate([adjacent, x[..., self.model.rope_size :]], -1))


GLM = {
    "no RoPE in the indexer": overriding(Glm, turn_index=lambda _, x: x),
    "the indexer's end turns": overriding(Glm, turn_index=lambda s, x: s.rotate(x[..., ::-1])),
    "the indexer's halves paired": overriding(Glm, turn_index=halves_paired),
}
KDA = {
    "decay by value": overriding(GlmFlash, fade=lambda _, s, decay: s * decay[:, None]),
    "one decay a head": overriding(GlmFlash, fade=lambda _, s, decay: s * decay[:, :1, None]),
    "SiLU on the delta net": overriding(GlmFlash, gated_norm=Forward.gated_norm),
    "the taps of q for k": swapped("ssm_conv1d_q", "ssm_conv1d_k"),
    "the decay's rank for the gate's": swapped("ssm_f_a", "ssm_g_a"),
    "ssm_a with the other sign": misread("ssm_a", np.negative),
    "no lower bound": with_key("kda.gate_lower_bound", None),
    **zeros("ssm_dt.bias", "indexer_compressor_gate", "indexer_compressor_ape"),
}
COMPRESSED = {
    "a window of one more": changed(window=25),
    "no overlap": overriding(DeepSeek4, overlap=lambda _, blocks, __: np.split(blocks, 2, -1)[1]),
    "overlap with the halves swapped": misread("attn_compressor_kv", lambda w: np.roll(w, 64, 0)),
    "blocks turned to their end": overriding(
        DeepSeek4, block_positions=lambda _, count, size: np.arange(1, count + 1) * size - 1
    ),
    "a block seen a token late": overriding(
        DeepSeek4,
        whole_blocks=lambda _, n, size: np.arange(n // size) < np.arange(n)[:, None] // size,
    ),
    "one RoPE for all layers": overriding(DeepSeek4, speeds=lambda s, _: DeepSeek4.speeds(s, True)),
    "one base of RoPE": with_key("attention.compress_rope_freq_base", 1e4),
    "no YaRN": changed(rope_scale=None, yarn_ctx_size=None),
    "not turned back": overriding(DeepSeek4, turn_back=lambda _, y, __: y),
    "unnormed queries": overriding(DeepSeek4, query_heads=lambda _, q: q),
    "no sinks": misread("attn_sinks", lambda sinks: sinks - 1e9),
    "one matrix for all groups": misread("attn_output_a", lambda w: np.tile(w[:32], (2, 1))),
    **zeros("attn_compressor_ape", "attn_compressor_gate", "indexer_compressor_ape"),
    **lacking("attn_compressor_norm.weight", "attn_kv_a_norm.weight"),
}
ROOT_ROUTING = {
    "sigmoids": overriding(DeepSeek4, weigh=lambda _, scores: sigmoid(scores)),
    "softplus without its root": overriding(DeepSeek4, weigh=lambda _, x: np.logaddexp(0, x)),
    "the experts of another token": misread("ffn_gate_tid2eid", lambda t: np.roll(t, 1, 0)),
    **zeros("exp_probs_b.bias"),
}


def state_of_the_first_stream(self, norm, x):
    return self.norm(norm, x[..., : self.model.hidden])


FAULTS = {
    "glm-dsa": indexer_faults(Glm) | key_norm_faults(Glm) | GLM,
    "glm5-next": indexer_faults(GlmFlash)
    | key_norm_faults(GlmFlash)
    | stream_faults(GlmFlash)
    | KDA,
    "deepseek4": indexer_faults(DeepSeek4) | stream_faults(DeepSeek4) | COMPRESSED | ROOT_ROUTING,
}
JOINING = {name: MTP[name] for name in ("state before embedding", "enorm for hnorm")}
MTP_FAULTS = {
    "glm-dsa": JOINING | {"sparse attention": overriding(Glm, is_dense=lambda *_: False)},
    "glm5-next": JOINING
    | {
        "dense attention": overriding(GlmFlash, is_dense=Glm.is_dense),
        "state of the first stream": overriding(GlmFlash, mtp_state=state_of_the_first_stream),
    },
    "deepseek4": JOINING
    | lacking("shared_head_norm.weight")
    | {
        "the streams' mean for its head": overriding(
            DeepSeek4, last_norm=lambda s, name, _, x: s.norm(name, s.streams(x).mean(1))
        ),
    },
}
