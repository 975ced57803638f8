"""A tiny target that each drafter can guess some of the time, and drafts for it."""

import dataclasses
import re

import numpy as np

from tests.serve.server import TEMPLATE
from tests.support.tiny import Tensor, TinyModel

SHAPE = TinyModel(
    n_layers=8,
    hidden=128,
    ffn=256,
    n_heads=2,
    n_kv_heads=1,
    type="F32",
    metadata={"tokenizer.chat_template": TEMPLATE},
)


def write_target(path, shape=SHAPE, **fields):
    """Each layer changes the last token's embedding only a little, so the text has phrases that
    come again, and fewer layers say nearly the same. Its logits are as far apart as real ones."""
    model = dataclasses.replace(shape, **fields)
    factors = {"token_embd": 100, "output_norm": 4}
    tensors = {
        name: Tensor.encode(tensor.values() * factors[role], tensor.type)
        for name, tensor in model.all_tensors().items()
        if (role := name.split(".")[0]) in factors
    }
    if model.mtp:
        tensors |= passing_mtp(model, tensors["token_embd.weight"].values().std())
    return dataclasses.replace(model, tensors=tensors).write(path)


def passing_mtp(model, deviation):
    """Tensors with which the MTP layer too starts from the embedding, and from a little of h."""
    same, layer = np.eye(model.hidden), f"blk.{model.n_layers}.nextn"
    tensors = {
        f"{layer}.enorm.weight": np.ones(model.hidden),
        f"{layer}.eh_proj.weight": deviation * np.hstack([same, same / 20]),
    }
    if model.architecture != "qwen4exp":
        return tensors | {f"{layer}.shared_head_norm.weight": np.full(model.hidden, 4)}
    weights = model.weights()
    return tensors | {
        f"{layer}.hc_head_{role}.weight": weights[f"output_hc_{role}.weight"]
        for role in ("norm", "down", "up")
    }


def write_useless_draft(path):
    """Sure of itself, and wrong."""
    gains = {"output_norm.weight": np.full(SHAPE.hidden, 6)}
    return dataclasses.replace(SHAPE, n_layers=1, seed=2, tensors=gains).write(path)


def streaming(ntx, model, *options, share=0.3):
    """Those options, with a budget that is short of that share of the weights, if it can be."""
    plan = ntx.json("plan", "-m", model, *options, "--vram", "20G")
    budget = plan["vram_total_bytes"] - int(share * plan["weight_bytes"]["vram"])
    refusal = ntx.run("plan", "-m", model, *options, "--vram", 1).stderr
    budget = max(budget, int(re.search(r"--vram (\d+)M", refusal)[1]) << 20)
    return (*options, "--vram", budget, "--cpu-share", 0)
