#include "gpuworker/blocks/latent.h"

#include <errno.h>
#include <math.h>

#include "gpuworker/blocks/lightning.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { QUERY, LATENT, TURNED_KEY, N_PROJECTIONS };
enum { STACK_MULTIPLE = 32 }; /* of the rows that each head has in a stack */

struct latent_block {
    struct block base;
    struct attention_shape shape;
    uint32_t n_rows[N_PROJECTIONS];
    uint32_t input, queries, into_latent, out_of_latent, output; /* units */
    const struct vector *norm, *latent_norm;
    const struct vector *query_norm; /* NULL if the input gives whole queries */
    struct lightning indexer;        /* its queries come first in their unit */
};

static const struct latent_block *latent_of(const struct block *block) {
    return CONTAINER_OF(block, const struct latent_block, base);
}

/* The heads' values take the place of their queries. */
static size_t n_head_floats(const struct attention_shape *s) {
    return s->n_heads * max_u64(s->latent.key_size, s->latent.value_size);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct latent_block *l = latent_of(block);
    const struct attention_shape *s = &l->shape;
    attention_raise_limits(s, limits);
    limits->n_stack_cols = (uint32_t)max_u64(s->latent.size, s->latent.key_size);
    return lightning_measure(&l->indexer, limits) + s->latent.query_rank + s->head_size +
           n_head_floats(s) + (size_t)s->n_heads * s->latent.size;
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    lightning_add_state(&latent_of(block)->indexer, layout);
    return attention_add_state(&latent_of(block)->shape, layout);
}

/* Appends the first product, and returns the attention that stores its key. With `queries` NULL,
 * it leaves those out. */
static struct kern_attention project(const struct latent_block *l, struct forward *f, uint32_t slot,
                                     float *queries) {
    struct kern_attention op = attention_in(&l->shape, f, slot);
    struct kern_matmul input = forward_from_residual(f, l->norm);
    if (queries) input.y[input.n_matrices++] = queries;
    input.y[input.n_matrices++] = op.k = op.v = forward_take(f, l->n_rows[LATENT]);
    if (l->n_rows[TURNED_KEY])
        input.y[input.n_matrices++] = op.k = forward_take(f, l->n_rows[TURNED_KEY]);
    forward_matmul(f, l->input, input);
    schedule_norm(f->schedule, l->base.layer, forward_norm(f, op.v, l->latent_norm, op.v));
    return op;
}

/* From their low rank to `heads`, beside the indexer's, if that has a choice to make. */
static void raise_queries(const struct latent_block *l, struct forward *f,
                          struct kern_attention *op, const float *low, float *heads) {
    struct kern_select select = lightning_store(&l->indexer, f, l->norm, op);
    float *to_choose = lightning_attach(&l->indexer, f, &select, op);
    struct kern_matmul product = {
        .x = low, .norm = forward_vector(f, l->query_norm), .norm_eps = op->norm_eps};
    if (to_choose) product.y[product.n_matrices++] = to_choose;
    product.y[product.n_matrices++] = heads;
    forward_matmul(f, l->queries, product);
    if (to_choose) lightning_choose(&l->indexer, f, &select, to_choose);
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    const struct latent_block *l = latent_of(block);
    const struct latent_shape *sizes = &l->shape.latent;
    uint32_t n_heads = l->shape.n_heads;
    float *heads = forward_take(f, n_head_floats(&l->shape));
    float *low = l->query_norm ? forward_take(f, sizes->query_rank) : heads;
    struct kern_attention op = project(l, f, slot, low);
    if (l->query_norm) raise_queries(l, f, &op, low, heads);

    /* A head's query ends with the part that turns. */
    op.q = op.out = forward_take(f, (size_t)n_heads * sizes->size);
    op.q_turned = heads + (sizes->key_size - l->n_rows[TURNED_KEY]);
    op.q_turned_stride = sizes->key_size;
    forward_matmul(f, l->into_latent,
                   (struct kern_matmul){
                       .x = heads, .y = {op.q}, .n_heads = n_heads, .x_stride = sizes->key_size});
    schedule_attention(f->schedule, block->layer, op);
    forward_matmul(f, l->out_of_latent,
                   (struct kern_matmul){
                       .x = op.out, .y = {heads}, .n_heads = n_heads, .x_stride = sizes->size});
    forward_matmul(f, l->output, forward_into_residual(f, heads));
}

static void store(const struct block *block, struct forward *f, uint32_t slot) {
    const struct latent_block *l = latent_of(block);
    struct kern_attention op = project(l, f, slot, NULL);
    lightning_store(&l->indexer, f, l->norm, &op);
    schedule_attention(f->schedule, block->layer, op);
}

static uint32_t read_size(struct builder *b, const char *key, uint32_t most, uint32_t multiple) {
    uint32_t size = key_count(b, key, most, 0);
    if (size % multiple)
        build_fail(b, ENOTSUP, "%s.%s is %u; ntx takes multiples of %u", b->architecture, key, size,
                   multiple);
    return size;
}

struct attention_shape latent_read_unturned(struct builder *b) {
    if (shards_has(b->shards, "blk.*.attn_kv_b.weight") &&
        !shards_has(b->shards, "blk.*.attn_k_b.weight"))
        build_fail(b, ENOTSUP,
                   "attn_kv_b in one tensor, as in files from before May 2025, is not supported; "
                   "download a newer file, or convert the model again with llama.cpp's "
                   "convert_hf_to_gguf.py");
    struct latent_shape sizes = {
        .size = read_size(b, "attention.kv_lora_rank", KERN_MAX_HEAD_SIZE, STACK_MULTIPLE),
        .query_rank = key_u32(b, "attention.q_lora_rank", 0)};
    sizes.key_size =
        read_size(b, "attention.key_length_mla", KERN_MAX_HEAD_SIZE, KERN_COL_MULTIPLE);
    sizes.value_size =
        read_size(b, "attention.value_length_mla", KERN_MAX_HEAD_SIZE, STACK_MULTIPLE);
    if (!key_bool(b, "attention.causal", true))
        key_refuse(b, "attention.causal", "attending to later tokens");
    return (struct attention_shape){
        .n_heads = key_count(b, "attention.head_count", KERN_MAX_COLS / sizes.value_size, 0),
        .n_kv_heads = 1,
        .head_size = sizes.size,
        .scale = 1 / sqrtf((float)sizes.key_size),
        .latent = sizes};
}

struct attention_shape latent_read(struct builder *b) {
    struct attention_shape s = latent_read_unturned(b);
    uint32_t most_turned = (uint32_t)min_u64(KERN_MAX_TURNED_SIZE, s.latent.key_size - 1);
    uint32_t n_turned = read_size(b, "rope.dimension_count", most_turned, KERN_COL_MULTIPLE);
    rope_read(b, n_turned, ROPE_ADJACENT);
    if (key_count(b, "attention.head_count_kv", KERN_MAX_COLS, 0) != 1)
        key_refuse(b, "attention.head_count_kv", "more than one latent");
    s.head_size += n_turned;
    s.scale = rope_move_temperature(b) / sqrtf((float)s.latent.key_size);
    return s;
}

/* A matrix for each head, as one tensor. */
static uint32_t take_stack(struct builder *b, enum trace_kind product, const char *role,
                           uint32_t n_cols, uint32_t n_rows, uint32_t n_heads) {
    struct tensor all = build_take_whole_stack(b, role, n_cols, n_rows, n_heads);
    return build_unit(b, (struct unit){.product = product, .n_tensors = 1, .tensors = {all}});
}

static void take_queries(struct builder *b, struct latent_block *l) {
    const struct attention_shape *s = &l->shape;
    uint32_t rank = s->latent.query_rank;
    struct unit unit = {.product = TRACE_QKV};
    if (l->indexer.chooses)
        unit.tensors[unit.n_tensors++] =
            build_take(b, "indexer.attn_q_b.weight", rank, lightning_n_queries(&s->lightning));
    unit.tensors[unit.n_tensors++] =
        build_take(b, "attn_q_b.weight", rank, s->n_heads * s->latent.key_size);
    l->queries = build_unit(b, unit);
    l->query_norm = build_vector(b, "attn_q_a_norm.weight", rank, 1);
}

void add_latent_attention(struct builder *b, uint32_t layer, const struct attention_shape *shape) {
    static const struct block_ops ops = {measure, emit, add_state, NULL, store};
    struct latent_block *l = build_block(b, &ops, sizeof *l, layer);
    const struct latent_shape *sizes = &shape->latent;
    uint32_t n_embd = b->model->n_embd, n_heads = shape->n_heads, rank = sizes->query_rank;
    l->shape = *shape;
    l->n_rows[QUERY] = rank ? rank : n_heads * sizes->key_size;
    l->n_rows[LATENT] = sizes->size;
    l->n_rows[TURNED_KEY] = shape->head_size - sizes->size;

    struct unit input = {.product = TRACE_QKV,
                         .n_tensors = l->n_rows[TURNED_KEY] ? N_PROJECTIONS : TURNED_KEY};
    input.tensors[QUERY] =
        build_take(b, rank ? "attn_q_a.weight" : "attn_q.weight", n_embd, l->n_rows[QUERY]);
    struct tensor key = build_take(b, "attn_kv_a_mqa.weight", n_embd, shape->head_size);
    input.tensors[LATENT] = tensor_rows(key, 0, sizes->size);
    input.tensors[TURNED_KEY] = tensor_rows(key, sizes->size, l->n_rows[TURNED_KEY]);
    l->input = build_unit(b, input);
    if (shape->lightning.n_heads && rank == 0)
        key_refuse(b, "attention.q_lora_rank", "an indexer beside queries without a low rank");
    l->indexer = lightning_take(b, &shape->lightning);
    if (rank) take_queries(b, l);
    l->into_latent = take_stack(b, TRACE_QKV, "attn_k_b.weight",
                                sizes->key_size - l->n_rows[TURNED_KEY], sizes->size, n_heads);
    l->out_of_latent =
        take_stack(b, TRACE_ATTN_OUT, "attn_v_b.weight", sizes->size, sizes->value_size, n_heads);
    l->output =
        build_product(b, TRACE_ATTN_OUT, "attn_output.weight", n_heads * sizes->value_size, n_embd);
    l->norm = build_input_norm(b, "attn_norm.weight");
    l->latent_norm = build_vector(b, "attn_kv_a_norm.weight", sizes->size, 1);
}
