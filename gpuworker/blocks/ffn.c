#include "gpuworker/blocks/ffn.h"

#include "gpuworker/blocks/moe.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct ffn_block {
    struct block base;
    uint32_t width;
    enum kern_gating gating;
    uint32_t gate_up, down; /* units */
    const struct vector *norm;
    struct ffn_ending ending;
};

static const struct ffn_block *ffn_of(const struct block *block) {
    return CONTAINER_OF(block, const struct ffn_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    (void)limits;
    const struct ffn_block *ffn = ffn_of(block);
    return ffn->width + (ffn->ending.norm ? ffn->ending.norm->tensor.n_cols : 0);
}

static float *gate_and_up(const struct ffn_block *ffn, struct forward *f) {
    struct kern_matmul op = forward_from_residual(f, ffn->norm);
    op.epilogue = KERN_SWIGLU;
    op.gating = ffn->gating;
    op.y[0] = forward_take(f, ffn->width);
    forward_matmul(f, ffn->gate_up, op);
    return op.y[0];
}

/* Returns where the result is. */
static float *down(const struct ffn_block *ffn, struct forward *f, const float *inner) {
    struct kern_matmul op = forward_block_result(f, inner, ffn->ending.norm);
    forward_matmul(f, ffn->down, op);
    return op.y[0];
}

/* The CPU takes the first product or both. */
static float *share_with_cpu(const struct ffn_block *ffn, struct forward *f) {
    struct forward host = forward_on_cpu(f);
    size_t n_embd = f->program->model->n_embd, column_bytes = sizeof(float) * f->n_tokens;
    schedule_to_host(f->schedule, host.x, f->x, column_bytes * n_embd);
    float *host_inner = gate_and_up(ffn, &host);
    if (forward_is_on_cpu(f, ffn->down)) {
        float *result = ffn->ending.norm ? forward_take(f, n_embd) : f->x;
        schedule_to_device(f->schedule, result, down(ffn, &host, host_inner),
                           column_bytes * n_embd);
        return result;
    }
    float *inner = forward_take(f, ffn->width);
    schedule_to_device(f->schedule, inner, host_inner, column_bytes * ffn->width);
    return down(ffn, f, inner);
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct ffn_block *ffn = ffn_of(block);
    const float *result = forward_is_on_cpu(f, ffn->gate_up) ? share_with_cpu(ffn, f)
                                                             : down(ffn, f, gate_and_up(ffn, f));
    if (ffn->ending.norm)
        forward_add_normed(f, block->layer, result, ffn->ending.norm, ffn->ending.scale);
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

struct ffn_shape ffn_read_deepseek(struct builder *b) {
    struct ffn_shape shape = ffn_read(b, FFN_SIGMOID_EXPERTS);
    shape.is_shared_ungated = true;
    shape.shared_width = shape.expert_width *
                         key_count(b, "expert_shared_count", KERN_MAX_COLS / shape.expert_width, 0);
    uint32_t count = key_u32(b, "leading_dense_block_count", 0);
    if (count >= b->model->n_layers)
        key_refuse(b, "leading_dense_block_count", "a mixture in which no layer has experts");
    else
        b->model->n_leading_dense = count;
    if (count) shape.width = key_count(b, "feed_forward_length", KERN_MAX_COLS, 0);
    return shape;
}

struct ffn_ending ffn_take_ending(struct builder *b, const struct ffn_shape *shape) {
    if (!shape->has_post_norms) return (struct ffn_ending){0};
    struct ffn_ending ending = {.norm =
                                    build_vector(b, "post_ffw_norm.weight", b->model->n_embd, 1)};
    ending.scale = build_vector_if(b, TENSOR_OPTIONAL, "layer_output_scale.weight", 1, 1);
    return ending;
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
    ffn->gating = shape->gating;
    ffn->ending = ffn_take_ending(b, shape);
}
