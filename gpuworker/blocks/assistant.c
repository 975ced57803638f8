#include "gpuworker/blocks/assistant.h"

#include <stdio.h>

#include "gpuworker/blocks/head.h"
#include "gpuworker/pass/forward.h"

/* The input */

struct assistant_input {
    struct block base;
    uint32_t n_wide, n_narrow; /* the target's residual, and the assistant's */
    uint32_t pre, post;        /* units */
    const struct vector *output_norms[WORK_N_ROLES];
};

static const struct assistant_input *input_of(const struct block *block) {
    return CONTAINER_OF(block, const struct assistant_input, base);
}

static size_t measure_input(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    return (size_t)4 * input_of(block)->n_wide + input_of(block)->n_narrow;
}

/* Makes h of each row of the batch's `earlier`. */
static void make_hidden(const struct assistant_input *input, struct forward f, float *h) {
    const struct batch *batch = f.batch;
    float *narrow = forward_take(&f, input->n_narrow);
    size_t n_wide = (size_t)batch->n_earlier[WORK_TARGET] * input->n_wide;
    if ((f.n_tokens = batch->n_earlier[WORK_TARGET])) {
        schedule_to_device(f.schedule, h, batch->earlier, sizeof *h * n_wide);
        schedule_norm(f.schedule, input->base.layer,
                      forward_norm(&f, h, input->output_norms[WORK_TARGET], h));
    }
    if ((f.n_tokens = batch->n_earlier[WORK_DRAFT])) {
        f.x = narrow;
        schedule_to_device(f.schedule, narrow, batch->earlier + n_wide,
                           sizeof *narrow * f.n_tokens * input->n_narrow);
        struct kern_matmul post = forward_from_residual(&f, input->output_norms[WORK_DRAFT]);
        post.y[0] = h + n_wide;
        forward_matmul(&f, input->post, post);
    }
}

static void emit_input(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct assistant_input *input = input_of(block);
    uint32_t width = input->n_wide;
    float *joined = forward_take(f, (size_t)2 * width);
    float *parents = forward_take(f, (size_t)2 * width); /* no parent is among the batch's tokens */
    make_hidden(input, *f, parents + (size_t)f->n_tokens * width);

    struct kern_norm copy = {f->n_tokens, width, f->x, .y = joined, .y_stride = 2 * width};
    schedule_norm(f->schedule, block->layer, copy);
    copy.x = parents;
    copy.rows = forward_input(f, f->batch->parents_at);
    copy.y += width;
    schedule_norm(f->schedule, block->layer, copy);
    forward_matmul(f, input->pre, (struct kern_matmul){.x = joined, .y = {f->x}});
}

/* A layer */

struct assistant_layer {
    struct block base;
    struct attention_shape attention;
    uint32_t ffn_width;
    uint32_t queries, output, gate_up, down; /* units */
    const struct vector *norm, *q_norm, *post_norm, *ffn_norm, *ffn_post_norm, *scale;
};

static const struct assistant_layer *layer_of(const struct block *block) {
    return CONTAINER_OF(block, const struct assistant_layer, base);
}

static size_t n_head_floats(const struct assistant_layer *l) {
    return (size_t)l->attention.n_heads * l->attention.head_size;
}

static size_t measure_layer(const struct block *block, struct kern_limits *limits) {
    const struct assistant_layer *l = layer_of(block);
    attention_raise_limits(&l->attention, limits);
    return max_u64(2 * n_head_floats(l), l->ffn_width) + l->norm->tensor.n_cols;
}

static void attend(const struct assistant_layer *l, struct forward f) {
    struct kern_matmul queries = forward_from_residual(&f, l->norm);
    queries.y[0] = forward_take(&f, n_head_floats(l));
    forward_matmul(&f, l->queries, queries);

    /* No token sees the guesses' slots. But a GPU reads them, so they must hold some numbers. */
    struct kern_attention op = attention_in(&l->attention, &f, 0);
    op.layer = op.kv.n_layers - 1;
    op.q = op.k = op.v = queries.y[0];
    op.q_norm = op.k_norm = forward_vector(&f, l->q_norm);
    op.out = forward_take(&f, n_head_floats(l));
    schedule_attention(f.schedule, l->base.layer, op);

    struct kern_matmul output = forward_block_result(&f, op.out, l->post_norm);
    forward_matmul(&f, l->output, output);
    forward_add_normed(&f, l->base.layer, output.y[0], l->post_norm, NULL);
}

static void feed_forward(const struct assistant_layer *l, struct forward f) {
    struct kern_matmul first = forward_from_residual(&f, l->ffn_norm);
    first.epilogue = KERN_SWIGLU;
    first.gating = KERN_GATING_GELU;
    first.y[0] = forward_take(&f, l->ffn_width);
    struct kern_matmul second = forward_block_result(&f, first.y[0], l->ffn_post_norm);
    forward_matmul(&f, l->gate_up, first);
    forward_matmul(&f, l->down, second);
    forward_add_normed(&f, l->base.layer, second.y[0], l->ffn_post_norm, l->scale);
}

static void emit_layer(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    attend(layer_of(block), *f);
    feed_forward(layer_of(block), *f);
}

/* Its file counts layers from 0, but to the model they are all one MTP layer. */
static struct tensor take(struct builder *b, uint32_t number, const char *stem, uint32_t n_cols,
                          uint32_t n_rows) {
    char name[GGUF_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "blk.%u.%s.weight", number, stem);
    return build_take(b, name, n_cols, n_rows);
}

static uint32_t add_product(struct builder *b, enum trace_kind product, struct tensor matrix) {
    return build_unit(b, (struct unit){.product = product, .n_tensors = 1, .tensors = {matrix}});
}

static void add_layer(struct builder *b, const struct assistant_shape *shape, uint32_t n) {
    static const struct block_ops ops = {.measure = measure_layer, .emit = emit_layer};
    struct assistant_layer *l = build_block(b, &ops, sizeof *l, b->model->n_layers);
    b->layer = BUILD_NO_LAYER;
    l->attention = shape->attention[shape->has_window[n] != 0];
    uint32_t n_embd = shape->n_embd, width = l->ffn_width = shape->ffn_width;
    uint32_t n_heads_wide = (uint32_t)n_head_floats(l);

    l->queries = add_product(b, TRACE_QKV, take(b, n, "attn_q", n_embd, n_heads_wide));
    l->output = add_product(b, TRACE_ATTN_OUT, take(b, n, "attn_output", n_heads_wide, n_embd));
    struct unit gate_up = {.product = TRACE_GATE_UP, .n_tensors = 2};
    gate_up.tensors[0] = take(b, n, "ffn_gate", n_embd, width);
    gate_up.tensors[1] = take(b, n, "ffn_up", n_embd, width);
    l->gate_up = build_unit(b, gate_up);
    l->down = add_product(b, TRACE_DOWN, take(b, n, "ffn_down", width, n_embd));

    l->norm = build_vector_of(b, take(b, n, "attn_norm", n_embd, 1));
    l->q_norm = build_vector_of(b, take(b, n, "attn_q_norm", l->attention.head_size, 1));
    l->post_norm = build_vector_of(b, take(b, n, "post_attention_norm", n_embd, 1));
    l->ffn_norm = build_vector_of(b, take(b, n, "ffn_norm", n_embd, 1));
    l->ffn_post_norm = build_vector_of(b, take(b, n, "post_ffw_norm", n_embd, 1));
    l->scale = build_vector_of(b, take(b, n, "layer_output_scale", 1, 1));
}

/* The target's last block, which only has it keep its last residual. */

struct assistant_store {
    struct block base;
    uint32_t n_residual;
};

static size_t measure_store(const struct block *block, struct kern_limits *limits) {
    (void)block, (void)limits;
    return 0;
}

static void emit_store(const struct block *block, struct forward *f, uint32_t slot) {
    (void)block, (void)f, (void)slot;
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    layout->n_hidden = CONTAINER_OF(block, const struct assistant_store, base)->n_residual;
    return 0;
}

void add_assistant(struct builder *b, const struct assistant_shape *shape) {
    static const struct block_ops input_ops = {.measure = measure_input, .emit = emit_input};
    static const struct block_ops store_ops = {
        .measure = measure_store, .emit = emit_store, .add_state = add_state};
    struct model *m = b->model;
    b->shards = b->mtp_shards;
    m->mtp = (struct stack){m->layers.embedding, m->n_blocks, .n_narrow = shape->n_embd,
                            .sees_only_committed = true};

    struct assistant_input *input = build_block(b, &input_ops, sizeof *input, m->n_layers);
    b->layer = BUILD_NO_LAYER;
    input->n_wide = m->n_embd;
    input->n_narrow = shape->n_embd;
    input->post =
        build_product(b, TRACE_MTP_IN, "nextn.post_projection.weight", shape->n_embd, m->n_embd);
    input->pre =
        build_product(b, TRACE_MTP_IN, "nextn.pre_projection.weight", 2 * m->n_embd, shape->n_embd);
    for (uint32_t n = 0; n < shape->n_layers; n++) add_layer(b, shape, n);
    m->mtp.n_blocks = m->n_blocks - m->mtp.first_block;

    struct head_block *head = add_head(b, BUILD_NO_LAYER);
    head->norm = build_vector(b, "output_norm.weight", shape->n_embd, 1);
    build_product(b, TRACE_OUTPUT, "token_embd.weight", shape->n_embd, m->n_vocab);
    m->mtp.head = &head->base;
    input->output_norms[WORK_TARGET] = head_of(m->layers.head)->norm;
    input->output_norms[WORK_DRAFT] = head->norm;

    struct assistant_store *store = build_block(b, &store_ops, sizeof *store, m->n_layers);
    store->n_residual = m->n_embd;
    m->mtp_store = &store->base;
}
