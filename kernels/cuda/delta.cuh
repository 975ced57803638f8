/* What the two ways to compute a delta net share: delta_steps.cu has the plain recurrence for a few
 * tokens, and delta_chunks.cu has tensor cores for prompts and trees. In both a block takes one
 * value head of one span, and the grid is [span][head]. */
#ifndef NTX_KERNELS_CUDA_DELTA_CUH
#define NTX_KERNELS_CUDA_DELTA_CUH

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/delta_layout.h"

/* So many certain tokens take about as long one by one as a chunk does. */
constexpr uint32_t MAX_STEPS = 4;

__host__ __device__ inline bool takes_steps(const kern_delta_span &span) {
    return span.n_certain > 0 && span.n_certain <= MAX_STEPS;
}

/* These launch nothing unless a span has such tokens. */
int delta_chains(kern_cuda *gpu, const kern_delta_net &op, err *err);
int delta_trees(kern_cuda *gpu, const kern_delta_net &op, err *err);

/* delta_channels.cu has both operations for KDA. */
int kda_net(kern_cuda *gpu, const kern_delta_net &op, err *err);
int kda_commit(kern_cuda *gpu, const kern_delta_commit &op, err *err);

DEVICE float silu(float x) {
    return x * sigmoid(x);
}

/* A head's g, from its alpha. */
struct decay_rule {
    float scale, bias;

    DEVICE decay_rule(const kern_delta_layer &layer, uint32_t head)
        : scale(layer.decay[head]), bias(layer.alpha_bias[head]) {}

    DEVICE float operator()(float alpha) const {
        float x = alpha + bias;
        return scale * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
    }
};

/* A span's checkpoints, from the next one that is due. */
struct checkpoint_list {
    const uint32_t *next, *end;

    DEVICE checkpoint_list() : next(nullptr), end(nullptr) {}
    DEVICE checkpoint_list(const uint32_t *tables, const kern_delta_span &span)
        : next(tables + span.checkpoints_at), end(next + 2 * span.n_checkpoints) {}

    DEVICE uint32_t count() const { return next < end ? next[0] : UINT32_MAX; }
    DEVICE uint32_t take_frame() { return (next += 2)[-1]; }
};

/* From here on a lane has four neighbouring elements of a head. */
static_assert(DELTA_SIZE == 4 * WARP);

DEVICE float4 &my_four(float *head) {
    return ((float4 *)head)[threadIdx.x % WARP];
}

DEVICE float4 my_four(const float *head) {
    return ((const float4 *)head)[threadIdx.x % WARP];
}

DEVICE float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE float4 operator*(float factor, float4 a) {
    return {factor * a.x, factor * a.y, factor * a.z, factor * a.w};
}

DEVICE float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/* What divides a head of q or k whose squares have this sum. */
DEVICE float length_factor(const kern_delta_layer &layer, uint32_t part, float squares) {
    return rsqrtf((squares + layer.norm_eps) * (part == DELTA_Q ? DELTA_SIZE : 1));
}

/* By one warp: RMSNorm(read) * silu(z), or * sigmoid(z). */
DEVICE float4 gated_norm(const kern_delta_layer &layer, float4 read, float4 gain, float4 z) {
    float factor = rsqrtf(lanes_sum(dot(read, read)) * (1.0f / DELTA_SIZE) + layer.norm_eps);
    auto gate = [&](float x) { return (layer.has_sigmoid_gate ? 1 : x) * sigmoid(x); };
    return factor * float4{read.x * gain.x * gate(z.x), read.y * gain.y * gate(z.y),
                           read.z * gain.z * gate(z.z), read.w * gain.w * gate(z.w)};
}

DEVICE float *output_of(const kern_delta_net &op, uint32_t head, uint32_t token) {
    return op.out + ((size_t)token * op.layer.heads.n_values + head) * DELTA_SIZE;
}

/* An index into registers would move them to local memory. */
DEVICE const float *part_of(const delta_inputs &inputs, uint32_t part) {
    return part == DELTA_Q   ? inputs.parts[DELTA_Q]
           : part == DELTA_K ? inputs.parts[DELTA_K]
                             : inputs.parts[DELTA_V];
}

#endif
