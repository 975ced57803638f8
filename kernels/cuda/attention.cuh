/* What the kernels of attention share: a tile of query rows, and its softmax over some keys and
 * values at a time. attention.cu has the plan. */
#ifndef NTX_KERNELS_CUDA_ATTENTION_CUH
#define NTX_KERNELS_CUDA_ATTENTION_CUH

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <float.h>
#include <math.h>

#include "shared/model/half.h"

constexpr int PAGE = KERN_PAGE_SLOTS;
constexpr int N_WARPS = 4, N_THREADS = N_WARPS * WARP;
constexpr int WARP_ROWS = 16, TILE_ROWS = N_WARPS * WARP_ROWS;
constexpr int WIDE_TILE_ROWS = 2 * WARP_ROWS; /* in attention_wide.cu */
constexpr int MAX_SPLITS = 2 * WARP;          /* a lane of `merge` has two */
constexpr int MAX_SPLIT_BLOCKS = 288;         /* bounds scratch memory */
constexpr int PAD = 8; /* halves after a row in shared memory, to spread banks */
static_assert(PAGE == 64, "a row's visible slots are the bits of one word");

struct attention_job {
    kern_attention op;
    uint32_t group;         /* query heads for each KV head */
    uint32_t n_split_pairs; /* op.n_rope_pairs if RoPE is split, or 0 */
    uint32_t value_size;
    uint32_t row_size, plane_halves; /* in the cache */
    size_t layer_halves, page_halves;
    uint32_t n_splits, split_pages;
    uint32_t last_tile; /* of this launch */
    bool stores;        /* whether `attend` also does the work of `store` */

    /* The pairs of a row, rounded up to whole warps. */
    DEVICE uint32_t warp_pairs() const { return ceil_div(row_size / 2, WARP) * WARP; }

    DEVICE uint32_t page(const kern_span &span, uint32_t index) const {
        return op.tables[span.pages_at + index];
    }

    DEVICE half *keys(uint32_t page, uint32_t kv_head) const {
        return (half *)op.kv.data + page * page_halves + op.layer * layer_halves +
               (size_t)kv_head * plane_halves;
    }

    DEVICE half *values(uint32_t page, uint32_t kv_head) const {
        return keys(page, kv_head) + layer_halves / 2;
    }

    /* Its gates follow it, if there are any. */
    DEVICE const float *query(size_t row) const {
        return op.q + row * (op.kv.head_size << !!op.is_gated);
    }

    /* A split's result for a row: the weighted sum of values, the highest score, the weights' sum.
     */
    DEVICE float *partial(size_t row, uint32_t split) const {
        return (float *)op.scratch + (row * n_splits + split) * (value_size + 2);
    }
};

/* Elements 2 * pair and the next of a head, or zeros past its end. */
DEVICE float2 load_pair(const kern_attention &op, const float *head, uint32_t pair) {
    if (2 * pair >= op.kv.head_size) return {0, 0};
    return ((const float2 *)head)[pair];
}

/* The same for two elements that turn together. Split pairs stay side by side from here on, in the
 * cache too: no score depends on the elements' order. */
DEVICE float2 gather_pair(const attention_job &job, const float *head, uint32_t pair) {
    if (2 * pair >= job.op.kv.head_size) return {0, 0};
    bool is_split = pair < job.n_split_pairs;
    const float *first = head + (is_split ? pair : 2 * pair);
    return {first[0], first[is_split ? job.n_split_pairs : 1]};
}

/* The same for a latent query or key, from its two parts. */
DEVICE float2 latent_pair(const kern_kv &kv, const float *turned, const float *latent,
                          uint32_t pair) {
    if (2 * pair >= kv.head_size) return {0, 0};
    uint32_t n_turned = (kv.head_size - kv.latent_size) / 2;
    return pair < n_turned ? ((const float2 *)turned)[pair]
                           : ((const float2 *)latent)[pair - n_turned];
}

DEVICE float2 load_gains(const attention_job &job, const float *norm, uint32_t pair) {
    return norm ? gather_pair(job, norm, pair) : float2{1, 1};
}

DEVICE float2 times(float2 a, float2 b) {
    return {a.x * b.x, a.y * b.y};
}

/* RMSNorm's factor, from each lane's share of the head's squares. It commutes with RoPE. */
DEVICE float norm_factor(const kern_attention &op, float squares) {
    return rsqrtf(__fdividef(lanes_sum(squares), op.kv.head_size) + op.norm_eps);
}

DEVICE float2 rotate(const kern_attention &op, uint32_t token, uint32_t pair, float2 x) {
    float2 turn = {1, 0};
    if (pair < op.n_rope_pairs)
        turn = ((const float2 *)op.rope)[(size_t)token * op.n_rope_pairs + pair];
    return {x.x * turn.x - x.y * turn.y, x.x * turn.y + x.y * turn.x};
}

/* By one warp, for a head of at most MOST elements. */
template <int MOST>
DEVICE float2 normalize(const kern_attention &op, const float *head, float2 pair) {
    float squares = 0;
#pragma unroll
    for (int first = 0; first < MOST / 2; first += WARP) {
        float2 x = load_pair(op, head, first + threadIdx.x % WARP);
        squares += x.x * x.x + x.y * x.y;
    }
    float factor = norm_factor(op, squares);
    return times(pair, {factor, factor});
}

struct kv_pair {
    float2 key, value;
};

/* One pair of a token's key and of its value, as the cache has them. A warp is in one head. */
template <int MOST>
DEVICE kv_pair make_pair(const attention_job &job, uint32_t token, uint32_t kv_head,
                         uint32_t pair) {
    const kern_attention &op = job.op;
    size_t head = ((size_t)token * op.kv.n_kv_heads + kv_head) * op.kv.head_size;
    float2 key = gather_pair(job, op.k + head, pair);
    float2 value = load_pair(op, op.v + head, pair);
    key = rotate(op, token, pair, times(key, load_gains(job, op.k_norm, pair)));
    if (op.k_norm) key = normalize<MOST>(op, op.k + head, key);
    if (op.norms_values) value = normalize<MOST>(op, op.v + head, value);
    return {key, value};
}

DEVICE float clamp(float x, float most) {
    return fminf(fmaxf(x, -most), most);
}

DEVICE uint32_t saturated_pair(float2 x) {
    return half_pair(clamp(x.x, HALF_MAX), clamp(x.y, HALF_MAX));
}

/* A bit for each of a page's first n slots; n may be negative, or more than there are. */
DEVICE uint64_t slots_below(int n) {
    return n >= PAGE ? ~0ull : (1ull << max(n, 0)) - 1;
}

/* A block's share of the work. The grid is [split][KV head][tile], last tile first, since later
 * tokens take longer. */
struct query_tile {
    kern_span span;
    uint32_t group, kv_head;
    uint32_t first_row, n_rows;    /* in the span */
    uint32_t first_slot, end_slot; /* the first that any row sees, and after the last */
    uint32_t first_page, end_page;

    DEVICE query_tile(const attention_job &job, uint32_t tile_rows)
        : group(job.group), kv_head(blockIdx.y) {
        uint32_t index = job.last_tile - blockIdx.x;
        for (const kern_span *next = job.op.spans;; next++) {
            span = *next;
            uint32_t n_tiles = ceil_div(span.n_tokens * group, tile_rows);
            if (index < n_tiles) break;
            index -= n_tiles;
        }
        first_row = index * tile_rows;
        n_rows = min(span.n_tokens * group - first_row, tile_rows);
        end_slot = span.first_slot + token(n_rows - 1) + 1;
        first_slot = 0;
        if (job.op.first_slots) { /* in a tree, any row's may be the lowest */
            static_assert(TILE_ROWS == 2 * WARP);
            uint32_t lane = threadIdx.x % WARP;
            first_slot = __reduce_min_sync(
                ALL_LANES, min(window_start(job.op, lane), window_start(job.op, WARP + lane)));
        }
        first_page = first_slot / PAGE + blockIdx.z * job.split_pages;
        end_page = min(first_page + job.split_pages, ceil_div(end_slot, PAGE));
    }

    /* Up to WARP_ROWS heads of one token, which counts from the batch's start. It has no pages. */
    DEVICE query_tile(const attention_job &job, uint32_t token, uint32_t first_head)
        : span{token, 1, 0, 0, 0, 0, 0}, group(job.group), kv_head(blockIdx.y),
          first_row(first_head), n_rows(min(job.group - first_head, WARP_ROWS)) {}

    /* In the span. Rows past the end repeat the last one's. */
    DEVICE uint32_t token(uint32_t row) const { return (first_row + min(row, n_rows - 1)) / group; }

    DEVICE uint32_t window_start(const kern_attention &op, uint32_t row) const {
        return op.first_slots[span.first_token + token(row)];
    }

    /* Among its token's. */
    DEVICE uint32_t own_head(uint32_t row) const {
        return kv_head * group + (first_row + row) % group;
    }

    /* In out. */
    DEVICE size_t head(const kern_attention &op, uint32_t row) const {
        return (size_t)(span.first_token + token(row)) * op.n_heads + own_head(row);
    }

    /* A bit for each slot of the page that the span's token i sees, if it has no window. */
    DEVICE uint64_t visible(const uint32_t *tables, uint32_t i, uint32_t page) const {
        uint64_t bits = slots_below(span.first_slot + i + 1 - page * PAGE);
        if (span.mask_words == 0) return bits;

        const uint32_t *mask = tables + span.masks_at + i * span.mask_words;
        auto word = [&](int w) { return w < 0 ? ~0u : w < (int)span.mask_words ? mask[w] : 0; };
        int first = page * PAGE - span.tree_slot, w = first >> 5;
        return bits & (__funnelshift_r(word(w), word(w + 1), first) |
                       (uint64_t)__funnelshift_r(word(w + 1), word(w + 2), first) << 32);
    }
};

/* The slots of a page that are read. The others become zeros: they may hold NaNs, which no weight
 * of 0 would hide. */
struct slot_range {
    uint32_t first, end;

    DEVICE bool has(uint32_t slot) const { return slot >= first && slot < end; }
};

struct row_notes {
    float factor;        /* turns the row's products with the keys into scores in base 2 */
    float sink;          /* such a score, if there are sinks */
    uint32_t first_slot; /* if there is a window */
};

/* D is the head size, rounded up, and ROWS the most that a tile has: WARP_ROWS or TILE_ROWS. */
template <int D, int ROWS>
struct shared_tiles {
    union {
        struct {
            half keys[PAGE][D + PAD], values[PAGE][D + PAD];
        };
        float4 warp_results[N_WARPS - 1][D / 8 + 1][WARP]; /* after the last page */
    };
    half queries[ROWS][D + PAD];

    /* They live in the padding. */
    DEVICE row_notes &notes(uint32_t row) { return *(row_notes *)&queries[row][D]; }
    static_assert(sizeof(row_notes) <= PAD * sizeof(half));
};

/* Four bytes as halves, times the scale. The half with bits 0x6400 + n is 1024 + n. */
DEVICE uint2 expand(uint32_t q, half scale) {
    auto pair = [&](uint32_t selector) {
        half2 raised = bit_cast<half2>(__byte_perm(q ^ 0x80808080, 0x64646464, selector));
        half2 plain = __hsub2(raised, __float2half2_rn(1024 + 128));
        return bit_cast<uint32_t>(__hmul2(plain, __half2half2(scale)));
    };
    return {pair(0x4140), pair(0x4342)};
}

/* Sixteen of them. */
DEVICE void expand_chunk(half *to, uint4 q, half scale) {
    uint2 a = expand(q.x, scale), b = expand(q.y, scale), c = expand(q.z, scale),
          d = expand(q.w, scale);
    ((uint4 *)to)[0] = {a.x, a.y, b.x, b.y};
    ((uint4 *)to)[1] = {c.x, c.y, d.x, d.y};
}

/* By one warp. Scales a query so that any float fits a half, and returns its row_notes::factor. */
template <int LANE_PAIRS>
DEVICE float pack_query(const float2 (&q)[LANE_PAIRS], float factor, half *row) {
    float largest = 0;
#pragma unroll
    for (float2 pair : q) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    float scale = power_of_two_below(lanes_max(largest)) * 0x1p-8f;
    float inverse = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; i++)
        ((uint32_t *)row)[i * WARP + threadIdx.x % WARP] =
            half_pair(q[i].x * inverse, q[i].y * inverse);
    /* Products stay below 2^35, so the cap keeps scores finite. */
    return fminf(scale * factor * (float)M_LOG2E, 0x1p90f);
}

/* A warp rotates a row at a time. */
template <int D, int ROWS>
DEVICE void load_queries(const attention_job &job, const query_tile &t,
                         shared_tiles<D, ROWS> &shared) {
    constexpr int LANE_PAIRS = D / 2 / WARP, BATCH = ROWS / WARP_ROWS; /* rows in flight */
    const kern_attention &op = job.op;
    uint32_t lane = threadIdx.x % WARP;
    float2 gains[LANE_PAIRS];
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; i++) gains[i] = load_gains(job, op.q_norm, i * WARP + lane);
#pragma unroll 1
    for (uint32_t first = threadIdx.x / WARP; first < t.n_rows; first += BATCH * N_WARPS) {
        float2 q[BATCH][LANE_PAIRS];
        float squares[BATCH] = {};
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            uint32_t row = min(first + b * N_WARPS, t.n_rows - 1);
            const float *head = job.query(t.head(op, row));
#pragma unroll
            for (int i = 0; i < LANE_PAIRS; i++) {
                uint32_t pair = i * WARP + lane;
                float2 x = gather_pair(job, head, pair);
                squares[b] += x.x * x.x + x.y * x.y;
                q[b][i] = rotate(op, t.span.first_token + t.token(row), pair, times(x, gains[i]));
            }
        }
        float factors[BATCH];
#pragma unroll
        for (float &factor : factors) factor = op.scale;
        if (op.q_norm) {
#pragma unroll
            for (int b = 0; b < BATCH; b++) factors[b] *= norm_factor(op, squares[b]);
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            uint32_t row = first + b * N_WARPS;
            float factor = pack_query(q[b], factors[b], shared.queries[row]);
            if (lane == 0) shared.notes(row).factor = factor;
        }
    }
}

/* A warp's 16 rows in the tensor cores' layout: lane 4g + t has a part of rows g and g + 8. They
 * gather D columns of values, from SLOTS slots at a time. */
template <int D, int SLOTS>
struct running_softmax {
    float out[D / 8][4] = {};
    float highest[2] = {-FLT_MAX, -FLT_MAX}; /* finite, for rows that have seen nothing yet */
    float total[2] = {};                     /* of this lane's weights */
    float scores[SLOTS / 8][4];

    /* Turns row r's scores into weights, relative to the highest score so far. `visible` has a
     * bit for each slot. */
    DEVICE void weigh(int r, float factor, uint64_t visible) {
        visible >>= threadIdx.x % 4 * 2;
        float top = highest[r];
#pragma unroll
        for (int i = 0; i < SLOTS / 4; i++) {
            float &s = scores[i / 2][2 * r + i % 2];
            s = visible >> (i / 2 * 8 + i % 2) & 1 ? s * factor : -INFINITY;
            top = fmaxf(top, s);
        }
        top = lanes_max<4>(top);
        float fade = fast_exp2(highest[r] - top);
        highest[r] = top;
        total[r] *= fade;
#pragma unroll
        for (int i = 0; i < SLOTS / 4; i++) {
            float &s = scores[i / 2][2 * r + i % 2];
            total[r] += s = fast_exp2(s - top);
        }
#pragma unroll
        for (int n = 0; n < D / 8; n++) out[n][2 * r] *= fade, out[n][2 * r + 1] *= fade;
    }

    /* Takes D columns of the slots' rows. */
    template <int WIDTH>
    DEVICE void blend(const half (*values)[WIDTH], uint32_t first_col) {
        uint32_t lane = threadIdx.x % WARP, slot = lane % 16, col = first_col + lane / 16 * 8;
#pragma unroll
        for (int s = 0; s < SLOTS / 8; s += 2) {
            const float *left = scores[s], *right = scores[s + 1];
            uint4 weights = {half_pair(left[0], left[1]), half_pair(left[2], left[3]),
                             half_pair(right[0], right[1]), half_pair(right[2], right[3])};
#pragma unroll
            for (int n = 0; n < D / 8; n += 2) {
                uint4 v = load_tile_columns(&values[slot + 8 * s][col + 8 * n]);
                mma_halves(out[n], weights, v.x, v.y);
                mma_halves(out[n + 1], weights, v.z, v.w);
            }
        }
    }
};

/* A warp's part of a page. */
template <int ROWS>
constexpr int WARP_SLOTS = ROWS == WARP_ROWS ? PAGE / N_WARPS : PAGE;

template <int D, int ROWS>
struct warp_rows : running_softmax<D, WARP_SLOTS<ROWS>> {
    static constexpr bool SHARES_ROWS = ROWS == WARP_ROWS;
    static constexpr int SLOTS = WARP_SLOTS<ROWS>;
    using tiles = shared_tiles<D, ROWS>;
    using softmax = running_softmax<D, SLOTS>;
    using softmax::highest;
    using softmax::out;
    using softmax::scores;
    using softmax::total;

    static DEVICE uint32_t first_row() { return SHARES_ROWS ? 0 : threadIdx.x / WARP * WARP_ROWS; }
    static DEVICE uint32_t first_slot() { return SHARES_ROWS ? threadIdx.x / WARP * SLOTS : 0; }
    static DEVICE uint32_t row(int r) { return first_row() + threadIdx.x % WARP / 4 + 8 * r; }

    DEVICE void score(const tiles &shared) {
        uint32_t lane = threadIdx.x % WARP, slot = first_slot() + lane / 16 * 8 + lane % 8;
        memset(scores, 0, sizeof scores);
#pragma unroll
        for (int d = 0; d < D; d += 16) {
            uint4 q = load_tile_rows(&shared.queries[first_row() + lane % 16][d + lane / 16 * 8]);
#pragma unroll
            for (int n = 0; n < SLOTS / 8; n += 2) {
                uint4 k = load_tile_rows(&shared.keys[slot + 8 * n][d + lane / 8 % 2 * 8]);
                mma_halves(scores[n], q, k.x, k.y);
                mma_halves(scores[n + 1], q, k.z, k.w);
            }
        }
    }

    /* `visible` has a bit for each slot of the page. */
    DEVICE void weigh(int r, float factor, uint64_t visible) {
        softmax::weigh(r, factor, visible >> first_slot());
    }

    DEVICE void add_values(const tiles &shared) {
        this->blend(shared.values + first_slot(), 0);
    }

    /* Hands this warp's results to the first, which has the same rows. */
    DEVICE void hand_over(float4 (&to)[D / 8 + 1][WARP]) const {
        uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < D / 8; n++) to[n][lane] = {out[n][0], out[n][1], out[n][2], out[n][3]};
        to[D / 8][lane] = {highest[0], highest[1], total[0], total[1]};
    }

    DEVICE void take_over(const float4 (&from)[D / 8 + 1][WARP]) {
        uint32_t lane = threadIdx.x % WARP;
        float4 other = from[D / 8][lane];
        float other_highest[] = {other.x, other.y}, other_total[] = {other.z, other.w};
        float mine[2], theirs[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float top = fmaxf(highest[r], other_highest[r]);
            mine[r] = fast_exp2(highest[r] - top), theirs[r] = fast_exp2(other_highest[r] - top);
            highest[r] = top;
            total[r] = total[r] * mine[r] + other_total[r] * theirs[r];
        }
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            float4 four = from[n][lane];
            float parts[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                out[n][i] = out[n][i] * mine[i / 2] + parts[i] * theirs[i / 2];
        }
    }

    DEVICE void apply_gates(const attention_job &job, const query_tile &t, int r) {
        if (row(r) >= t.n_rows) return;
        const float *gates = job.query(t.head(job.op, row(r))) + job.op.kv.head_size;
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            float2 pair = load_pair(job.op, gates, 4 * n + threadIdx.x % 4);
            out[n][2 * r] *= sigmoid(pair.x), out[n][2 * r + 1] *= sigmoid(pair.y);
        }
    }

    DEVICE void finish(const attention_job &job, const query_tile &t, tiles &shared, int r) const {
        uint32_t head_size = job.op.kv.head_size, first = threadIdx.x % 4 * 2;
        float sum = lanes_sum<4>(total[r]);
        if (row(r) >= t.n_rows) return;
        float top = highest[r], fade = 1;
        if (job.op.sinks && blockIdx.z == 0) {
            float sink = shared.notes(row(r)).sink;
            top = fmaxf(top, sink);
            fade = fast_exp2(highest[r] - top);
            sum = sum * fade + fast_exp2(sink - top);
        }
        bool split = job.n_splits > 1;
        size_t head = t.head(job.op, row(r));
        float *to = split ? job.partial(head, blockIdx.z) : job.op.out + head * head_size;
        float factor = split ? fade : __fdividef(fade, sum);
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            if (8 * n + first < head_size)
                *(float2 *)(to + 8 * n + first) = {out[n][2 * r] * factor,
                                                   out[n][2 * r + 1] * factor};
        if (split && first == 0) *(float2 *)(to + head_size) = {top, sum};
    }

    /* By the whole block, after its last page. */
    DEVICE void conclude(const attention_job &job, const query_tile &t, tiles &shared) {
        if constexpr (ROWS == WARP_ROWS) {
            if (threadIdx.x >= WARP) hand_over(shared.warp_results[threadIdx.x / WARP - 1]);
            __syncthreads();
            if (threadIdx.x >= WARP) return;
#pragma unroll 1
            for (int i = 0; i < N_WARPS - 1; i++) take_over(shared.warp_results[i]);
        }
        if (job.op.is_gated && job.n_splits == 1) {
            apply_gates(job, t, 0);
            apply_gates(job, t, 1);
        }
        finish(job, t, shared, 0);
        finish(job, t, shared, 1);
    }
};

/* A display's watchdog ends a kernel after 2 s, and a large pass in a long context would take
 * several. So a launch gives a multiprocessor twelve blocks, which make whole waves, and by an RTX
 * 3060's data sheet take 0.2 s at 262,144 tokens. Below 16,384 tokens it gives it more. */
inline int launch_in_parts(kern_cuda *gpu, void (*kernel)(attention_job), launch_shape shape,
                           attention_job job, err *err) {
    uint64_t n_blocks = 12 * max_u64(16384 / PAGE / job.split_pages, 1) * gpu->n_multiprocessors;
    uint32_t n_most = max_u64(n_blocks / (shape.grid.y * shape.grid.z), 1);
    for (uint32_t n_left = shape.grid.x; n_left; n_left -= shape.grid.x) {
        shape.grid.x = min_u64(n_left, n_most);
        job.last_tile = n_left - 1;
        if (launch(gpu, kernel, shape, job, err) < 0) return -1;
    }
    return 0;
}

/* Fills in the splits of a job with cells, and returns its grid. */
dim3 plan_cell_blocks(const kern_cuda *gpu, attention_job *job, uint32_t tile_rows);

/* These do that and attend to the cells, which are stored already. */
int attention_sparse(kern_cuda *gpu, attention_job *job, err *err);
int attention_sparse_latent(kern_cuda *gpu, attention_job *job, err *err);

/* For an operation whose first span reaches over n_pages. It also stores. */
bool attention_is_short(const kern_cuda *gpu, const kern_attention &op, uint32_t n_pages);
int attention_short(kern_cuda *gpu, const attention_job &job, err *err);

/* For heads above KERN_MAX_PLAIN_SIZE and latent ones, once the new tokens are stored. */
int attention_wide(kern_cuda *gpu, const attention_job &job, dim3 grid, err *err);

#endif
