"""Random tensors of any type, and GGUF files of them, through the `gguf` package."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

GRID_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")

# Types that the package can only decode get random blocks. This says where a block holds halves,
# and their ratio when its weights have a mean of zero.
BLOCK_SCALES = {
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    **{type: {0: 1} for type in ("IQ4_NL", "IQ4_XS", *GRID_TYPES)},
    **{type: {} for type in ("IQ1_M", "NVFP4")},  # which have no whole half
}
E4M3 = np.float32([*range(8), *((8 + i % 8) << i // 8 for i in range(119))]) / 512


def nearest_e4m3(values):
    return np.abs(values[..., None] - E4M3).argmin(-1)


def set_scales(blocks, type, scales):
    """`scales` has one for each block, or in NVFP4 four."""
    if type == "NVFP4":
        blocks[:, :4] = nearest_e4m3(scales)
    elif type == "IQ1_M":  # its half is the top nibbles of its last four pairs of bytes
        nibbles = scales.astype("<f2").view("<u2") >> [0, 4, 8, 12] & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for at, ratio in BLOCK_SCALES[type].items():
            blocks[:, at : at + 2] = (scales * ratio).astype("<f2").view(np.uint8)


@dataclass
class Tensor:
    """`data` is as the `gguf` package holds it: numbers for F32, F16 or I32, else rows of bytes."""

    data: np.ndarray
    type: str

    @classmethod
    def encode(cls, values, type="F32"):
        """Any type but those of BLOCK_SCALES."""
        return cls(gguf.quantize(np.asarray(values, np.float32), GGMLQuantizationType[type]), type)

    @classmethod
    def random(cls, rng, shape, type, spread):
        """Weights with a mean near 0 and a standard deviation near `spread`."""
        if type not in BLOCK_SCALES:
            return cls.encode(rng.standard_normal(shape, np.float32) * spread, type)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type]]
        if shape[-1] % block_weights:
            raise ValueError(f"a row of {shape[-1]} is not whole blocks of {type}")
        blocks = rng.integers(0, 256, (np.prod(shape) // block_weights, block_bytes), np.uint8)
        scales = rng.uniform(0.5, 1.5, (len(blocks), 4 if type == "NVFP4" else 1))

        def scaled(factor):
            set_scales(blocks, type, scales * factor)
            return blocks

        unit_spread = cls(scaled(1)[:512], type).values().std()
        return cls(scaled(spread / unit_spread).reshape(*shape[:-1], -1), type)

    def values(self):
        if self.type == "I32":
            return self.data
        return gguf.dequantize(self.data, GGMLQuantizationType[self.type]).astype(np.float64)


def shard_paths(path, n_shards):
    path = Path(path)
    if n_shards == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{n + 1:05}-of-{n_shards:05}") for n in range(n_shards)]


def new_writer(path, metadata, alignment=None):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # the constructor adds an architecture, which later shards lack
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            value = (value, GGUFValueType.UINT32)
        elif not isinstance(value, tuple):
            value = (value, GGUFValueType.get_type(value))
        elif isinstance(value[0], list) and value[1] != GGUFValueType.ARRAY:  # its elements' type
            value = (value[0], GGUFValueType.ARRAY, value[1])
        writer.add_key_value(key, *value)
    return writer


def finish_with_hole(writer, path, size_bytes):
    """Writes the header, and leaves a hole of that size in place of the tensors."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size_bytes)
    return path


def write_gguf(path, metadata, tensors, alignment=None, version=3):
    """Any GGUF file, from values as in TinyModel.metadata and from Tensors."""
    writer = new_writer(path, metadata, alignment)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=GGMLQuantizationType[tensor.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with open(path, "r+b") as file:  # little-endian files of versions 2 and 3 differ only here
        file.seek(4)
        file.write(struct.pack("<I", version))
