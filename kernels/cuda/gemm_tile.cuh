/* A block's tile of a product, as the kernels of gemm.cu and gemm_int8.cu have it. Their grid is
 * [split][tile of rows][tile of tokens], so blocks that run together share weights. */
#ifndef NTX_KERNELS_CUDA_GEMM_TILE_CUH
#define NTX_KERNELS_CUDA_GEMM_TILE_CUH

#include "kernels/cuda/gemm.cuh"

constexpr int WARP_ROWS = 32;
constexpr int LANE_ROWS = 4; /* lane 4g + t has rows g, g + 8, g + 16 and g + 24 */
constexpr int ROW_WARPS = 4, BLOCK_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int N_TILE_SIZES = 4;
constexpr int TILE_SIZES[N_TILE_SIZES] = {MIN_TILE, 32, 64, 128}; /* tokens */

struct prepare_job {
    input in;
    const uint32_t *rows;
    packed_x x;
};

struct gemm_variant {
    void (*kernel)(gemm_job);
    unsigned tile, n_threads, n_resident;
    size_t shared_bytes;
    row_format format;
};

int gemm_int8_prepare(kern_cuda *gpu, uint32_t n_rows, const prepare_job &job, err *err);
gemm_variant gemm_int8_variant(quant_type type, uint32_t n_cols, int tile_index);

/* Where token t of the block's tile is in x and y. Past the last token, y is NO_ROW. */
struct token_rows {
    uint32_t x, y;

    DEVICE token_rows(const gemm_job &job, uint32_t tile_size, uint32_t t) {
        x = blockIdx.x * tile_size + t;
        y = x < job.n_tokens ? x : NO_ROW;
        if (!job.groups.tiles) return;
        const expert_tile *tile = job.groups.my_tile();
        uint32_t first = __ldcg(&tile->first), n_choices = __ldcg(&tile->n_choices);
        uint32_t choice = __ldcg(job.groups.order + first + min(t, n_choices - 1));
        x = choice / job.groups.row_choices;
        y = t < n_choices ? choice : NO_ROW;
    }
};

/* NULL if the tile is not used. */
DEVICE const void *block_matrix(const gemm_job &job, uint32_t m) {
    if (!job.groups.tiles) return job.w[m].data;
    const expert_tile *tile = job.groups.my_tile();
    return (const void *)__ldcg((const uintptr_t *)&tile->matrices[job.groups.matrix]);
}

DEVICE float combine(const gemm_job &job, outcome result, float old, float product) {
    return result == outcome::gate ? apply_gating(job.gating, old, product) : old + product;
}

/* A lane's matrix and its first row. They are found again for the results, since the largest tiles
 * leave no registers to keep them in. */
struct lane_rows {
    uint32_t m = 0, in_block, first;

    DEVICE lane_rows(const gemm_job &job) {
        while (blockIdx.y >= job.w[m].end_tile) m++;
        in_block = threadIdx.x / WARP % ROW_WARPS * WARP_ROWS + threadIdx.x % WARP / 4;
        first = (blockIdx.y - (m ? job.w[m - 1].end_tile : 0)) * BLOCK_ROWS + in_block;
    }
};

/* sums[n][h] are the tensor cores' c for rows 16h ... of a warp, and the tile's tokens from
 * warp_token + 8n on. Loads come in batches before the stores, past which the compiler could not
 * move them. */
template <int MAX_BATCH = 8, int N, class Tokens>
DEVICE void store_sums(const gemm_job &job, const float (&sums)[N][2][4], const Tokens &tokens,
                       uint32_t warp_token, bool has_matrix_scale) {
    constexpr int BATCH = 2 * N < MAX_BATCH ? 2 * N : MAX_BATCH; /* tokens */
    lane_rows mine(job);
    uint32_t m = mine.m, first_row = mine.first;
    uint32_t n_rows = job.w[m].n_rows, first_token = warp_token + threadIdx.x % 4 * 2;
    bool split = job.n_splits > 1;
    outcome result = split ? outcome::store : job.result;
    float *y = split ? job.w[m].partial + (size_t)blockIdx.z * job.n_tokens * n_rows : job.w[m].y;
    const float *all_biases = blockIdx.z == 0 ? job.w[m].biases : nullptr; /* once in a sum */
    if (all_biases && job.groups.tiles)
        all_biases += __ldcg(&job.groups.my_tile()->expert) * n_rows;
    float scale = 1;
    if (has_matrix_scale && job.w[m].scales)
        scale = job.w[m].scales[job.groups.tiles ? __ldcg(&job.groups.my_tile()->expert) : 0];
    float biases[LANE_ROWS];
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i++)
        biases[i] = all_biases ? all_biases[min(first_row + 8 * i, n_rows - 1)] : 0;
#pragma unroll
    for (int first = 0; first < 2 * N; first += BATCH) {
        float old[BATCH][LANE_ROWS], factors[BATCH];
        uint32_t y_rows[BATCH];
#pragma unroll
        for (int t = 0; t < BATCH; t++) {
            uint32_t token = first_token + (first + t) / 2 * 8 + t % 2;
            factors[t] = job.x.factors[tokens.x_row(token)] * scale;
            y_rows[t] = tokens.y_rows[token];
        }
        auto for_each_result = [&](auto visit) {
#pragma unroll
            for (int t = 0; t < BATCH; t++) {
                float *rows = y + (size_t)y_rows[t] * job.w[m].y_stride + first_row;
#pragma unroll
                for (int i = 0; i < LANE_ROWS; i++)
                    visit(t, i, rows + 8 * i, y_rows[t] != NO_ROW && first_row + 8 * i < n_rows);
            }
        };
        for_each_result([&](int t, int i, const float *at, bool exists) {
            old[t][i] = exists && result != outcome::store ? *at : 0;
        });
        for_each_result([&](int t, int i, float *at, bool exists) {
            float product =
                sums[(first + t) / 2][i / 2][i % 2 * 2 + t % 2] * factors[t] + biases[i];
            float value = combine(job, result, old[t][i], product);
            if (exists) *at = value;
        });
    }
}

#endif
