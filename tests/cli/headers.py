"""One published file of each newer family, as its header was printed by a loader that read it.

The keys are the file's own. Its tensors are those that our generators make for that shape, and
`Header` has the printed totals that they must come to. The vocabulary stays tiny.
"""

import math
import re
from dataclasses import dataclass, field
from itertools import accumulate

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from tests.cli.published import Hollow
from tests.support.tensors import Tensor
from tests.support.tiny import TinyModel
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_gemma import TinyGemma
from tests.support.tiny_inkling import TinyInkling, counting_visits
from tests.support.tiny_sparse import TinyDeepSeek4, TinyGlm, TinyGlmFlash

GIB = 1 << 30


@dataclass
class Header(Hollow):
    model: TinyModel
    keys: dict
    types: dict  # by a pattern that a name ends with; the first counts, and vectors are F32
    counts: dict  # of the tensors of some types
    n_tensors: int
    billions: str | None = None  # of weights, to as many digits as were printed
    size_bytes: float | None = None
    shapes: dict = field(default_factory=dict)  # in which the generator is fixed, likewise
    unused: str = "$"  # matches the start of the names of tensors that nothing reads

    def all_metadata(self):
        shared = TinyModel(architecture=self.model.architecture).all_metadata().items()
        own = {f"{self.model.architecture}.{key}": value for key, value in self.keys.items()}
        return {k: v for k, v in shared if k.startswith(("general.", "tokenizer."))} | own

    def all_shapes(self):
        def find(name, shape):
            return next((s for end, s in self.shapes.items() if re.search(f"{end}$", name)), shape)

        shapes = dict(self.model._shapes()) | {n: s for n, s in self.shapes.items() if "blk." in n}
        return {name: find(name, shape) for name, shape in shapes.items() if find(name, shape)}

    def type_of(self, name, shape):
        if len(shape) == 1 or name.endswith("ffn_gate_inp"):
            return "F32"
        return next(type for end, type in self.types.items() if re.search(f"({end})$", name))

    def all_tensors(self):
        tensors = {}
        for name, shape in self.all_shapes().items():
            type = self.type_of(name, shape)
            byte_shape = gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[type])
            suffix = "" if name.endswith((".bias", ".scale", ".ssm_a")) else ".weight"
            tensors[name + suffix] = Tensor(np.broadcast_to(np.uint8(0), byte_shape), type)
        return tensors

    def n_weights(self):
        return sum(map(math.prod, self.all_shapes().values()))


def keys(text, **others):
    """From lines of a name and a number."""
    pairs = (pair.split() for pair in re.split(r"[,\n]", text) if pair.strip())
    numbers = {key: float(value) if "." in value else int(value) for key, value in pairs}
    return numbers | {key.replace("__", "."): value for key, value in others.items()}


def in_layers(layers, role):
    return rf"blk\.({'|'.join(map(str, layers))})\.{role}"


def joined_experts(n_layers, *shape):
    joined = {f"blk.{layer}.ffn_gate_up_exps": shape for layer in range(n_layers)}
    return joined | {"ffn_(gate|up)_exps": None}


class Gemma26B(TinyGemma):
    def has_window(self, layer):
        return layer % 6 != 5

    def heads(self, layer):
        return (8, 256) if self.has_window(layer) else (2, 512)


class InklingMini(TinyInkling):
    def has_window(self, layer):
        return layer % 6 != 5

    def heads(self, layer):
        return 24, 8, 128

    def looped(self):
        return range(6, 18)


class GlmFlash(TinyGlmFlash):
    def is_recurrent(self, layer):
        return layer % 4 != 3 and layer < self.n_layers


class UnslothInkling(Header):
    def all_tensors(self):
        return counting_visits(super().all_tensors(), self.model.looped())


NGRAM_ROWS = [20000000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77)]
NGRAM_ROWS += [20000000 + n for n in (81, 93, 107, 147, 153, 159, 161, 171)]

GLM_5 = {"n_dense_layers": 3, "latent_size": 512, "value_size": 256, "index_heads": 32}
GLM_5_KEYS = """context_length 1048576, feed_forward_length 12288, vocab_size 154880
    attention.head_count 64, attention.layer_norm_rms_epsilon 0.00001, attention.kv_lora_rank 512
    attention.value_length 512, attention.key_length_mla 256, attention.value_length_mla 256
    attention.indexer.head_count 32, attention.indexer.key_length 128, attention.indexer.top_k 2048
    expert_used_count 8, expert_gating_func 2, expert_feed_forward_length 2048
    expert_shared_count 1, expert_weights_scale 2.5, leading_dense_block_count 3
    nextn_predict_layers 1, """
V4_BLOCK_SIZES = (0, 0, *(4, 128) * 20, 4, 0)

HEADERS = {
    "Qwen3.8-Flash-Next-UD-Q4_K_XL": Header(
        TinyModel(
            *(48, 2560, 640, 24, 2, 256, 248320),
            architecture="qwen4exp",
            n_experts=512,
            n_key_heads=16,
            n_value_heads=48,
        ),
        keys(
            """block_count 48, context_length 262144, embedding_length 2560
            attention.head_count 24, attention.head_count_kv 2, attention.key_length 256
            attention.value_length 256, attention.layer_norm_rms_epsilon 0.000001
            attention.indexer.head_count 4, attention.indexer.key_length 128
            attention.indexer.top_k 2048, rope.freq_base 10000000.0, rope.dimension_count 64
            full_attention_interval 4, expert_count 512, expert_used_count 10
            expert_feed_forward_length 640, expert_shared_feed_forward_length 640
            ssm.conv_kernel 4, ssm.group_count 16, ssm.inner_size 6144, ssm.state_size 128
            ssm.time_step_rank 48, hyper_connection.count 4, hyper_connection.low_rank 320
            ple.ngram_size 3, ple.heads_per_ngram 8, ple.conv_kernel 4, ple.eos_token_id 248044
            ple.image_token_id 248056, embedding_length_per_layer_input 160""",
            attention__compress_ratios=[0, 0, 0, 4] * 12,
            rope__dimension_sections=[11, 11, 10, 0],
            ple__layers=[1],
            ple__layer_multipliers=(
                [23703573157769, 20109073645365, 8052911324071],
                GGUFValueType.UINT64,
            ),
            ple__head_offsets=([0, *accumulate(NGRAM_ROWS[:-1])], GGUFValueType.UINT64),
            ple__head_vocab_sizes=(NGRAM_ROWS, GGUFValueType.UINT64),
        ),
        {
            "_inject|conv1d|ssm_alpha|ssm_beta": "F32",
            "indexer.._proj": "BF16",
            "per_layer_token_embd": "IQ4_NL",
            in_layers([2], "ffn_(gate|up)_exps"): "Q5_K",
            "ffn_(gate|up)_exps": "Q4_K",
            in_layers([2, 4, 30, 46, 47], "ffn_down_exps"): "Q8_0",
            "ffn_down_exps": "Q5_1",
            "": "Q8_0",
        },
        {"BF16": 24, "Q5_1": 43},
        1224,
        "176.94",
        111.324e9,
        {
            r"hc(_\w+)?_down": (320, 10240),
            r"hc(_\w+)?_up": (10240, 320),
            "per_layer_token_embd": (320001536, 160),
        },
    ),
    "gemma-4-26B-A4B-it-UD-Q5_K_M": Header(
        Gemma26B(30, 2816, 704, 16, 8, 256, 262144, n_experts=128),
        keys(
            """block_count 30, context_length 262144, embedding_length 2816
            feed_forward_length 2112, attention.head_count 16, rope.freq_base 1000000.0
            rope.freq_base_swa 10000.0, attention.layer_norm_rms_epsilon 0.000001
            expert_count 128, expert_used_count 8, attention.key_length 512
            attention.value_length 512, final_logit_softcapping 30.0
            attention.sliding_window 1024, attention.shared_kv_layers 0
            embedding_length_per_layer_input 0, attention.key_length_swa 256
            attention.value_length_swa 256, expert_feed_forward_length 704
            rope.dimension_count 512, rope.dimension_count_swa 256""",
            attention__head_count_kv=[8, 8, 8, 8, 8, 2] * 5,
            attention__sliding_window_pattern=([True] * 5 + [False]) * 5,
        ),
        {"gate_up_exps": "Q5_K", "": "Q8_0"},
        {"F32": 392, "Q8_0": 236, "Q5_K": 30},
        658,
        "25.23",
        19.68 * GIB,
        joined_experts(30, 128, 1408, 2816),
    ),
    "GLM-4.5-Air, in a mix of Thireus's": Header(
        TinyModel(
            *(46, 4096, 1408, 96, 8, 128, 151552),
            architecture="glm4moe",
            n_experts=128,
            n_dense_layers=1,
            biases=True,
            mtp="inside",
            mtp_extras=("shared_head_norm", "embed_tokens", "shared_head_head"),
        ),
        keys(
            """block_count 47, context_length 131072, embedding_length 4096
            feed_forward_length 10944, attention.head_count 96, attention.head_count_kv 8
            rope.freq_base 1000000.0, attention.layer_norm_rms_epsilon 0.00001
            expert_used_count 8, attention.key_length 128, attention.value_length 128
            rope.dimension_count 64, expert_count 128, expert_feed_forward_length 1408
            expert_shared_count 1, leading_dense_block_count 1, expert_gating_func 2
            expert_weights_scale 1.0, nextn_predict_layers 1""",
            expert_weights_norm=True,
        ),
        {
            "down_(exps|shexp)": "IQ4_NL",
            "ffn_(gate|up|down)|^output": "Q8_0",
            "token_embd|gate_shexp": "Q5_K",
            "up_shexp": "Q6_K",
            "": "IQ4_XS",
        },
        {"F32": 331, "IQ4_NL": 92},
        803,
        "110.469",
        shapes={"ffn_(gate|up)": (10944, 4096), "ffn_down": (4096, 10944)},
    ),
    "MiniMax-M2.7-UD-IQ3_S": Header(
        TinyModel(62, 3072, 1536, 48, 8, 128, 200064, architecture="minimax-m2", n_experts=256),
        keys(
            """block_count 62, context_length 196608, embedding_length 3072
            feed_forward_length 1536, attention.head_count 48, attention.head_count_kv 8
            rope.freq_base 5000000.0, attention.layer_norm_rms_epsilon 0.000001
            expert_count 256, expert_used_count 8, expert_gating_func 2
            attention.key_length 128, attention.value_length 128
            expert_feed_forward_length 1536, rope.dimension_count 64"""
        ),
        {"down_exps": "IQ3_S", "_exps": "IQ2_S", "": "Q6_K"},
        {"F32": 373, "Q6_K": 250, "IQ3_S": 62, "IQ2_S": 124},
        809,
        "228.69",
        77.86 * GIB,
    ),
    "DeepSeek-V3-0324-UD-Q4_K_XL": Header(
        TinyDeepSeek(
            *(61, 7168, 2048, 128, 1, 192, 129280),
            n_experts=256,
            n_dense_layers=3,
            rope_size=64,
            latent_size=512,
            value_size=128,
            query_rank=1536,
        ),
        keys(
            """block_count 61, context_length 163840, embedding_length 7168
            feed_forward_length 18432, attention.head_count 128, attention.head_count_kv 1
            rope.freq_base 10000.0, attention.layer_norm_rms_epsilon 0.000001
            expert_used_count 8, leading_dense_block_count 3, vocab_size 129280
            attention.q_lora_rank 1536, attention.kv_lora_rank 512, attention.key_length 576
            attention.value_length 512, attention.key_length_mla 192
            attention.value_length_mla 128, expert_feed_forward_length 2048, expert_count 256
            expert_shared_count 1, expert_weights_scale 2.5, expert_gating_func 2
            rope.dimension_count 64, rope.scaling.factor 40.0
            rope.scaling.original_context_length 4096, rope.scaling.yarn_log_multiplier 0.1""",
            expert_weights_norm=True,
            rope__scaling__type="yarn",
        ),
        {"attn_[kv]_b": "Q8_0", "_shexp": "Q5_K", "^output": "Q6_K", "": "Q4_K"},
        {"F32": 361, "Q8_0": 122},
        1086,
        "671.026",
        shapes={"ffn_(gate|up)": (18432, 7168), "ffn_down": (7168, 18432)},
    ),
    "GLM-5.2, in Unsloth's Q5_K_M": Header(
        TinyGlm(
            78,
            6144,
            2048,
            64,
            1,
            256,
            154880,
            n_experts=256,
            rope_size=64,
            query_rank=2048,
            mtp="inside",
            **GLM_5,
        ),
        keys(
            GLM_5_KEYS
            + """block_count 79, embedding_length 6144, attention.head_count_kv 1
            rope.freq_base 8000000.0, rope.dimension_count 64, attention.key_length 576
            attention.q_lora_rank 2048, expert_count 256, expert_group_count 1
            expert_group_used_count 1""",
            expert_weights_norm=True,
        ),
        {"indexer.proj": "F32", "(gate|up)_exps": "Q5_K", "down_exps": "Q6_K", "": "Q8_0"},
        {"F32": 709},
        1809,
        "753.86",
        shapes={"ffn_(gate|up)": (12288, 6144), "ffn_down": (6144, 12288)},
        unused=in_layers([n for n in range(3, 78) if n % 4 != 2], "indexer"),
    ),
    "GLM-5.3-Flash-UD-Q4_K_XL": Header(
        GlmFlash(
            45,
            4096,
            2048,
            64,
            1,
            256,
            154880,
            architecture="glm5next",
            n_experts=288,
            query_rank=1536,
            mtp="inside",
            **GLM_5,
        ),
        keys(
            GLM_5_KEYS
            + """block_count 46, embedding_length 4096, rope.dimension_count 0
            attention.key_length 512, attention.q_lora_rank 1536, attention.indexer.kpool 4
            attention.layer_norm_epsilon 0.000001, kda.head_dim 128, kda.gate_lower_bound -5.0
            ssm.conv_kernel 4, hyper_connection.count 4, hyper_connection.sinkhorn_iterations 20
            hyper_connection.epsilon 0.000001, expert_count 288
            expert_shared_feed_forward_length 2048""",
            attention__head_count_kv=[int(n % 4 == 3 or n == 45) for n in range(46)],
            expert_weights_norm=True,
            swiglu_clamp_exp=[10.0] * 46,
            swiglu_clamp_shexp=[10.0] * 46,
        ),
        {
            "indexer.proj|_ape|conv1d_.": "F32",
            "(gate|up)_exps": "Q4_K",
            "_exps": "Q5_K",
            "": "Q8_0",
        },
        {"F32": 638, "Q8_0": 645},
        1412,
        shapes={"ffn_(gate|up)": (12288, 4096), "ffn_down": (4096, 12288)},
    ),
    "DeepSeek-V4-Flash-0731, with the converter's types": Header(
        TinyDeepSeek4(
            43,
            4096,
            2048,
            64,
            1,
            512,
            129280,
            n_experts=256,
            n_choices=6,
            query_rank=1024,
            index_heads=64,
            block_sizes=V4_BLOCK_SIZES,
            n_groups=8,
            group_rank=1024,
            n_hashed=3,
        ),
        keys(
            """block_count 43, context_length 1048576, embedding_length 4096
            attention.head_count 64, attention.head_count_kv 1, attention.key_length 512
            attention.value_length 512, attention.q_lora_rank 1024, attention.sliding_window 128
            attention.layer_norm_rms_epsilon 0.000001, rope.dimension_count 64
            rope.freq_base 10000.0, rope.scaling.factor 16.0
            rope.scaling.original_context_length 65536, rope.scaling.yarn_beta_fast 32.0
            rope.scaling.yarn_beta_slow 1.0, expert_count 256, expert_used_count 6
            expert_gating_func 4, expert_feed_forward_length 2048, expert_shared_count 1
            expert_weights_scale 1.5, attention.indexer.head_count 64
            attention.indexer.key_length 128, attention.indexer.top_k 512
            attention.output_group_count 8, attention.output_lora_rank 1024
            attention.compress_rope_freq_base 160000.0, hyper_connection.count 4
            hyper_connection.sinkhorn_iterations 20, hyper_connection.epsilon 0.000001
            hash_layer_count 3""",
            rope__scaling__type="yarn",
            attention__compress_ratios=list(V4_BLOCK_SIZES),
            expert_weights_norm=True,
            swiglu_clamp_exp=[10.0] * 43,
            swiglu_clamp_shexp=[10.0] * 43,
        ),
        {"tid2eid": "I32", "_fn|_ape": "F32", "_exps": "MXFP4", "": "Q8_0"},
        {"I32": 3},
        1328,
        "284.33",
    ),
    "Ministral-3-3B-Instruct-2512-Q4_K_M": Header(
        TinyModel(26, 3072, 9216, 32, 8, 128, 131072, architecture="mistral3", tied=True),
        keys(
            """block_count 26, context_length 262144, embedding_length 3072
            feed_forward_length 9216, attention.head_count 32, attention.head_count_kv 8
            rope.freq_base 1000000.0, attention.layer_norm_rms_epsilon 0.00001
            attention.key_length 128, attention.value_length 128, rope.dimension_count 128
            rope.scaling.factor 16.0, rope.scaling.yarn_beta_fast 32.0
            rope.scaling.yarn_beta_slow 1.0, rope.scaling.yarn_log_multiplier 1.0
            rope.scaling.original_context_length 16384, attention.temperature_scale 0.1
            vocab_size 131072""",
            rope__scaling__type="yarn",
        ),
        {"token_embd|" + in_layers(range(13), "(attn_v|ffn_down)"): "Q6_K", "": "Q4_K"},
        {"F32": 53, "Q4_K": 156, "Q6_K": 27},
        236,
        "3.43",
        1.99 * GIB,
    ),
    "Inkling-2-Mini, in Unsloth's NVFP4": UnslothInkling(
        InklingMini(24, 2304, 1152, 24, 8, 128, n_experts=128),
        keys(
            """block_count 48, context_length 1048576, embedding_length 2304
            feed_forward_length 1152, expert_count 128, expert_used_count 8
            expert_feed_forward_length 1152, attention.key_length 128, attention.value_length 128
            attention.key_length_swa 128, attention.value_length_swa 128
            attention.sliding_window 1024, attention.relative_length 16
            attention.relative_extent 1024, attention.log_scale_floor 8192
            rope.dimension_count 0, num_loops 3, loop.core_start 6, loop.core_end 18
            loop.gate_rank 64, attn_res.block_size 6, shortconv.l_cache 4, vocab_size 201024
            vocab_size_unpadded 200058, attention.layer_norm_rms_epsilon 0.000001
            expert_weights_scale 8.0, activation.situ_beta 4.0, activation.situ_linear_beta 25.0
            final_logit_softcapping 30.0, attention.qk_clip 22.627417
            attention.relative_clip 8.0, attention.log_scale_alpha 0.1""",
            attention__head_count=[24] * 48,
            attention__head_count_kv=[8] * 48,
            attention__sliding_window_pattern=([True] * 5 + [False]) * 8,
        ),
        {
            r"_conv|_clip|rel_bias|_query|loop_\w+": "F32",
            "_proj": "BF16",
            in_layers(range(20), r"\w+_exps"): "NVFP4",
            in_layers([20, 21], "ffn_gate_up_exps"): "Q5_K",
            in_layers([22], "ffn_gate_up_exps"): "Q4_K",
            "gate_up_exps": "IQ4_XS",
            in_layers([23], "ffn_down_exps"): "IQ4_NL",
            "down_exps": "Q5_0",
            "^output": "Q6_K",
            "": "Q8_0",
        },
        {"F32": 508, "NVFP4": 40, "BF16": 32},
        734,
        shapes=joined_experts(24, 128, 2304, 2304)
        | {f"blk.{n}.ffn_{m}_exps.scale": (128,) for n in range(20) for m in ("gate_up", "down")}
        | {
            "^(token_embd|output)": (201024, 2304),
            "attn_rel": (384, 2304),
            "rel_bias": (1024, 16),
            "rel_clip": (24, 16),
            "ctrl_down": (64, 4608),
            "ctrl_(gain|forget)": (2304, 64),
        },
    ),
}
