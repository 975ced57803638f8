"""Tiny models whose logits under llama.cpp f5e6915c2 are kept in recordings/. See record.py."""

import hashlib
from dataclasses import replace
from functools import cache, cached_property, partial
from operator import methodcaller
from pathlib import Path

import numpy as np

from tests.accuracy import reference_sparse  # noqa: F401, for its classes of Forward
from tests.accuracy.oracle import N_GUESSES
from tests.accuracy.reference import MARGIN, Forward, distance
from tests.support.tiny import TinyModel, companion_path
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_gemma import TinyGemma
from tests.support.tiny_inkling import TinyInkling
from tests.support.tiny_sparse import TinyDeepSeek4, TinyGlm, TinyGlmFlash

RECORDINGS = Path(__file__).with_name("recordings")
COLUMNS = slice(None, None, 8)  # the part of the vocabulary that is kept

# Without 8-bit activations the tolerance is twenty times smaller.
PRECISE = {"type": "F16", "hidden": 128, "ffn": 96, "head_size": 64, "n_vocab": 320}
precise, gemma, deepseek = (partial(c, **PRECISE) for c in (TinyModel, TinyGemma, TinyDeepSeek))
inkling = partial(TinyInkling, **PRECISE | {"ffn": 32, "head_size": 32})
glm, glm_flash, deepseek4 = (
    partial(c, **PRECISE | {"ffn": 32}) for c in (TinyGlm, TinyGlmFlash, TinyDeepSeek4)
)
MODELS = {
    "glm-dsa": glm(n_layers=4, sharing_layers=(1, 3), mtp="inside"),
    "glm5-next": glm_flash(n_layers=4, sharing_layers=(3,), mtp="inside"),
    "glm5-next-softplus": glm_flash(least_g=None),
    "deepseek4": deepseek4(
        n_layers=5,
        block_sizes=(0, 4, 128, 4, 128),
        rope_scale=16,
        yarn_ctx_size=64,
        mtp="inside",
        n_experts=4,
        index_budget=8,
    ),
    "inkling2": inkling(n_layers=4, first_full=0),
    "inkling2-loop": inkling(architecture="inkling2_loop", n_layers=4, group_size=1),
    "gemma4": gemma(head_size=256),
    "gemma4-experts": gemma(n_experts=8, ffn=32, n_choices=3, keys_as_values=False),
    "deepseek2": deepseek(  # with the heads of GLM-4.7-Flash
        n_heads=3, head_size=256, rope_size=64, latent_size=512, value_size=256, mtp="inside"
    ),
    "deepseek2-yarn": deepseek(  # as V3
        n_layers=3,
        ffn=32,
        n_experts=16,
        n_choices=3,
        rope_scale=40,
        yarn_ctx_size=32,
        metadata={
            "deepseek2.expert_group_count": 4,
            "deepseek2.expert_group_used_count": 2,
            "deepseek2.rope.scaling.yarn_log_multiplier": 0.1,
        },
    ),
    "qwen2": precise(architecture="qwen2", head_size=32),
    "granite": precise(architecture="granite", head_size=32, biases=True),
    "granitemoe": precise(architecture="granitemoe", n_choices=3, tied=True),
    "granitemoe-shared": precise(architecture="granitemoe", shared_ffn=64),
    "glm4moe": precise(  # as GLM-4.5-Air
        architecture="glm4moe",
        n_layers=3,
        n_dense_layers=1,
        rope_size=32,
        biases=True,
        mtp="inside",
        mtp_extras=("shared_head_norm", "embed_tokens", "shared_head_head"),
    ),
    "glm4moe-groups": precise(
        architecture="glm4moe",
        n_layers=4,
        n_dense_layers=2,
        ffn=32,
        shared_ffn=64,
        n_experts=24,
        n_choices=4,
        rope_size=32,
        head_norms=True,
        metadata={
            "glm4moe.expert_group_count": 4,
            "glm4moe.expert_group_used_count": 2,
            "glm4moe.expert_weights_norm": None,
            "glm4moe.expert_weights_scale": 0.8,
            "glm4moe.expert_gating_func": None,
            "glm4moe.rope.dimension_sections": [4, 6, 6, 0],
        },
    ),
    "minimax-m2": precise(architecture="minimax-m2", n_choices=3, rope_size=32),
    "mistral3": precise(
        architecture="mistral3",
        tied=True,
        rope_scale=16,
        yarn_ctx_size=32,
        metadata={
            "mistral3.attention.temperature_scale": 0.1,
            "mistral3.rope.scaling.yarn_log_multiplier": 0.7,
            "mistral3.rope.scaling.yarn_beta_fast": 2.0,
            "mistral3.rope.scaling.yarn_beta_slow": 0.25,
        },
    ),
    "qwen35": precise(architecture="qwen35", n_value_heads=6, mtp="inside"),
    "qwen35-listed-layers": precise(
        architecture="qwen35",
        n_layers=5,
        recurrent_layers=(False, True, True, False, True),
        head_size=256,
        n_heads=2,
        n_kv_heads=1,
        n_value_heads=2,
        tied=True,
        mtp="inside",
        mtp_extras=(),
    ),
    "qwen35-quantized": TinyModel(
        architecture="qwen35",
        n_layers=2,
        attention_interval=2,
        type="Q4_K",
        types={"attn_v": "Q6_K", "ssm_out": "Q5_K", "ssm_beta": "Q8_0", "ssm_alpha": "Q8_0"},
        n_vocab=320,
        mtp="inside",
    ),
    "qwen35moe": precise(
        architecture="qwen35moe",
        shared_ffn=64,
        mtp="inside",
        mtp_extras=("shared_head_norm", "embed_tokens", "shared_head_head"),
    ),
    "qwen3next": precise(architecture="qwen3next", n_value_heads=6, mtp="inside"),
    "qwen3next-512-experts": precise(
        architecture="qwen3next",
        n_layers=2,
        attention_interval=2,
        hidden=64,
        ffn=32,
        n_experts=512,
        n_choices=10,
    ),
    "qwen4exp": precise(
        architecture="qwen4exp",
        n_layers=3,
        attention_interval=3,
        n_key_heads=1,
        n_value_heads=2,
        n_experts=4,
        shared_ffn=64,
        mtp="inside",
    ),
}

FIELDS = {  # of each layout
    "apart": {},
    "joined": {"joined": ("attn_qkv",)},
    "joined with biases": {"joined": ("attn_qkv", "attn_qkv.bias")},
    "joined delta net": {"joined": ("attn_qkv_gate", "ssm_beta_alpha")},
    "joined throughout": {"joined": ("attn_qkv_gate", "ssm_beta_alpha", "attn_qkv")},
    "joined experts": {"joined": ("ffn_gate_up_exps",)},
    "joined streams": {
        "joined": ("hc_attn_down_inject", "hc_ffn_down_inject", "attn_qkv_gate", "ssm_beta_alpha")
    },
    "ssm_in": {"joined": ("ssm_in",)},
    "companion": {"mtp": "companion"},
}
LAYOUTS = {
    "glm-dsa": ("apart", "as converted", "companion"),
    "glm5-next": ("apart", "as converted", "companion"),
    "glm5-next-softplus": ("apart",),
    "deepseek4": ("apart", "as converted", "companion"),
    "inkling2": ("joined experts",),
    "inkling2-loop": ("joined experts",),
    "gemma4": ("apart", "joined"),
    "gemma4-experts": ("apart", "joined experts"),
    "deepseek2": ("apart", "companion"),
    "deepseek2-yarn": ("apart", "joined experts"),
    "qwen2": ("apart", "joined", "joined with biases"),
    "granite": ("apart", "joined with biases"),
    "granitemoe": ("apart", "joined"),
    "granitemoe-shared": ("apart",),
    "glm4moe": ("apart", "joined with biases", "companion"),
    "glm4moe-groups": ("apart",),
    "minimax-m2": ("apart", "joined"),
    "mistral3": ("apart", "joined"),
    "qwen35": ("apart", "joined delta net", "joined throughout", "companion"),
    "qwen35-listed-layers": ("apart", "companion"),
    "qwen35-quantized": ("apart", "joined delta net"),
    "qwen35moe": ("apart", "as converted", "joined", "joined experts", "companion"),
    "qwen3next": ("apart", "ssm_in", "joined experts", "companion"),
    "qwen3next-512-experts": ("apart", "joined experts"),
    "qwen4exp": ("apart", "joined streams", "companion"),
}

CONVERTED_KEYS = {  # where llama.cpp's converter differs from our files; None for a key it omits
    "glm-dsa": {"vocab_size": PRECISE["n_vocab"]},
    "glm5-next": {
        "vocab_size": PRECISE["n_vocab"],
        "attention.indexer.kpool_select_tail": True,
        "rope.freq_base": None,
    },
    "deepseek4": {
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "feed_forward_length": None,
        "leading_dense_block_count": None,
        "expert_group_count": None,
        "expert_group_used_count": None,
    },
}


def sparse_as_converted(model):
    """The converter keeps GLM's indexer's gates in F32, and V4's MTP block in a file of its own."""
    family = model.architecture
    metadata = {f"{family}.{key}": value for key, value in CONVERTED_KEYS[family].items()}
    if family == "deepseek4":
        return replace(model, metadata=metadata, mtp="companion")
    roles = ("indexer.proj.weight", "indexer_compressor_gate.weight")
    gates = {name: t.values() for name, t in model.weights().items() if name.endswith(roles)}
    return replace(model, metadata=metadata, tensors=gates)


def as_converted(model):
    """The converter lists Qwen's recurrent layers, and makes a shared expert's gate a matrix."""
    if model.architecture in CONVERTED_KEYS:
        return sparse_as_converted(model)
    gates = {n: t.data[None] for n, t in model.weights().items() if "ffn_gate_inp_shexp" in n}
    listed = tuple(map(model.is_recurrent, range(model.n_layers)))
    return replace(model, tensors=gates, recurrent_layers=listed)


def laid_out(name, layout):
    model = MODELS[name]
    return as_converted(model) if layout == "as converted" else replace(model, **FIELDS[layout])


def digest(model, path):
    paths = [path, companion_path(path)] if model.mtp == "companion" else [path]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class Expected:
    """The logits of a text by the reference and by llama.cpp, and how far from each one may be."""

    def __init__(self, model, compute, theirs):
        self.compute, self.theirs = compute, theirs
        self.exact, rounded = compute(Forward(model)), compute(Forward(model, rounding=True))
        self.tolerance = MARGIN * distance(rounded, self.exact)
        self.their_tolerance = MARGIN * distance(rounded[:, COLUMNS], self.exact[:, COLUMNS])

    def excess(self, logits, first=0):
        """The distances from both, in tolerances, of logits from position `first` on."""
        rows = slice(first, first + len(logits))
        return (
            distance(logits, self.exact[rows]) / self.tolerance,
            distance(logits[:, COLUMNS], self.theirs[rows]) / self.their_tolerance,
        )

    def check(self, logits, first=0):
        from_exact, from_theirs = self.excess(logits, first)
        print(f"{from_exact:.2g} and {from_theirs:.2g} of a tolerance of {self.tolerance:.2g}")
        assert from_exact <= 1
        assert from_theirs <= 1


class Recording:
    def __init__(self, name, arrays):
        self.name, self.arrays = name, arrays
        self.model, self.tokens = MODELS[name], arrays["tokens"]

    def write(self, layout, folder):
        """The path of the model in that layout, which is checked to be what llama.cpp was given."""
        model = laid_out(self.name, layout)
        path = model.write(folder / "model.gguf")
        if digest(model, path) not in self.arrays["digests"]:
            raise AssertionError(f"{self.name} ({layout}) has changed: run tests.accuracy.record")
        return path

    @cached_property
    def target(self):
        return Expected(self.model, methodcaller("logits", self.tokens), self.arrays["logits"])

    @cached_property
    def mtp(self):
        """The block's logits, with the last N_GUESSES tokens as a chain of guesses."""
        compute = methodcaller("mtp_logits", *np.split(self.tokens, [-N_GUESSES]))
        return Expected(self.model, compute, self.arrays["mtp_logits"])

    def check(self, logits, first=0):
        self.target.check(logits, first)


@cache
def recording(name):
    with np.load(RECORDINGS / f"{name}.npz") as arrays:
        return Recording(name, dict(arrays))
