/* What a weight type's decoder gives the kernels, and what decoders are made of.
 *
 * Kernels copy a row's blocks to shared memory as they are, at the same offset from a multiple of
 * CHUNK, and there a lane unpacks one group of 32 weights at a time. */
#ifndef NTX_KERNELS_CUDA_FORMAT_CUH
#define NTX_KERNELS_CUDA_FORMAT_CUH

#include <stddef.h>

#include "kernels/cuda/device.cuh"
#include "shared/model/quant.h"

constexpr int GROUP = 32;
constexpr uint32_t EACH_BYTE = 0x01010101;

/* Four weights as tensor cores take them. TF32 is for the types whose range halves lack. */
struct four_halves {
    uint32_t pairs[2];
};
struct four_tf32 {
    uint32_t bits[4];
};

struct int_group { /* weight i is scale[i / 16] * q[i] + offset[i / 16] */
    uint32_t q[8]; /* signed bytes */
    float scale[2], offset[2];
};

template <class Block, int N_WEIGHTS>
struct format {
    using block = Block;
    static constexpr int block_weights = N_WEIGHTS, block_bytes = sizeof(Block);
    /* Whether all pieces of rows start at a multiple of CHUNK. */
    static constexpr bool aligned = N_WEIGHTS == 1 || sizeof(Block) % CHUNK == 0;
    /* Of a code table, which a format with one has at `table()` and needs in shared memory. */
    static constexpr int table_bytes = 0;
    /* Whether to compile a kernel for each size of batch. One takes a second or more. */
    static constexpr bool all_tiles = true;
    /* Whether a whole matrix may have a factor too. */
    static constexpr bool has_matrix_scale = false;

    __host__ __device__ static constexpr uint32_t bytes(uint32_t n_weights) {
        return n_weights / block_weights * block_bytes;
    }

    /* The chunks that cover a piece of a row wherever it starts, and what load_words reads. */
    __host__ __device__ static constexpr uint32_t chunks(uint32_t n_weights) {
        constexpr int MAX_SKEW = block_bytes % 2 ? CHUNK - 1 : CHUNK - 2;
        return ceil_div(bytes(n_weights) + (aligned ? 0 : MAX_SKEW + 4), CHUNK);
    }
};

/* By the whole block, as part of each thread's next batch of fetches. */
template <class F>
DEVICE void fetch_table(void *table) {
    if constexpr (F::table_bytes > 0) {
        static_assert(F::table_bytes % CHUNK == 0);
#pragma unroll 1
        for (uint32_t at = threadIdx.x; at < F::table_bytes / CHUNK; at += blockDim.x)
            fetch_chunk((uint4 *)table + at, (const uint4 *)F::table() + at);
    }
}

/* Group g of a piece of a row. Both that and the table are in shared memory. */
template <class F>
DEVICE auto unpack(const void *piece, uint32_t g, const void *table) {
    const auto *blocks = (const typename F::block *)piece;
    if constexpr (F::table_bytes > 0)
        return F::unpack(blocks, g, *(decltype(F::table()))table);
    else
        return F::unpack(blocks, g);
}

enum offset_use { no_offset, with_offset, two_offsets };

/* The quantized formats, which unpack to an int_group. */
template <class Block, int N_WEIGHTS, offset_use OFFSET>
struct int_format : format<Block, N_WEIGHTS> {
    static constexpr bool has_offset = OFFSET != no_offset, has_two_offsets = OFFSET == two_offsets;
    static constexpr bool has_two_scales = has_two_offsets;

    /* Weights 4i to 4i + 3. They have a half's range, which only MXFP4's scales can leave by far.
     */
    static DEVICE four_halves four(const int_group &g, int i) {
        half2 scale = __float2half2_rn(g.scale[i / 4]), offset = __float2half2_rn(g.offset[i / 4]);
        auto pair = [&](uint32_t selector) {
            /* Under the byte 0x64, an unsigned byte u is the half 1024 + u. */
            uint32_t bits = __byte_perm(g.q[i] ^ 0x80 * EACH_BYTE, 0x64, selector);
            half2 q = __hsub2(bit_cast<half2>(bits), __float2half2_rn(1024 + 128));
            return bit_cast<uint32_t>(has_offset ? __hfma2(q, scale, offset) : __hmul2(q, scale));
        };
        return {pair(0x4140), pair(0x4342)};
    }
};

/* From an address that is only even, and moved right by `shift` bits, from -15 to 15. The bits that
 * this brings in are anything. Reads up to 4 bytes more. With ALIGN 1, and no shift, the address
 * may be odd. */
template <int ALIGN = 2, int N>
DEVICE void load_words(uint32_t (&words)[N], const void *shared, int shift = 0) {
    int skew = shared_address(shared) & (4 - ALIGN);
    const uint32_t *whole = (const uint32_t *)((const uint8_t *)shared - skew);
    shift += 8 * skew;
    const uint32_t *rest = whole + (shift >= 0);
    uint32_t lower = whole[0];
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint32_t upper = rest[i];
        words[i] = __funnelshift_r(lower, upper, shift);
        lower = upper;
    }
}

template <int N>
DEVICE void load_chunks(uint32_t (&words)[N], const void *shared) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        uint4 chunk = ((const uint4 *)shared)[i / 4];
        words[i] = chunk.x, words[i + 1] = chunk.y, words[i + 2] = chunk.z, words[i + 3] = chunk.w;
    }
}

DEVICE float from_half(uint16_t bits) {
    return __half2float(__ushort_as_half(bits));
}

/* Two bytes at an even address. */
DEVICE uint32_t load_pair(const uint8_t *shared) {
    return *(const uint16_t *)shared;
}

#endif
