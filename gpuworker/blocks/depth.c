#include "gpuworker/blocks/depth.h"

#include <stdio.h>

#include "gpuworker/blocks/convolution.h"
#include "gpuworker/pass/forward.h"

float *depth_input(const struct forward *f, enum depth_input input) {
    return input == DEPTH_RESIDUAL ? f->x : forward_sum(f, input);
}

static size_t takes_nothing(const struct block *block, struct kern_limits *limits) {
    (void)block, (void)limits;
    return 0;
}

/* Starting */

struct start_block {
    struct block base;
    const struct vector *norm;
};

static void emit_start(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct vector *norm = CONTAINER_OF(block, const struct start_block, base)->norm;
    schedule_norm(f->schedule, block->layer,
                  forward_norm(f, f->x, norm, forward_sum(f, DEPTH_FIRST_SUM)));
}

void add_depth_start(struct builder *b) {
    static const struct block_ops ops = {.measure = takes_nothing, .emit = emit_start};
    struct start_block *start = build_block(b, &ops, sizeof *start, 0);
    b->layer = BUILD_NO_LAYER;
    start->norm = build_vector(b, "token_embd_norm.weight", b->model->n_embd, 1);
    b->model->n_sums = DEPTH_FIRST_SUM + 1;
}

/* Reading */

struct read_block {
    struct block base;
    enum depth_input to;
    struct depth_mix mix, message;
    uint32_t n_embd, rank; /* the latter is 0 without a message */
    uint32_t down, up;     /* units */
};

static const struct read_block *read_of(const struct block *block) {
    return CONTAINER_OF(block, const struct read_block, base);
}

static size_t measure_read(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    const struct read_block *r = read_of(block);
    return r->rank ? r->rank + (size_t)5 * r->n_embd : 0;
}

/* `normed` is NULL, or one half of rows that are twice as wide. */
static void emit_mix(const struct read_block *r, const struct forward *f, struct depth_mix mix,
                     float *y, float *normed) {
    const float *query = forward_vector(f, mix.queries) + (size_t)mix.row * r->n_embd;
    schedule_depth_mix(f->schedule, r->base.layer,
                       (struct kern_depth_mix){f->n_tokens, r->n_embd, forward_sum(f, 0),
                                               mix.chosen, query, y, normed, 2 * r->n_embd});
}

static void emit_with_message(const struct read_block *r, struct forward *f, float *x) {
    float *both = forward_take(f, (size_t)2 * r->n_embd), *message = forward_take(f, r->n_embd);
    emit_mix(r, f, r->mix, x, both);
    emit_mix(r, f, r->message, message, both + r->n_embd);

    struct kern_matmul down = {.x = both, .y = {forward_take(f, r->rank)}}, up = {.x = down.y[0]};
    for (int i = 0; i < 2; i++) up.y[i] = forward_take(f, r->n_embd);
    forward_matmul(f, r->down, down);
    forward_matmul(f, r->up, up);
    schedule_depth_update(
        f->schedule, r->base.layer,
        (struct kern_depth_update){f->n_tokens * r->n_embd, x, message, up.y[0], up.y[1]});
}

static void emit_read(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct read_block *r = read_of(block);
    float *x = depth_input(f, r->to);
    if (!r->mix.queries)
        schedule_move(f->schedule, x, forward_sum(f, (size_t)__builtin_ctzll(r->mix.chosen)),
                      sizeof *x * f->n_tokens * r->n_embd);
    else if (r->rank)
        emit_with_message(r, f, x);
    else
        emit_mix(r, f, r->mix, x, NULL);
}

static struct tensor take_gate(struct builder *b, const char *prefix, const char *name,
                               uint32_t n_cols, uint32_t n_rows) {
    char role[GGUF_MAX_NAME_BYTES];
    snprintf(role, sizeof role, "%s_%s.weight", prefix, name);
    return build_take(b, role, n_cols, n_rows);
}

void add_depth_read(struct builder *b, uint32_t layer, enum depth_input to, struct depth_mix mix,
                    const struct depth_message *message) {
    static const struct block_ops ops = {.measure = measure_read, .emit = emit_read};
    struct read_block *r = build_block(b, &ops, sizeof *r, layer);
    r->to = to;
    r->mix = mix;
    r->n_embd = b->model->n_embd;
    if (!message) return;

    r->message = message->mix;
    r->rank = message->rank;
    struct unit down = {.product = TRACE_DEPTH, .n_tensors = 1};
    struct unit up = {.product = TRACE_DEPTH, .n_tensors = 2};
    down.tensors[0] = take_gate(b, message->prefix, "down", 2 * r->n_embd, r->rank);
    up.tensors[0] = take_gate(b, message->prefix, "gain", r->rank, r->n_embd);
    up.tensors[1] = take_gate(b, message->prefix, "forget", r->rank, r->n_embd);
    r->down = build_unit(b, down);
    r->up = build_unit(b, up);
}

/* Writing */

struct write_block {
    struct block base;
    struct short_convolution convolution;
    uint32_t sum;
    bool adds;
};

static const struct write_block *write_of(const struct block *block) {
    return CONTAINER_OF(block, const struct write_block, base);
}

static void emit_write(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct write_block *w = write_of(block);
    struct kern_convolution op = convolution_in(&w->convolution, f, f->x, forward_sum(f, w->sum));
    op.adds = w->adds;
    schedule_convolution(f->schedule, block->layer, op);
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    convolution_add_state(&write_of(block)->convolution, layout);
    return 0;
}

static void replay(const struct block *block, const struct forward *f, uint32_t slot,
                   const struct replay *path) {
    (void)slot;
    convolution_replay(&write_of(block)->convolution, f, block->layer, path);
}

void add_depth_write(struct builder *b, uint32_t layer, const char *role, uint32_t sum, bool adds) {
    static const struct block_ops ops = {takes_nothing, emit_write, add_state, replay, NULL};
    struct write_block *w = build_block(b, &ops, sizeof *w, layer);
    w->convolution = convolution_take(b, role, b->model->n_embd);
    w->sum = sum;
    w->adds = adds;
    b->model->n_sums = (uint32_t)max_u64(b->model->n_sums, sum + 1);
}
