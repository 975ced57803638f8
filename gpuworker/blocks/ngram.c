#include "gpuworker/blocks/ngram.h"

#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct ngram_block {
    struct block base; /* its one unit makes the keys and the value */
    const struct model *model;
    const struct vector *key_norm, *query_norm, *conv_norm, *taps;
};

static const struct ngram_block *ngram_of(const struct block *block) {
    return CONTAINER_OF(block, const struct ngram_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    const struct model *model = ngram_of(block)->model;
    return (size_t)model_n_residual(model) + model->n_embd;
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    const struct model *model = ngram_of(block)->model;
    layout->n_ngram_rows = (KERN_NGRAM_TAPS - 1) * model->ngrams.size;
    layout->n_ngram_channels = model_n_residual(model);
    return 0;
}

static struct kern_history history_of(const struct forward *f) {
    const struct state_layout *layout = &f->program->state;
    return (struct kern_history){
        layout->n_ngram_rows, layout->n_ngram_channels,
        forward_recurrent_frames(f, STATE_RECURRENT, layout->n_delta_layers),
        forward_recurrent_frames(f, STATE_GUESSES, layout->n_delta_layers)};
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct ngram_block *n = ngram_of(block);
    const struct model *model = n->model;
    const struct batch *batch = f->batch;
    void *rows = f->memory + f->ws->input_at + batch->ngrams_at;
    schedule_ngram_rows(f->schedule, block->layer, f->ngrams);
    schedule_to_device(f->schedule, rows, batch_input(batch, batch->ngrams_at),
                       sizeof(float) * f->n_tokens * model->n_embd);
    struct kern_matmul product = {.x = rows};
    product.y[0] = forward_take(f, model_n_residual(model));
    product.y[1] = forward_take(f, model->n_embd);
    forward_matmul(f, block->first_unit, product);

    struct kern_ngram op = {
        .history = history_of(f),
        .n_tokens = f->n_tokens,
        .n_streams = model->n_streams,
        .n_embd = model->n_embd,
        .x = f->x,
        .keys = product.y[0],
        .value = product.y[1],
        .key_norm = forward_vector(f, n->key_norm),
        .query_norm = forward_vector(f, n->query_norm),
        .conv_norm = forward_vector(f, n->conv_norm),
        .norm_eps = model->norm_eps,
        .taps = forward_vector(f, n->taps),
        .n_spans = batch->n_parts,
        .spans = forward_input(f, batch->spans_at[STATE_RECURRENT]),
        .tables = forward_input(f, batch->tables_at),
    };
    schedule_ngram(f->schedule, block->layer, op);
}

static void replay(const struct block *block, const struct forward *f, uint32_t slot,
                   const struct replay *path) {
    (void)slot;
    schedule_history_commit(f->schedule, block->layer,
                            (struct kern_history_commit){history_of(f), path->state, path->is_empty,
                                                         path->n_guesses, path->cells});
}

void add_ngram(struct builder *b, uint32_t layer) {
    static const struct block_ops ops = {measure, emit, add_state, replay, NULL};
    struct ngram_block *n = build_block(b, &ops, sizeof *n, layer);
    const struct model *m = n->model = b->model;
    uint32_t n_channels = model_n_residual(m);
    if (key_count(b, "ple.conv_kernel", KERN_MAX_COLS, 0) != KERN_NGRAM_TAPS)
        key_refuse(b, "ple.conv_kernel", "a convolution with other than 4 taps");

    struct unit unit = {.product = TRACE_NGRAM, .n_tensors = 2};
    unit.tensors[0] = build_take(b, "ple_key.weight", m->n_embd, n_channels);
    unit.tensors[1] = build_take(b, "ple_value.weight", m->n_embd, m->n_embd);
    build_unit(b, unit);
    n->key_norm = build_vector(b, "ple_norm_key.weight", n_channels, 1);
    n->query_norm = build_vector(b, "ple_norm_query.weight", n_channels, 1);
    n->conv_norm = build_vector(b, "ple_norm_conv.weight", n_channels, 1);
    n->taps = build_vector(b, "ple_conv1d.weight", KERN_NGRAM_TAPS, n_channels);
}
