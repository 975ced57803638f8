/* The compressor, and the forms of heads. Latency limits both. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <float.h>

#include "shared/model/half.h"

namespace {

constexpr int N_WARPS = 8, N_THREADS = N_WARPS * WARP;
static_assert(KERN_COMPRESS_MAX_INPUTS <= N_THREADS);

DEVICE uint16_t to_half(float x) {
    return __half_as_ushort(__float2half_rn(fminf(fmaxf(x, -HALF_MAX), HALF_MAX)));
}

DEVICE float from_half(uint16_t x) {
    return __half2float(__ushort_as_half(x));
}

/* By one warp. */
DEVICE void turn_head(const kern_head_form &form, uint32_t token, float *head, uint32_t size) {
    uint32_t lane = threadIdx.x % WARP;
    if (form.norm != KERN_NO_NORM) {
        float sum = 0, squares = 0;
        for (uint32_t d = lane; form.norm == KERN_LAYER_NORM && d < size; d += WARP) sum += head[d];
        float mean = lanes_sum(sum) / size;
        for (uint32_t d = lane; d < size; d += WARP) squares += (head[d] - mean) * (head[d] - mean);
        float factor = rsqrtf(lanes_sum(squares) / size + form.norm_eps);
        for (uint32_t d = lane; d < size; d += WARP)
            head[d] = turn_normed(&form, head, d, mean, factor);
        __syncwarp();
    }
    for (uint32_t pair = lane; pair < form.n_rope_pairs; pair += WARP)
        turn_pair(&form, token, head, pair);
}

KERNEL(N_THREADS, 4)
void turn(JOB(kern_turn) op) {
    size_t i = blockIdx.x * N_WARPS + threadIdx.x / WARP;
    await_inputs();
    if (i < op.n_tokens * op.n_heads)
        turn_head(op.form, i / op.n_heads, op.x + i * op.head_size, op.head_size);
}

/* Here and below, a block takes a token. */
KERNEL(N_THREADS, 4)
void store_inputs(JOB(kern_compress) op) {
    token_path path = path_of(op.input_spans, op.tables, blockIdx.x);
    uint16_t *row = compress_inputs_at(&op, path, path.position);
    size_t width = compress_width(&op);
    await_inputs();
    for (uint32_t d = threadIdx.x; d < width; d += N_THREADS) {
        row[d] = to_half(op.values[blockIdx.x * width + d]);
        if (op.gates) row[width + d] = to_half(op.gates[blockIdx.x * width + d]);
    }
}

KERNEL(N_THREADS, 4)
void make_key(JOB(kern_compress) op) {
    __shared__ const uint16_t *values[KERN_COMPRESS_MAX_INPUTS];
    __shared__ const float *biases[KERN_COMPRESS_MAX_INPUTS];
    __shared__ float key[KERN_MAX_HEAD_SIZE];
    token_path path = path_of(op.input_spans, op.tables, blockIdx.x);
    compress_range range = compress_range_of(&op, path);
    uint32_t width = compress_width(&op), position = range.first + threadIdx.x;
    if (position < range.end) {
        uint32_t col = compress_first_col(&op, range, position);
        values[threadIdx.x] = compress_inputs_at(&op, path, position) + col;
        biases[threadIdx.x] = op.position_bias + position % op.keys.block_size * width + col;
    }
    await_inputs();
    if (range.end == 0) return;
    __syncthreads();

    for (uint32_t d = threadIdx.x; d < op.size; d += N_THREADS) {
        float most = -FLT_MAX, total = 0, sum = 0;
#pragma unroll 8
        for (uint32_t i = 0; i < range.end - range.first; i++) {
            float score = from_half(values[i][width + d]) + biases[i][d], top = fmaxf(most, score);
            float fade = __expf(most - top), weight = __expf(score - top);
            total = total * fade + weight;
            sum = sum * fade + weight * from_half(values[i][d]);
            most = top;
        }
        key[d] = sum / total;
    }
    __syncthreads();
    if (threadIdx.x < WARP) turn_head(op.form, blockIdx.x, key, op.size);
    __syncthreads();
    uint16_t *row = compress_key_of(&op, blockIdx.x);
    for (uint32_t d = threadIdx.x; d < op.size; d += N_THREADS) row[d] = to_half(key[d]);
}

} // namespace

int compress_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, turn, store_inputs, make_key);
}

int kern_cuda_turn(kern_cuda *gpu, const kern_turn *op, err *err) {
    uint32_t n_blocks = ceil_div(op->n_tokens * op->n_heads, N_WARPS);
    return n_blocks ? launch(gpu, turn, {n_blocks, N_THREADS, 0}, *op, err) : 0;
}

int kern_cuda_compress(kern_cuda *gpu, const kern_compress *op, err *err) {
    if (op->n_tokens == 0) return 0;
    if (launch(gpu, store_inputs, {op->n_tokens, N_THREADS, 0}, *op, err) < 0) return -1;
    return op->gates ? launch(gpu, make_key, {op->n_tokens, N_THREADS, 0}, *op, err) : 0;
}
