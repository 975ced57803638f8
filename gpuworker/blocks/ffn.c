#include "gpuworker/blocks/ffn.h"

#include "gpuworker/blocks/moe.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct ffn_block {
    struct block base;
    uint32_t width;
    uint32_t gate_up, down; /* units */
    const struct vector *norm;
};

static const struct ffn_block *ffn_of(const struct block *block) {
    return CONTAINER_OF(block, const struct ffn_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    return ffn_of(block)->width;
}

static float *gate_and_up(const struct ffn_block *ffn, struct forward *f) {
    struct kern_matmul op = forward_from_residual(f, ffn->norm);
    op.epilogue = KERN_SWIGLU;
    op.y[0] = forward_take(f, ffn->width);
    forward_matmul(f, ffn->gate_up, op);
    return op.y[0];
}

static void down(const struct ffn_block *ffn, const struct forward *f, const float *inner) {
    forward_matmul(f, ffn->down, forward_into_residual(f, inner));
}

/* The CPU may take the first product or both. */
static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct ffn_block *ffn = ffn_of(block);
    if (!forward_is_on_cpu(f, ffn->gate_up)) {
        down(ffn, f, gate_and_up(ffn, f));
        return;
    }
    struct forward host = forward_on_cpu(f);
    size_t column_bytes = sizeof(float) * f->n_tokens;
    size_t x_bytes = column_bytes * f->program->model->n_embd;
    schedule_to_host(f->schedule, host.x, f->x, x_bytes);
    float *host_inner = gate_and_up(ffn, &host);
    if (forward_is_on_cpu(f, ffn->down)) {
        down(ffn, &host, host_inner);
        schedule_to_device(f->schedule, f->x, host.x, x_bytes);
    } else {
        float *inner = forward_take(f, ffn->width);
        schedule_to_device(f->schedule, inner, host_inner, column_bytes * ffn->width);
        down(ffn, f, inner);
    }
}

struct ffn_shape ffn_read(struct builder *b, unsigned kinds) {
    struct ffn_shape shape = {.norm_role = "ffn_norm.weight"};
    if (key_u32(b, "expert_count", 0) == 0 && kinds & FFN_DENSE)
        shape.width = key_count(b, "feed_forward_length", KERN_MAX_COLS, 0);
    else if (kinds & (FFN_EXPERTS | FFN_SIGMOID_EXPERTS))
        moe_read(b, &shape, kinds & FFN_SIGMOID_EXPERTS);
    else
        key_refuse(b, "expert_count", "a mixture of experts in this architecture");
    return shape;
}

void ffn_read_leading_dense(struct builder *b, struct ffn_shape *shape) {
    uint32_t count = key_u32(b, "leading_dense_block_count", 0);
    if (count >= b->model->n_layers)
        key_refuse(b, "leading_dense_block_count", "a mixture in which no layer has experts");
    else
        b->model->n_leading_dense = count;
    if (count) shape->width = key_count(b, "feed_forward_length", KERN_MAX_COLS, 0);
}

void add_ffn(struct builder *b, uint32_t layer, const struct ffn_shape *shape) {
    static const struct block_ops ops = {.measure = measure, .emit = emit};
    if (b->model->n_experts && layer >= b->model->n_leading_dense) {
        add_moe(b, layer, shape);
        return;
    }
    struct ffn_block *ffn = build_block(b, &ops, sizeof *ffn, layer);
    uint32_t n_embd = b->model->n_embd, width = ffn->width = shape->width;
    struct unit first = {.share = UNIT_SHARED_FIRST, .product = TRACE_GATE_UP, .n_tensors = 2};
    struct unit second = {.share = UNIT_SHARED_SECOND, .product = TRACE_DOWN, .n_tensors = 1};
    /* In a mixture, the CPU's share is of the experts. */
    if (b->model->n_experts) first.share = second.share = UNIT_NOT_SHARED;
    first.tensors[0] = build_take(b, "ffn_gate.weight", n_embd, width);
    first.tensors[1] = build_take(b, "ffn_up.weight", n_embd, width);
    second.tensors[0] = build_take(b, "ffn_down.weight", width, n_embd);
    ffn->gate_up = build_unit(b, first);
    ffn->down = build_unit(b, second);
    ffn->norm = build_for_cpu(b, build_vector(b, shape->norm_role, n_embd, 1));
}
