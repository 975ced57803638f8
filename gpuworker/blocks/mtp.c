#include "gpuworker/blocks/mtp.h"

#include "gpuworker/blocks/head.h"
#include "gpuworker/blocks/hyper.h"
#include "gpuworker/pass/forward.h"

struct mtp_input_block {
    struct block base; /* its one unit is eh_proj */
    uint32_t n_residual;
    const struct vector *embedding_norm, *hidden_norm;
    const struct vector *output_norms[WORK_N_ROLES]; /* which make h of each one's, or NULL */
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

/* op.n_rows counts tokens. */
static void norm(const struct forward *f, struct kern_norm op, const struct vector *gain) {
    const struct model *model = f->program->model;
    op.n_rows *= model->n_streams;
    op.n_cols = model->n_embd;
    op.gain = forward_vector(f, gain);
    op.norm_eps = model->norm_eps;
    if (op.y_stride == 0) op.y_stride = op.n_cols;
    if (op.n_rows) schedule_norm(f->schedule, model->n_layers, op);
}

/* Each stream becomes their mean. */
static void level_streams(const struct forward *f, float *streams, uint32_t n_tokens) {
    const struct model *model = f->program->model;
    schedule_mhc(f->schedule, model->n_layers,
                 (struct kern_mhc){KERN_MHC_WRITE, n_tokens, model->n_embd, .streams = streams});
}

/* Returns the h of the batch's tokens, followed by that of their parents from earlier passes. */
static float *gather_hidden(const struct mtp_input_block *input, struct forward *f,
                            const float *residual) {
    const struct batch *batch = f->batch;
    size_t width = input->n_residual, row_bytes = sizeof(float) * width;
    float *h = forward_take(f, 2 * width), *earlier = h + f->n_tokens * width;

    uint32_t n_earlier = batch->n_earlier[WORK_TARGET] + batch->n_earlier[WORK_DRAFT];
    schedule_to_device(f->schedule, earlier, batch->earlier, n_earlier * row_bytes);
    bool takes_mean = f->program->model->mixing == MIXING_MHC_THEN_MEAN;
    if (residual && (takes_mean || !input->output_norms[WORK_TARGET])) {
        schedule_move(f->schedule, h, residual, f->n_tokens * row_bytes);
        residual = h;
    }
    if (!input->output_norms[WORK_TARGET]) return h;
    if (takes_mean)
        level_streams(f, residual ? h : earlier, (residual ? f->n_tokens : 0) + n_earlier);
    if (residual)
        norm(f, (struct kern_norm){f->n_tokens, .x = residual, .y = h},
             input->output_norms[WORK_TARGET]);
    for (int role = 0; role < WORK_N_ROLES; earlier += batch->n_earlier[role++] * width)
        norm(f, (struct kern_norm){batch->n_earlier[role], .x = earlier, .y = earlier},
             input->output_norms[role]);
    return h;
}

/* Turns the embeddings in f->x into the layer's input. `residual` is the target's for the same
 * tokens, or NULL if no token's parent is among them. */
static void join(const struct mtp_input_block *input, struct forward f, const float *residual) {
    const struct model *model = f.program->model;
    size_t n_embd = model->n_embd;
    float *joined = forward_take(&f, (size_t)2 * input->n_residual);
    const float *h = gather_hidden(input, &f, residual);

    struct kern_norm half = {f.n_tokens, .x = f.x, .y = joined, .y_stride = 2 * model->n_embd};
    norm(&f, half, input->embedding_norm);
    half.x = h;
    half.rows = forward_input(&f, f.batch->parents_at);
    half.y += n_embd;
    half.n_streams = model->n_streams;
    norm(&f, half, input->hidden_norm);

    /* Each stream is a token to the product, so there can be more than one product takes. */
    uint32_t n_rows = f.n_tokens * model->n_streams;
    for (uint32_t first = 0; first < n_rows; first += f.n_tokens) {
        f.n_tokens = (uint32_t)min_u64(n_rows - first, f.ws->n_tokens);
        struct kern_matmul product = {.x = joined + 2 * n_embd * first,
                                      .y = {f.x + n_embd * first}};
        forward_matmul(&f, input->base.first_unit, product);
    }
}

static size_t measure_input(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    return (size_t)4 * input_of(block)->n_residual;
}

static void emit_input(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    join(input_of(block), *f, NULL);
}

static size_t measure_store(const struct block *block, struct kern_limits *limits) {
    const struct mtp_store_block *store = store_of(block);
    return store->input->n_residual +
           max_u64(measure_input(&store->input->base, limits),
                   store->attention->ops->measure(store->attention, limits));
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    const struct mtp_store_block *store = store_of(block);
    layout->n_hidden = store->input->n_residual;
    return store->attention->ops->add_state(store->attention, layout);
}

/* The head has yet to read the target's residual, so the layer works on one of its own. */
static void emit_store(const struct block *block, struct forward *f, uint32_t slot) {
    const struct mtp_store_block *store = store_of(block);
    const float *residual = f->x;
    f->x = forward_take(f, store->input->n_residual);
    schedule_to_device(f->schedule, f->x, f->batch->mtp_embeddings,
                       sizeof *f->x * f->n_tokens * store->input->n_residual);
    join(store->input, *f, residual);
    store->attention->ops->store(store->attention, f, slot);
}

/* Each part that the layer lacks is the target's. */
static const struct block *add_own_head(struct builder *b) {
    static const char norm_role[] = "nextn.shared_head_norm.weight";
    static const char matrix_role[] = "nextn.shared_head_head.weight";
    const struct model *m = b->model;
    const struct head_block *targets = head_of(m->layers.head);
    hyper_begin(b, m->n_layers, "nextn.hc_head", true);
    struct head_block *head = add_head(b, m->n_layers);
    head->norm = targets->norm && build_has(b, norm_role) ? build_vector(b, norm_role, m->n_embd, 1)
                                                          : targets->norm;
    head->base.first_unit = build_has(b, matrix_role)
                                ? build_product(b, TRACE_OUTPUT, matrix_role, m->n_embd, m->n_vocab)
                                : targets->base.first_unit;
    head->base.n_units = 1;
    return hyper_end(b);
}

void add_mtp(struct builder *b, const struct attention_shape *attention,
             const struct ffn_shape *ffn) {
    static const struct block_ops input_ops = {.measure = measure_input, .emit = emit_input};
    static const struct block_ops store_ops = {measure_store, emit_store, add_state, NULL, NULL};
    static const char table_role[] = "nextn.embed_tokens.weight";
    if (!b->mtp_shards) return;
    struct model *m = b->model;
    b->shards = b->mtp_shards;
    m->mtp.first_block = m->n_blocks;

    struct mtp_input_block *input = build_block(b, &input_ops, sizeof *input, m->n_layers);
    input->n_residual = model_n_residual(m);
    input->embedding_norm = build_vector(b, "nextn.enorm.weight", m->n_embd, 1);
    input->hidden_norm = m->mixing == MIXING_GATED
                             ? build_vector(b, "nextn.hnorm.weight", input->n_residual, 1)
                             : build_vector_for_streams(b, "nextn.hnorm.weight");
    build_product(b, TRACE_MTP_IN, "nextn.eh_proj.weight", 2 * m->n_embd, m->n_embd);
    hyper_begin(b, m->n_layers, "hc_attn", false);
    add_attention(b, m->n_layers, attention);
    uint32_t n_to_store = m->n_units - 1 - input->base.first_unit; /* up to attention's output */
    const struct block *attends = hyper_end(b);
    hyper_begin(b, m->n_layers, "hc_ffn", false);
    add_ffn(b, m->n_layers, ffn);
    hyper_end(b);
    m->mtp.n_blocks = m->n_blocks - m->mtp.first_block;

    m->mtp.head = add_own_head(b);
    m->mtp.embedding =
        build_has(b, table_role) ? add_embedding(b, table_role) : m->layers.embedding;
    if (m->mixing != MIXING_MHC) {
        input->output_norms[WORK_TARGET] = head_of(m->layers.head)->norm;
        input->output_norms[WORK_DRAFT] = head_of(m->mtp.head)->norm;
    }

    struct mtp_store_block *store = build_block(b, &store_ops, sizeof *store, m->n_layers);
    store->base.first_unit = input->base.first_unit;
    store->base.n_units = n_to_store;
    store->input = input;
    store->attention = attends;
    m->mtp_store = &store->base;
}
