/* The steps of the product on tensor cores, for experts.cu to arrange in its own way. */
#ifndef NTX_KERNELS_CUDA_GEMM_CUH
#define NTX_KERNELS_CUDA_GEMM_CUH

#include "kernels/cuda/matmul.cuh"

constexpr int STEP = 4 * GROUP; /* columns: a group for each lane of a quad */
constexpr int MIN_TILE = 16;    /* tokens */
constexpr uint32_t NO_ROW = UINT32_MAX;

/* x for the tensor cores, in scratch memory. A token's chunk of columns 32t + 8j ... of a step is
 * chunks[step][token / 8][j][token % 8][t], so a tile is one run, and a warp reads it in order.
 * That is in halves; int8.cuh has the layout of bytes, which take less room. */
struct packed_x {
    uint4 *chunks;
    float *factors;    /* [token]: undoes the scale and applies RMSNorm */
    uint32_t n_tokens; /* a multiple of 8; what the extra ones hold reaches no result */

    static constexpr int TOKEN_CHUNKS = STEP / 8;

    static size_t size(uint32_t n_tokens, uint32_t n_cols) {
        size_t token_bytes = round_up(n_cols, STEP) * sizeof(half) + sizeof(float);
        return round_up(round_up(n_tokens, 8) * token_bytes, KERN_ALIGN);
    }

    packed_x(void *memory, uint32_t min_tokens, uint32_t n_cols) {
        n_tokens = round_up(min_tokens, 8);
        chunks = (uint4 *)memory;
        factors = (float *)(chunks + div_up(n_cols, STEP) * n_tokens * TOKEN_CHUNKS);
    }

    DEVICE uint4 *first_token(uint32_t step, uint32_t j, uint32_t t) const {
        return chunks + (size_t)step * n_tokens * TOKEN_CHUNKS + (j * WARP + t);
    }

    /* How far a token's chunks are from the first token's. */
    static DEVICE uint32_t place(uint32_t token) {
        return token / 8 * 8 * TOKEN_CHUNKS + token % 8 * 4;
    }

    static DEVICE uint32_t token_at(uint32_t place) {
        return place / (8 * TOKEN_CHUNKS) * 8 + place / 4 % 8;
    }
};

/* Some of the choices of one expert: order[first] and on. Unused tiles are all zeros. */
struct expert_tile {
    const void *matrices[KERN_EXPERT_MATRICES];
    uint32_t expert, first, n_choices;
};

/* A mixture's choices, grouped by expert. A choice is its index in `choices`, and its row of y.
 * Kernels read these before await_inputs, so another kernel must come after their writer. */
struct choice_groups {
    expert_tile *tiles;
    uint32_t *order; /* ends with NO_ROW for each choice that is left out */
    uint32_t n_tiles;
    kern_expert_matrix matrix;
    uint32_t row_choices; /* that share a row of x */

    /* Only if there are tiles. Were it null otherwise, CUDA 13.0 would test it before it is set. */
    DEVICE const expert_tile *my_tile() const { return tiles + blockIdx.x; }
};

/* What becomes of a product: gating is one product stored, and a second one gated by it. Or, on
 * the INT8 path, each block takes half as many rows of both matrices. */
enum class outcome { store, add, gate, gate_pair };

/* The INT8 kernels bring a row to shared memory a few steps at a time. */
struct row_pieces {
    uint32_t n_steps, size;
    uint32_t slot_bytes; /* an odd number of chunks, to spread banks */
};

/* What they know of a type, since they are not compiled for each. */
struct row_format {
    quant_type type;
    bool has_offset, has_two_scales, has_two_offsets;
    uint32_t table_bytes, row_bytes;
    row_pieces pieces;
};

/* Matrices of one type. */
struct gemm_job {
    packed_x x;
    uint32_t n_tokens, n_cols;
    outcome result;
    kern_gating gating;
    struct {
        const void *data;
        const float *scales, *biases;
        float *y;
        uint32_t n_rows, y_stride;
        uint32_t end_tile; /* counting through the matrices */
        float *partial;    /* [split][token][n_rows] */
    } w[KERN_MAX_MATRICES];
    uint32_t n_splits, split_steps;
    choice_groups groups; /* all zeros, but for a mixture */
    row_format format = {};
};

/* The tensor cores that multiply a type. Each path has its own packing of x. */
enum class gemm_path { f16, int8 };
gemm_path gemm_path_of(const kern_cuda *gpu, quant_type type);

/* Packs the first n_rows rows of the input, or those that `rows` lists, each in its own place. */
int gemm_prepare(kern_cuda *gpu, gemm_path path, const input &in, uint32_t n_rows,
                 const uint32_t *rows, const packed_x &x, err *err);

/* The type's smallest tile that holds n_tokens, or its largest; or -1. */
int gemm_tile_size(const kern_cuda *gpu, quant_type type, uint32_t n_tokens, err *err);

/* Multiplies job.groups, whose tiles hold at most job.n_tokens. Of w[0] it takes `scales` and
 * `biases`, which are those of all experts, y, n_rows and y_stride. */
int gemm_groups(kern_cuda *gpu, quant_type type, gemm_job job, err *err);

/* For few tokens. gemm_narrow takes only the quantized matrices of an operation that suits it. x is
 * room to pack a power of two of tokens. */
bool gemm_narrow_suits(const kern_matmul &op);
int gemm_narrow(kern_cuda *gpu, const kern_matmul &op, const packed_x &x, err *err);

#endif
