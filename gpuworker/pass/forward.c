#include "gpuworker/pass/forward.h"

#include <math.h>

static float *floats(const struct forward *f, size_t at) {
    return (float *)(f->memory + at);
}

/* NULL if the layer has none, or this workspace does not hold it. */
static const float *vector(const struct forward *f, uint32_t layer, enum vector which) {
    if (!workspace_has_vector(f->ws, f->actor->model, layer, which)) return NULL;
    return floats(f, workspace_vector_at(f->ws, layer, which));
}

/* The residual stream goes through the norm and then the matrices. */
static struct kern_matmul from_residual(const struct forward *f, uint32_t n_tokens,
                                        const float *norm, enum kern_epilogue epilogue, float *y) {
    return (struct kern_matmul){
        .n_tokens = n_tokens,
        .x = floats(f, f->ws->input_at),
        .norm = norm,
        .norm_eps = f->actor->model->norm_eps,
        .epilogue = epilogue,
        .y = {y},
        .scratch = f->memory + f->ws->scratch_at,
    };
}

/* The product is added to the residual stream. */
static struct kern_matmul into_residual(const struct forward *f, uint32_t n_tokens,
                                        const float *x) {
    return (struct kern_matmul){
        .n_tokens = n_tokens,
        .x = x,
        .epilogue = KERN_ADD,
        .y = {floats(f, f->ws->input_at)},
        .scratch = f->memory + f->ws->scratch_at,
    };
}

static struct kern_attention attention_of(const struct forward *f, const struct batch *batch,
                                          const uint8_t *input, uint32_t layer) {
    const struct model *model = f->actor->model;
    const struct workspace *ws = f->ws;
    const uint8_t *uploaded = f->memory + ws->input_at;
    struct kern_attention attention = {
        .n_tokens = batch->n_tokens,
        .n_heads = model->n_heads,
        .q = floats(f, ws->q_at),
        .k = floats(f, ws->k_at),
        .v = floats(f, ws->v_at),
        .out = floats(f, ws->attended_at),
        .scale = 1 / sqrtf((float)model->head_size),
        .n_rope_pairs = model->rope.n_pairs,
        .rope = (const float *)(uploaded + batch->rope_at),
        .kv = f->actor->kv,
        .layer = (uint32_t)f->actor->kv_layers[layer],
        .n_spans = batch->n_parts,
        .spans = (const struct kern_span *)(uploaded + batch->spans_at),
        .host_spans = (const struct kern_span *)(input + batch->spans_at),
        .tables = (const uint32_t *)(uploaded + batch->tables_at),
        .scratch = f->memory + ws->scratch_at,
        .is_rope_split = model->rope.is_split,
        .q_norm = vector(f, layer, VECTOR_Q_NORM),
        .k_norm = vector(f, layer, VECTOR_K_NORM),
        .norm_eps = model->norm_eps,
        .sinks = vector(f, layer, VECTOR_SINKS),
    };
    if (model_has_window(model, layer)) {
        attention.first_slots = (const uint32_t *)(uploaded + batch->first_slots_at);
        attention.host_first_slots = (const uint32_t *)(input + batch->first_slots_at);
    }
    return attention;
}

static void attention_block(const struct forward *f, const struct batch *batch,
                            const uint8_t *input, uint32_t layer) {
    struct kern_attention attention = attention_of(f, batch, input, layer);
    struct kern_matmul qkv = from_residual(f, batch->n_tokens, vector(f, layer, VECTOR_ATTN_NORM),
                                           KERN_STORE, attention.q);
    qkv.y[1] = attention.k;
    qkv.y[2] = attention.v;
    qkv.biases[0] = vector(f, layer, VECTOR_Q_BIAS);
    qkv.biases[1] = vector(f, layer, VECTOR_K_BIAS);
    qkv.biases[2] = vector(f, layer, VECTOR_V_BIAS);
    struct kern_matmul out = into_residual(f, batch->n_tokens, attention.out);
    out.biases[0] = vector(f, layer, VECTOR_ATTN_OUT_BIAS);

    schedule_matmul(f->schedule, NULL, layer * UNITS_PER_LAYER + UNIT_QKV, qkv);
    schedule_attention(f->schedule, attention);
    schedule_matmul(f->schedule, NULL, layer * UNITS_PER_LAYER + UNIT_ATTN_OUT, out);
}

static void gate_and_up(const struct forward *f, struct backend *cpu, uint32_t n_tokens,
                        uint32_t layer) {
    schedule_matmul(f->schedule, cpu, layer * UNITS_PER_LAYER + UNIT_GATE_UP,
                    from_residual(f, n_tokens, vector(f, layer, VECTOR_FFN_NORM), KERN_SWIGLU,
                                  floats(f, f->ws->ffn_at)));
}

static void down(const struct forward *f, struct backend *cpu, uint32_t n_tokens, uint32_t layer) {
    schedule_matmul(f->schedule, cpu, layer * UNITS_PER_LAYER + UNIT_DOWN,
                    into_residual(f, n_tokens, floats(f, f->ws->ffn_at)));
}

/* The same pass in the CPU's own workspace. */
static struct forward on_host(const struct forward *f) {
    return (struct forward){f->actor, &f->share->ws, f->share->memory, .schedule = f->schedule};
}

/* The CPU may take the block's first product or both. */
static void feed_forward_block(const struct forward *f, uint32_t n_tokens, uint32_t layer) {
    if (!weights_is_on_cpu(f->weights, layer * UNITS_PER_LAYER + UNIT_GATE_UP)) {
        gate_and_up(f, NULL, n_tokens, layer);
        down(f, NULL, n_tokens, layer);
        return;
    }
    const struct model *model = f->actor->model;
    struct forward host = on_host(f);
    float *device_x = floats(f, f->ws->input_at), *host_x = floats(&host, host.ws->input_at);
    size_t column_bytes = sizeof(float) * n_tokens;
    schedule_to_host(f->schedule, host_x, device_x, column_bytes * model->n_embd);
    gate_and_up(&host, f->share->cpu, n_tokens, layer);
    if (weights_is_on_cpu(f->weights, layer * UNITS_PER_LAYER + UNIT_DOWN)) {
        down(&host, f->share->cpu, n_tokens, layer);
        schedule_to_device(f->schedule, device_x, host_x, column_bytes * model->n_embd);
    } else {
        schedule_to_device(f->schedule, floats(f, f->ws->ffn_at), floats(&host, host.ws->ffn_at),
                           column_bytes * model->n_ffn);
        down(f, NULL, n_tokens, layer);
    }
}

static struct kern_experts experts_of(const struct forward *f, uint32_t n_tokens, uint32_t layer) {
    const struct model *model = f->actor->model;
    struct kern_experts op = {
        .n_tokens = n_tokens,
        .n_embd = model->n_embd,
        .n_ffn = model->n_ffn,
        .n_experts = model->n_experts,
        .n_choices = model->n_choices,
        .x = floats(f, f->ws->input_at),
        .norm = vector(f, layer, VECTOR_FFN_NORM),
        .norm_eps = model->norm_eps,
        .choices = (const struct kern_choice *)(f->memory + f->ws->choices_at),
        .gating = model->gating,
        .outputs = floats(f, f->ws->ffn_at),
        .scratch = f->memory + f->ws->scratch_at,
    };
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        op.types[i] = model->experts[layer].tensors[i].type;
        op.biases[i] = vector(f, layer, VECTOR_GATE_BIASES + i);
    }
    return op;
}

static void mixture_block(const struct forward *f, uint32_t n_tokens, uint32_t layer) {
    struct kern_experts op = experts_of(f, n_tokens, layer);
    struct mixture mixture = {
        .layer = layer,
        .route = {.n_tokens = n_tokens,
                  .n_embd = op.n_embd,
                  .n_experts = op.n_experts,
                  .n_choices = op.n_choices,
                  .x = op.x,
                  .norm = op.norm,
                  .norm_eps = op.norm_eps,
                  .router = vector(f, layer, VECTOR_ROUTER),
                  .bias = vector(f, layer, VECTOR_ROUTER_BIAS),
                  .choices = (struct kern_choice *)(f->memory + f->ws->choices_at),
                  .scratch = op.scratch},
        .experts = op,
        .mix = {n_tokens, op.n_embd, op.n_choices, op.choices, op.outputs,
                .y = floats(f, f->ws->input_at)},
    };
    if (f->share && n_tokens <= SHARE_MAX_TOKENS) {
        struct forward host = on_host(f);
        mixture.on_cpu = experts_of(&host, n_tokens, layer);
        mixture.cpu_x = floats(&host, host.ws->input_at);
    }
    schedule_mixture(f->schedule, f->dispatch, &mixture);
}

void forward_layer(const struct forward *f, const struct batch *batch, const uint8_t *input,
                   uint32_t layer) {
    attention_block(f, batch, input, layer);
    (f->actor->model->n_experts ? mixture_block : feed_forward_block)(f, batch->n_tokens, layer);
}

void forward_output(const struct forward *f, uint32_t first_token, uint32_t n_rows) {
    const struct model *model = f->actor->model;
    struct kern_matmul op = from_residual(f, n_rows, vector(f, model->n_layers, VECTOR_OUTPUT_NORM),
                                          KERN_STORE, floats(f, f->ws->logits_at));
    op.biases[0] = vector(f, model->n_layers, VECTOR_OUTPUT_BIAS);
    op.x += (size_t)first_token * model->n_embd;
    schedule_matmul(f->schedule, NULL, model_output_unit(model), op);
}
