#include "gpuworker/blocks/hyper.h"

#include <errno.h>
#include <stdio.h>

#include "gpuworker/blocks/mhc.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct hyper_block {
    struct block base;
    uint32_t n_streams, n_embd, rank;
    bool is_head;
    uint32_t down, up; /* units; the first has `inject` too, but for a head */
    const struct vector *norm;
};

static const struct hyper_block *hyper_of(const struct block *block) {
    return CONTAINER_OF(block, const struct hyper_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct hyper_block *h = hyper_of(block);
    const struct block *inner = block->inner;
    size_t n_to_read = (size_t)2 * h->n_streams * h->n_embd + h->rank;
    return 2 * h->n_embd + h->n_streams +
           max_u64(n_to_read, h->is_head ? 0 : inner->ops->measure(inner, limits));
}

/* Makes `f` the inner block's view, and returns the step that adds its output to the streams. */
static struct kern_hyper_write read_streams(const struct hyper_block *h, struct forward *f) {
    uint32_t layer = f->program->model->units[h->down].layer;
    size_t n_channels = (size_t)h->n_streams * h->n_embd;
    float *streams = f->x, *injections = forward_take(f, h->n_streams);
    f->x = forward_take(f, h->n_embd);
    f->update = forward_take(f, h->n_embd);

    struct forward own = *f;
    float *normed = forward_take(&own, n_channels), *gates = forward_take(&own, n_channels);
    float *low = forward_take(&own, h->rank);
    schedule_norm(f->schedule, layer,
                  (struct kern_norm){.n_rows = f->n_tokens * h->n_streams,
                                     .n_cols = h->n_embd,
                                     .x = streams,
                                     .gain = forward_vector(f, h->norm),
                                     .norm_eps = f->program->model->norm_eps,
                                     .y = normed,
                                     .y_stride = h->n_embd,
                                     .n_streams = h->n_streams});
    forward_matmul(f, h->down, (struct kern_matmul){.x = normed, .y = {low, injections}});
    struct kern_matmul up = forward_product(f, h->up, (struct kern_matmul){.x = low, .y = {gates}});
    schedule_hyper_read(
        f->schedule, &f->program->model->units[h->up],
        (struct kern_hyper_read){up, h->n_streams, h->n_embd, normed, f->x, f->update});
    return (struct kern_hyper_write){f->n_tokens, h->n_streams, h->n_embd, streams,
                                     f->update,   injections,   {0}};
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    struct kern_hyper_write write = read_streams(hyper_of(block), f);
    block->inner->ops->emit(block->inner, f, slot);
    if (!hyper_of(block)->is_head) schedule_hyper_write(f->schedule, block->layer, write);
}

uint32_t hyper_add_state(const struct block *block, struct state_layout *layout) {
    const struct block *inner = block->inner;
    return inner->ops->add_state ? inner->ops->add_state(inner, layout) : 0;
}

void hyper_replay(const struct block *block, const struct forward *f, uint32_t slot,
                  const struct replay *path) {
    if (block->inner->ops->replay) block->inner->ops->replay(block->inner, f, slot, path);
}

static void store(const struct block *block, struct forward *f, uint32_t slot) {
    read_streams(hyper_of(block), f);
    block->inner->ops->store(block->inner, f, slot);
}

void hyper_read(struct builder *b, enum stream_mixing mixing) {
    enum { MULTIPLE = KERN_ALIGN / sizeof(float) }; /* so that each stream is aligned */
    struct model *m = b->model;
    m->n_streams = key_count(b, "hyper_connection.count", KERN_MAX_COLS / m->n_embd, 0);
    m->mixing = mixing;
    if (mixing != MIXING_GATED && m->n_streams != KERN_MHC_STREAMS)
        key_refuse(b, "hyper_connection.count", "mHC with other than 4 streams");
    if (m->n_streams == 1) key_refuse(b, "hyper_connection.count", "a single residual stream");
    if (m->n_embd % MULTIPLE)
        build_fail(b, ENOTSUP,
                   "residual streams of %u are not supported: ntx takes multiples of %d", m->n_embd,
                   MULTIPLE);
}

struct hyper_role hyper_role_of(const char *prefix, const char *part) {
    struct hyper_role role;
    snprintf(role.text, sizeof role.text, "%s_%s.weight", prefix, part);
    return role;
}

void hyper_begin(struct builder *b, uint32_t layer, const char *prefix, bool is_head) {
    static const struct block_ops ops = {measure, emit, hyper_add_state, hyper_replay, store};
    const struct model *m = b->model;
    if (m->n_streams == 1) return;
    if (m->mixing != MIXING_GATED) {
        add_mhc(b, layer, prefix, is_head);
        return;
    }
    struct hyper_block *h = build_block(b, &ops, sizeof *h, layer);
    uint32_t n_channels = model_n_residual(m);
    h->n_streams = m->n_streams;
    h->n_embd = m->n_embd;
    h->rank = key_count(b, "hyper_connection.low_rank", KERN_MAX_COLS, 0);
    h->is_head = is_head;

    struct hyper_role down_role = hyper_role_of(prefix, "down"),
                      inject_role = hyper_role_of(prefix, "inject");
    const struct tensor_part parts[] = {{down_role.text, h->rank},
                                        {inject_role.text, m->n_streams}};
    struct unit down = {.product = TRACE_HYPER, .n_tensors = is_head ? 1 : 2};
    build_take_parts(b, hyper_role_of(prefix, "down_inject").text, n_channels, parts,
                     down.n_tensors, down.tensors);
    h->down = build_unit(b, down);
    h->up = build_product(b, TRACE_HYPER, hyper_role_of(prefix, "up").text, h->rank, n_channels);
    h->norm = build_vector(b, hyper_role_of(prefix, "norm").text, n_channels, 1);
}

const struct block *hyper_end(struct builder *b) {
    struct model *m = b->model;
    if (m->n_streams > 1) {
        struct block *inner = m->blocks[--m->n_blocks];
        m->blocks[m->n_blocks - 1]->inner = inner;
    }
    return m->blocks[m->n_blocks - 1];
}
