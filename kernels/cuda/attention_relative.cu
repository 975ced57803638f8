/* Attention with a relative bias, without tensor cores. A block takes one query, and its warps take
 * turns with 32 slots: a lane scores one key, and then all lanes share out the values' columns. */
#include "kernels/cuda/attention.cuh"

namespace {

constexpr int QUERY_WARPS = 16, QUERY_THREADS = QUERY_WARPS * WARP;
constexpr int LANE_PAIRS = KERN_MAX_PLAIN_SIZE / 2 / WARP;

/* Columns `col` and the next of a plane's row for that slot. */
DEVICE float2 cached_pair(const attention_job &job, const half *plane, uint32_t slot,
                          uint32_t col) {
    uint32_t at = slot % PAGE * job.row_size + col;
    if (job.op.kv.type != QUANT_Q8_0) return __half22float2(*(const half2 *)(plane + at));
    const int8_t *q = (const int8_t *)plane + at;
    float scale = __half2float(plane[PAGE * job.row_size / 2 + at / KERN_KV_BLOCK]);
    return __half22float2(__floats2half2_rn(scale * q[0], scale * q[1]));
}

/* A running softmax over one warp's slots, of which each lane has some columns. */
struct warp_softmax {
    float top, total;
    float2 sums[LANE_PAIRS];
};

/* The slots from `first` on, which is a multiple of 32, for the span's token i, which sees
 * n_nodes of a tree. Slots that it does not see may hold anything, so they are not read. */
DEVICE void take_slots(const attention_job &job, const kern_span &span, uint32_t i, uint32_t start,
                       uint32_t n_nodes, uint32_t first, const float *q, warp_softmax &b) {
    const kern_attention &op = job.op;
    uint32_t lane = threadIdx.x % WARP, slot = first + lane, node = slot - span.tree_slot;
    uint32_t page = job.page(span, first / PAGE), kv_head = blockIdx.x % op.n_heads / job.group;
    bool is_seen = slot >= start && slot <= span.first_slot + i;
    if (is_seen && span.mask_words && slot >= span.tree_slot)
        is_seen = op.tables[span.masks_at + i * span.mask_words + node / 32] >> node % 32 & 1;

    float score = -INFINITY;
    if (is_seen) {
        uint32_t n_seen = span.mask_words && slot < span.tree_slot
                              ? span.tree_slot - slot + n_nodes
                              : kern_span_n_seen(&span, op.tables, i, slot);
        score = kern_relative_bias(&op.relative, blockIdx.x, n_seen - 1);
        for (uint32_t col = 0; col < job.row_size; col += 2) {
            float2 key = cached_pair(job, job.keys(page, kv_head), slot, col);
            score += q[col] * key.x + q[col + 1] * key.y;
        }
    }
    float top = fmaxf(b.top, lanes_max(score)), fade = expf(b.top - top);
    float weight = expf(score - top);
    b.top = top;
    b.total = b.total * fade + lanes_sum(weight);
#pragma unroll
    for (int p = 0; p < LANE_PAIRS; p++) b.sums[p] = times(b.sums[p], {fade, fade});

    for (uint32_t key = 0; key < WARP; key++) {
        float share = __shfl_sync(ALL_LANES, weight, key);
        if (share == 0) continue;
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) {
            uint32_t col = 2 * (p * WARP + lane);
            if (col >= job.row_size) continue;
            float2 value = cached_pair(job, job.values(page, kv_head), first + key, col);
            b.sums[p].x += share * value.x;
            b.sums[p].y += share * value.y;
        }
    }
}

KERNEL(QUERY_THREADS, 1)
void attend(JOB(attention_job) job) {
    __shared__ float q[KERN_MAX_PLAIN_SIZE], tops[QUERY_WARPS], totals[QUERY_WARPS];
    __shared__ float sums[QUERY_WARPS][KERN_MAX_PLAIN_SIZE];
    const kern_attention &op = job.op;
    uint32_t token = blockIdx.x / op.n_heads, warp = threadIdx.x / WARP, col = threadIdx.x;
    size_t at = (size_t)blockIdx.x * op.kv.head_size + col;
    await_inputs();
    if (col < job.row_size) q[col] = col < op.kv.head_size ? op.q[at] * op.scale : 0;
    __syncthreads();

    const kern_span *span = op.spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token, start = op.first_slots ? op.first_slots[token] : 0;
    uint32_t n_nodes = kern_span_n_seen(span, op.tables, i, span->tree_slot);
    warp_softmax b = {op.relative.sinks[blockIdx.x], warp == 0 ? 1.0f : 0.0f, {}};
    for (uint32_t first = (start / WARP + warp) * WARP; first <= span->first_slot + i;
         first += QUERY_THREADS)
        take_slots(job, *span, i, start, n_nodes, first, q, b);

    if (col % WARP == 0) tops[warp] = b.top, totals[warp] = b.total;
#pragma unroll
    for (int p = 0; p < LANE_PAIRS; p++) {
        float *pair = &sums[warp][2 * (p * WARP + col % WARP)];
        pair[0] = b.sums[p].x, pair[1] = b.sums[p].y;
    }
    __syncthreads();
    if (col >= op.kv.head_size) return;
    float top = b.top, total = 0, sum = 0;
    for (int w = 0; w < QUERY_WARPS; w++) top = fmaxf(top, tops[w]);
    for (int w = 0; w < QUERY_WARPS; w++) {
        float fade = expf(tops[w] - top);
        total += fade * totals[w];
        sum += fade * sums[w][col];
    }
    op.out[at] = sum / total * kern_sigmoid(op.relative.gates[at]);
}

} // namespace

int attention_relative_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, attend);
}

int attend_relative(kern_cuda *gpu, const attention_job &job, err *err) {
    return launch(gpu, attend, {job.op.n_tokens * job.op.n_heads, QUERY_THREADS, 0}, job, err);
}
