/* The delta net whose decay is by channel (KDA), as the plain recurrence in floats.
 *
 * A block takes a head, and keeps its S in registers: four lanes have one column. It goes through
 * its tokens in groups. Each warp first prepares one token, then all take the tokens in turn with
 * no barrier, since columns do not depend on each other, and then each warp norms one output.
 *
 * A tree has a block for each leaf, which walks down from the state. Where paths share a guess,
 * they all write the same bits. */
#include "kernels/cuda/delta.cuh"

namespace {

constexpr int COLUMN_LANES = 4, LANE_KEYS = DELTA_SIZE / COLUMN_LANES;
constexpr int N_THREADS = DELTA_SIZE * COLUMN_LANES, GROUP = N_THREADS / WARP;

struct alignas(16) prepared_token {
    float parts[DELTA_PARTS][DELTA_SIZE]; /* S^T q takes the place of v */
    float decay[DELTA_SIZE];
    float beta;
};

/* A thread's part of S: of every 16 keys, four neighbours. */
struct column_part {
    float s[LANE_KEYS];

    static DEVICE uint32_t col() { return threadIdx.x / COLUMN_LANES; }
    static DEVICE uint32_t key(int i) {
        return i / 4 * 16 + threadIdx.x % COLUMN_LANES * 4 + i % 4;
    }
    static DEVICE float &element(delta_matrix &m, int i) {
        return m.strips[col() / DELTA_STRIP][key(i)][col() % DELTA_STRIP];
    }
    static DEVICE float4 four_of(const float *head, int i) {
        return *(const float4 *)&head[key(i)];
    }

    DEVICE void load(delta_state *state) {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) s[i] = state ? element(state->s, i) : 0;
    }

    DEVICE void save(delta_state &state) const {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) element(state.s, i) = s[i];
    }

    DEVICE float4 four(int i) const {
        return {s[i], s[i + 1], s[i + 2], s[i + 3]};
    }

    DEVICE void take(prepared_token &token) {
        const float *k = token.parts[DELTA_K];
        float by_k = 0, by_q = 0, &v = token.parts[DELTA_V][col()];
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 4) {
            float4 decay = four_of(token.decay, i);
            s[i] *= decay.x, s[i + 1] *= decay.y, s[i + 2] *= decay.z, s[i + 3] *= decay.w;
            by_k += dot(four(i), four_of(k, i));
        }
        float d = token.beta * (v - lanes_sum<COLUMN_LANES>(by_k));
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 4) {
            float4 sum = four(i) + d * four_of(k, i);
            s[i] = sum.x, s[i + 1] = sum.y, s[i + 2] = sum.z, s[i + 3] = sum.w;
            by_q += dot(sum, four_of(token.parts[DELTA_Q], i));
        }
        by_q = lanes_sum<COLUMN_LANES>(by_q);
        __syncwarp();
        if (threadIdx.x % COLUMN_LANES == 0) v = by_q;
    }
};

constexpr uint32_t NO_OUTPUT = UINT32_MAX;

/* The certain tokens of a span. */
struct kda_span {
    const kern_delta_net *op;
    uint32_t first_token;

    DEVICE delta_inputs inputs(const kern_delta_layer &, delta_head head, uint32_t i) const {
        return delta_token_inputs(op, head, first_token + i);
    }
    DEVICE uint32_t output(uint32_t i) const { return first_token + i; }
};

/* The guesses on the way to a leaf, which are listed from that leaf up. */
struct branch_tokens {
    const kern_delta_net *op;
    const kern_delta_span &span;
    const uint16_t *root;

    DEVICE uint32_t guess(uint32_t i) const { return *(root - i); }
    DEVICE delta_inputs inputs(const kern_delta_layer &layer, delta_head head, uint32_t i) const {
        return kda_cell_inputs(&layer, head, delta_cell_of(op->tables, &span, guess(i)));
    }
    DEVICE uint32_t output(uint32_t i) const {
        return guess(i) < span.n_earlier ? NO_OUTPUT : delta_token_of(&span, guess(i));
    }
};

/* The guesses of a commit. */
struct kda_path {
    const kern_delta_net *op; /* none */
    const uint32_t *cells;

    DEVICE delta_inputs inputs(const kern_delta_layer &layer, delta_head head, uint32_t i) const {
        return kda_cell_inputs(&layer, head, cells[i]);
    }
    DEVICE uint32_t output(uint32_t) const { return NO_OUTPUT; }
};

/* One head's way through some tokens, from a state that is NULL if it is empty. */
template <class Tokens>
struct head_walk {
    const kern_delta_layer &layer;
    Tokens tokens;
    delta_head head;
    delta_state *start;
    column_part mine;

    DEVICE head_walk(const kern_delta_layer &layer, Tokens tokens, uint32_t frame, bool is_empty)
        : layer(layer), tokens(tokens), head(delta_head_of(layer.heads, blockIdx.x)),
          start(is_empty ? nullptr : delta_state_at(&layer, frame, blockIdx.x)) {
        mine.load(start);
    }

    /* A lane's four inputs of token i, which is in the history if i is negative. */
    DEVICE float4 input(int i, uint32_t part) const {
        if (i >= 0) return my_four(part_of(tokens.inputs(layer, head, i), part));
        return start ? my_four(start->history[DELTA_HISTORY + i][part]) : float4{};
    }

    /* By one warp. */
    DEVICE void prepare(int i, prepared_token &to) const {
        uint32_t first = threadIdx.x % WARP * 4;
#pragma unroll 1
        for (uint32_t part = 0; part < DELTA_PARTS; part++) {
            auto taps =
                (const float4 *)layer.taps + delta_first_channel(layer.heads, head, part) + first;
            float4 a = input(i - 3, part), b = input(i - 2, part), c = input(i - 1, part),
                   d = input(i, part);
            float4 x = {
                silu(dot(taps[0], {a.x, b.x, c.x, d.x})), silu(dot(taps[1], {a.y, b.y, c.y, d.y})),
                silu(dot(taps[2], {a.z, b.z, c.z, d.z})), silu(dot(taps[3], {a.w, b.w, c.w, d.w}))};
            float squares =
                (lanes_sum(dot(x, x)) + KERN_KDA_EPS) * (part == DELTA_Q ? DELTA_SIZE : 1);
            my_four(to.parts[part]) = part == DELTA_V ? x : rsqrtf(squares) * x;
        }
        delta_inputs own = tokens.inputs(layer, head, i);
#pragma unroll
        for (uint32_t row = first; row < first + 4; row++)
            to.decay[row] = kda_decay(&layer, head.index, row, own.alpha[row]);
        if (first == 0) to.beta = sigmoid(*own.beta);
    }

    /* The state after `count` tokens, perhaps in place of the first. A warp has a part's history.
     */
    DEVICE void save(uint32_t count, uint32_t frame) const {
        delta_state &state = *delta_state_at(&layer, frame, head.index);
        uint32_t part = threadIdx.x / WARP;
        mine.save(state);
        for (int row = 0; part < DELTA_PARTS && row < DELTA_HISTORY; row++)
            my_four(state.history[row][part]) = input((int)count - DELTA_HISTORY + row, part);
    }

    DEVICE void run(uint32_t n_tokens, checkpoint_list checkpoints) {
        __shared__ prepared_token group[GROUP];
        uint32_t warp = threadIdx.x / WARP;
#pragma unroll 1
        for (uint32_t first = 0; first < n_tokens; first += GROUP) {
            uint32_t count = min(n_tokens - first, GROUP);
            if (warp < count) prepare(first + warp, group[warp]);
            __syncthreads();
#pragma unroll 1
            for (uint32_t i = 0; i < count; i++) {
                mine.take(group[i]);
                while (checkpoints.count() == first + i + 1)
                    save(first + i + 1, checkpoints.take_frame());
            }
            __syncthreads();
            uint32_t token = warp < count ? tokens.output(first + warp) : NO_OUTPUT;
            if (token == NO_OUTPUT) continue;
            my_four(output_of(*tokens.op, head.index, token)) =
                gated_norm(layer, my_four(group[warp].parts[DELTA_V]), my_four(tokens.op->norm),
                           my_four(delta_z_of(tokens.op, head, token)));
        }
    }
};

/* Here and in the next, the grid is [span][head]. */
KERNEL(N_THREADS, 1)
void certain(JOB(kern_delta_net) op) {
    kern_delta_span span = op.spans[blockIdx.y];
    await_inputs();
    if (span.n_certain == 0) return;
    head_walk<kda_span> walk(op.layer, {&op, span.first_token}, span.state, span.is_empty);
    walk.run(span.n_certain, checkpoint_list(op.tables, span));
    walk.save(span.n_certain, span.state);
}

KERNEL(N_THREADS, 1)
void store_guesses(JOB(kern_delta_net) op) {
    kern_delta_span span = op.spans[blockIdx.y];
    delta_head head = delta_head_of(op.layer.heads, blockIdx.x);
    await_inputs();
    for (uint32_t guess = span.n_earlier + threadIdx.x / WARP; guess < delta_n_guesses(&span);
         guess += GROUP) {
        delta_inputs from = delta_token_inputs(&op, head, delta_token_of(&span, guess));
        delta_inputs to = kda_cell_inputs(&op.layer, head, delta_cell_of(op.tables, &span, guess));
#pragma unroll
        for (int part = 0; part < DELTA_PARTS; part++)
            my_four((float *)to.parts[part]) = my_four(from.parts[part]);
        my_four((float *)to.alpha) = my_four(from.alpha);
        if (threadIdx.x % WARP == 0) *(float *)to.beta = *from.beta;
    }
}

/* The grid is [span][new guess][head], and only the leaves' blocks stay. */
KERNEL(N_THREADS, 1)
void branches(JOB(kern_delta_net) op) {
    __shared__ uint16_t path[KERN_DELTA_MAX_GUESSES];
    __shared__ uint32_t length;
    kern_delta_span span = op.spans[blockIdx.z];
    const uint32_t *parents = op.tables + span.parents_at;
    uint32_t leaf = span.n_earlier + blockIdx.y, n_guesses = delta_n_guesses(&span);
    bool has_child = false;
    for (uint32_t guess = leaf + 1 + threadIdx.x; guess < n_guesses; guess += N_THREADS)
        has_child |= parents[guess] == leaf;
    await_inputs();
    if (leaf >= n_guesses || __syncthreads_or(has_child)) return;

    if (threadIdx.x == 0) {
        uint32_t count = 0;
        for (uint32_t guess = leaf; guess != DELTA_NO_PARENT; guess = parents[guess])
            path[count++] = guess;
        length = count;
    }
    __syncthreads();
    head_walk<branch_tokens> walk(op.layer, {&op, span, path + length - 1}, span.state,
                                  span.is_empty && span.n_certain == 0);
    walk.run(length, checkpoint_list());
}

KERNEL(N_THREADS, 1)
void commit(JOB(kern_delta_commit) op) {
    await_inputs();
    head_walk<kda_path> walk(op.layer, {nullptr, op.cells}, op.state, op.is_empty);
    walk.run(op.n_guesses, checkpoint_list());
    walk.save(op.n_guesses, op.state);
}

} // namespace

int delta_channels_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, certain, store_guesses, branches, commit);
}

int kda_net(kern_cuda *gpu, const kern_delta_net &op, err *err) {
    uint32_t n_heads = op.layer.heads.n_values, n_certain = 0, most_guesses = 0;
    for (const kern_delta_span *span = op.host_spans; span < op.host_spans + op.n_spans; span++) {
        n_certain += span->n_certain;
        most_guesses = max_u64(most_guesses, span->n_tokens - span->n_certain);
    }
    launch_shape by_span = {dim3(n_heads, op.n_spans), N_THREADS, 0};
    if (n_certain && launch(gpu, certain, by_span, op, err) < 0) return -1;
    if (most_guesses == 0) return 0;
    if (launch(gpu, store_guesses, by_span, op, err) < 0) return -1;
    return launch(gpu, branches, {dim3(n_heads, most_guesses, op.n_spans), N_THREADS, 0}, op, err);
}

int kda_commit(kern_cuda *gpu, const kern_delta_commit &op, err *err) {
    return launch(gpu, commit, {op.layer.heads.n_values, N_THREADS, 0}, op, err);
}
