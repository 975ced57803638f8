#include "gpuworker/blocks/relative.h"

#include "gpuworker/blocks/convolution.h"
#include "gpuworker/blocks/depth.h"
#include "gpuworker/pass/forward.h"

enum { QUERIES, GATES, TERMS, SINKS, N_FROM_QUERY }; /* the matrices of the first unit */
enum { N_SIDES = 2 };

/* Of the keys, or of the values. */
struct relative_side {
    enum depth_input input;
    const struct vector *norm;
    uint32_t unit; /* without a window, its second matrix makes the token's own taps */
    struct short_convolution convolution;
};

struct relative_block {
    struct block base;
    struct relative_shape shape;
    uint32_t from_query, output; /* units */
    struct relative_side sides[N_SIDES];
    const struct vector *norm, *query_gains, *term_gains, *table;
};

static const struct relative_block *relative_of(const struct block *block) {
    return CONTAINER_OF(block, const struct relative_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct relative_shape *shape = &relative_of(block)->shape;
    const struct attention_shape *heads = &shape->heads;
    attention_raise_limits(heads, limits);
    return (size_t)heads->n_heads * (3 * heads->head_size + shape->n_terms + 1) +
           (size_t)N_SIDES * heads->n_kv_heads * (2 * heads->head_size + KERN_CONVOLUTION_TAPS);
}

static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    const struct relative_block *r = relative_of(block);
    for (int i = 0; i < N_SIDES; i++) convolution_add_state(&r->sides[i].convolution, layout);
    return attention_add_state(&r->shape.heads, layout);
}

static struct kern_matmul project(struct forward *f, uint32_t index, enum depth_input input,
                                  const struct vector *norm) {
    const struct unit *unit = &f->program->model->units[index];
    struct kern_matmul product = forward_from_residual(f, norm);
    product.x = depth_input(f, input);
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        product.y[i] = forward_take(f, unit->tensors[i].n_rows);
    forward_matmul(f, index, product);
    return product;
}

static float *emit_side(const struct relative_block *r, struct forward *f,
                        const struct relative_side *side) {
    struct kern_matmul product = project(f, side->unit, side->input, side->norm);
    struct kern_convolution op = convolution_in(&side->convolution, f, product.y[0],
                                                forward_take(f, side->convolution.n_channels));
    op.own_taps = product.y[1];
    op.n_heads = r->shape.heads.n_kv_heads;
    schedule_convolution(f->schedule, r->base.layer, op);
    return op.y;
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    const struct relative_block *r = relative_of(block);
    const struct relative_shape *shape = &r->shape;
    const struct attention_shape *heads = &shape->heads;
    struct kern_matmul first = project(f, r->from_query, DEPTH_RESIDUAL, r->norm);
    struct kern_attention op = attention_in(heads, f, slot);
    op.q = first.y[QUERIES];
    op.k = emit_side(r, f, &r->sides[DEPTH_KEYS]);
    op.v = emit_side(r, f, &r->sides[DEPTH_VALUES]);
    op.out = forward_take(f, (size_t)heads->n_heads * heads->head_size);
    op.relative =
        (struct kern_relative){shape->n_terms, shape->n_distances, forward_vector(f, r->table),
                               first.y[TERMS], first.y[SINKS],     first.y[GATES]};

    const float *scales = heads->window_size ? NULL : op.query_scales;
    op.query_scales = NULL;
    const struct kern_clip clips[] = {
        {f->n_tokens, heads->n_heads, heads->head_size, op.q, forward_vector(f, r->query_gains),
         shape->head_limit, scales},
        {f->n_tokens, heads->n_kv_heads, heads->head_size, op.k, NULL, shape->head_limit, NULL},
        {f->n_tokens, heads->n_heads, shape->n_terms, first.y[TERMS],
         forward_vector(f, r->term_gains), shape->terms_limit, scales}};
    for (size_t i = 0; i < ARRAY_SIZE(clips); i++)
        schedule_clip(f->schedule, block->layer, clips[i]);
    schedule_attention(f->schedule, block->layer, op);
    forward_matmul(f, r->output, (struct kern_matmul){.x = op.out, .y = {f->x}});
}

static void replay(const struct block *block, const struct forward *f, uint32_t slot,
                   const struct replay *path) {
    (void)slot;
    for (int i = 0; i < N_SIDES; i++)
        convolution_replay(&relative_of(block)->sides[i].convolution, f, block->layer, path);
}

static struct relative_side take_side(struct builder *b, const struct relative_block *r,
                                      enum depth_input which) {
    static const struct {
        const char *matrix, *taps, *own_taps, *norm;
    } roles[] = {[DEPTH_KEYS] = {"attn_k.weight", "attn_k_conv.weight", "attn_k_conv_proj.weight",
                                 "attn_k_inp_norm.weight"},
                 [DEPTH_VALUES] = {"attn_v.weight", "attn_v_conv.weight", "attn_v_conv_proj.weight",
                                   "attn_v_inp_norm.weight"}};
    const struct attention_shape *heads = &r->shape.heads;
    uint32_t n_embd = b->model->n_embd, n_channels = heads->n_kv_heads * heads->head_size;
    struct relative_side side = {.input = which, .norm = r->norm};
    struct unit unit = {.product = TRACE_QKV, .n_tensors = 1};
    unit.tensors[0] = build_take(b, roles[which].matrix, n_embd, n_channels);
    if (!heads->window_size) {
        unit.tensors[unit.n_tensors++] =
            build_take(b, roles[which].own_taps, n_embd, heads->n_kv_heads * KERN_CONVOLUTION_TAPS);
        side.norm = build_vector(b, roles[which].norm, n_embd, 1);
    }
    side.unit = build_unit(b, unit);
    side.convolution = convolution_take(b, roles[which].taps, n_channels);
    return side;
}

void add_relative_attention(struct builder *b, uint32_t layer, const struct relative_shape *shape,
                            bool has_three_inputs) {
    static const struct block_ops ops = {measure, emit, add_state, replay, NULL};
    struct relative_block *r = build_block(b, &ops, sizeof *r, layer);
    uint32_t n_embd = b->model->n_embd, n_heads = shape->heads.n_heads;
    uint32_t width = n_heads * shape->heads.head_size;
    r->shape = *shape;
    r->norm = build_vector(
        b, shape->heads.window_size ? "attn_norm.weight" : "attn_q_inp_norm.weight", n_embd, 1);

    struct unit first = {.product = TRACE_QKV, .n_tensors = N_FROM_QUERY};
    first.tensors[QUERIES] = build_take(b, "attn_q.weight", n_embd, width);
    first.tensors[GATES] = build_take(b, "attn_gate.weight", n_embd, width);
    first.tensors[TERMS] = build_take(b, "attn_rel.weight", n_embd, n_heads * shape->n_terms);
    first.tensors[SINKS] = build_take(b, "attn_sink_proj.weight", n_embd, n_heads);
    r->from_query = build_unit(b, first);
    for (enum depth_input i = DEPTH_KEYS; i <= DEPTH_VALUES; i++) {
        r->sides[i] = take_side(b, r, i);
        if (!has_three_inputs) r->sides[i].input = DEPTH_RESIDUAL;
    }
    r->output = build_product(b, TRACE_ATTN_OUT, "attn_output.weight", width, n_embd);

    r->query_gains = build_vector(b, "attn_q_clip.weight", shape->heads.head_size, n_heads);
    r->term_gains = build_vector(b, "attn_rel_clip.weight", shape->n_terms, n_heads);
    r->table = build_vector(b, "attn_rel_bias.weight", shape->n_terms, shape->n_distances);
}
