"""Joins tensors as converters do, so that one model can be written in each layout."""

import numpy as np

from tests.support.tensors import Tensor

PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),  # qwen35moe and qwen3next
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),  # qwen35
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),  # qwen35
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),  # qwen4exp
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),  # qwen3next, always
    "ssm_in": ("attn_qkv", "attn_gate"),  # qwen3next, in old files
}


def by_key_head(parts, n_key_heads):
    """The first key head's share of every part's rows, then the second's, and so on."""
    shares = [part.reshape(n_key_heads, -1, part.shape[-1]) for part in parts]
    return np.concatenate(shares, 1).reshape(-1, parts[0].shape[-1])


def join_rows(role, parts, n_key_heads):
    if role == "ssm_ba":
        return by_key_head(parts, n_key_heads)
    if role == "ssm_in":
        qkv, gate = parts
        return by_key_head([*np.split(qkv[: -len(gate)], 2), qkv[-len(gate) :], gate], n_key_heads)
    return np.concatenate(parts, 1 if role.endswith("_exps") else 0)


def join(tensors, roles, n_key_heads):
    """`tensors`, with each of `roles` in place of its parts in every layer that has them all."""
    tensors = dict(tensors)
    layers = dict.fromkeys(name.split(".")[1] for name in tensors if name.startswith("blk."))
    for role in roles:
        suffix = "" if role.endswith(".bias") else ".weight"
        for layer in layers:
            names = [f"blk.{layer}.{part}{suffix}" for part in PARTS[role]]
            if all(name in tensors for name in names):
                parts = [tensors.pop(name) for name in names]
                (type,) = {part.type for part in parts}
                rows = join_rows(role, [part.data for part in parts], n_key_heads)
                tensors[f"blk.{layer}.{role}{suffix}"] = Tensor(rows, type)
    return tensors
