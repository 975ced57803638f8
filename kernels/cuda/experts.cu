/* A mixture's experts for a batch of tokens, on tensor cores; expert_gemv.cu is for a few.
 *
 * `group` sorts the choices by expert and cuts each expert's into tiles. gemm.cu's kernels then
 * pack x, multiply the tiles by gate and by up, pack the result, and multiply by down. The host
 * does not know the choices, so it launches blocks for the most tiles that there can be. */
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/gemm.cuh"

#include <limits.h>

namespace {

constexpr int N_THREADS = 1024;

/* The addresses of matrices travel in kernels' parameters, which have room for 4 KiB. So a launch
 * of `group` lists one range of the experts, after those of the launches before it. */
constexpr uint32_t RANGE_EXPERTS = 128;

struct group_job {
    const kern_choice *choices;
    uint32_t n_choices; /* of all tokens */
    uint32_t tile_size;
    choice_groups groups;
    uint32_t first_expert;
    bool is_last;
    uint32_t present[KERN_MAX_EXPERTS / 32]; /* a bit for each expert up to the range's end */
    kern_expert experts[RANGE_EXPERTS];
    const kern_expert *device_experts; /* or NULL. Those that it leaves out are not present. */
};
static_assert(sizeof(group_job) <= 4096);

/* Those whose experts are present. */
template <class Visit>
DEVICE void for_my_choices(const group_job &job, Visit visit) {
    constexpr int BATCH = 4; /* loads in flight */
    for (uint32_t first = threadIdx.x; first < job.n_choices; first += BATCH * N_THREADS) {
        uint32_t experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            experts[i] = __ldcg(&job.choices[min(first + i * N_THREADS, job.n_choices - 1)].expert);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * N_THREADS < job.n_choices &&
                job.present[experts[i] / 32] >> experts[i] % 32 & 1 &&
                (!job.device_experts || job.device_experts[experts[i]].matrices[KERN_GATE]))
                visit(first + i * N_THREADS, experts[i]);
    }
}

/* One block. Timing decides the order of an expert's choices, but no bit of a product depends on
 * where in a tile its token is. */
KERNEL(N_THREADS, 1)
void group(JOB(group_job) job) {
    __shared__ uint32_t counts[KERN_MAX_EXPERTS], next[RANGE_EXPERTS], n_listed, n_used_tiles;
    const choice_groups &groups = job.groups;
    uint32_t me = threadIdx.x;
    expert_tile tile = {{}, job.first_expert + me, 0, 0};
    if (me < KERN_MAX_EXPERTS) counts[me] = 0;
    if (me < RANGE_EXPERTS)
        for (int m = 0; m < KERN_EXPERT_MATRICES; m++)
            tile.matrices[m] = job.experts[me].matrices[m];
    __syncthreads();
    await_inputs();
    for_my_choices(job, [&](uint32_t, uint32_t expert) { atomicAdd(&counts[expert], 1); });
    __syncthreads();

    if (me < RANGE_EXPERTS) {
        for (int m = 0; job.device_experts && m < KERN_EXPERT_MATRICES; m++)
            tile.matrices[m] = job.device_experts[tile.expert].matrices[m];
        uint32_t n_tiles = 0, shift = __ffs(job.tile_size) - 1;
        for (uint32_t other = 0; other < tile.expert; other++)
            tile.first += counts[other], n_tiles += (counts[other] + job.tile_size - 1) >> shift;
        next[me] = tile.first;
        for (uint32_t end = tile.first + counts[tile.expert]; tile.first < end;
             tile.first += tile.n_choices) {
            tile.n_choices = min(end - tile.first, job.tile_size);
            groups.tiles[n_tiles++] = tile;
        }
        if (me == RANGE_EXPERTS - 1) n_listed = tile.first, n_used_tiles = n_tiles;
    }
    __syncthreads();

    for_my_choices(job, [&](uint32_t choice, uint32_t expert) {
        if (expert >= job.first_expert)
            groups.order[atomicAdd(&next[expert - job.first_expert], 1)] = choice;
    });
    if (!job.is_last) return;
    for (uint32_t i = n_listed + me; i < job.n_choices; i += N_THREADS) groups.order[i] = NO_ROW;
    for (uint32_t i = n_used_tiles + me; i < groups.n_tiles; i += N_THREADS) groups.tiles[i] = {};
}

bool may_be_present(const kern_experts &op, uint32_t expert) {
    return op.device_experts || op.host_experts[expert].matrices[KERN_GATE];
}

int group_ranges(kern_cuda *gpu, const kern_experts &op, uint32_t n_present, group_job *job,
                 err *err) {
    for (uint32_t first = 0; n_present; first += RANGE_EXPERTS) {
        uint32_t n_before = n_present;
        for (uint32_t e = first; e < min_u64(first + RANGE_EXPERTS, op.n_experts); e++) {
            if (!may_be_present(op, e)) continue;
            if (!op.device_experts) job->experts[e - first] = op.host_experts[e];
            job->present[e / 32] |= 1u << e % 32;
            n_present--;
        }
        job->first_expert = first;
        job->is_last = n_present == 0;
        if (n_present < n_before && launch(gpu, group, {1, N_THREADS, 0}, *job, err) < 0) return -1;
    }
    return 0;
}

/* Only the last of an expert's tiles is not full. */
uint32_t most_tiles(uint32_t n_choices, uint32_t n_experts, uint32_t tile_size) {
    return min_u64(n_choices / tile_size + n_experts, n_choices);
}

/* Offsets in scratch memory, which starts with the packed input: x at first, and then down's. The
 * hidden rows, gate's and up's results, wait in the choices' own rows of `outputs` if they fit.
 * With caps, up's have room of their own. */
struct experts_scratch {
    size_t order_at, tiles_at, hidden_at, ups_at, size;
    bool has_hidden;

    experts_scratch(uint32_t n_tokens, uint32_t token_choices, uint32_t n_embd, uint32_t n_ffn,
                    bool has_caps) {
        uint32_t n_choices = n_tokens * token_choices;
        size_t n_tiles = most_tiles(n_choices, KERN_MAX_EXPERTS, MIN_TILE);
        has_hidden = n_ffn > n_embd;
        order_at = max_u64(packed_x::size(n_tokens, n_embd), packed_x::size(n_choices, n_ffn));
        tiles_at = order_at + round_up(n_choices * sizeof(uint32_t), KERN_ALIGN);
        hidden_at = tiles_at + round_up(n_tiles * sizeof(expert_tile), KERN_ALIGN);
        size_t hidden_bytes = (size_t)n_choices * n_ffn * sizeof(float);
        ups_at = hidden_at + (has_hidden ? hidden_bytes : 0);
        size = ups_at + (has_caps ? hidden_bytes : 0);
    }
};

/* One that all three types can take, or -1. Each tile decodes its matrix anew, and routing is
 * uneven, so a tile has room for more than the mean. */
int choose_tile_size(const kern_cuda *gpu, const kern_experts &op, err *err) {
    uint32_t wanted = div_up(3ull * op.n_tokens * op.n_choices, 2 * op.n_experts);
    int smallest = INT_MAX;
    for (quant_type type : op.types)
        smallest = min(smallest, gemm_tile_size(gpu, type, wanted, err));
    return smallest;
}

int multiply_tiles(kern_cuda *gpu, const kern_experts &op, const group_job &grouping,
                   kern_expert_matrix matrix, const packed_x &x, float *y, uint32_t y_stride,
                   err *err) {
    bool is_down = matrix == KERN_DOWN;
    outcome result = matrix == KERN_UP && op.caps.gate == 0 ? outcome::gate : outcome::store;
    gemm_job job = {x, grouping.tile_size, is_down ? op.n_ffn : op.n_embd, result, op.gating, {}, 0,
                    0, grouping.groups};
    job.w[0] = {nullptr,
                op.scales[matrix],
                op.biases[matrix],
                y,
                is_down ? op.n_embd : op.n_ffn,
                y_stride,
                0,
                nullptr};
    job.groups.matrix = matrix;
    job.groups.row_choices = is_down ? 1 : op.n_choices;
    return gemm_groups(gpu, op.types[matrix], job, err);
}

int batch(kern_cuda *gpu, const kern_experts &op, uint32_t n_present, err *err) {
    int tile_size = choose_tile_size(gpu, op, err);
    if (tile_size < 0) return -1;
    bool has_caps = op.caps.gate > 0;
    experts_scratch layout(op.n_tokens, op.n_choices, op.n_embd, op.n_ffn, has_caps);
    uint8_t *scratch = (uint8_t *)op.scratch;
    uint32_t n_choices = op.n_tokens * op.n_choices;

    group_job job = {op.choices, n_choices, (uint32_t)tile_size, {}, 0, false,
                     {},         {},        op.device_experts};
    job.groups.tiles = (expert_tile *)(scratch + layout.tiles_at);
    job.groups.order = (uint32_t *)(scratch + layout.order_at);
    job.groups.n_tiles = most_tiles(n_choices, n_present, tile_size);

    float *hidden = layout.has_hidden ? (float *)(scratch + layout.hidden_at) : op.outputs;
    uint32_t stride = layout.has_hidden ? op.n_ffn : op.n_embd;
    float *ups = has_caps ? (float *)(scratch + layout.ups_at) : hidden;
    uint32_t ups_stride = has_caps ? op.n_ffn : stride;
    input down_input = {ups, nullptr, 0, op.n_ffn, ups_stride};
    packed_x x(scratch, op.n_tokens, op.n_embd), down_x(scratch, n_choices, op.n_ffn);
    auto path = [&](kern_expert_matrix m) { return gemm_path_of(gpu, op.types[m]); };
    auto pack_x = [&](kern_expert_matrix m) {
        return gemm_prepare(gpu, path(m), input_of(op), op.n_tokens, nullptr, x, err);
    };
    if (group_ranges(gpu, op, n_present, &job, err) < 0 || pack_x(KERN_GATE) < 0 ||
        multiply_tiles(gpu, op, job, KERN_GATE, x, hidden, stride, err) < 0 ||
        (path(KERN_UP) != path(KERN_GATE) && pack_x(KERN_UP) < 0) ||
        multiply_tiles(gpu, op, job, KERN_UP, x, ups, ups_stride, err) < 0 ||
        (has_caps && capped_gating(gpu, op, hidden, stride, ups, err) < 0) ||
        gemm_prepare(gpu, path(KERN_DOWN), down_input, n_choices, job.groups.order, down_x, err) <
            0)
        return -1;
    return multiply_tiles(gpu, op, job, KERN_DOWN, down_x, op.outputs, op.n_embd, err);
}

} // namespace

int experts_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, group);
}

size_t experts_scratch_bytes(const kern_limits *limits) {
    experts_scratch layout(limits->n_tokens, limits->n_choices, limits->n_embd,
                           limits->n_expert_ffn, limits->has_capped_experts);
    return max_u64(layout.size, expert_gemv_scratch_bytes(limits));
}

int kern_cuda_experts(kern_cuda *gpu, const kern_experts *op, err *err) {
    if (op->n_tokens == 0) return 0;
    kern_experts routed = *op;
    uint32_t n_present = 0;
    for (uint32_t e = 0; e < op->n_experts; e++) n_present += may_be_present(*op, e);
    bool is_few = expert_gemv_suits(gpu, *op);
    if (op->shared[0] && !(is_few && n_present && expert_gemv_takes_shared(gpu, *op))) {
        if (kern_cuda_matmul(gpu, op->shared[0], err) < 0 ||
            kern_cuda_matmul(gpu, op->shared[1], err) < 0)
            return -1;
        routed.shared[0] = routed.shared[1] = nullptr;
    }
    if (n_present == 0) return 0;
    return is_few ? expert_gemv(gpu, routed, err) : batch(gpu, routed, n_present, err);
}
