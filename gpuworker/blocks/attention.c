#include "gpuworker/blocks/attention.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

#include "gpuworker/blocks/compressed.h"
#include "gpuworker/blocks/indexer.h"
#include "gpuworker/blocks/latent.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { Q, K, V, N_PROJECTIONS };

struct attention_block {
    struct block base;
    struct attention_shape shape;
    uint32_t qkv, output;           /* units */
    uint32_t n_rows[N_PROJECTIONS]; /* V has none if the keys stand in */
    const struct vector *norm, *biases[N_PROJECTIONS], *output_bias;
    const struct vector *norms_across[N_PROJECTIONS]; /* of Q and K, or NULL */
    const struct vector *q_norm, *k_norm, *sinks, *post_norm;
    struct indexer indexer; /* if the shape has one */
};

static const struct attention_block *attention_of(const struct block *block) {
    return CONTAINER_OF(block, const struct attention_block, base);
}

static enum state_kind kind_of(const struct attention_shape *shape) {
    return shape->window_size ? STATE_WINDOWED : STATE_PAGED;
}

static size_t n_outputs(const struct attention_block *a) {
    return (size_t)a->shape.n_heads * a->shape.head_size;
}

void attention_raise_limits(const struct attention_shape *shape, struct kern_limits *limits) {
    limits->n_heads = (uint32_t)max_u64(limits->n_heads, shape->n_heads);
    limits->n_kv_heads = (uint32_t)max_u64(limits->n_kv_heads, shape->n_kv_heads);
    limits->head_size = (uint32_t)max_u64(limits->head_size, shape->head_size);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct attention_block *a = attention_of(block);
    attention_raise_limits(&a->shape, limits);
    size_t n_to_index = a->shape.n_best_blocks ? indexer_measure(&a->indexer, limits) : 0;
    size_t n_to_norm = a->post_norm ? a->post_norm->tensor.n_cols : 0;
    return n_to_index + n_to_norm + n_outputs(a) + a->n_rows[Q] + a->n_rows[K] + a->n_rows[V];
}

uint32_t attention_add_state(const struct attention_shape *shape, struct state_layout *layout) {
    struct kern_kv *kv = &layout->kv[kind_of(shape)];
    kv->n_kv_heads = shape->n_kv_heads;
    kv->head_size = shape->head_size;
    kv->has_index = shape->n_best_blocks > 0;
    kv->latent_size = shape->latent.size;
    if (shape->window_size) layout->window_size = shape->window_size;
    return kv->n_layers++;
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    return attention_add_state(&attention_of(block)->shape, layout);
}

struct kern_attention attention_in(const struct attention_shape *shape, const struct forward *f,
                                   uint32_t slot) {
    const struct batch *batch = f->batch;
    enum state_kind kind = kind_of(shape);
    const struct rope *rope = model_rope(f->program->model, kind);
    struct kern_attention op = {
        .n_tokens = f->n_tokens,
        .n_heads = shape->n_heads,
        .scale = shape->scale,
        .n_rope_pairs = rope->n_pairs,
        .rope = forward_input(f, batch->rope_at[kind]),
        .kv = f->program->state.kv[kind],
        .layer = slot,
        .n_spans = batch->n_parts,
        .spans = forward_input(f, batch->spans_at[kind]),
        .host_spans = batch_input(batch, batch->spans_at[kind]),
        .tables = forward_input(f, batch->tables_at),
        .scratch = forward_scratch(f),
        .is_rope_split = rope->pairing == ROPE_SPLIT,
        .norm_eps = f->program->model->norm_eps,
        .is_gated = shape->is_gated,
        .query_scales = batch->scales_queries ? forward_input(f, batch->query_scales_at) : NULL,
        .norms_values = shape->norms_values,
    };
    op.kv.data = f->frames[kind];
    if (kind == STATE_WINDOWED) {
        op.first_slots = forward_input(f, batch->first_slots_at);
        op.host_first_slots = batch_input(batch, batch->first_slots_at);
    }
    return op;
}

uint32_t attention_count_blocks(const struct kern_attention *op, uint32_t block_size) {
    uint64_t n_slots = 0;
    for (const struct kern_span *span = op->host_spans; span < op->host_spans + op->n_spans; span++)
        n_slots = max_u64(n_slots, span->first_slot + span->n_tokens);
    return (uint32_t)(n_slots / block_size);
}

/* Appends the projections from `first` on, and returns the attention that takes them. */
static struct kern_attention project(const struct attention_block *a, struct forward *f,
                                     uint32_t slot, int first) {
    struct kern_matmul qkv = forward_from_residual(f, a->norm);
    float *heads[N_PROJECTIONS] = {0};
    for (int i = first; i < N_PROJECTIONS && a->n_rows[i]; i++, qkv.n_matrices++) {
        qkv.y[i - first] = heads[i] = forward_take(f, a->n_rows[i]);
        qkv.biases[i - first] = forward_vector(f, a->biases[i]);
    }
    forward_matmul(f, a->qkv, qkv);
    for (int i = first; a->shape.norms_across_heads && i <= K; i++)
        schedule_norm(f->schedule, a->base.layer,
                      forward_norm(f, heads[i], a->norms_across[i], heads[i]));

    struct kern_attention op = attention_in(&a->shape, f, slot);
    op.q = heads[Q];
    op.k = heads[K];
    op.v = heads[V] ? heads[V] : heads[K];
    op.q_norm = forward_vector(f, a->q_norm);
    op.k_norm = forward_vector(f, a->k_norm);
    op.sinks = forward_vector(f, a->sinks);
    if (a->shape.n_best_blocks) indexer_emit(&a->indexer, f, &op);
    return op;
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    const struct attention_block *a = attention_of(block);
    struct kern_attention op = project(a, f, slot, Q);
    op.out = forward_take(f, n_outputs(a));
    schedule_attention(f->schedule, block->layer, op);

    struct kern_matmul output = forward_block_result(f, op.out, a->post_norm);
    output.biases[0] = forward_vector(f, a->output_bias);
    forward_matmul(f, a->output, output);
    if (a->post_norm) forward_add_normed(f, block->layer, output.y[0], a->post_norm, NULL);
}

static void store(const struct block *block, struct forward *f, uint32_t slot) {
    schedule_attention(f->schedule, block->layer, project(attention_of(block), f, slot, K));
}

struct attention_shape attention_read_heads(struct builder *b, uint32_t n_heads,
                                            uint32_t n_kv_heads, const char *suffix) {
    char key_length[64], value_length[64];
    snprintf(key_length, sizeof key_length, "attention.key_length%s", suffix);
    snprintf(value_length, sizeof value_length, "attention.value_length%s", suffix);
    struct attention_shape s = {.n_heads = n_heads, .n_kv_heads = n_kv_heads};
    s.head_size = key_count(b, key_length, KERN_MAX_HEAD_SIZE, b->model->n_embd / s.n_heads);
    s.scale = 1 / sqrtf((float)s.head_size);

    uint32_t value_size = key_u32(b, value_length, s.head_size);
    if (!key_bool(b, "attention.causal", true))
        key_refuse(b, "attention.causal", "attending to later tokens");
    if (s.n_kv_heads == 0 || s.n_heads % s.n_kv_heads)
        build_fail(b, EINVAL, "%u query heads cannot share %u KV heads evenly", s.n_heads,
                   s.n_kv_heads);
    if (value_size != s.head_size || s.head_size % 2)
        build_fail(b, ENOTSUP,
                   "keys of size %u with values of size %u are not supported: the sizes must be "
                   "equal and even",
                   s.head_size, value_size);
    return s;
}

struct attention_shape attention_read(struct builder *b, enum rope_pairing pairing) {
    uint32_t n_heads = key_count(b, "attention.head_count", KERN_MAX_COLS, 0);
    key_count(b, "attention.key_length", KERN_MAX_PLAIN_SIZE, b->model->n_embd / n_heads);
    struct attention_shape s = attention_read_heads(
        b, n_heads, key_count(b, "attention.head_count_kv", n_heads, n_heads), "");
    rope_read(b, s.head_size, pairing);
    return s;
}

static void take_norms_across_heads(struct builder *b, struct attention_block *a) {
    if (a->n_rows[K] % KERN_COL_MULTIPLE)
        build_fail(b, ENOTSUP,
                   "a norm of %u keys' values is not supported: it takes multiples of %d",
                   a->n_rows[K], KERN_COL_MULTIPLE);
    a->norms_across[Q] = build_vector(b, "attn_q_norm.weight", a->n_rows[Q], 1);
    a->norms_across[K] = build_vector(b, "attn_k_norm.weight", a->n_rows[K], 1);
}

static void take_biases(struct builder *b, struct attention_block *a) {
    static const char *const roles[] = {"attn_q.bias", "attn_k.bias", "attn_v.bias"};
    if (a->shape.qkv_biases == TENSOR_ABSENT || !build_has(b, "attn_qkv.bias")) {
        for (int i = 0; i < N_PROJECTIONS; i++)
            a->biases[i] = build_vector_if(b, a->shape.qkv_biases, roles[i], a->n_rows[i], 1);
        return;
    }
    struct tensor all = build_take(b, "attn_qkv.bias", a->n_rows[Q] + 2 * a->n_rows[K], 1);
    if (!b->has_failed && is_quantized(all.type))
        build_fail(b, ENOTSUP, "a quantized attn_qkv.bias is not supported");
    all.n_rows = all.n_cols; /* so that it can be cut between any two values */
    all.n_cols = 1;
    for (uint32_t i = 0, first = 0; i < N_PROJECTIONS; first += a->n_rows[i++])
        a->biases[i] = build_vector_of(b, tensor_rows(all, first, a->n_rows[i]));
}

void add_attention(struct builder *b, uint32_t layer, const struct attention_shape *shape) {
    static const struct block_ops ops = {measure, emit, add_state, NULL, store};
    if (shape->groups.count) {
        add_compressed_attention(b, layer, shape, NULL);
        return;
    }
    if (shape->latent.size) {
        add_latent_attention(b, layer, shape);
        return;
    }
    struct attention_block *a = build_block(b, &ops, sizeof *a, layer);
    uint32_t n_embd = b->model->n_embd, head_size = shape->head_size;
    a->shape = *shape;
    a->n_rows[Q] = shape->n_heads * head_size * (shape->is_gated ? 2 : 1);
    a->n_rows[K] = a->n_rows[V] = shape->n_kv_heads * head_size;

    const struct tensor_part parts[] = {{"attn_q.weight", a->n_rows[Q]},
                                        {"attn_k.weight", a->n_rows[K]},
                                        {"attn_v.weight", a->n_rows[V]}};
    struct unit qkv = {.product = TRACE_QKV, .n_tensors = N_PROJECTIONS};
    if (shape->norms_values && !build_has(b, "attn_qkv.weight") && !build_has(b, parts[V].role))
        a->n_rows[--qkv.n_tensors] = 0;
    build_take_parts(b, "attn_qkv.weight", n_embd, parts, qkv.n_tensors, qkv.tensors);
    a->qkv = build_unit(b, qkv);
    if (shape->n_best_blocks) a->indexer = indexer_take(b, shape->n_best_blocks);
    a->output =
        build_product(b, TRACE_ATTN_OUT, "attn_output.weight", shape->n_heads * head_size, n_embd);

    a->norm = build_input_norm(b, "attn_norm.weight");
    take_biases(b, a);
    a->q_norm = build_vector_if(b, shape->head_norms, "attn_q_norm.weight", head_size, 1);
    a->k_norm = build_vector_if(b, a->q_norm ? TENSOR_NEEDED : TENSOR_ABSENT, "attn_k_norm.weight",
                                head_size, 1);
    if (shape->norms_across_heads) take_norms_across_heads(b, a);
    a->sinks = build_vector_if(b, shape->sinks, "attn_sinks.weight", shape->n_heads, 1);
    a->output_bias = build_vector_if(b, shape->output_bias, "attn_output.bias", n_embd, 1);
    if (shape->has_post_norm)
        a->post_norm = build_vector(b, "post_attention_norm.weight", n_embd, 1);
}
