#include "gpuworker/blocks/mhc.h"

#include "gpuworker/blocks/hyper.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { MAX_ROUNDS = 1000 };

struct mhc_block {
    struct block base; /* its one unit gives the mixes; without one, it takes the streams' mean */
    uint32_t n_embd, n_mixes, n_rounds;
    float eps;
    bool is_head;
    const struct vector *scales, *bases;
};

static const struct mhc_block *mhc_of(const struct block *block) {
    return CONTAINER_OF(block, const struct mhc_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct mhc_block *h = mhc_of(block);
    return 2 * h->n_embd + h->n_mixes +
           (h->is_head ? 0 : block->inner->ops->measure(block->inner, limits));
}

/* Makes `f` the inner block's view, and returns the step that adds its output to the streams. */
static struct kern_mhc read_streams(const struct mhc_block *h, struct forward *f) {
    const struct model *model = f->program->model;
    struct kern_mhc op = {.step = KERN_MHC_READ,
                          .n_tokens = f->n_tokens,
                          .n_cols = h->n_embd,
                          .streams = f->x,
                          .n_mixes = h->n_mixes,
                          .scales = forward_vector(f, h->scales),
                          .bases = forward_vector(f, h->bases),
                          .n_rounds = h->n_rounds,
                          .eps = h->eps,
                          .norm_eps = model->norm_eps};
    op.input = f->x = forward_take(f, h->n_embd);
    op.output = f->update = forward_take(f, h->n_embd);
    if (h->n_mixes) {
        op.mixes = forward_take(f, h->n_mixes);
        forward_matmul(f, h->base.first_unit,
                       (struct kern_matmul){.x = op.streams, .y = {op.mixes}});
    }
    schedule_mhc(f->schedule, (uint32_t)min_u64(h->base.layer, model->n_layers), op);
    op.step = KERN_MHC_WRITE;
    return op;
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    struct kern_mhc write = read_streams(mhc_of(block), f);
    block->inner->ops->emit(block->inner, f, slot);
    if (!mhc_of(block)->is_head) schedule_mhc(f->schedule, block->layer, write);
}

static void store(const struct block *block, struct forward *f, uint32_t slot) {
    read_streams(mhc_of(block), f);
    block->inner->ops->store(block->inner, f, slot);
}

void add_mhc(struct builder *b, uint32_t layer, const char *prefix, bool is_head) {
    static const struct block_ops ops = {measure, emit, hyper_add_state, hyper_replay, store};
    const struct model *m = b->model;
    struct mhc_block *h = build_block(b, &ops, sizeof *h, layer);
    h->n_embd = m->n_embd;
    h->is_head = is_head;
    if (m->mixing == MIXING_MHC_THEN_MEAN && layer >= m->n_layers) return;

    /* An MTP layer's head has the model's names, and in a companion file tensors of its own. */
    if (is_head) {
        b->layer = BUILD_NO_LAYER;
        prefix = "output_hc";
    }
    h->n_mixes = is_head ? KERN_MHC_STREAMS : KERN_MHC_WEIGHTS;
    h->n_rounds = key_count(b, "hyper_connection.sinkhorn_iterations", MAX_ROUNDS, 0);
    h->eps = key_real(b, "hyper_connection.epsilon", NAN);
    build_product(b, TRACE_HYPER, hyper_role_of(prefix, "fn").text, model_n_residual(m),
                  h->n_mixes);
    h->scales = build_vector(b, hyper_role_of(prefix, "scale").text, is_head ? 1 : 3, 1);
    h->bases = build_vector(b, hyper_role_of(prefix, "base").text, h->n_mixes, 1);
}
