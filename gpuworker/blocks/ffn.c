#include "gpuworker/blocks/ffn.h"

#include "gpuworker/blocks/moe.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct ffn_block {
    struct block base;
    struct ffn_shape shape;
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
    return ffn_measure_gate_and_up(&ffn->shape, ffn->shape.width) +
           (ffn->ending.norm ? ffn->ending.norm->tensor.n_cols : 0);
}

size_t ffn_measure_gate_and_up(const struct ffn_shape *shape, uint32_t width) {
    return (size_t)width * (shape->dense_caps.gate > 0 ? 2 : 1);
}

float *ffn_gate_and_up(const struct ffn_shape *shape, struct forward *f, uint32_t unit,
                       const struct vector *norm) {
    const struct unit *matrices = &f->program->model->units[unit];
    uint32_t width = matrices->tensors->n_rows;
    struct kern_matmul op = forward_from_residual(f, norm);
    op.y[0] = forward_take(f, width);
    if (shape->dense_caps.gate == 0) {
        op.epilogue = KERN_SWIGLU;
        op.gating = shape->gating;
        forward_matmul(f, unit, op);
        return op.y[0];
    }
    op.y[1] = forward_take(f, width);
    forward_matmul(f, unit, op);
    schedule_gate(f->schedule, matrices->layer,
                  (struct kern_gate){shape->dense_caps, f->n_tokens, width, op.y[0], op.y[1]});
    return op.y[1];
}

static float *gate_and_up(const struct ffn_block *ffn, struct forward *f) {
    return ffn_gate_and_up(&ffn->shape, f, ffn->gate_up, ffn->norm);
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
    float *inner = forward_take(f, ffn->shape.width);
    schedule_to_device(f->schedule, inner, host_inner, column_bytes * ffn->shape.width);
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
    else if (kinds & ~FFN_DENSE)
        moe_read(b, &shape, kinds & ~FFN_DENSE);
    else
        key_refuse(b, "expert_count", "a mixture of experts in this architecture");
    return shape;
}

struct ffn_shape ffn_read_deepseek(struct builder *b, enum ffn_kinds kind) {
    struct ffn_shape shape = ffn_read(b, kind);
    shape.is_shared_ungated = true;
    uint32_t most_shared = KERN_MAX_COLS / max_u64(shape.expert_width, 1);
    shape.shared_width = shape.expert_width * key_count(b, "expert_shared_count", most_shared, 0);
    uint32_t count = key_u32(b, "leading_dense_block_count", 0);
    if (count >= b->model->n_layers)
        key_refuse(b, "leading_dense_block_count", "a mixture in which no layer has experts");
    else
        b->model->n_leading_dense = count;
    if (count) shape.width = key_count(b, "feed_forward_length", KERN_MAX_COLS, 0);
    return shape;
}

void ffn_read_clamps(struct builder *b, struct ffn_shape *shape) {
    float limit = key_real(b, "swiglu_clamp_exp", 0);
    float dense_limit = key_real(b, "swiglu_clamp_shexp", limit);
    shape->caps = (struct kern_caps){limit, limit, true};
    shape->dense_caps = (struct kern_caps){dense_limit, dense_limit, true};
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
    uint32_t n_embd = b->model->n_embd, width = shape->width;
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
    ffn->shape = *shape;
    ffn->ending = ffn_take_ending(b, shape);
}
