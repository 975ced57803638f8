"""Files with the shapes of published models. Their weights are a hole, so they take no room."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from tests.support.tensors import Tensor, finish_with_hole, new_writer
from tests.support.tiny_deepseek import TinyDeepSeek
from tests.support.tiny_gemma import TinyGemma


class Hollow:
    """Matrices are Q4_K where their rows allow it. The vocabulary stays tiny."""

    def _tensor(self, name, shape):
        is_float = len(shape) == 1 or name.endswith("ffn_gate_inp")
        type = "F32" if is_float else "Q5_0" if shape[-1] % 256 else "Q4_K"
        byte_shape = gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[type])
        return Tensor(np.broadcast_to(np.uint8(0), byte_shape), type)

    def write(self, path):
        writer = new_writer(path, self.all_metadata())
        size = alignment = writer.data_alignment
        for name, tensor in self.all_tensors().items():
            data, type = tensor.data, GGMLQuantizationType[tensor.type]
            writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, type)
            size += writer.ggml_pad(data.nbytes, alignment)
        return finish_with_hole(writer, path, size)


class Gemma(Hollow, TinyGemma):
    def has_window(self, layer):
        return layer % 6 != 5

    def heads(self, layer):
        if self.has_window(layer):
            return self.n_kv_heads, self.head_size
        return self.n_kv_heads // 4, 2 * self.head_size


class DeepSeek(Hollow, TinyDeepSeek):
    def _deepseek_keys(self):
        return super()._deepseek_keys() | {"feed_forward_length": 9 * self.ffn}

    def _feed_forward_shapes(self, layer):
        wide = self._network_shapes(9 * self.ffn) if layer < self.n_dense_layers else {}
        return super()._feed_forward_shapes(layer) | wide


def deepseek(**differences):
    return DeepSeek(
        n_layers=61,
        hidden=7168,
        ffn=2048,
        n_choices=8,
        head_size=192,
        rope_size=64,
        latent_size=512,
        value_size=128,
        query_rank=1536,
        ctx_size=131072,
        **differences,
    )


DEEPSEEK_V3 = deepseek(n_heads=128, n_experts=256, n_dense_layers=3)
KIMI_K2 = deepseek(n_heads=64, n_experts=384, n_dense_layers=1)
GEMMA_4_31B = Gemma(
    n_layers=60,
    hidden=5376,
    ffn=21504,
    n_heads=32,
    n_kv_heads=16,
    head_size=256,
    window=1024,
    ctx_size=262144,
)
