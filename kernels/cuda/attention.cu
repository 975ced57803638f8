/* Flash attention on the paged KV cache. Tensor cores limit it for a prompt, and memory bandwidth
 * or latency for a single token.
 *
 * A query row is one token's one head. A block takes a KV head and a tile of up to 64 rows that
 * use it, 16 to a warp, and walks through the pages that they see. With at most 16 rows, its warps
 * share each page's slots instead. If there are too few blocks, they share the pages too, and
 * `merge` joins their results. A Q8_0 cache turns into halves on its way to shared memory.
 *
 * With a sliding window, a tile's walk starts at the first page that any of its rows sees. Sparse
 * attention, wide heads and short contexts have kernels of their own in place of `attend`. */
#include "kernels/cuda/attention.cuh"

#include "kernels/cuda/attention_relative.cuh"
namespace {

constexpr int LONG_SPLIT_PAGES = 4;  /* shorter splits gain less from a second one than it costs */
constexpr int MAX_UNSPLIT_PAGES = 3; /* which take less time than one page and `merge` */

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
        *(uint32_t *)(plane + at) = saturated_pair(x);
    }
}

/* Puts one pair of the key and of the value of a span's token i into the cache. All lanes of a warp
 * are in the same head, so a row counts as having `warp_pairs`. */
template <bool Q8, bool IS_WIDE = false>
DEVICE void store_pair(const attention_job &job, const kern_span &span, uint32_t i,
                       uint32_t kv_head, uint32_t pair) {
    const kern_attention &op = job.op;
    uint32_t token = span.first_token + i, slot = span.first_slot + i;
    uint32_t page = job.page(span, slot / PAGE), at = slot % PAGE * job.row_size + 2 * pair;
    if (IS_WIDE && op.kv.latent_size) {
        const float *turned = op.k + (size_t)token * (op.kv.head_size - op.kv.latent_size);
        float2 key = latent_pair(op.kv, turned, op.v + (size_t)token * op.kv.latent_size, pair);
        if (2 * pair < job.row_size)
            write_pair<Q8>(job.keys(page, 0), job.row_size, at, rotate(op, token, pair, key));
        return;
    }
    constexpr int MOST = IS_WIDE ? KERN_MAX_HEAD_SIZE : KERN_MAX_PLAIN_SIZE;
    kv_pair made = make_pair<MOST>(job, token, kv_head, pair);
    if (2 * pair >= job.row_size) return;
    write_pair<Q8>(job.keys(page, kv_head), job.row_size, at, made.key);
    write_pair<Q8>(job.values(page, kv_head), job.row_size, at, made.value);
}

/* One block a token. */
constexpr int STORE_THREADS = 512;

template <bool Q8, bool IS_WIDE>
KERNEL(STORE_THREADS, 3 - IS_WIDE)
void store(JOB(attention_job) job) {
    const kern_span *found = job.op.spans;
    while (blockIdx.x >= found->first_token + found->n_tokens) found++;
    kern_span span = *found;
    await_inputs();
    uint32_t n_pairs = job.warp_pairs();
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < job.op.kv.n_kv_heads * n_pairs; i += STORE_THREADS)
        store_pair<Q8, IS_WIDE>(job, span, blockIdx.x - span.first_token, i / n_pairs, i % n_pairs);
}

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
    for (int i = 0; i < COUNT; i++) expand_chunk(&to[first + i * STRIDE][col], q[i], scales[i]);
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
template <int D, int ROWS, bool Q8, bool IS_RELATIVE>
KERNEL(N_THREADS, D > 128       ? 1
                  : IS_RELATIVE ? 2
                                : 3)
void attend(JOB(attention_job) job) {
    extern __shared__ uint4 memory[];
    auto &shared = *(shared_tiles<D, ROWS> *)memory;
    query_tile t(job, TILE_ROWS);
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
    relative_row relative[2];
    if constexpr (IS_RELATIVE) { /* its sinks are the tokens' own, so they were not there earlier */
        if (threadIdx.x < ROWS)
            shared.notes(threadIdx.x).sink =
                job.op.sinks[t.head(job.op, threadIdx.x)] * (float)M_LOG2E;
        for (int r = 0; r < 2; r++) relative[r].begin(job.op, t, rows.row(r));
    }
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
            if constexpr (IS_RELATIVE)
                relative[r].score(job.op.relative, rows, r, notes.factor, visible);
            if (job.op.first_slots) visible &= ~slots_below(notes.first_slot - index * PAGE);
            rows.weigh(r, IS_RELATIVE ? 1 : notes.factor, visible);
        }
        fetch_wait<1>();
        __syncthreads();
        if (has_rows) rows.add_values(shared);
        __syncthreads();
        fetch(shared.values, job.values(page, t.kv_head), index + 1);
    }
    rows.conclude(job, t, shared);
}

constexpr int MERGE_THREADS = 256;

/* The grid is [part of a row][row], and a thread takes one element. */
KERNEL(MERGE_THREADS, 4)
void merge(JOB(attention_job) job) {
    constexpr int BATCH = 16; /* loads in flight */
    uint32_t head_size = job.value_size, lane = threadIdx.x % WARP;
    uint32_t mine = blockIdx.y * MERGE_THREADS + threadIdx.x, element = min(mine, head_size - 1);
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
    if (mine < head_size) job.op.out[(size_t)blockIdx.x * head_size + element] = result;
}

struct attend_variant {
    uint32_t head_size, n_rows; /* at most */
    bool is_relative;
    void (*f16)(attention_job), (*q8)(attention_job);
    size_t shared_bytes;
};

template <int D, int ROWS, bool IS_RELATIVE = false>
constexpr attend_variant variant_of() {
    static_assert(sizeof(shared_tiles<D, ROWS>) <= MIN_SHARED_BYTES);
    return {D,
            ROWS,
            IS_RELATIVE,
            attend<D, ROWS, false, IS_RELATIVE>,
            attend<D, ROWS, true, IS_RELATIVE>,
            sizeof(shared_tiles<D, ROWS>)};
}

const attend_variant variants[] = {
    variant_of<64, WARP_ROWS>(),
    variant_of<64, TILE_ROWS>(),
    variant_of<128, WARP_ROWS>(),
    variant_of<128, TILE_ROWS>(),
    variant_of<256, WARP_ROWS>(),
    variant_of<256, TILE_ROWS>(),
    variant_of<KERN_MAX_RELATIVE_SIZE, WARP_ROWS, true>(),
    variant_of<KERN_MAX_RELATIVE_SIZE, TILE_ROWS, true>(),
};

/* The grid is [part of a token's queries][token]. */
KERNEL(N_THREADS, 4)
void scale_queries(JOB(kern_attention) op) {
    uint32_t n_values = op.n_heads * op.kv.head_size, at = blockIdx.y * N_THREADS + threadIdx.x;
    await_inputs();
    if (at < n_values) op.q[(size_t)blockIdx.x * n_values + at] *= op.query_scales[blockIdx.x];
}

/* For a relative bias, with the same grid. */
KERNEL(N_THREADS, 4)
void gate_outputs(JOB(kern_attention) op) {
    uint32_t n_values = op.n_heads * op.kv.head_size, at = blockIdx.y * N_THREADS + threadIdx.x;
    size_t index = (size_t)blockIdx.x * n_values + at;
    await_inputs();
    if (at < n_values) op.out[index] *= sigmoid(op.relative.gates[index]);
}

bool is_wide(const kern_kv &kv) {
    return kv.latent_size || kv.head_size > KERN_MAX_PLAIN_SIZE;
}

const attend_variant &choose_variant(const attention_job &job) {
    uint32_t n_rows = 0;
    for (uint32_t i = 0; i < job.op.n_spans; i++)
        n_rows = max_u64(n_rows, min_u64(job.op.host_spans[i].n_tokens * job.group, TILE_ROWS));
    const attend_variant *v = variants;
    while (job.op.kv.head_size > v->head_size || n_rows > v->n_rows ||
           v->is_relative != (job.op.relative.table != nullptr))
        v++;
    return *v;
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
        n_tiles += div_up(span.n_tokens * job->group, is_wide(op.kv) ? WIDE_TILE_ROWS : TILE_ROWS);
        n_pages = max_u64(n_pages, count_pages(op, span));
    }
    uint64_t n_blocks = min_u64(2 * gpu->n_multiprocessors, MAX_SPLIT_BLOCKS);
    uint64_t most = WARP;
    if (most * n_tiles * op.kv.n_kv_heads < gpu->n_multiprocessors)
        most = min_u64(max_u64(n_pages / LONG_SPLIT_PAGES, most), MAX_SPLITS);
    uint64_t wanted = min_u64(n_blocks / (n_tiles * op.kv.n_kv_heads), most);
    if (n_pages <= MAX_UNSPLIT_PAGES && !is_wide(op.kv)) wanted = 1;
    job->split_pages = div_up(n_pages, max_u64(wanted, 1));
    job->n_splits = div_up(n_pages, job->split_pages);
    job->stores = n_tiles == 1 && op.out && !op.cells && !is_wide(op.kv);
    return {n_tiles, op.kv.n_kv_heads, job->n_splits};
}

int launch_store(kern_cuda *gpu, const attention_job &job, err *err) {
    bool is_q8 = job.op.kv.type == QUANT_Q8_0;
    void (*kernel)(attention_job) = is_q8 ? store<true, false> : store<false, false>;
    if (is_wide(job.op.kv)) kernel = is_q8 ? store<true, true> : store<false, true>;
    return launch(gpu, kernel, {job.op.n_tokens, STORE_THREADS, 0}, job, err);
}

int launch_attend(kern_cuda *gpu, attention_job *job, dim3 grid, err *err) {
    if (job->op.cells && job->op.kv.latent_size) return attention_sparse_latent(gpu, job, err);
    if (is_wide(job->op.kv)) return attention_wide(gpu, *job, grid, err);
    if (job->op.cells) return attention_sparse(gpu, job, err);
    const attend_variant &v = choose_variant(*job);
    return launch_in_parts(gpu, job->op.kv.type == QUANT_Q8_0 ? v.q8 : v.f16,
                           {grid, N_THREADS, v.shared_bytes}, *job, err);
}

int launch_merge(kern_cuda *gpu, const attention_job &job, err *err) {
    dim3 rows(job.op.n_tokens * job.op.n_heads, ceil_div(job.value_size, MERGE_THREADS));
    unsigned n_threads = min_u64(round_up(job.value_size, WARP), MERGE_THREADS);
    return launch(gpu, merge, {rows, n_threads, 0}, job, err);
}

} // namespace

int attention_load(kern_cuda *gpu, err *err) {
    for (const attend_variant &v : variants)
        if (load_kernels(gpu, err, v.f16, v.q8) < 0) return -1;
    return load_kernels(gpu, err, store<false, false>, store<true, false>, store<false, true>,
                        store<true, true>, merge, scale_queries, gate_outputs);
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
    job.value_size = kern_kv_value_size(&op->kv);
    job.row_size = kern_kv_row_size(&op->kv);
    job.plane_halves = kern_kv_plane_bytes(&op->kv) / sizeof(half);
    job.layer_halves = kern_kv_layer_bytes(&op->kv) / sizeof(half);
    job.page_halves = kern_kv_page_bytes(&op->kv) / sizeof(half);
    if (op->relative.table) job.op.sinks = op->relative.sinks;
    dim3 grid = plan_blocks(gpu, &job);

    dim3 values(op->n_tokens, ceil_div(op->n_heads * op->kv.head_size, N_THREADS));
    if (op->q && op->query_scales &&
        launch(gpu, scale_queries, {values, N_THREADS, 0}, *op, err) < 0)
        return -1;
    bool is_short = attention_is_short(gpu, *op, count_pages(*op, *op->host_spans));
    if (!is_short && !job.stores && launch_store(gpu, job, err) < 0) return -1;
    if (op->out &&
        (is_short ? attention_short(gpu, job, err) : launch_attend(gpu, &job, grid, err)) < 0)
        return -1;
    gpu->written_states = op->kv.data;
    if (is_short || !op->out) return 0;
    if (job.n_splits > 1 && launch_merge(gpu, job, err) < 0) return -1;
    return op->relative.table ? launch(gpu, gate_outputs, {values, N_THREADS, 0}, *op, err) : 0;
}
