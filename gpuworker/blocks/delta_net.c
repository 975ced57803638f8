#include "gpuworker/blocks/delta_net.h"

#include <errno.h>

#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { HEAD = KERN_DELTA_HEAD_SIZE };
enum { Q, K, V, Z, BETA, ALPHA, N_INPUTS };

/* Where one of the kernel's inputs lies among the rows of the first product. */
struct delta_source {
    uint32_t matrix, first_row, group_stride;
};

struct delta_net_block {
    struct block base;
    struct kern_delta_heads heads;
    bool has_sigmoid_gate;
    float least_g;
    uint32_t input, output;              /* units */
    uint32_t gates_down, alpha_up, z_up; /* and those of KDA */
    struct delta_source sources[N_INPUTS];
    const struct vector *norm, *taps, *decay, *alpha_bias, *head_norm;
};

static const struct delta_net_block *delta_net_of(const struct block *block) {
    return CONTAINER_OF(block, const struct delta_net_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    struct kern_delta_heads heads = delta_net_of(block)->heads;
    limits->n_delta_keys = heads.n_keys;
    limits->n_delta_values = heads.n_values;
    return kern_delta_n_channels(heads) + (size_t)heads.n_values * (2 * HEAD + 2);
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    layout->delta_heads = delta_net_of(block)->heads;
    return layout->n_delta_layers++;
}

static struct kern_delta_layer layer_of(const struct delta_net_block *d, const struct forward *f,
                                        uint32_t slot) {
    return (struct kern_delta_layer){.heads = d->heads,
                                     .taps = forward_vector(f, d->taps),
                                     .decay = forward_vector(f, d->decay),
                                     .alpha_bias = forward_vector(f, d->alpha_bias),
                                     .norm_eps = f->program->model->norm_eps,
                                     .states = forward_recurrent_frames(f, STATE_RECURRENT, slot),
                                     .pages = forward_recurrent_frames(f, STATE_GUESSES, slot),
                                     .has_sigmoid_gate = d->has_sigmoid_gate,
                                     .least_g = d->least_g};
}

/* Appends the recurrence and the last product. */
static void recur(const struct delta_net_block *d, struct forward *f, uint32_t slot,
                  const struct kern_delta_input *inputs) {
    const struct batch *batch = f->batch;
    struct kern_delta_net op = {
        .layer = layer_of(d, f, slot),
        .n_tokens = f->n_tokens,
        .q = inputs[Q],
        .k = inputs[K],
        .v = inputs[V],
        .z = inputs[Z],
        .beta = inputs[BETA],
        .alpha = inputs[ALPHA],
        .norm = forward_vector(f, d->head_norm),
        .out = forward_take(f, (size_t)d->heads.n_values * HEAD),
        .n_spans = batch->n_parts,
        .spans = forward_input(f, batch->spans_at[STATE_RECURRENT]),
        .host_spans = batch_input(batch, batch->spans_at[STATE_RECURRENT]),
        .tables = forward_input(f, batch->tables_at),
        .host_tables = batch_input(batch, batch->tables_at),
        .scratch = forward_scratch(f),
    };
    schedule_delta_net(f->schedule, d->base.layer, op);
    forward_matmul(f, d->output, forward_into_residual(f, op.out));
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    const struct delta_net_block *d = delta_net_of(block);
    const struct unit *unit = &f->program->model->units[d->input];
    struct kern_matmul product = forward_from_residual(f, d->norm);
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        product.y[i] = forward_take(f, unit->tensors[i].n_rows);
    forward_matmul(f, d->input, product);

    struct kern_delta_input inputs[N_INPUTS];
    for (int i = 0; i < N_INPUTS; i++) {
        struct delta_source from = d->sources[i];
        inputs[i] = (struct kern_delta_input){product.y[from.matrix] + from.first_row,
                                              unit->tensors[from.matrix].n_rows, from.group_stride};
    }
    recur(d, f, slot, inputs);
}

static size_t measure_kda(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    return (size_t)delta_net_of(block)->heads.n_values * (6 * HEAD + 1) + (size_t)2 * HEAD;
}

static void emit_kda(const struct block *block, struct forward *f, uint32_t slot) {
    const struct delta_net_block *d = delta_net_of(block);
    struct kern_delta_input inputs[N_INPUTS];
    float *rows[N_INPUTS];
    for (int i = 0; i < N_INPUTS; i++) {
        uint32_t size = i == BETA ? 1 : HEAD, width = d->heads.n_values * size;
        rows[i] = forward_take(f, width);
        inputs[i] = (struct kern_delta_input){rows[i], width, size};
    }
    struct kern_matmul heads = forward_from_residual(f, d->norm), down = heads;
    for (int i = Q; i <= V; i++) heads.y[i] = rows[i];
    heads.y[V + 1] = rows[BETA];
    down.y[0] = forward_take(f, HEAD);
    down.y[1] = forward_take(f, HEAD);
    forward_matmul(f, d->input, heads);
    forward_matmul(f, d->gates_down, down);
    forward_matmul(f, d->alpha_up, (struct kern_matmul){.x = down.y[0], .y = {rows[ALPHA]}});
    forward_matmul(f, d->z_up, (struct kern_matmul){.x = down.y[1], .y = {rows[Z]}});
    recur(d, f, slot, inputs);
}

static void replay(const struct block *block, const struct forward *f, uint32_t slot,
                   const struct replay *path) {
    schedule_delta_commit(f->schedule, block->layer,
                          (struct kern_delta_commit){layer_of(delta_net_of(block), f, slot),
                                                     path->state, path->is_empty, path->n_guesses,
                                                     path->cells});
}

struct kern_delta_heads delta_net_read(struct builder *b, enum delta_net_order order) {
    struct kern_delta_heads heads = {.is_tiled = order == DELTA_NET_TILED};
    heads.n_values = key_count(b, "ssm.time_step_rank", KERN_DELTA_MAX_HEADS, 0);
    heads.n_keys = key_count(b, "ssm.group_count", heads.n_values, 0);
    if (key_count(b, "ssm.state_size", KERN_MAX_COLS, 0) != HEAD)
        key_refuse(b, "ssm.state_size", "a delta net with key heads of another size than 128");
    if (key_count(b, "ssm.inner_size", KERN_MAX_COLS, 0) != heads.n_values * HEAD)
        key_refuse(b, "ssm.inner_size", "a delta net with value heads of another size than 128");
    if (key_count(b, "ssm.conv_kernel", KERN_MAX_COLS, 0) != KERN_DELTA_TAPS)
        key_refuse(b, "ssm.conv_kernel", "a convolution with other than 4 taps");
    if (heads.n_values % heads.n_keys)
        build_fail(b, EINVAL, "%u value heads cannot share %u key heads evenly", heads.n_values,
                   heads.n_keys);
    return heads;
}

/* q, k, v and z. */
static void take_heads(struct builder *b, struct delta_net_block *d, struct unit *unit) {
    uint32_t n_embd = b->model->n_embd, n_channels = kern_delta_n_channels(d->heads);
    uint32_t keys = d->heads.n_keys * HEAD, values = d->heads.n_values * HEAD;
    uint32_t group = values / d->heads.n_keys;
    if (!d->heads.is_tiled && build_has(b, "ssm_in.weight")) {
        uint32_t stride = 2 * HEAD + 2 * group;
        unit->tensors[unit->n_tensors++] =
            build_take(b, "ssm_in.weight", n_embd, n_channels + values);
        d->sources[Q] = (struct delta_source){0, 0, stride};
        d->sources[K] = (struct delta_source){0, HEAD, stride};
        d->sources[V] = (struct delta_source){0, 2 * HEAD, stride};
        d->sources[Z] = (struct delta_source){0, 2 * HEAD + group, stride};
        return;
    }
    const struct tensor_part parts[] = {{"attn_qkv.weight", n_channels},
                                        {"attn_gate.weight", values}};
    build_take_parts(b, "attn_qkv_gate.weight", n_embd, parts, 2, unit->tensors);
    unit->n_tensors = 2;
    d->sources[Q] = (struct delta_source){0, 0, HEAD};
    d->sources[K] = (struct delta_source){0, keys, HEAD};
    d->sources[V] = (struct delta_source){0, 2 * keys, group};
    d->sources[Z] = (struct delta_source){1, 0, group};
}

/* beta and alpha. */
static void take_gates(struct builder *b, struct delta_net_block *d, struct unit *unit) {
    uint32_t n_embd = b->model->n_embd, count = d->heads.n_values, group = count / d->heads.n_keys;
    uint32_t matrix = unit->n_tensors;
    if (!d->heads.is_tiled) {
        unit->tensors[unit->n_tensors++] = build_take(b, "ssm_ba.weight", n_embd, 2 * count);
        d->sources[BETA] = (struct delta_source){matrix, 0, 2 * group};
        d->sources[ALPHA] = (struct delta_source){matrix, group, 2 * group};
        return;
    }
    const struct tensor_part parts[] = {{"ssm_beta.weight", count}, {"ssm_alpha.weight", count}};
    build_take_parts(b, "ssm_beta_alpha.weight", n_embd, parts, 2, unit->tensors + matrix);
    unit->n_tensors += 2;
    d->sources[BETA] = (struct delta_source){matrix, 0, group};
    d->sources[ALPHA] = (struct delta_source){matrix + 1, 0, group};
}

void add_delta_net(struct builder *b, uint32_t layer, const struct delta_net_shape *shape) {
    static const struct block_ops ops = {measure, emit, add_state, replay, NULL};
    struct delta_net_block *d = build_block(b, &ops, sizeof *d, layer);
    uint32_t n_embd = b->model->n_embd;
    struct kern_delta_heads heads = d->heads = shape->heads;
    d->has_sigmoid_gate = shape->has_sigmoid_gate;

    struct unit input = {.product = TRACE_DELTA_IN};
    take_heads(b, d, &input);
    take_gates(b, d, &input);
    d->input = build_unit(b, input);
    d->output = build_product(b, TRACE_DELTA_OUT, "ssm_out.weight", heads.n_values * HEAD, n_embd);

    d->norm = build_input_norm(b, "attn_norm.weight");
    d->taps = build_vector(b, "ssm_conv1d.weight", KERN_DELTA_TAPS, kern_delta_n_channels(heads));
    d->decay = build_vector(b, "ssm_a", heads.n_values, 1);
    d->alpha_bias = build_vector(b, "ssm_dt.bias", heads.n_values, 1);
    d->head_norm = build_vector(b, "ssm_norm.weight", HEAD, 1);
}

struct delta_net_shape kda_read(struct builder *b) {
    uint32_t n_heads = key_count(b, "attention.head_count", KERN_DELTA_MAX_HEADS, 0);
    if (key_count(b, "kda.head_dim", KERN_MAX_COLS, 0) != HEAD)
        key_refuse(b, "kda.head_dim", "a delta net with heads of another size than 128");
    if (key_count(b, "ssm.conv_kernel", KERN_MAX_COLS, 0) != KERN_DELTA_TAPS)
        key_refuse(b, "ssm.conv_kernel", "a convolution with other than 4 taps");
    return (struct delta_net_shape){
        {n_heads, n_heads, .is_kda = true}, true, key_negative(b, "kda.gate_lower_bound")};
}

static const struct vector *take_taps(struct builder *b, const char *role, uint32_t n_channels) {
    return build_vector_of(b, build_take_whole_stack(b, role, KERN_DELTA_TAPS, 1, n_channels));
}

void add_kda(struct builder *b, uint32_t layer, const struct delta_net_shape *shape) {
    static const struct block_ops ops = {measure_kda, emit_kda, add_state, replay, NULL};
    struct delta_net_block *d = build_block(b, &ops, sizeof *d, layer);
    uint32_t n_embd = b->model->n_embd, n_heads = shape->heads.n_values, width = n_heads * HEAD;
    d->heads = shape->heads;
    d->has_sigmoid_gate = shape->has_sigmoid_gate;
    d->least_g = shape->least_g;

    const struct tensor_part parts[] = {
        {"attn_q.weight", width}, {"attn_k.weight", width}, {"attn_v.weight", width}};
    struct unit heads = {.product = TRACE_DELTA_IN, .n_tensors = 4};
    build_take_parts(b, "attn_qkv.weight", n_embd, parts, ARRAY_SIZE(parts), heads.tensors);
    heads.tensors[V + 1] = build_take(b, "ssm_beta.weight", n_embd, n_heads);
    d->input = build_unit(b, heads);
    struct unit down = {.product = TRACE_DELTA_IN, .n_tensors = 2};
    down.tensors[0] = build_take(b, "ssm_f_a.weight", n_embd, HEAD);
    down.tensors[1] = build_take(b, "ssm_g_a.weight", n_embd, HEAD);
    d->gates_down = build_unit(b, down);
    d->alpha_up = build_product(b, TRACE_DELTA_IN, "ssm_f_b.weight", HEAD, width);
    d->z_up = build_product(b, TRACE_DELTA_IN, "ssm_g_b.weight", HEAD, width);
    d->output = build_product(b, TRACE_DELTA_OUT, "attn_output.weight", width, n_embd);

    d->norm = build_input_norm(b, "attn_norm.weight");
    d->taps = take_taps(b, "ssm_conv1d_q.weight", width); /* and the other two follow it */
    take_taps(b, "ssm_conv1d_k.weight", width);
    take_taps(b, "ssm_conv1d_v.weight", width);
    d->decay = build_vector(b, "ssm_a", n_heads, 1);
    d->alpha_bias = build_vector(b, "ssm_dt.bias", width, 1);
    d->head_norm = build_vector(b, "ssm_norm.weight", HEAD, 1);
}
