/* A delta net for prompts and for trees, in chunks of 32 tokens; delta_tiles.cuh has the
 * arithmetic. A block walks through its chunks in turn, with S in its registers, so latency limits
 * it.
 *
 * In a chain each chunk advances S, and a checkpoint simply ends a chunk early. In a tree S stays
 * as it is, and a chunk takes what its ancestors in earlier chunks wrote from their d, which waits
 * in scratch memory. */
#include "kernels/cuda/delta_tiles.cuh"

namespace {

constexpr int WARP_TOKENS = CHUNK_TOKENS / N_WARPS; /* whose inputs and outputs a warp handles */
constexpr int MAX_GUESSES = KERN_DELTA_MAX_GUESSES;

/* exp of this is lost beside 1 in a float. Sums of lower ones would cost their differences digits.
 */
constexpr float MIN_LOG_DECAY = -20;

__device__ delta_state empty_state;

struct chain_memory {
    chunk_tiles tiles;
    const float *sources[DELTA_PARTS][CHUNK_TOKENS][KERN_DELTA_TAPS]; /* of the convolution */
};

struct tree_memory : chain_memory {
    head_tile older_keys; /* of 32 ancestors in earlier chunks */
    ancestor older[CHUNK_TOKENS];

    ancestor guesses[MAX_GUESSES]; /* up to this chunk's */
    int16_t parents[MAX_GUESSES];  /* -1 for the state */
    uint16_t listed[MAX_GUESSES];  /* this chunk's ancestors in earlier ones */
    uint32_t n_listed;
};
static_assert(sizeof(tree_memory) <= MIN_SHARED_BYTES);

/* A block's head of its span. A position is that of a token in the chain or the tree, and those
 * from -1 down are the state's history. */
struct head_work {
    const kern_delta_net &op;
    kern_delta_span span;
    delta_head head;
    delta_state *state; /* before the first position */

    DEVICE head_work(const kern_delta_net &op, uint32_t span_index)
        : op(op), span(op.spans[span_index]), head(delta_head_of(op.layer.heads, blockIdx.x)),
          state(frame(span.state)) {}

    DEVICE delta_state *frame(uint32_t index) const {
        return delta_state_at(&op.layer, index, head.index);
    }

    DEVICE delta_inputs history(int position) const {
        auto &parts = state->history[DELTA_HISTORY + position];
        return {{parts[DELTA_Q], parts[DELTA_K], parts[DELTA_V]}, nullptr, nullptr};
    }

    DEVICE delta_inputs certain(int position) const {
        if (position < 0) return history(position);
        return delta_token_inputs(&op, head, span.first_token + position);
    }

    DEVICE delta_inputs cell(uint32_t guess) const {
        return delta_cell_inputs(&op.layer, head, delta_cell_of(op.tables, &span, guess));
    }

    DEVICE delta_inputs guess(int position) const {
        if (position < 0) return history(position);
        if (position < (int)span.n_earlier) return cell(position);
        return delta_token_inputs(&op, head, delta_token_of(&span, position));
    }
};

DEVICE uint32_t warp_token(uint32_t i) {
    return threadIdx.x / WARP * WARP_TOKENS + i;
}

/* By each warp for its tokens. find(token, n) gives the inputs n steps before one of the chunk. */
template <class Find>
DEVICE void list_sources(chain_memory &shared, Find find) {
    uint32_t token = warp_token(lane_g()), tap = lane_t();
    __syncwarp();
    if (lane_g() < WARP_TOKENS) {
        delta_inputs inputs = find(token, DELTA_HISTORY - tap);
#pragma unroll
        for (int part = 0; part < DELTA_PARTS; part++)
            shared.sources[part][token][tap] = inputs.parts[part];
    }
    __syncwarp();
}

/* The convolution of one part, in two steps so that the loads of several can be in flight. */
struct convolution {
    float4 taps[4], inputs[WARP_TOKENS][KERN_DELTA_TAPS];

    DEVICE convolution(const head_work &w, const chain_memory &shared, int part) {
        const kern_delta_layer &layer = w.op.layer;
        uint32_t channel = delta_first_channel(layer.heads, w.head, part) + threadIdx.x % WARP * 4;
#pragma unroll
        for (int i = 0; i < 4; i++) taps[i] = ((const float4 *)layer.taps)[channel + i];
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++)
#pragma unroll
            for (int tap = 0; tap < KERN_DELTA_TAPS; tap++)
                inputs[i][tap] = my_four(shared.sources[part][warp_token(i)][tap]);
    }

    DEVICE void store(const head_work &w, int part, head_tile &tile) const {
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++) {
            const float4 *in = inputs[i];
            float4 x = {silu(dot(taps[0], {in[0].x, in[1].x, in[2].x, in[3].x})),
                        silu(dot(taps[1], {in[0].y, in[1].y, in[2].y, in[3].y})),
                        silu(dot(taps[2], {in[0].z, in[1].z, in[2].z, in[3].z})),
                        silu(dot(taps[3], {in[0].w, in[1].w, in[2].w, in[3].w}))};
            if (part != DELTA_V) {
                x = length_factor(w.op.layer, part, lanes_sum(dot(x, x))) * x;
                x = {to_tf32(x.x), to_tf32(x.y), to_tf32(x.z), to_tf32(x.w)};
            }
            tile.my_four(warp_token(i)) = x;
        }
    }
};

DEVICE void convolve_parts(const head_work &w, chain_memory &shared) {
    convolution q(w, shared, DELTA_Q), k(w, shared, DELTA_K);
    q.store(w, DELTA_Q, shared.tiles.parts[DELTA_Q]);
    convolution v(w, shared, DELTA_V);
    k.store(w, DELTA_K, shared.tiles.parts[DELTA_K]);
    v.store(w, DELTA_V, shared.tiles.parts[DELTA_V]);
}

/* A lane's token of the chunk: its b and g, or zeros past the end. */
struct gates {
    float beta = 0, alpha = 0;
    bool exists;

    DEVICE gates(const delta_inputs &inputs, bool exists) : exists(exists) {
        if (exists) beta = *inputs.beta, alpha = *inputs.alpha;
    }

    DEVICE float b() const { return exists ? sigmoid(beta) : 0; }

    DEVICE float g(decay_rule rule) const {
        float value = exists ? rule(alpha) : 0;
        return value < MIN_LOG_DECAY ? MIN_LOG_DECAY : value; /* a NaN stays one */
    }
};

/* A warp's outputs, for those of the chunk's tokens that are from `begin` to `end`. Token i of the
 * chunk is first_token + i of the batch. */
struct outputs {
    uint32_t first_token, begin, end;
    float4 z[WARP_TOKENS], gain;

    DEVICE outputs(const head_work &w, uint32_t first_token, uint32_t begin, uint32_t end)
        : first_token(first_token), begin(begin), end(end), z(), gain(my_four(w.op.norm)) {
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++)
            if (has(i)) z[i] = my_four(delta_z_of(&w.op, w.head, first_token + warp_token(i)));
    }

    DEVICE bool has(int i) const {
        return warp_token(i) >= begin && warp_token(i) < end;
    }

    DEVICE void store(const head_work &w, head_tile &o) const {
        float4 results[WARP_TOKENS];
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++)
            results[i] = gated_norm(w.op.layer, o.my_four(warp_token(i)), gain, z[i]);
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++)
            if (has(i))
                my_four(output_of(w.op, w.head.index, first_token + warp_token(i))) = results[i];
    }
};

/* By the whole block, into L2: the inputs of the chunk that starts there. */
DEVICE void prefetch_chunk(const head_work &w, uint32_t first) {
    constexpr int LINE_FLOATS = CACHE_LINE_BYTES / sizeof(float);
    uint32_t position = first + threadIdx.x / 8, at = threadIdx.x % 4 * LINE_FLOATS;
    if (position >= w.span.n_certain) return;
    delta_inputs inputs = w.certain(position);
    const float *z = delta_z_of(&w.op, w.head, w.span.first_token + position);
    bool is_second = threadIdx.x / 4 % 2;
    prefetch_line((is_second ? inputs.parts[DELTA_Q] : inputs.parts[DELTA_K]) + at);
    prefetch_line((is_second ? inputs.parts[DELTA_V] : z) + at);
}

/* The state after `count` tokens. */
DEVICE void save_state(const head_work &w, warp_state &s, uint32_t count, delta_state &to) {
    s.store(to.s);
    for (uint32_t row = threadIdx.x / WARP; row < DELTA_HISTORY * DELTA_PARTS; row += N_WARPS) {
        uint32_t i = row / DELTA_PARTS, part = row % DELTA_PARTS;
        my_four(to.history[i][part]) = my_four(part_of(w.certain(count - DELTA_HISTORY + i), part));
    }
}
static_assert(MAX_STEPS >= DELTA_HISTORY, "a chain's last history is made of its own tokens");

DEVICE float running_sum(float value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        float before = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP >= step) value += before;
    }
    return value;
}

KERNEL(N_THREADS, 1)
void chains(JOB(kern_delta_net) op) {
    extern __shared__ uint4 memory[];
    auto &shared = *(chain_memory *)memory;
    chunk_tiles &tiles = shared.tiles;
    head_work w(op, blockIdx.y);
    if (w.span.n_certain <= MAX_STEPS) return await_inputs();
    if (w.span.is_empty) w.state = &empty_state;
    checkpoint_list checkpoints(op.tables, w.span);
    decay_rule rule(op.layer, w.head.index);
    uint32_t me = threadIdx.x;
    await_inputs();

    warp_state s;
    s.load(w.state->s);
    for (uint32_t first = 0, end; first < w.span.n_certain; first = end) {
        /* A checkpoint does not shift the later chunks, so no bit depends on where a pass ends. */
        end = min((first / CHUNK_TOKENS + 1) * CHUNK_TOKENS, w.span.n_certain);
        end = min(end, checkpoints.count());
        list_sources(shared, [&](uint32_t token, uint32_t n_back) {
            return w.certain(min(first + token, end - 1) - n_back);
        });
        gates mine(w.certain(first + me), first + me < end);
        convolve_parts(w, shared);
        if (me < CHUNK_TOKENS) {
            tiles.tokens[me] = {running_sum(mine.g(rule)), ALL_LANES << me};
            tiles.betas[me] = mine.b();
        }
        __syncthreads();

        prefetch_chunk(w, end);
        outputs out(w, w.span.first_token + first, 0, end - first);
        find_weights<true>(tiles, tiles.parts[DELTA_K], tiles.tokens);
        warp_results r = s.read(tiles);
        __syncthreads();

        r.solve(tiles);
        s.advance(tiles, r);
        __syncthreads();

        out.store(w, tiles.parts[DELTA_V]);
        while (checkpoints.count() == end)
            save_state(w, s, end, *w.frame(checkpoints.take_frame()));
    }
    save_state(w, s, w.span.n_certain, *w.frame(w.span.state));
}

/* The guesses whose d is kept for later chunks. */
__host__ __device__ uint32_t count_kept(const kern_delta_span &span) {
    if (span.n_certain == span.n_tokens) return 0;
    return (delta_n_guesses(&span) - 1) / CHUNK_TOKENS * CHUNK_TOKENS;
}

/* The inputs n_back steps towards the root. */
DEVICE delta_inputs trace(const head_work &w, const tree_memory &shared, int position,
                          uint32_t n_back) {
    for (; n_back; n_back--) position = position < 0 ? position - 1 : shared.parents[position];
    return w.guess(position);
}

/* By one warp, a lane for each guess of the chunk: finds its G, and tells its ancestors of it. */
DEVICE void join_tree(tree_memory &shared, int first, const gates &mine, decay_rule rule) {
    int lane = threadIdx.x, guess = first + lane;
    for (int other = lane; other < first; other += WARP) shared.guesses[other].followers = 0;
    shared.guesses[guess] = {mine.g(rule), 0};
    __syncwarp();

    float log_decay = 0;
    bool is_whole = false; /* an earlier chunk's ancestor brings the rest of the sum */
    for (int at = mine.exists ? guess : -1; at >= 0; at = shared.parents[at]) {
        if (!is_whole) log_decay += shared.guesses[at].log_decay;
        is_whole = at < first;
        atomicOr(&shared.guesses[at].followers, 1u << lane);
    }
    __syncwarp();
    shared.guesses[guess].log_decay = log_decay;
    shared.tiles.tokens[lane] = shared.guesses[guess];
    shared.tiles.betas[lane] = mine.b();

    uint32_t n_listed = 0;
    for (int other = lane; other < first; other += WARP) {
        bool is_ancestor = shared.guesses[other].followers;
        uint32_t found = __ballot_sync(ALL_LANES, is_ancestor);
        if (is_ancestor) shared.listed[n_listed + __popc(found & ~(ALL_LANES << lane))] = other;
        n_listed += __popc(found);
    }
    if (lane == 0) shared.n_listed = n_listed;
}

/* A lane's columns of the kept d. Scratch memory is [guess][head][column], span after span. */
struct kept_rows {
    float2 *first;
    uint32_t stride;

    DEVICE kept_rows(const kern_delta_net &op, uint32_t head) {
        uint32_t n_before = 0;
        for (uint32_t i = threadIdx.x % WARP; i < blockIdx.y; i += WARP)
            n_before += count_kept(op.spans[i]);
        stride = op.layer.heads.n_values * DELTA_SIZE / 2;
        first = (float2 *)op.scratch + lanes_sum(n_before) * stride +
                (head * DELTA_SIZE + lane_col()) / 2;
    }

    DEVICE float2 &operator[](uint32_t guess) const { return first[guess * stride]; }
};

/* By the whole block: adds what the listed ancestors from `first` on give, up to 32 of them. Their
 * keys are convolved again, which is cheaper than memory to keep them in. */
DEVICE void add_older(const head_work &w, tree_memory &shared, kept_rows kept, uint32_t first,
                      warp_results &r) {
    auto guess = [&](uint32_t i) { return shared.listed[min(first + i, shared.n_listed - 1)]; };
    list_sources(shared,
                 [&](uint32_t i, uint32_t n_back) { return trace(w, shared, guess(i), n_back); });
    convolution keys(w, shared, DELTA_K);
    float d[N_OCTETS][4];
#pragma unroll
    for (int i = 0; i < 2 * N_OCTETS; i++) {
        float2 pair = kept[guess(r.token(i / 2, i % 2))];
        d[i / 2][i % 2] = pair.x, d[i / 2][2 + i % 2] = pair.y;
    }
    keys.store(w, DELTA_K, shared.older_keys);
    if (uint32_t i = threadIdx.x; i < CHUNK_TOKENS)
        shared.older[i] = first + i < shared.n_listed ? shared.guesses[guess(i)] : ancestor{};
    __syncthreads();
    find_weights<false>(shared.tiles, shared.older_keys, shared.older);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N_OCTETS; n++) r.add_ancestors(shared.tiles, n, as_operand(d[n]), 0);
}

/* Copies the new guesses' inputs to their pages. */
DEVICE void store_guesses(const head_work &w) {
    for (uint32_t guess = w.span.n_earlier + threadIdx.x / WARP; guess < delta_n_guesses(&w.span);
         guess += N_WARPS) {
        delta_inputs from = w.guess(guess), to = w.cell(guess);
        float4 parts[] = {my_four(from.parts[DELTA_Q]), my_four(from.parts[DELTA_K]),
                          my_four(from.parts[DELTA_V])};
        float beta = *from.beta, alpha = *from.alpha;
#pragma unroll
        for (int part = 0; part < DELTA_PARTS; part++)
            if (w.head.leads || part == DELTA_V) my_four((float *)to.parts[part]) = parts[part];
        if (threadIdx.x % WARP == 0) *(float *)to.beta = beta, *(float *)to.alpha = alpha;
    }
}

/* The grid has a second layer of blocks, which only fill the pages. */
KERNEL(N_THREADS, 1)
void trees(JOB(kern_delta_net) op) {
    extern __shared__ uint4 memory[];
    auto &shared = *(tree_memory *)memory;
    chunk_tiles &tiles = shared.tiles;
    head_work w(op, blockIdx.y);
    if (w.span.n_certain == w.span.n_tokens) return await_inputs();
    if (blockIdx.z) return await_inputs(), store_guesses(w);

    uint32_t n_guesses = delta_n_guesses(&w.span), me = threadIdx.x;
    if (w.span.is_empty && w.span.n_certain == 0) w.state = &empty_state;
    if (me < WARP) prefetch(w.state, sizeof *w.state);
    for (uint32_t i = me; i < n_guesses; i += N_THREADS)
        shared.parents[i] = op.tables[w.span.parents_at + i];
    decay_rule rule(op.layer, w.head.index);
    kept_rows kept(op, w.head.index);
    __syncthreads();
    await_inputs();

    warp_state s;
    s.load(w.state->s);
    for (uint32_t first = 0; first < n_guesses; first += CHUNK_TOKENS) {
        uint32_t count = min(n_guesses - first, CHUNK_TOKENS);
        list_sources(shared, [&](uint32_t token, uint32_t n_back) {
            return trace(w, shared, first + min(token, count - 1), n_back);
        });
        gates mine(w.guess(first + min(me, count - 1)), me < count);
        convolve_parts(w, shared);
        if (me < CHUNK_TOKENS) join_tree(shared, first, mine, rule);
        __syncthreads();

        warp_results r = s.read(tiles);
        for (uint32_t at = 0; at < shared.n_listed; at += CHUNK_TOKENS)
            add_older(w, shared, kept, at, r);
        if (shared.n_listed) __syncthreads();
        outputs out(w, delta_token_of(&w.span, first), max(w.span.n_earlier, first) - first, count);
        find_weights<true>(tiles, tiles.parts[DELTA_K], tiles.tokens);
        __syncthreads();

        r.solve(tiles);
#pragma unroll
        for (int i = 0; i < 2 * N_OCTETS; i++)
            if (first + count < n_guesses)
                kept[first + r.token(i / 2, i % 2)] = {r.d[i / 2][i % 2], r.d[i / 2][2 + i % 2]};
        __syncthreads();
        out.store(w, tiles.parts[DELTA_V]);
    }
}

} // namespace

int delta_chunks_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, chains, trees);
}

size_t delta_scratch_bytes(const kern_limits *limits) {
    return sizeof(float) * MAX_GUESSES * limits->n_delta_values * DELTA_SIZE;
}

int delta_chains(kern_cuda *gpu, const kern_delta_net &op, err *err) {
    bool has_any = false;
    for (uint32_t i = 0; i < op.n_spans; i++) has_any |= op.host_spans[i].n_certain > MAX_STEPS;
    if (!has_any) return 0;
    dim3 grid(op.layer.heads.n_values, op.n_spans);
    int status = launch(gpu, chains, {grid, N_THREADS, sizeof(chain_memory)}, op, err);
    gpu->written_states = op.layer.states.data;
    return status;
}

/* A launch takes as many spans as scratch memory has room for. */
int delta_trees(kern_cuda *gpu, const kern_delta_net &op, err *err) {
    for (uint32_t first = 0, end; first < op.n_spans; first = end) {
        bool has_any = false;
        uint32_t n_kept = 0;
        for (end = first; end < op.n_spans; end++) {
            const kern_delta_span &span = op.host_spans[end];
            if ((n_kept += count_kept(span)) > MAX_GUESSES && end > first) break;
            has_any |= span.n_certain < span.n_tokens;
        }
        kern_delta_net part = op;
        part.spans += first;
        dim3 grid(op.layer.heads.n_values, end - first, 2);
        if (has_any && launch(gpu, trees, {grid, N_THREADS, sizeof(tree_memory)}, part, err) < 0)
            return -1;
    }
    return 0;
}
