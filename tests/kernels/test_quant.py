"""The block decoders against the gguf package's, and halves against NumPy's."""

import subprocess

import gguf
import numpy as np
import pytest

from tests.support import places

SUPPORTED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
SUPPORTED += ["Q2_K", "Q3_K", "MXFP4", "IQ4_NL", "IQ4_XS"]
SUPPORTED += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "NVFP4"]
Q2_0 = 42  # which is newer than the package


def run_filter(mode, data=b""):
    program = places.BUILD / "tests/kernels/quant_filter"
    return subprocess.run([program, mode], input=data, stdout=subprocess.PIPE, check=True).stdout


def decode(kind, blocks):
    return np.frombuffer(run_filter(str(kind.value), blocks.tobytes()), np.float32)


def assert_same_bits(got, wanted):
    """A NaN need only be a NaN: its payload depends on the order of operands."""
    is_nan = np.isnan(wanted)
    np.testing.assert_array_equal(np.isnan(got), is_nan)
    bits = f"u{wanted.itemsize}"
    np.testing.assert_array_equal(got[~is_nan].view(bits), wanted[~is_nan].view(bits))


def test_names_and_sizes():
    rows = [line.split() for line in run_filter("types").decode().splitlines()]
    ours = {int(number): (name, int(weights), int(size)) for number, name, weights, size, _ in rows}
    theirs = {kind.value: (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    # The package counts two floats in a Q8_1 block; ggml_type_size says that they are halves.
    theirs[gguf.GGMLQuantizationType.Q8_1] = ("Q8_1", 32, 36)
    theirs[Q2_0] = ("Q2_0", 64, 18)
    theirs[43] = ("F8_E4M3", 1, 1)  # newer than the package too
    assert ours == theirs
    assert sorted(row[1] for row in rows if row[4] == "1") == sorted([*SUPPORTED, "Q2_0"])


@pytest.mark.parametrize("name", SUPPORTED)
def test_random_blocks(name):
    """Any bytes, so scales are also negative, subnormal, infinite and NaN."""
    kind = gguf.GGMLQuantizationType[name]
    shape = (4096, gguf.GGML_QUANT_SIZES[kind][1])
    blocks = np.random.default_rng(kind.value).integers(0, 256, shape, np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = gguf.quants.dequantize(blocks, kind).ravel()
    assert_same_bits(decode(kind, blocks), wanted)


def test_a_block_of_q2_0_as_llama_cpp_f5e6915c2_decodes_it():
    block = bytes.fromhex("0038c1586bd64803f9426471fb1b63ea694c")
    theirs = "0--#-+00#++0+00#-+-0#---0+##+--0-0+00-#0#+###+0-#-+0+++#0++0-#-0"
    wanted = np.float32([{"-": -0.5, "0": 0, "+": 0.5, "#": 1}[weight] for weight in theirs])
    got = np.frombuffer(run_filter(str(Q2_0), 2 * block), np.float32)
    assert_same_bits(got, np.tile(wanted, 2))


def test_every_half_to_float():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same_bits(decode(gguf.GGMLQuantizationType.F16, halves), halves.astype(np.float32))


def test_floats_to_halves():
    """Every half, every tie between two, the floats next to those, and random ones."""
    halves = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16), np.float32([65536]))
    edges = np.concatenate([halves, (halves[:-1] + halves[1:]) / 2, np.float32([np.inf])])
    near = np.concatenate([edges.view(np.int32) + step for step in (-1, 0, 1)]).view(np.uint32)
    random = np.random.default_rng(1).integers(0, 1 << 32, 1 << 20, np.uint32)
    floats = np.concatenate([near, near | 1 << 31, random]).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = floats.astype(np.float16)
    assert_same_bits(np.frombuffer(run_filter("halves", floats.tobytes()), np.float16), wanted)
