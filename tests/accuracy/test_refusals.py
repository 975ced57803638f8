"""A newer family's file that the worker would not compute correctly is refused by name."""

import numpy as np
import pytest
from gguf import GGUFValueType

from tests.support.programs import assert_refused
from tests.support.tensors import Tensor
from tests.support.tiny import TinyModel
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_gemma import TinyGemma
from tests.support.tiny_inkling import TinyInkling
from tests.support.tiny_sparse import TinyDeepSeek4, TinyGlm, TinyGlmFlash

LATENT = {"deepseek2": TinyDeepSeek, "deepseek4": TinyDeepSeek4}
LATENT |= {"glm-dsa": TinyGlm, "glm5-next": TinyGlmFlash}


def model(architecture, **fields):
    shape = {"n_layers": 2, "attention_interval": 2, "hidden": 64, "ffn": 32, "n_heads": 2}
    kind = ({"gemma4": TinyGemma} | LATENT).get(architecture, TinyModel)
    shape["head_size"] = 64 if architecture in LATENT else None
    return kind(architecture=architecture, **shape | fields)


def with_key(architecture, key, value):
    name = f"{architecture}.{key}"
    return model(architecture, metadata={name: value}), name


def flash_next(key, value):
    name = f"qwen4exp.{key}"
    return model("qwen4exp", n_layers=3, attention_interval=3, metadata={name: value}), name


def inkling(key, value, **fields):
    name, shape = f"inkling2_loop.{key}", {"n_layers": 4, "hidden": 64, "ffn": 32, "group_size": 1}
    return TinyInkling(architecture="inkling2_loop", metadata={name: value}, **shape | fields), name


def inkling_with(name, tensor):
    return TinyInkling(hidden=64, ffn=32, tensors={name: tensor}), name


def with_tensor(architecture, name, *shape, **fields):
    return model(architecture, tensors={name: np.ones(shape)}, **fields), name


def without(architecture, name, **fields):
    return model(architecture, tensors={name: None}, **fields), f"{name} is missing"


CASES = {
    "5 taps": with_key("qwen35", "ssm.conv_kernel", 5),
    "smaller key heads": with_key("qwen35", "ssm.state_size", 64),
    "larger value heads": with_key("qwen35", "ssm.inner_size", 1024),
    "no count of key heads": with_key("qwen35", "ssm.group_count", None),
    "uneven value heads": (model("qwen35", n_value_heads=5), "5 value heads", "2 key heads"),
    "an interval of 0": with_key("qwen35", "full_attention_interval", 0),
    "too few listed layers": with_key("qwen35", "attention.recurrent_layers", [True]),
    "layers listed in words": with_key("qwen35", "attention.recurrent_layers", ["a", "b"]),
    "heads by layer": with_key("qwen35", "attention.head_count_kv", [1, 2]),
    "pairs that text does not turn": with_key("qwen35", "rope.dimension_sections", [1, 1, 1, 1]),
    "more to turn than a head": with_key("qwen35", "rope.dimension_count", 64),
    "two MTP blocks": with_key("qwen35", "nextn_predict_layers", 2),
    "experts in qwen35": with_key("qwen35", "expert_count", 8),
    "sigmoid gating": with_key("qwen35moe", "expert_gating_func", 2),
    "scaled weights of experts": with_key("qwen3next", "expert_weights_scale", 2.5),
    "two shared experts": with_key("qwen35moe", "expert_shared_count", 2),
    "Granite without RoPE": with_key("granite", "rope.scaling.finetuned", False),
    "no scale of the logits": with_key("granitemoe", "logit_scale", None),
    "a negative scale": with_key("granite", "residual_scale", -0.22),
    "rotated weights": (model("qwen35", metadata={"prism.hadamard.version": 1}), "prism.hadamard"),
    "a weight's own scale": with_tensor("qwen35", "blk.0.ssm_out.scale", 1),
    "a bias of the convolution": with_tensor("qwen35", "blk.0.ssm_conv1d.bias", 1024),
    "an embedding model's head": with_tensor("qwen35", "cls.output.weight", 16, 64),
    "a router's bias": with_tensor("qwen35moe", "blk.1.exp_probs_b.bias", 8),
    "a bias in Granite's feed-forward": with_tensor("granite", "blk.0.ffn_up.bias", 32),
    "taps the other way": with_tensor("qwen35", "blk.0.ssm_conv1d.weight", 4, 1024),
    "queries without gates": with_tensor("qwen35", "blk.1.attn_q.weight", 64, 64),
    "an unknown part of MTP": with_tensor("qwen35", "blk.2.nextn.gate.weight", 64, mtp="inside"),
    "no gate of the delta net": without("qwen35", "blk.0.attn_gate.weight"),
    "no gate of the shared expert": without("qwen3next", "blk.0.ffn_gate_inp_shexp.weight"),
    "a shared expert in MiniMax": (model("minimax-m2", shared_ffn=32), "shexp", "shared expert"),
    "softmax in GLM": with_key("glm4moe", "expert_gating_func", 1),
    "only dense layers": with_key("glm4moe", "leading_dense_block_count", 2),
    "too many shared experts": with_key("glm4moe", "expert_shared_count", 1 << 27),
    "too many groups": with_key("glm4moe", "expert_group_count", 64),
    "uneven groups": (with_key("glm4moe", "expert_group_count", 3)[0], "3 equal groups"),
    "groups of one": (with_key("glm4moe", "expert_group_count", 8)[0], "8 equal groups"),
    "groups that hold too few": (
        model("glm4moe", n_choices=3, metadata={"glm4moe.expert_group_count": 4}),
        "takes 3 experts",
    ),
    "a fourth section in GLM": with_key("glm4moe", "rope.dimension_sections", [4, 4, 4, 4]),
    "no bias of the ranks": without("glm4moe", "blk.1.exp_probs_b.bias"),
    "a norm of queries alone": without("glm4moe", "blk.0.attn_k_norm.weight", head_norms=True),
    "a norm of each head in MiniMax": with_tensor("minimax-m2", "blk.0.attn_q_norm.weight", 32),
    "scaled weights in MiniMax": with_key("minimax-m2", "expert_weights_scale", 2.5),
    "unnormalized weights in MiniMax": with_key("minimax-m2", "expert_weights_norm", False),
    "Voxtral's adaptive norm": with_tensor("mistral3", "blk.0.ffn_norm_ada_down.weight", 32, 64),
    "YaRN's ramp reversed": (
        model(
            "mistral3",
            rope_scale=4,
            yarn_ctx_size=64,
            metadata={"mistral3.rope.scaling.yarn_beta_slow": 64.0},
        ),
        "yarn_beta_slow",
    ),
    "one stream": flash_next("hyper_connection.count", 1),
    "an indexer of 8 heads": flash_next("attention.indexer.head_count", 8),
    "an indexer's smaller keys": flash_next("attention.indexer.key_length", 64),
    "a budget that splits a block": flash_next("attention.indexer.top_k", 30),
    "blocks of 8": flash_next("attention.compress_ratios", [0, 0, 8]),
    "n-grams in two layers": flash_next("ple.layers", [0, 1]),
    "n-grams before attention": flash_next("ple.layers", [2]),
    "no boundary of n-grams": flash_next("ple.eos_token_id", None),
    "too few multipliers": flash_next("ple.layer_multipliers", ([3, 5], GGUFValueType.UINT64)),
    "rows beyond the n-gram table": (
        flash_next("ple.head_offsets", ([0, 0, 0, 2**64 - 1], GGUFValueType.UINT64))[0],
        "n-gram head 3",
    ),
    "the n-gram table's own scale": with_tensor(
        "qwen4exp", "per_layer_token_embd.scale", 1, n_layers=3, attention_interval=3
    ),
    "Gemma's embeddings by layer": with_key("gemma4", "embedding_length_per_layer_input", 256),
    "Gemma's shared keys": with_key("gemma4", "attention.shared_kv_layers", 1),
    "windows as a period": with_key("gemma4", "attention.sliding_window_pattern", 6),
    "heads above 512": with_key("gemma4", "attention.key_length", 1024),
    "heads of 512 with gates": with_key("qwen35", "attention.key_length", 512),
    "uneven heads among windows": (
        model("gemma4", n_layers=3, metadata={"gemma4.attention.head_count_kv": [2, 1, 1]}),
        "gemma4.attention.head_count_kv",
    ),
    "YaRN in Gemma": (model("gemma4", rope_scale=4, yarn_ctx_size=64), "gemma4.rope.scaling.type"),
    "no divisors of Gemma's RoPE": without("gemma4", "rope_freqs.weight"),
    "no norm after Gemma's block": without("gemma4", "blk.1.post_ffw_norm.weight"),
    "the softmax of DeepSeek V2": with_key("deepseek2", "expert_gating_func", 1),
    "an early file of DeepSeek V2": (
        model(
            "deepseek2",
            metadata={"deepseek2.expert_gating_func": None},
            tensors={"blk.1.exp_probs_b.bias": None},
        ),
        "DeepSeek V2",
    ),
    "attn_kv_b in one tensor": (
        model(
            "deepseek2",
            tensors={f"blk.{n}.attn_k_b.weight": None for n in (0, 1)}
            | {"blk.0.attn_kv_b.weight": np.ones((128, 96))},
        ),
        "attn_kv_b",
        "newer file",
    ),
    "a latent above 512": with_key("deepseek2", "attention.kv_lora_rank", 1024),
    "a latent of 100": with_key("deepseek2", "attention.kv_lora_rank", 100),
    "two latents": with_key("deepseek2", "attention.head_count_kv", 2),
    "a whole latent head that turns": with_key("deepseek2", "rope.dimension_count", 64),
    "a latent's temperature": with_key("deepseek2", "attention.temperature_scale", 0.1),
    "linear scaling of a latent": (model("deepseek2", rope_scale=2), "rope.scaling.factor"),
    "an indexer of 65 heads": with_key("glm-dsa", "attention.indexer.head_count", 65),
    "a lightning indexer's smaller keys": with_key("glm-dsa", "attention.indexer.key_length", 64),
    "a budget above 2,048": with_key("glm-dsa", "attention.indexer.top_k", 2049),
    "a first layer without an indexer": with_key(
        "glm-dsa", "attention.indexer.types", [False, True]
    ),
    "an indexer without a low rank": (
        model(
            "glm-dsa",
            query_rank=0,
            tensors={f"blk.{n}.indexer.attn_q_b.weight": None for n in (0, 1)},
        ),
        "q_lora_rank",
    ),
    "no bias of the indexer's keys": without("glm-dsa", "blk.1.indexer.k_norm.bias"),
    "RoPE in GLM-5.3-Flash": with_key("glm5-next", "rope.dimension_count", 32),
    "a budget that splits a pool": with_key("glm5-next", "attention.indexer.top_k", 30),
    "no unfinished pool": with_key("glm5-next", "attention.indexer.kpool_select_tail", False),
    "smaller heads in KDA": with_key("glm5-next", "kda.head_dim", 64),
    "a decay that grows": with_key("glm5-next", "kda.gate_lower_bound", 5.0),
    "no list of delta nets": with_key("glm5-next", "attention.head_count_kv", 1),
    "two streams in mHC": with_key("glm5-next", "hyper_connection.count", 2),
    "clamps by layer": with_key("glm5-next", "swiglu_clamp_exp", [7.0, 10.0]),
    "sigmoids in V4": with_key("deepseek4", "expert_gating_func", 2),
    "roots in V3": with_key("deepseek2", "expert_gating_func", 4),
    "blocks of 2 in V4": with_key("deepseek4", "attention.compress_ratios", [0, 2]),
    "too few sizes of blocks": with_key("deepseek4", "attention.compress_ratios", [0]),
    "no base for compressed keys": with_key("deepseek4", "attention.compress_rope_freq_base", None),
    "uneven groups of heads": (model("deepseek4", n_heads=3), "3 heads", "2 equal groups"),
    "a table of experts in floats": with_tensor(
        "deepseek4", "blk.0.ffn_gate_tid2eid.weight", 512, 2
    ),
    "DeepSeek V4.1": (TinyModel(architecture="deepseek41"), "'deepseek41' is not supported"),
    "Inkling with 5 taps": inkling("shortconv.l_cache", 5),
    "no clip of Inkling's heads": inkling("attention.qk_clip", None),
    "a cap of 0": inkling("activation.situ_beta", 0.0),
    "relative heads of 256": inkling("attention.key_length_swa", 256),
    "a bias of 6 terms": inkling("attention.relative_length", 6),
    "uneven query heads among windows": inkling("attention.head_count", [4, 2, 2, 4]),
    "more tokens than rows": inkling("vocab_size_unpadded", 1024),
    "no count of rounds": inkling("loop.count", None),
    "too many rounds": inkling("loop.count", 40),
    "a loop from the first layer": inkling("loop.start", 0),
    "a loop past the last layer": inkling("loop.end", 5),
    "a loop that splits a group": inkling("loop.end", 3, group_size=2, loop=(2, 4, 2)),
    "messages without a loop": inkling_with("blk.1.loop_msg_query.weight", np.ones((4, 64))),
    "Inkling without its output": inkling_with("output.weight", None),
    # These have the shapes of another family's layout, but their rows are in another order.
    "ssm_ba in qwen35": (model("qwen35", joined=("ssm_ba",)), "blk.0.ssm_b"),
    "ssm_in in qwen35": (model("qwen35", joined=("ssm_in",)), "blk.0.attn_qkv.weight is missing"),
    "ssm_beta_alpha in qwen3next": (model("qwen3next", joined=("ssm_beta_alpha",)), "ssm_ba"),
    "both joined and apart": (
        with_tensor("qwen35", "blk.0.attn_qkv_gate.weight", 1536, 64)[0],
        "has no place",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_refusal(ntx, tmp_path, case):
    bad, *words = CASES[case]
    path = bad.write(tmp_path / "model.gguf")
    result = ntx.run("-m", path, "-p", "a", "-n", 1, "-q", "--backend", "cpu")
    assert_refused(result, "model.gguf", *words, status=1)


def test_no_layer_of_inkling_can_be_skipped(ntx, tmp_path):
    path = TinyInkling(hidden=64, ffn=32).write(tmp_path / "model.gguf")
    result = ntx.run("-m", path, "-p", "a", "-q", "--backend", "cpu", "--skip-threshold", 0.5)
    assert_refused(result, "none can be skipped", "--skip-threshold", status=1)


def test_a_table_that_names_an_expert_which_is_not_there(ntx, tmp_path):
    table = Tensor(np.full((512, 2), 8, np.int32), "I32")
    bad = model("deepseek4", tensors={"blk.0.ffn_gate_tid2eid.weight": table})
    result = ntx.run("-m", bad.write(tmp_path / "model.gguf"), "-p", "a", "-q", "--backend", "cpu")
    assert_refused(result, "ffn_gate_tid2eid names expert 8", status=1)
