/* A delta net's plain recurrence in floats, for decoding and for commits. Latency limits it, and
 * memory bandwidth if there are many sequences.
 *
 * A head's S arrives in shared memory while the kernel before still runs. A token then takes two
 * passes over it: one for S^T k and S^T q, and one that adds k d^T. The output needs no third, as
 * the new S^T q is exp(g) S^T q + (k . q) d. */
#include "kernels/cuda/delta.cuh"

namespace {

constexpr int N_BANDS = 4, BAND_KEYS = DELTA_SIZE / N_BANDS; /* a warp has a band of a strip */
constexpr int N_WARPS = N_BANDS * DELTA_STRIPS, N_THREADS = N_WARPS * WARP;
constexpr int ROW_LANES = DELTA_STRIP / 4, LANE_KEYS = BAND_KEYS / (WARP / ROW_LANES);

/* Besides, the first threads convolve a channel each, and two later warps have a task. */
constexpr int N_CHANNELS = DELTA_PARTS * DELTA_SIZE;
constexpr int SCALAR_WARP = N_CHANNELS / WARP, OUTPUT_WARP = SCALAR_WARP + 1;

struct shared_memory {
    delta_matrix s;
    /* After SiLU, but with any length. Tokens take turns, which saves a barrier. */
    float x[2][DELTA_PARTS][DELTA_SIZE];
    float by_k[N_BANDS][DELTA_SIZE], by_q[N_BANDS][DELTA_SIZE];
    float q_factor, k_factor, overlap, decay, beta;
};
static_assert(sizeof(shared_memory) <= MIN_SHARED_BYTES);

/* A thread's part of S: four columns of LANE_KEYS rows. No other thread touches it. */
struct matrix_part {
    uint32_t strip, band, first_key, first_col;

    DEVICE matrix_part() {
        uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        strip = warp % DELTA_STRIPS, band = warp / DELTA_STRIPS;
        first_key = band * BAND_KEYS + lane / ROW_LANES * LANE_KEYS;
        first_col = strip * DELTA_STRIP + lane % ROW_LANES * 4;
    }

    DEVICE float4 &row(delta_matrix &s, int i) const {
        return *(float4 *)&s.strips[strip][first_key + i][first_col % DELTA_STRIP];
    }
};

/* A channel's convolution. */
struct conv_channel {
    float4 taps, window; /* the oldest first */

    static DEVICE uint32_t part() { return threadIdx.x / DELTA_SIZE; }

    static DEVICE float &history(delta_state &state, int i) {
        return state.history[i][part()][threadIdx.x % DELTA_SIZE];
    }

    DEVICE void open(const kern_delta_layer &layer, delta_head head, delta_state *state) {
        uint32_t first = delta_first_channel(layer.heads, head, part());
        taps = ((const float4 *)layer.taps)[first + threadIdx.x % DELTA_SIZE];
        if (state) window = {0, history(*state, 0), history(*state, 1), history(*state, 2)};
    }

    DEVICE float take(float input) {
        window = {window.y, window.z, window.w, input};
        return silu(dot(taps, window));
    }

    DEVICE void save(delta_state &state) const {
        history(state, 0) = window.y, history(state, 1) = window.z, history(state, 2) = window.w;
    }
};

/* The one input that this thread loads, if any. The scalar warp's lanes have beta and alpha in
 * turn.
 */
DEVICE const float *my_input(const delta_inputs &inputs) {
    if (threadIdx.x >= N_CHANNELS) return threadIdx.x % 2 ? inputs.alpha : inputs.beta;
    return part_of(inputs, conv_channel::part()) + threadIdx.x % DELTA_SIZE;
}

/* Over the lanes that have the same columns. */
DEVICE float4 band_sum(float4 sum) {
#pragma unroll
    for (int step = ROW_LANES; step < WARP; step *= 2) {
        auto other = [&](float mine) { return __shfl_xor_sync(ALL_LANES, mine, step); };
        sum = sum + float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
    }
    return sum;
}

using token_values = float[DELTA_PARTS][DELTA_SIZE];

template <bool HAS_OUTPUT>
DEVICE void read_matrix(shared_memory &shared, const token_values &x, matrix_part mine) {
    float4 by_k = {}, by_q = {};
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        float4 row = mine.row(shared.s, i);
        by_k = by_k + x[DELTA_K][mine.first_key + i] * row;
        by_q = by_q + x[DELTA_Q][mine.first_key + i] * row;
    }
    by_k = band_sum(by_k);
    if (HAS_OUTPUT) by_q = band_sum(by_q);
    if (threadIdx.x % WARP >= ROW_LANES) return;
    *(float4 *)&shared.by_k[mine.band][mine.first_col] = by_k;
    if (HAS_OUTPUT) *(float4 *)&shared.by_q[mine.band][mine.first_col] = by_q;
}

/* By the scalar warp, whose `gate` is beta in the first lane and exp(g) in the second. */
DEVICE void find_scalars(const kern_delta_layer &layer, shared_memory &shared,
                         const token_values &x, float gate) {
    float4 q = my_four(x[DELTA_Q]), k = my_four(x[DELTA_K]);
    float q_factor = length_factor(layer, DELTA_Q, lanes_sum(dot(q, q)));
    float k_factor = length_factor(layer, DELTA_K, lanes_sum(dot(k, k)));
    float overlap = lanes_sum(dot(q, k)) * q_factor * k_factor;
    if (threadIdx.x % WARP == 1) shared.decay = gate;
    if (threadIdx.x % WARP != 0) return;
    shared.q_factor = q_factor, shared.k_factor = k_factor;
    shared.overlap = overlap, shared.beta = gate;
}

DEVICE float4 sum_bands(const float (&bands)[N_BANDS][DELTA_SIZE], uint32_t col) {
    float4 sum = *(const float4 *)&bands[0][col];
#pragma unroll
    for (int band = 1; band < N_BANDS; band++) sum = sum + *(const float4 *)&bands[band][col];
    return sum;
}

/* Four columns of d. */
DEVICE float4 correction(const shared_memory &shared, const token_values &x, uint32_t col) {
    return shared.beta * (*(const float4 *)&x[DELTA_V][col] +
                          -shared.decay * shared.k_factor * sum_bands(shared.by_k, col));
}

DEVICE void write_matrix(shared_memory &shared, const token_values &x, matrix_part mine,
                         delta_matrix &to) {
    float4 d = shared.k_factor * correction(shared, x, mine.first_col);
    float decay = shared.decay;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
        mine.row(to, i) = decay * mine.row(shared.s, i) + x[DELTA_K][mine.first_key + i] * d;
}

/* The certain tokens of a span. */
struct span_tokens {
    static constexpr bool HAS_OUTPUT = true;
    const kern_delta_net &op;
    uint32_t first_token;

    DEVICE delta_inputs inputs(delta_head head, uint32_t i) const {
        return delta_token_inputs(&op, head, first_token + i);
    }
};

/* The guesses of a commit. */
struct path_tokens {
    static constexpr bool HAS_OUTPUT = false;
    const kern_delta_commit &op;

    DEVICE delta_inputs inputs(delta_head head, uint32_t i) const {
        return delta_cell_inputs(&op.layer, head, op.cells[i]);
    }
};

template <class Tokens>
DEVICE void advance(Tokens tokens, uint32_t n_tokens, uint32_t frame, bool is_empty,
                    checkpoint_list checkpoints) {
    extern __shared__ uint4 memory[];
    auto &shared = *(shared_memory *)memory;
    const kern_delta_layer &layer = tokens.op.layer;
    delta_head head = delta_head_of(layer.heads, blockIdx.x);
    delta_state &state = *delta_state_at(&layer, frame, head.index);
    uint32_t warp = threadIdx.x / WARP;
    bool has_channel = threadIdx.x < N_CHANNELS, has_input = warp <= SCALAR_WARP;

    matrix_part mine;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
        fetch_chunk(&mine.row(shared.s, i), &mine.row(state.s, i), is_empty ? 0 : CHUNK);
    fetch_commit();
    /* The output warp has no channel, and keeps the norm's gain and z in its registers. */
    conv_channel c = {};
    float4 &gain = c.taps, &z = c.window;
    if (has_channel) c.open(layer, head, is_empty ? nullptr : &state);
    if constexpr (Tokens::HAS_OUTPUT)
        if (warp == OUTPUT_WARP) gain = my_four(tokens.op.norm);
    decay_rule log_decay(layer, head.index);
    await_inputs();

    float input = has_input ? *my_input(tokens.inputs(head, 0)) : 0;
#pragma unroll 1
    for (uint32_t i = 0; i < n_tokens; i++) {
        token_values &x = shared.x[i % 2];
        bool is_last = i == n_tokens - 1;
        if constexpr (Tokens::HAS_OUTPUT)
            if (warp == OUTPUT_WARP)
                z = my_four(delta_z_of(&tokens.op, head, tokens.first_token + i));
        float gate = 0;
        if (has_channel) x[conv_channel::part()][threadIdx.x % DELTA_SIZE] = c.take(input);
        if (warp == SCALAR_WARP) gate = threadIdx.x % 2 ? expf(log_decay(input)) : sigmoid(input);
        if (has_input && !is_last) input = *my_input(tokens.inputs(head, i + 1));
        fetch_wait<0>();
        __syncthreads();

        if (warp == SCALAR_WARP) find_scalars(layer, shared, x, gate);
        read_matrix<Tokens::HAS_OUTPUT>(shared, x, mine);
        __syncthreads();

        if constexpr (Tokens::HAS_OUTPUT)
            if (warp == OUTPUT_WARP) {
                uint32_t col = threadIdx.x % WARP * 4;
                float4 read = shared.decay * shared.q_factor * sum_bands(shared.by_q, col) +
                              shared.overlap * correction(shared, x, col);
                my_four(output_of(tokens.op, head.index, tokens.first_token + i)) =
                    gated_norm(layer, read, gain, z);
            }
        while (checkpoints.count() == i + 1) {
            delta_state &copy = *delta_state_at(&layer, checkpoints.take_frame(), head.index);
            write_matrix(shared, x, mine, copy.s);
            if (has_channel) c.save(copy);
        }
        if (is_last)
            write_matrix(shared, x, mine, state.s);
        else
            write_matrix(shared, x, mine, shared.s);
    }
    if (has_channel) c.save(state);
}

/* The bound leaves 48 registers, with which a block starts beside one of a product. */
KERNEL(N_THREADS * 5 / 4, 2)
void steps(JOB(kern_delta_net) op) {
    kern_delta_span span = op.spans[blockIdx.y];
    if (!takes_steps(span)) return await_inputs();
    advance(span_tokens{op, span.first_token}, span.n_certain, span.state, span.is_empty,
            checkpoint_list(op.tables, span));
}

KERNEL(N_THREADS, 1)
void commit(JOB(kern_delta_commit) op) {
    advance(path_tokens{op}, op.n_guesses, op.state, op.is_empty, checkpoint_list());
}

/* These kernels read a state ahead, so the one before must have ended if it may write there. */
template <class Op>
int launch_steps(kern_cuda *gpu, void (*kernel)(Op), const Op &op, uint32_t n_spans, err *err) {
    if (gpu->written_states == op.layer.states.data) gpu->follows_operation = false;
    dim3 grid(op.layer.heads.n_values, n_spans);
    int status = launch(gpu, kernel, {grid, N_THREADS, sizeof(shared_memory)}, op, err);
    gpu->written_states = op.layer.states.data;
    return status;
}

} // namespace

int delta_steps_load(kern_cuda *gpu, err *err) {
    return load_kernels(gpu, err, steps, commit);
}

int kern_cuda_delta_net(kern_cuda *gpu, const kern_delta_net *op, err *err) {
    if (op->layer.heads.is_kda) return kda_net(gpu, *op, err);
    bool has_steps = false;
    for (uint32_t i = 0; i < op->n_spans; i++) has_steps |= takes_steps(op->host_spans[i]);
    if (has_steps && launch_steps(gpu, steps, *op, op->n_spans, err) < 0) return -1;
    if (delta_chains(gpu, *op, err) < 0) return -1;
    return delta_trees(gpu, *op, err);
}

int kern_cuda_delta_commit(kern_cuda *gpu, const kern_delta_commit *op, err *err) {
    if (op->layer.heads.is_kda) return kda_commit(gpu, *op, err);
    return launch_steps(gpu, commit, *op, 1, err);
}
