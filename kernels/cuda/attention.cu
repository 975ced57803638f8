/* Flash attention on the paged KV cache. Tensor cores limit it for a prompt, and memory bandwidth
 * or latency for a single token.
 *
 * A query row is one token's one head. A block takes a KV head and a tile of up to 64 rows that
 * use it, 16 to a warp, and walks through the pages that they see. With at most 16 rows, its warps
 * share each page's slots instead. If there are too few blocks, they share the pages too, and
 * `merge` joins their results. A Q8_0 cache turns into halves on its way to shared memory.
 *
 * With a sliding window, a tile's walk starts at the first page that any of its rows sees. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"

#include <errno.h>
#include <float.h>
#include <math.h>

#include "shared/model/half.h"

namespace {

constexpr int PAGE = KERN_PAGE_SLOTS;
constexpr int N_WARPS = 4, N_THREADS = N_WARPS * WARP;
constexpr int WARP_ROWS = 16, TILE_ROWS = N_WARPS * WARP_ROWS;
constexpr int MAX_SPLITS = 2 * WARP;  /* a lane of `merge` has two */
constexpr int LONG_SPLIT_PAGES = 4;   /* shorter splits gain less from a second one than it costs */
constexpr int MAX_SPLIT_BLOCKS = 288; /* bounds scratch memory */
constexpr int MAX_UNSPLIT_PAGES = 3;  /* which take less time than one page and `merge` */
constexpr int PAD = 8;                /* halves after a row in shared memory, to spread banks */
static_assert(PAGE == 64, "a row's visible slots are the bits of one word");

struct attention_job {
    kern_attention op;
    uint32_t group;                  /* query heads for each KV head */
    uint32_t n_split_pairs;          /* op.n_rope_pairs if RoPE is split, or 0 */
    uint32_t row_size, plane_halves; /* in the cache */
    size_t layer_halves, page_halves;
    uint32_t n_splits, split_pages;
    bool stores; /* whether `attend` also does the work of `store` */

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
        return (float *)op.scratch + (row * n_splits + split) * (op.kv.head_size + 2);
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

DEVICE float clamp(float x, float most) {
    return fminf(fmaxf(x, -most), most);
}

/* `at` counts values. In Q8_0, each half of a warp writes a whole block together. */
template <bool Q8>
DEVICE void write_pair(half *plane, uint32_t row_size, uint32_t at, float2 x) {
    if constexpr (Q8) {
        static_assert(KERN_KV_BLOCK == WARP);
        float largest = clamp(fmaxf(fabsf(x.x), fabsf(x.y)), KERN_KV_Q8_MAX);
        unsigned lanes = threadIdx.x % WARP < WARP / 2 ? 0x0000ffff : 0xffff0000;
#pragma unroll
        for (int step = WARP / 4; step; step /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(lanes, largest, step));
        half scale = __float2half_rn(largest * (1.0f / 127));
        float inverse = __half2float(scale) > 0 ? __fdividef(1, __half2float(scale)) : 0;
        ((char2 *)plane)[at / 2] = make_char2(__float2int_rn(clamp(x.x * inverse, 127)),
                                              __float2int_rn(clamp(x.y * inverse, 127)));
        if (at % KERN_KV_BLOCK == 0) plane[PAGE / 2 * row_size + at / KERN_KV_BLOCK] = scale;
    } else {
        *(uint32_t *)(plane + at) = half_pair(clamp(x.x, HALF_MAX), clamp(x.y, HALF_MAX));
    }
}

/* Puts one pair of the key and of the value of a span's token i into the cache. All lanes of a warp
 * are in the same head, so a row counts as having `warp_pairs`. */
template <bool Q8>
DEVICE void store_pair(const attention_job &job, const kern_span &span, uint32_t i,
                       uint32_t kv_head, uint32_t pair) {
    const kern_attention &op = job.op;
    uint32_t token = span.first_token + i, slot = span.first_slot + i;
    uint32_t page = job.page(span, slot / PAGE), at = slot % PAGE * job.row_size + 2 * pair;
    size_t head = ((size_t)token * op.kv.n_kv_heads + kv_head) * op.kv.head_size;
    float2 key = gather_pair(job, op.k + head, pair);
    float2 value = load_pair(op, op.v + head, pair);
    key = rotate(op, token, pair, times(key, load_gains(job, op.k_norm, pair)));
    if (op.k_norm) {
        float squares = 0;
#pragma unroll
        for (int first = 0; first < KERN_MAX_HEAD_SIZE / 2; first += WARP) {
            float2 x = load_pair(op, op.k + head, first + threadIdx.x % WARP);
            squares += x.x * x.x + x.y * x.y;
        }
        float factor = norm_factor(op, squares);
        key = times(key, {factor, factor});
    }
    if (2 * pair >= job.row_size) return;
    write_pair<Q8>(job.keys(page, kv_head), job.row_size, at, key);
    write_pair<Q8>(job.values(page, kv_head), job.row_size, at, value);
}

/* One block a token. */
constexpr int STORE_THREADS = 512;

template <bool Q8>
KERNEL(STORE_THREADS, 3)
void store(JOB(attention_job) job) {
    const kern_span *found = job.op.spans;
    while (blockIdx.x >= found->first_token + found->n_tokens) found++;
    kern_span span = *found;
    await_inputs();
    uint32_t n_pairs = job.warp_pairs();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < job.op.kv.n_kv_heads * n_pairs; i += STORE_THREADS)
        store_pair<Q8>(job, span, blockIdx.x - span.first_token, i / n_pairs, i % n_pairs);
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

    DEVICE explicit query_tile(const attention_job &job) : group(job.group), kv_head(blockIdx.y) {
        uint32_t index = gridDim.x - 1 - blockIdx.x;
        for (const kern_span *next = job.op.spans;; next++) {
            span = *next;
            uint32_t n_tiles = ceil_div(span.n_tokens * group, TILE_ROWS);
            if (index < n_tiles) break;
            index -= n_tiles;
        }
        first_row = index * TILE_ROWS;
        n_rows = min(span.n_tokens * group - first_row, TILE_ROWS);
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

/* Stores the new tokens whose slots lie in this block's pages, which no other block reads. */
template <bool Q8>
DEVICE void store_own(const attention_job &job, const query_tile &t) {
    uint32_t first = max(t.first_page * PAGE, t.span.first_slot);
    uint32_t end = min(t.end_page * PAGE, t.end_slot), n_pairs = job.warp_pairs();
    if (first >= end) return;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < (end - first) * n_pairs; i += N_THREADS)
        store_pair<Q8>(job, t.span, first - t.span.first_slot + i / n_pairs, t.kv_head,
                       i % n_pairs);
    __syncthreads();
}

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

/* The slots of a page that are read. The others become zeros: they may hold NaNs, which no weight
 * of 0 would hide. */
struct slot_range {
    uint32_t first, end;

    DEVICE bool has(uint32_t slot) const { return slot >= first && slot < end; }
};

template <int D>
DEVICE void fetch_page(half (&to)[PAGE][D + PAD], const half *from, uint32_t row_halves,
                       slot_range slots) {
    constexpr int ROW_CHUNKS = D * sizeof(half) / CHUNK;
    uint32_t first = threadIdx.x / ROW_CHUNKS, col = threadIdx.x % ROW_CHUNKS * 8;
    if (col >= row_halves) slots.end = 0;
    from += first * row_halves + min(col, row_halves - 8);
#pragma unroll
    for (int i = 0; i < PAGE; i += N_THREADS / ROW_CHUNKS)
        fetch_chunk(&to[first + i][col], from + i * row_halves, slots.has(first + i) ? CHUNK : 0);
}

/* Four bytes as halves, times the scale. The half with bits 0x6400 + n is 1024 + n. */
DEVICE uint2 expand(uint32_t q, half scale) {
    auto pair = [&](uint32_t selector) {
        half2 raised = bit_cast<half2>(__byte_perm(q ^ 0x80808080, 0x64646464, selector));
        half2 plain = __hsub2(raised, __float2half2_rn(1024 + 128));
        return bit_cast<uint32_t>(__hmul2(plain, __half2half2(scale)));
    };
    return {pair(0x4140), pair(0x4342)};
}

/* As fetch_page, but from Q8_0, and not in the background. */
template <int D>
DEVICE void expand_page(half (&to)[PAGE][D + PAD], const half *plane, uint32_t row_size,
                        slot_range slots) {
    constexpr int ROW_CHUNKS = D / CHUNK, STRIDE = N_THREADS / ROW_CHUNKS, COUNT = PAGE / STRIDE;
    uint32_t first = threadIdx.x / ROW_CHUNKS, col = threadIdx.x % ROW_CHUNKS * CHUNK;
    if (col >= row_size) slots.end = 0;
    uint4 q[COUNT];
    half scales[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        uint32_t slot = first + i * STRIDE, at = slot * row_size + col;
        q[i] = slots.has(slot) ? ((const uint4 *)plane)[at / CHUNK] : uint4{};
        scales[i] =
            slots.has(slot) ? plane[PAGE / 2 * row_size + at / KERN_KV_BLOCK] : __ushort_as_half(0);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        uint2 a = expand(q[i].x, scales[i]), b = expand(q[i].y, scales[i]);
        uint2 c = expand(q[i].z, scales[i]), d = expand(q[i].w, scales[i]);
        uint4 *chunks = (uint4 *)&to[first + i * STRIDE][col];
        chunks[0] = {a.x, a.y, b.x, b.y};
        chunks[1] = {c.x, c.y, d.x, d.y};
    }
}

/* What the rows need besides q. No operation writes it, so it can be read ahead. */
template <int D, int ROWS>
DEVICE void read_ahead(const kern_attention &op, const query_tile &t,
                       shared_tiles<D, ROWS> &shared) {
    if (op.q_norm)
        prefetch(threadIdx.x / WARP % 2 ? op.k_norm : op.q_norm, op.kv.head_size * sizeof(float));
    uint32_t row = threadIdx.x;
    if (row >= ROWS) return;
    if (op.sinks) shared.notes(row).sink = op.sinks[t.own_head(row)] * (float)M_LOG2E;
    if (op.first_slots) shared.notes(row).first_slot = t.window_start(op, row);
}

/* A warp rotates a row at a time, and scales it so that any float fits a half. */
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
            float largest = 0;
#pragma unroll
            for (float2 pair : q[b]) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
            float scale = power_of_two_below(lanes_max(largest)) * 0x1p-8f;
            float inverse = __frcp_rn(scale);
            uint32_t row = first + b * N_WARPS;
#pragma unroll
            for (int i = 0; i < LANE_PAIRS; i++)
                ((uint32_t *)shared.queries[row])[i * WARP + lane] =
                    half_pair(q[b][i].x * inverse, q[b][i].y * inverse);
            /* Products stay below 2^33, so the cap keeps scores finite. */
            if (lane == 0)
                shared.notes(row).factor = fminf(scale * factors[b] * (float)M_LOG2E, 0x1p90f);
        }
    }
}

/* A warp's 16 rows in the tensor cores' layout: lane 4g + t has a part of rows g and g + 8. */
template <int D, int ROWS>
struct warp_rows {
    using tiles = shared_tiles<D, ROWS>;
    static constexpr bool SHARES_ROWS = ROWS == WARP_ROWS;
    static constexpr int SLOTS = SHARES_ROWS ? PAGE / N_WARPS : PAGE; /* its part of a page */

    float out[D / 8][4] = {};
    float highest[2] = {-FLT_MAX, -FLT_MAX}; /* finite, for rows that have seen nothing yet */
    float total[2] = {};                     /* of this lane's weights */
    float scores[SLOTS / 8][4];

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

    /* Turns row r's scores into weights, relative to the highest score so far. */
    DEVICE void weigh(int r, float factor, uint64_t visible) {
        visible >>= first_slot() + threadIdx.x % 4 * 2;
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

    DEVICE void add_values(const tiles &shared) {
        uint32_t lane = threadIdx.x % WARP, slot = first_slot() + lane % 16;
#pragma unroll
        for (int s = 0; s < SLOTS / 8; s += 2) {
            const float *left = scores[s], *right = scores[s + 1];
            uint4 weights = {half_pair(left[0], left[1]), half_pair(left[2], left[3]),
                             half_pair(right[0], right[1]), half_pair(right[2], right[3])};
#pragma unroll
            for (int n = 0; n < D / 8; n += 2) {
                uint4 v = load_tile_columns(&shared.values[slot + 8 * s][8 * n + lane / 16 * 8]);
                mma_halves(out[n], weights, v.x, v.y);
                mma_halves(out[n + 1], weights, v.z, v.w);
            }
        }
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
};

/* By one warp, into L2. */
template <bool Q8>
DEVICE void prefetch_page(const attention_job &job, const query_tile &t, uint32_t index) {
    if (index >= t.end_page) return;
    uint32_t page = job.page(t.span, index);
    uint32_t n_halves = Q8 ? job.plane_halves : min(t.end_slot - index * PAGE, PAGE) * job.row_size;
    prefetch(job.keys(page, t.kv_head), n_halves * sizeof(half));
    prefetch(job.values(page, t.kv_head), n_halves * sizeof(half));
}

/* The next keys arrive while values are added, and the next values while keys are scored. */
template <int D, int ROWS, bool Q8>
KERNEL(N_THREADS, D <= 128 ? 3 : 1)
void attend(JOB(attention_job) job) {
    extern __shared__ uint4 memory[];
    auto &shared = *(shared_tiles<D, ROWS> *)memory;
    query_tile t(job);
    uint32_t page = t.first_page < t.end_page ? job.page(t.span, t.first_page) : 0;
    auto fetch = [&](half(&to)[PAGE][D + PAD], const half *from, uint32_t index,
                     uint32_t n_skipped = 0) {
        slot_range slots = {n_skipped, t.end_slot - index * PAGE};
        if (index < t.end_page && Q8) expand_page<D>(to, from, job.row_size, slots);
        if (index < t.end_page && !Q8) fetch_page<D>(to, from, job.row_size, slots);
        fetch_commit();
    };
    prefetch_page<Q8>(job, t, t.first_page + threadIdx.x / WARP);
    read_ahead(job.op, t, shared);
    await_inputs();

    if (job.stores) store_own<Q8>(job, t);
    uint32_t n_skipped = blockIdx.z == 0 ? t.first_slot % PAGE : 0;
    fetch(shared.keys, job.keys(page, t.kv_head), t.first_page, n_skipped);
    fetch(shared.values, job.values(page, t.kv_head), t.first_page, n_skipped);
    load_queries(job, t, shared);

    warp_rows<D, ROWS> rows;
    bool has_rows = rows.SHARES_ROWS || rows.first_row() < t.n_rows;
    uint32_t tokens[2] = {t.token(rows.row(0)), t.token(rows.row(1))};
    for (uint32_t index = t.first_page; index < t.end_page; index++) {
        if (index + 1 < t.end_page) page = job.page(t.span, index + 1);
        if (Q8 && threadIdx.x < WARP) prefetch_page<Q8>(job, t, index + 2);
        fetch_wait<1>();
        __syncthreads();
        if (has_rows) rows.score(shared);
        __syncthreads();
        fetch(shared.keys, job.keys(page, t.kv_head), index + 1);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (!has_rows) continue;
            const row_notes &notes = shared.notes(rows.row(r));
            uint64_t visible = t.visible(job.op.tables, tokens[r], index);
            if (job.op.first_slots) visible &= ~slots_below(notes.first_slot - index * PAGE);
            rows.weigh(r, notes.factor, visible);
        }
        fetch_wait<1>();
        __syncthreads();
        if (has_rows) rows.add_values(shared);
        __syncthreads();
        fetch(shared.values, job.values(page, t.kv_head), index + 1);
    }

    if constexpr (ROWS == WARP_ROWS) {
        if (threadIdx.x >= WARP) rows.hand_over(shared.warp_results[threadIdx.x / WARP - 1]);
        __syncthreads();
        if (threadIdx.x >= WARP) return;
#pragma unroll 1
        for (int i = 0; i < N_WARPS - 1; i++) rows.take_over(shared.warp_results[i]);
    }
    if (job.op.is_gated && job.n_splits == 1) {
        rows.apply_gates(job, t, 0);
        rows.apply_gates(job, t, 1);
    }
    rows.finish(job, t, shared, 0);
    rows.finish(job, t, shared, 1);
}

/* One block a row, and one thread an element of it. */
KERNEL(KERN_MAX_HEAD_SIZE, 4)
void merge(JOB(attention_job) job) {
    constexpr int BATCH = 16; /* loads in flight */
    uint32_t head_size = job.op.kv.head_size, lane = threadIdx.x % WARP;
    uint32_t element = min(threadIdx.x, head_size - 1);
    await_inputs();

    auto scores = [&](uint32_t split) {
        if (split >= job.n_splits) return float2{-FLT_MAX, 0};
        return *(const float2 *)(job.partial(blockIdx.x, split) + head_size);
    };
    float2 lower = scores(lane), upper = scores(WARP + lane);
    float gate = job.op.is_gated ? job.query(blockIdx.x)[head_size + element] : 0;
    float sum = 0, highest = 0;
    for (uint32_t first = 0; first < job.n_splits; first += BATCH) {
        float parts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            parts[i] = first + i < job.n_splits ? job.partial(blockIdx.x, first + i)[element] : 0;
        highest = lanes_max(fmaxf(lower.x, upper.x));
        float weight = fast_exp2((first < WARP ? lower.x : upper.x) - highest);
#pragma unroll
        for (int i = 0; i < BATCH; i++) sum += parts[i] * __shfl_sync(ALL_LANES, weight, first + i);
    }
    float total = fast_exp2(lower.x - highest) * lower.y + fast_exp2(upper.x - highest) * upper.y;
    float result = __fdividef(sum, lanes_sum(total));
    if (job.op.is_gated) result *= sigmoid(gate);
    if (threadIdx.x < head_size) job.op.out[(size_t)blockIdx.x * head_size + element] = result;
}

struct attend_variant {
    uint32_t head_size, n_rows; /* at most */
    void (*f16)(attention_job), (*q8)(attention_job);
    size_t shared_bytes;
};

template <int D, int ROWS>
constexpr attend_variant variant_of() {
    static_assert(sizeof(shared_tiles<D, ROWS>) <= MIN_SHARED_BYTES);
    return {D, ROWS, attend<D, ROWS, false>, attend<D, ROWS, true>, sizeof(shared_tiles<D, ROWS>)};
}

const attend_variant variants[] = {
    variant_of<64, WARP_ROWS>(),  variant_of<64, TILE_ROWS>(),  variant_of<128, WARP_ROWS>(),
    variant_of<128, TILE_ROWS>(), variant_of<256, WARP_ROWS>(), variant_of<256, TILE_ROWS>(),
};

/* The grid is [part of a token's queries][token]. */
KERNEL(N_THREADS, 4)
void scale_queries(JOB(kern_attention) op) {
    uint32_t n_values = op.n_heads * op.kv.head_size, at = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (at < n_values) op.q[(size_t)blockIdx.x * n_values + at] *= op.query_scales[blockIdx.x];
}

const attend_variant *choose_variant(const attention_job &job) {
    uint32_t n_rows = 0;
    for (uint32_t i = 0; i < job.op.n_spans; i++)
        n_rows = max_u64(n_rows, min_u64(job.op.host_spans[i].n_tokens * job.group, TILE_ROWS));
    for (const attend_variant &v : variants)
        if (job.op.kv.head_size <= v.head_size && n_rows <= v.n_rows) return &v;
    return nullptr;
}

/* No tile of the span walks through more. */
uint32_t count_pages(const kern_attention &op, const kern_span &span) {
    uint32_t first_slot = op.first_slots ? span.first_slot : 0;
    for (uint32_t i = 0; op.first_slots && i < span.n_tokens; i++)
        first_slot = min_u64(first_slot, op.host_first_slots[span.first_token + i]);
    return div_up(span.first_slot + span.n_tokens, PAGE) - first_slot / PAGE;
}

/* Fills in the job's splits, and returns the grid. */
dim3 plan_blocks(const kern_cuda *gpu, attention_job *job) {
    const kern_attention &op = job->op;
    uint32_t n_tiles = 0, n_pages = 1;
    for (uint32_t i = 0; i < op.n_spans; i++) {
        const kern_span &span = op.host_spans[i];
        n_tiles += div_up(span.n_tokens * job->group, TILE_ROWS);
        n_pages = max_u64(n_pages, count_pages(op, span));
    }
    uint64_t n_blocks = min_u64(2 * gpu->n_multiprocessors, MAX_SPLIT_BLOCKS);
    uint64_t most = WARP;
    if (most * n_tiles * op.kv.n_kv_heads < gpu->n_multiprocessors)
        most = min_u64(max_u64(n_pages / LONG_SPLIT_PAGES, most), MAX_SPLITS);
    uint64_t wanted = min_u64(n_blocks / (n_tiles * op.kv.n_kv_heads), most);
    if (n_pages <= MAX_UNSPLIT_PAGES) wanted = 1;
    job->split_pages = div_up(n_pages, max_u64(wanted, 1));
    job->n_splits = div_up(n_pages, job->split_pages);
    job->stores = n_tiles == 1 && op.out;
    return {n_tiles, op.kv.n_kv_heads, job->n_splits};
}

} // namespace

int attention_load(kern_cuda *gpu, err *err) {
    for (const attend_variant &v : variants)
        if (load_kernels(gpu, err, v.f16, v.q8) < 0) return -1;
    return load_kernels(gpu, err, store<false>, store<true>, merge, scale_queries);
}

size_t attention_scratch_bytes(const kern_limits *limits) {
    size_t n_rows = min_u64((size_t)limits->n_tokens * limits->n_heads * MAX_SPLITS,
                            MAX_SPLIT_BLOCKS * TILE_ROWS);
    return n_rows * (limits->head_size + 2) * sizeof(float);
}

int kern_cuda_attention(kern_cuda *gpu, const kern_attention *op, err *err) {
    if (op->n_tokens == 0) return 0;
    attention_job job = {};
    job.op = *op;
    job.group = op->n_heads / op->kv.n_kv_heads;
    job.n_split_pairs = op->is_rope_split ? op->n_rope_pairs : 0;
    job.row_size = kern_kv_row_size(&op->kv);
    job.plane_halves = kern_kv_plane_bytes(&op->kv) / sizeof(half);
    job.layer_halves = kern_kv_layer_bytes(&op->kv) / sizeof(half);
    job.page_halves = kern_kv_page_bytes(&op->kv) / sizeof(half);
    dim3 grid = plan_blocks(gpu, &job);

    uint32_t head_size = op->kv.head_size;
    const attend_variant *v = choose_variant(job);
    if (!v) return err_set(err, ENOTSUP, "no GPU kernel for heads of size %u", head_size);
    if (op->q && op->query_scales) {
        dim3 values(op->n_tokens, ceil_div(op->n_heads * head_size, N_THREADS));
        if (launch(gpu, scale_queries, {values, N_THREADS, 0}, *op, err) < 0) return -1;
    }
    bool is_q8 = op->kv.type == QUANT_Q8_0;
    void (*storer)(attention_job) = is_q8 ? store<true> : store<false>;
    if (!job.stores && launch(gpu, storer, {op->n_tokens, STORE_THREADS, 0}, job, err) < 0)
        return -1;
    if (!op->out) return 0;
    if (launch(gpu, is_q8 ? v->q8 : v->f16, {grid, N_THREADS, v->shared_bytes}, job, err) < 0)
        return -1;
    if (job.n_splits == 1) return 0;
    return launch(gpu, merge, {op->n_tokens * op->n_heads, ceil_div(head_size, WARP) * WARP, 0},
                  job, err);
}
