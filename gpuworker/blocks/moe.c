#include "gpuworker/blocks/moe.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

struct moe_block {
    struct block base;
    const struct model *model;
    struct ffn_shape shape;
    const struct vector *norm, *router, *router_bias, *rank_bias, *listed_experts;
    const struct vector *biases[KERN_EXPERT_MATRICES];

    uint32_t shared_gate_up, shared_down; /* units */
    const struct vector *shared_router;   /* NULL without a shared expert that has a gate */

    /* The first two are `norm`, and the others NULL, unless the shape has post norms. */
    const struct vector *router_norm, *shared_norm;
    const struct vector *expert_scales, *post_norm, *shared_post_norm;
    struct ffn_ending ending;
};

enum { CHOICE_FLOATS = sizeof(struct kern_choice) / sizeof(float) };

static const struct moe_block *moe_of(const struct block *block) {
    return CONTAINER_OF(block, const struct moe_block, base);
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct moe_block *moe = moe_of(block);
    const struct model *model = moe->model;
    limits->n_experts = model->n_experts;
    limits->n_choices = model->n_choices;
    limits->has_capped_experts |= moe->shape.caps.gate > 0;
    limits->n_embd = model->n_embd;
    limits->n_expert_ffn = (uint32_t)max_u64(limits->n_expert_ffn, moe->shape.expert_width);
    size_t n_inner = ffn_measure_gate_and_up(&moe->shape, moe->shape.shared_width);
    size_t n_shared = n_inner ? 1 + n_inner + model->n_embd : 0;
    return (size_t)model->n_choices * (model->n_embd + CHOICE_FLOATS) + n_shared +
           (moe->post_norm ? model->n_embd : 0);
}

/* All but the choices. */
static struct kern_experts experts_in(const struct moe_block *moe, struct forward *f) {
    const struct model *model = moe->model;
    struct kern_experts op = {
        .n_tokens = f->n_tokens,
        .n_embd = model->n_embd,
        .n_ffn = moe->shape.expert_width,
        .n_experts = model->n_experts,
        .n_choices = model->n_choices,
        .x = f->x,
        .norm = forward_vector(f, moe->norm),
        .norm_eps = model->norm_eps,
        .gating = moe->shape.gating,
        .outputs = forward_take(f, (size_t)model->n_choices * model->n_embd),
        .scratch = forward_scratch(f),
        .caps = moe->shape.caps,
    };
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        op.types[i] = model->experts[moe->base.layer].tensors[i].type;
        op.scales[i] = forward_vector(f, model->experts[moe->base.layer].tensors[i].scale);
        op.biases[i] = forward_vector(f, moe->biases[i]);
    }
    return op;
}

static float *shared_expert(const struct moe_block *moe, struct forward *f) {
    const float *inner = ffn_gate_and_up(&moe->shape, f, moe->shared_gate_up, moe->shared_norm);
    struct kern_matmul second = {.x = inner, .y = {forward_take(f, moe->model->n_embd)}};
    forward_matmul(f, moe->shared_down, second);
    return second.y[0];
}

/* The shared expert and the others' sum are normed apart, and then together. */
static void mix_with_post_norms(const struct moe_block *moe, struct forward *f, struct mixture m) {
    float *sum = shared_expert(moe, f);
    m.y = forward_take(f, moe->model->n_embd);
    m.overwrites = true;
    schedule_mix(f->schedule, &m);

    schedule_norm(f->schedule, m.layer, forward_norm(f, sum, moe->shared_post_norm, sum));
    struct kern_norm routed = forward_norm(f, m.y, moe->post_norm, sum);
    routed.adds = true;
    schedule_norm(f->schedule, m.layer, routed);
    forward_add_normed(f, m.layer, sum, moe->ending.norm, moe->ending.scale);
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct moe_block *moe = moe_of(block);
    struct mixture m = {.layer = block->layer, .experts = experts_in(moe, f)};
    const struct kern_experts *op = &m.experts;
    m.route = (struct kern_route){
        .n_tokens = op->n_tokens,
        .n_embd = op->n_embd,
        .n_experts = op->n_experts,
        .n_choices = op->n_choices,
        .x = op->x,
        .norm = forward_vector(f, moe->router_norm),
        .norm_eps = op->norm_eps,
        .router = forward_vector(f, moe->router),
        .bias = forward_vector(f, moe->router_bias),
        .choices = (struct kern_choice *)forward_take(f, (size_t)op->n_choices * CHOICE_FLOATS),
        .scratch = op->scratch,
        .shared_router = forward_vector(f, moe->shared_router),
        .shared_weights = moe->shared_router ? forward_take(f, 1) : NULL,
        .rank_bias = forward_vector(f, moe->rank_bias),
        .sigmoid = moe->shape.sigmoid,
        .expert_scales = forward_vector(f, moe->expert_scales),
        .weighs_by_root = moe->shape.weighs_by_root,
        .listed_experts = (const uint32_t *)forward_vector(f, moe->listed_experts),
        .tokens = forward_input(f, f->batch->tokens_at),
    };
    m.experts.choices = m.route.choices;
    m.y = forward_output(f);
    m.overwrites = moe->shape.replaces_input;
    if (f->share && f->n_tokens <= SHARE_MAX_TOKENS) {
        struct forward host = forward_on_cpu(f);
        m.on_cpu = experts_in(moe, &host);
        m.cpu_x = host.x;
    }

    /* The shared expert keeps the device busy while the host sees to the misses. */
    schedule_route(f->schedule, &m);
    if (moe->post_norm) {
        mix_with_post_norms(moe, f, m);
        return;
    }
    if (moe->shape.shared_width) m.shared = shared_expert(moe, f);
    schedule_mix(f->schedule, &m);
}

/* GGUF's numbers. A softmax over all scores whose chosen weights are then made to sum to 1 is the
 * same as a softmax over the chosen scores. */
enum {
    GATING_UNSET = 0,
    GATING_SOFTMAX = 1,
    GATING_SIGMOID = 2,
    GATING_SOFTMAX_OF_CHOSEN = 3,
    GATING_ROOT = 4
};

static void check_softmax_routing(struct builder *b) {
    uint32_t function = key_u32(b, "expert_gating_func", GATING_UNSET);
    float scale = key_real(b, "expert_weights_scale", 0);
    if (key_u32(b, "expert_group_count", 0) > 1)
        key_refuse(b, "expert_group_count", "a softmax over groups");
    if (function != GATING_UNSET && function != GATING_SOFTMAX &&
        function != GATING_SOFTMAX_OF_CHOSEN)
        key_refuse(b, "expert_gating_func", "a gating function other than softmax");
    if (scale != 0 && scale != 1)
        key_refuse(b, "expert_weights_scale", "scaling the experts' weights");
    if (!key_bool(b, "expert_weights_norm", true))
        key_refuse(b, "expert_weights_norm", "leaving the experts' weights unnormalized");
}

static void read_groups(struct builder *b, struct kern_sigmoid_routing *routing) {
    if (key_u32(b, "expert_group_count", 0) <= 1) return;
    const struct model *m = b->model;
    routing->n_groups = key_count(b, "expert_group_count", KERN_MAX_GROUPS, 0);
    routing->n_best_groups = key_count(b, "expert_group_used_count", routing->n_groups, 0);
    uint32_t size = m->n_experts / routing->n_groups;
    if (m->n_experts % routing->n_groups || size < 2)
        build_fail(b, EINVAL, "%u experts do not make %u equal groups of two or more", m->n_experts,
                   routing->n_groups);
    if (routing->n_best_groups * size < m->n_choices)
        build_fail(b, EINVAL, "a token takes %u experts, but its groups hold only %u", m->n_choices,
                   routing->n_best_groups * size);
}

static struct kern_sigmoid_routing read_sigmoid_routing(struct builder *b, bool weighs_by_root) {
    uint32_t function = key_u32(b, "expert_gating_func", GATING_UNSET);
    if (weighs_by_root && function != GATING_ROOT)
        key_refuse(b, "expert_gating_func", "a gating function other than the root of softplus");
    if (!weighs_by_root && function != GATING_UNSET && function != GATING_SIGMOID)
        key_refuse(b, "expert_gating_func", "a gating function other than sigmoid");
    struct kern_sigmoid_routing routing = {.normalizes = key_bool(b, "expert_weights_norm", false),
                                           .scale = key_real(b, "expert_weights_scale", 0)};
    if (routing.scale == 0) routing.scale = 1;
    read_groups(b, &routing);
    return routing;
}

void moe_read(struct builder *b, struct ffn_shape *shape, enum ffn_kinds kind) {
    struct model *m = b->model;
    m->n_experts = key_count(b, "expert_count", KERN_MAX_EXPERTS, 0);
    m->n_choices =
        key_count(b, "expert_used_count", (uint32_t)min_u64(m->n_experts, KERN_MAX_CHOICES), 0);
    /* Where both lengths are given, the plain one is that of a dense layer. */
    uint32_t width = key_count(b, "expert_feed_forward_length", KERN_MAX_COLS,
                               key_u32(b, "feed_forward_length", 0));
    if (m->n_embd % KERN_EXPERT_MULTIPLE || width % KERN_EXPERT_MULTIPLE)
        build_fail(b, ENOTSUP, "experts of %u x %u are not supported: both must be multiples of %d",
                   m->n_embd, width, KERN_EXPERT_MULTIPLE);
    shape->expert_width = width;
    shape->has_sigmoid_routing = kind != FFN_EXPERTS;
    shape->weighs_by_root = kind == FFN_ROOT_EXPERTS;
    if (shape->has_sigmoid_routing)
        shape->sigmoid = read_sigmoid_routing(b, shape->weighs_by_root);
    else
        check_softmax_routing(b);
}

/* Rows `first` and on of each expert's matrix in a stack. */
static void set_matrix(struct builder *b, enum kern_expert_matrix matrix, const char *role,
                       struct tensor stacked, uint32_t first, uint32_t n_rows) {
    struct expert_row *row = &b->model->experts[b->layer];
    row->tensors[matrix] = tensor_rows(stacked, first, n_rows);
    row->stride_bytes[matrix] = stacked.extent.size_bytes;
    /* The later experts are aligned if the first is, since their rows come in 32s. */
    if (stacked.extent.offset % KERN_EXPERT_ALIGN)
        build_fail(b, ENOTSUP,
                   "tensor blk.%u.%s does not start at a multiple of %d bytes; write the file "
                   "again with the usual general.alignment of 32",
                   b->layer, role, KERN_EXPERT_ALIGN);
}

/* Experts with caps are published in NVFP4, and keep its scales when they are given another type.
 */
static struct tensor take_stack(struct builder *b, const struct ffn_shape *shape, const char *role,
                                uint32_t n_cols, uint32_t n_rows) {
    uint32_t count = b->model->n_experts;
    struct tensor stack = build_take_stack(b, role, n_cols, n_rows, count);
    if (shape->caps.gate > 0 && !stack.scale) stack.scale = build_take_scale(b, role, count);
    return stack;
}

static void take_experts(struct builder *b, const struct ffn_shape *shape) {
    static const char joined[] = "ffn_gate_up_exps.weight";
    static const char *const roles[] = {[KERN_GATE] = "ffn_gate_exps.weight",
                                        [KERN_UP] = "ffn_up_exps.weight",
                                        [KERN_DOWN] = "ffn_down_exps.weight"};
    struct model *m = b->model;
    uint32_t width = shape->expert_width;
    m->n_expert_rows = (uint32_t)max_u64(m->n_expert_rows, b->layer + 1);
    m->experts = xrealloc(m->experts, m->n_expert_rows, sizeof *m->experts);
    memset(m->experts, 0, m->n_leading_dense * sizeof *m->experts);
    if (build_has(b, "ffn_gate.0.weight"))
        build_fail(b, ENOTSUP,
                   "a tensor for each expert, as in files from before April 2024, is not "
                   "supported; download a newer file, or convert the model again with llama.cpp's "
                   "convert_hf_to_gguf.py");

    uint32_t n_stacked = build_has(b, joined) ? 2 : 1;
    for (uint32_t i = KERN_GATE; i <= KERN_UP; i++) {
        const char *role = n_stacked == 2 ? joined : roles[i];
        set_matrix(b, i, role, take_stack(b, shape, role, m->n_embd, n_stacked * width),
                   i % n_stacked * width, width);
    }
    set_matrix(b, KERN_DOWN, roles[KERN_DOWN],
               take_stack(b, shape, roles[KERN_DOWN], width, m->n_embd), 0, m->n_embd);
}

static void take_shared_expert(struct builder *b, struct moe_block *moe) {
    uint32_t n_embd = b->model->n_embd, width = moe->shape.shared_width;
    /* Several without gates are one that is as much wider. */
    bool takes_several = width > 0 && moe->shape.is_shared_ungated;
    if (key_u32(b, "expert_shared_count", 0) > (width > 0) && !takes_several)
        key_refuse(b, "expert_shared_count", "a further shared expert");
    if (width == 0 && build_has(b, "ffn_up_shexp.weight"))
        build_fail(b, ENOTSUP,
                   "tensor blk.%u.ffn_up_shexp.weight: a shared expert is not supported in %s",
                   b->layer, b->architecture);
    if (width == 0) return;

    static const char *const all_roles[][KERN_EXPERT_MATRICES] = {
        {"ffn_gate_shexp.weight", "ffn_up_shexp.weight", "ffn_down_shexp.weight"},
        {"ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"}};
    const char *const *roles = all_roles[moe->shape.has_post_norms];
    struct unit first = {.product = TRACE_GATE_UP, .n_tensors = 2};
    first.tensors[0] = build_take(b, roles[KERN_GATE], n_embd, width);
    first.tensors[1] = build_take(b, roles[KERN_UP], n_embd, width);
    moe->shared_gate_up = build_unit(b, first);
    moe->shared_down = build_product(b, TRACE_DOWN, roles[KERN_DOWN], width, n_embd);
    if (!moe->shape.is_shared_ungated)
        moe->shared_router = build_vector(b, "ffn_gate_inp_shexp.weight", n_embd, 1);
}

static void take_norms(struct builder *b, struct moe_block *moe) {
    uint32_t n_embd = b->model->n_embd;
    struct vector *norm = build_input_norm(b, moe->shape.norm_role);
    moe->router_norm = moe->shared_norm = norm;
    if (moe->shape.has_post_norms) {
        struct vector *router_norm = build_vector(b, "ffn_gate_inp.scale", n_embd, 1);
        router_norm->scale = 1 / sqrtf((float)n_embd);
        moe->router_norm = router_norm;
        norm = build_vector(b, "pre_ffw_norm_2.weight", n_embd, 1);
        moe->shared_post_norm = build_vector(b, "post_ffw_norm_1.weight", n_embd, 1);
        moe->post_norm = build_vector(b, "post_ffw_norm_2.weight", n_embd, 1);
    }
    moe->norm = build_for_cpu(b, norm);
    moe->ending = ffn_take_ending(b, &moe->shape);
}

void add_moe(struct builder *b, uint32_t layer, const struct ffn_shape *shape) {
    static const struct block_ops ops = {.measure = measure, .emit = emit};
    static const char *const bias_roles[] = {[KERN_GATE] = "ffn_gate_exps.bias",
                                             [KERN_UP] = "ffn_up_exps.bias",
                                             [KERN_DOWN] = "ffn_down_exps.bias"};
    struct moe_block *moe = build_block(b, &ops, sizeof *moe, layer);
    const struct model *m = moe->model = b->model;
    moe->shape = *shape;
    take_norms(b, moe);
    moe->router = build_vector(b, "ffn_gate_inp.weight", m->n_embd, m->n_experts);
    moe->router_bias = build_vector_if(b, shape->biases, "ffn_gate_inp.bias", m->n_experts, 1);
    if (layer < m->n_routed_by_token)
        moe->listed_experts =
            build_indices(b, "ffn_gate_tid2eid.weight", m->n_choices, m->n_vocab, m->n_experts);
    else if (shape->has_sigmoid_routing)
        moe->rank_bias = build_vector(b, "exp_probs_b.bias", m->n_experts, 1);
    take_experts(b, shape);
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        moe->biases[i] = build_for_cpu(
            b, build_vector_if(b, shape->biases, bias_roles[i],
                               i == KERN_DOWN ? m->n_embd : shape->expert_width, m->n_experts));
    /* Gemma 4 has this tensor in any type. In NVFP4 the product has already applied it. */
    if (shape->has_post_norms && !m->experts[layer].tensors[KERN_DOWN].scale)
        moe->expert_scales =
            build_vector_if(b, TENSOR_OPTIONAL, "ffn_down_exps.scale", m->n_experts, 1);
    take_shared_expert(b, moe);
}
