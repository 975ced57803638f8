#include "gpuworker/blocks/mtp.h"

#include "gpuworker/blocks/head.h"
#include "gpuworker/pass/forward.h"

struct mtp_input_block {
    struct block base; /* its one unit is eh_proj */
    uint32_t n_embd;
    const struct vector *embedding_norm, *hidden_norm;
    const struct vector *output_norms[WORK_N_ROLES]; /* which make h of each one's residual */
};

/* The target's last block. */
struct mtp_store_block {
    struct block base;
    const struct mtp_input_block *input;
    const struct block *attention;
};

static const struct mtp_input_block *input_of(const struct block *block) {
    return CONTAINER_OF(block, const struct mtp_input_block, base);
}

static const struct mtp_store_block *store_of(const struct block *block) {
    return CONTAINER_OF(block, const struct mtp_store_block, base);
}

static void norm(const struct forward *f, struct kern_norm op, const struct vector *gain) {
    const struct model *model = f->program->model;
    op.n_cols = model->n_embd;
    op.gain = forward_vector(f, gain);
    op.norm_eps = model->norm_eps;
    if (op.y_stride == 0) op.y_stride = op.n_cols;
    if (op.n_rows) schedule_norm(f->schedule, model->n_layers, op);
}

/* Turns the embeddings in f->x into the layer's input. `residual` is the target's for the same
 * tokens, or NULL if no token's parent is among them. */
static void join(const struct mtp_input_block *input, struct forward f, const float *residual) {
    const struct batch *batch = f.batch;
    size_t n_embd = input->n_embd;
    float *joined = forward_take(&f, 2 * n_embd);
    float *h = forward_take(&f, 2 * n_embd), *earlier = h + f.n_tokens * n_embd;

    uint32_t n_earlier = batch->n_earlier[WORK_TARGET] + batch->n_earlier[WORK_DRAFT];
    schedule_to_device(f.schedule, earlier, batch->earlier, sizeof *h * n_earlier * n_embd);
    if (residual)
        norm(&f, (struct kern_norm){f.n_tokens, .x = residual, .y = h},
             input->output_norms[WORK_TARGET]);
    for (int role = 0; role < WORK_N_ROLES; earlier += batch->n_earlier[role++] * n_embd)
        norm(&f, (struct kern_norm){batch->n_earlier[role], .x = earlier, .y = earlier},
             input->output_norms[role]);

    struct kern_norm half = {f.n_tokens, .x = f.x, .y = joined, .y_stride = 2 * input->n_embd};
    norm(&f, half, input->embedding_norm);
    half.x = h;
    half.rows = forward_input(&f, batch->parents_at);
    half.y += n_embd;
    norm(&f, half, input->hidden_norm);
    forward_matmul(&f, input->base.first_unit, (struct kern_matmul){.x = joined, .y = {f.x}});
}

static size_t measure_input(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    return (size_t)4 * input_of(block)->n_embd;
}

static void emit_input(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    join(input_of(block), *f, NULL);
}

static size_t measure_store(const struct block *block, struct kern_limits *limits) {
    const struct mtp_store_block *store = store_of(block);
    return store->input->n_embd + max_u64(measure_input(&store->input->base, limits),
                                          store->attention->ops->measure(store->attention, limits));
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    const struct mtp_store_block *store = store_of(block);
    layout->n_hidden = store->input->n_embd;
    return store->attention->ops->add_state(store->attention, layout);
}

/* The head has yet to read the target's residual, so the layer works on one of its own. */
static void emit_store(const struct block *block, struct forward *f, uint32_t slot) {
    const struct mtp_store_block *store = store_of(block);
    const float *residual = f->x;
    f->x = forward_take(f, store->input->n_embd);
    schedule_to_device(f->schedule, f->x, f->batch->mtp_embeddings,
                       sizeof *f->x * f->n_tokens * store->input->n_embd);
    join(store->input, *f, residual);
    attention_store(store->attention, f, slot);
}

/* Each part that the layer lacks is the target's. */
static const struct head_block *add_own_head(struct builder *b) {
    static const char norm_role[] = "nextn.shared_head_norm.weight";
    static const char matrix_role[] = "nextn.shared_head_head.weight";
    const struct model *m = b->model;
    const struct head_block *targets = CONTAINER_OF(m->layers.head, const struct head_block, base);
    struct head_block *head = add_head(b, m->n_layers);
    head->norm = build_has(b, norm_role) ? build_vector(b, norm_role, m->n_embd, 1) : targets->norm;
    head->base.first_unit = build_has(b, matrix_role)
                                ? build_product(b, TRACE_OUTPUT, matrix_role, m->n_embd, m->n_vocab)
                                : targets->base.first_unit;
    head->base.n_units = 1;
    return head;
}

void add_mtp(struct builder *b, const struct attention_shape *attention,
             const struct ffn_shape *ffn) {
    static const struct block_ops input_ops = {.measure = measure_input, .emit = emit_input};
    static const struct block_ops store_ops = {measure_store, emit_store, add_state, NULL};
    static const char table_role[] = "nextn.embed_tokens.weight";
    if (!b->mtp_shards) return;
    struct model *m = b->model;
    b->shards = b->mtp_shards;
    m->mtp.first_block = m->n_blocks;

    struct mtp_input_block *input = build_block(b, &input_ops, sizeof *input, m->n_layers);
    input->n_embd = m->n_embd;
    input->embedding_norm = build_vector(b, "nextn.enorm.weight", m->n_embd, 1);
    input->hidden_norm = build_vector(b, "nextn.hnorm.weight", m->n_embd, 1);
    build_product(b, TRACE_MTP_IN, "nextn.eh_proj.weight", 2 * m->n_embd, m->n_embd);
    const struct block *attends = add_attention(b, m->n_layers, attention);
    add_ffn(b, m->n_layers, ffn);
    m->mtp.n_blocks = m->n_blocks - m->mtp.first_block;

    const struct head_block *head = add_own_head(b);
    m->mtp.head = &head->base;
    m->mtp.embedding =
        build_has(b, table_role) ? add_embedding(b, table_role) : m->layers.embedding;
    input->output_norms[WORK_TARGET] =
        CONTAINER_OF(m->layers.head, const struct head_block, base)->norm;
    input->output_norms[WORK_DRAFT] = head->norm;

    struct mtp_store_block *store = build_block(b, &store_ops, sizeof *store, m->n_layers);
    store->base.first_unit = input->base.first_unit;
    store->base.n_units = 2; /* eh_proj, and attention's first */
    store->input = input;
    store->attention = attends;
    m->mtp_store = &store->base;
}
