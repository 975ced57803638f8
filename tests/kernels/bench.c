/* Times a back end's kernels on the shapes of real models, each after checking it against the
 * reference. Operations take turns on enough copies of their arrays that none is found in a cache.
 */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"
#include "tests/kernels/attention_case.h"
#include "tests/kernels/delta_reference.h"
#include "tests/kernels/matmul_case.h"
#include "tests/kernels/route_case.h"

static const char usage[] =
    "usage: bench [-m MODEL] [-q TYPE,...] [-n TOKENS,...] [-d DEPTH,...] [-e EXPERTS,...]\n"
    "             [-t THREADS] [-s MILLISECONDS] cpu|portable|cuda|cuda-f16|cuda-int8 [PART...]\n"
    "MODEL    135m, 8b, 70b, qwen3-30b-a3b, gpt-oss-20b, qwen3.8-27b or qwen3.6-35b-a3b\n"
    "EXPERTS  how many of a token's experts are present\n"
    "PART     matmul, attention, delta, mixture or layer\n"
    "default: -m 8b -q Q8_0,Q4_K,Q6_K -n 1,512 -d 0,512,4096,8192 -s 100, all experts and parts\n";

#define ROTATION_BYTES (256 * MIB)

enum { MAX_LIST = 16, MAX_COPIES = 128 };
enum { HYBRID_PERIOD = 4, DELTA_KEYS = 16 }; /* one layer in four attends */
enum part { QKV, DELTA_IN, MIXER_OUT, GATE_UP, DOWN, OUTPUT };

static const struct model {
    const char *name;
    uint32_t n_layers, width, hidden, n_heads, n_kv_heads, head_size, n_vocab;
    uint32_t n_experts, n_choices; /* 0 in a dense model */
    bool is_clamped;               /* and its experts have biases */
    uint32_t n_delta_values; /* if not 0, attention is gated and a mixture has a shared expert */
} models[] = {
    {"8b", 32, 4096, 14336, 32, 8, 128, 128256, 0, 0, false, 0},
    {"70b", 80, 8192, 28672, 64, 8, 128, 128256, 0, 0, false, 0},
    {"135m", 30, 576, 1536, 9, 3, 64, 49152, 0, 0, false, 0},
    {"qwen3-30b-a3b", 48, 2048, 768, 32, 4, 128, 151936, 128, 8, false, 0},
    {"gpt-oss-20b", 24, 2880, 2880, 64, 8, 64, 201088, 32, 4, true, 0},
    {"qwen3.8-27b", 64, 5120, 17408, 24, 4, 256, 248320, 0, 0, false, 48},
    {"qwen3.6-35b-a3b", 40, 2048, 512, 16, 2, 256, 248320, 256, 8, false, 32},
};

struct list {
    uint32_t items[MAX_LIST], count;
};

struct bench {
    struct rig *rig;
    const struct model *model;
    struct list types, batches, depths, n_present;
    uint32_t duration_ms;
    bool failed;
};

/* Attention or a delta net follows the first product, routing the second, and experts the last.
 * Those without tokens are absent. */
struct sequence {
    struct kern_matmul products[OUTPUT];
    uint32_t n_products;
    struct kern_attention attention;
    struct kern_delta_net delta;
    struct kern_delta_commit commit;
    struct kern_route route;
    struct kern_experts experts;
    struct kern_mix mix;
};

static void run_sequence(struct rig *rig, const struct sequence *s) {
    if (s->n_products) RIG_DO(rig, matmul, &s->products[0]);
    if (s->attention.n_tokens) RIG_DO(rig, attention, &s->attention);
    if (s->delta.n_tokens) RIG_DO(rig, delta_net, &s->delta);
    if (s->commit.n_guesses) RIG_DO(rig, delta_commit, &s->commit);
    if (s->n_products > 1) RIG_DO(rig, matmul, &s->products[1]);
    if (s->route.n_tokens) RIG_DO(rig, route, &s->route);
    for (uint32_t i = 2; i < s->n_products; i++) RIG_DO(rig, matmul, &s->products[i]);
    if (s->experts.n_tokens) RIG_DO(rig, experts, &s->experts);
    if (s->mix.n_tokens) RIG_DO(rig, mix, &s->mix);
}

/* Seconds for one sequence in the best of four rounds, after those that find the rounds' length. */
static double measure(struct bench *b, const struct sequence *copies, size_t n_copies) {
    double best = 1e9;
    size_t turn = 0, n_runs = 1;
    for (int n_rounds = 0; n_rounds < 4;) {
        uint64_t start_ns = now_ns();
        for (size_t i = 0; i < n_runs; i++) run_sequence(b->rig, &copies[turn++ % n_copies]);
        rig_sync(b->rig);
        double seconds = (double)(now_ns() - start_ns) * 1e-9;
        if (n_rounds == 0 && seconds < b->duration_ms * 1e-3 / 8) {
            n_runs *= 2;
            continue;
        }
        if (seconds / (double)n_runs < best) best = seconds / (double)n_runs;
        n_rounds++;
    }
    b->failed |= !rig_clear(b->rig);
    return best;
}

static size_t copies_for(size_t size_bytes) {
    return min_u64(MAX_COPIES, div_up(ROTATION_BYTES, max_u64(size_bytes, 1)));
}

static void report(const char *name, double seconds, size_t size_bytes, double n_products) {
    printf("%10.1f us %8.1f GB/s %8.3f TFLOP/s  %s\n", seconds * 1e6,
           (double)size_bytes / seconds * 1e-9, 2 * n_products / seconds * 1e-12, name);
}

static void expect(struct bench *b, bool is_right, const char *name) {
    if (!is_right) printf("WRONG: %s\n", name);
    b->failed |= !is_right;
}

/* Whether any layer has it. In a mixture, the last two are the shared expert's. */
static bool has_part(const struct model *m, enum part part) {
    return m->n_delta_values || (part != DELTA_IN && (part < GATE_UP || !m->n_experts));
}

static struct kern_delta_heads delta_heads_of(const struct model *m) {
    return (struct kern_delta_heads){DELTA_KEYS, m->n_delta_values, true, false};
}

static struct matmul_spec part_spec(const struct model *m, enum part part, enum quant_type type,
                                    uint32_t n_tokens) {
    uint32_t q_width = m->n_heads * m->head_size, kv_width = m->n_kv_heads * m->head_size;
    uint32_t n_values = m->n_delta_values, n_channels = kern_delta_n_channels(delta_heads_of(m));
    const struct {
        enum kern_epilogue epilogue;
        uint32_t n_cols, n_rows[KERN_MAX_MATRICES];
    } parts[] = {
        [QKV] = {KERN_STORE, m->width, {n_values ? 2 * q_width : q_width, kv_width, kv_width}},
        [DELTA_IN] = {KERN_STORE,
                      m->width,
                      {n_channels, n_values * DELTA_SIZE, n_values, n_values}},
        [MIXER_OUT] = {KERN_ADD, q_width, {m->width}},
        [GATE_UP] = {KERN_SWIGLU, m->width, {m->hidden, m->hidden}},
        [DOWN] = {KERN_ADD, m->hidden, {m->width}},
        [OUTPUT] = {KERN_STORE, m->width, {m->n_vocab}},
    };
    struct matmul_spec spec = {
        .n_tokens = part == OUTPUT ? 1 : n_tokens,
        .n_cols = (uint32_t)round_up(parts[part].n_cols, quant_info(type)->block_weights),
        .input = INPUT_NORMAL,
        .has_norm = parts[part].epilogue != KERN_ADD,
        .epilogue = parts[part].epilogue,
    };
    for (uint32_t i = 0; i < KERN_MAX_MATRICES && parts[part].n_rows[i]; i++)
        spec.w[spec.n_matrices++] = (struct kern_matrix){NULL, type, parts[part].n_rows[i]};
    if (part == DELTA_IN)
        spec.w[2].type = spec.w[3].type = QUANT_F32; /* the hardest of the usual */
    return spec;
}

static size_t count_weights(const struct matmul_spec *spec) {
    size_t n_rows = 0;
    for (uint32_t m = 0; m < spec->n_matrices; m++) n_rows += spec->w[m].n_rows;
    return n_rows * spec->n_cols;
}

static size_t count_bytes(const struct matmul_spec *spec) {
    size_t size = 0;
    for (uint32_t m = 0; m < spec->n_matrices; m++)
        size += quant_bytes(spec->w[m].type, spec->n_cols) * spec->w[m].n_rows;
    return size;
}

/* Appends a checked product to each copy. */
static void add_product(struct bench *b, const struct matmul_case *c, struct sequence *copies,
                        size_t n_copies) {
    for (struct sequence *s = copies; s < copies + n_copies; s++) {
        struct kern_matmul *op = &s->products[s->n_products++];
        *op = matmul_case_place(c, b->rig);
        if (s > copies) {
            const struct kern_matmul *first = &copies->products[s->n_products - 1];
            op->x = first->x; /* as in a real pass, only the weights are cold */
            op->scratch = first->scratch;
            memcpy(op->y, first->y, sizeof op->y);
            continue;
        }
        RIG_DO(b->rig, matmul, op);
        expect(b, matmul_case_check(c, b->rig, op), matmul_case_name(c));
    }
}

/* Returns the case, which the copies refer to. */
static struct attention_case *add_attention(struct bench *b, uint32_t n_tokens, uint32_t depth,
                                            struct sequence *copies, size_t n_copies) {
    const struct model *m = b->model;
    struct attention_spec spec = {m->n_kv_heads, m->n_heads / m->n_kv_heads, m->head_size,
                                  .spans = {{depth, n_tokens, 0}}};
    if (m->n_delta_values) {
        spec.n_unturned_pairs = m->head_size * 3 / 8;
        spec.features = WITH_SPLIT_ROPE | WITH_NORMS | WITH_GATES;
    }
    struct attention_case *c = attention_case_new(&spec);
    for (size_t i = 0; i < n_copies; i++) {
        struct kern_attention op = attention_case_place(c, b->rig);
        copies[i].attention = i ? copies->attention : op;
        copies[i].attention.kv = op.kv;
    }
    RIG_DO(b->rig, attention, &copies->attention);
    expect(b, attention_case_check(c, b->rig, &copies->attention), c->name);
    return c;
}

/* Each copy gets states of its own. The caller frees the pass, which they refer to. */
static struct delta_pass *add_delta(struct bench *b, const struct delta_case *c,
                                    struct sequence *copies, size_t n_copies) {
    struct kern_delta_net placed = delta_case_place(c, b->rig);
    struct delta_results results = delta_case_run(c, b->rig, &placed, UINT32_MAX);
    expect(b, delta_results_pass(c, &results, b->rig->rounding, FAULT_NONE), c->name);
    delta_results_free(&results);
    struct delta_pass *pass = delta_pass_new(c, b->rig, &placed, 0, UINT32_MAX);
    for (size_t i = 0; i < n_copies; i++) {
        copies[i].delta = pass->op;
        copies[i].delta.layer.states.data =
            rig_put(b->rig, c->layer.states.data, delta_case_store_bytes(c));
    }
    return pass;
}

static struct mixture_shape mixture_shape_of(const struct model *m, enum quant_type type,
                                             uint32_t n_tokens) {
    uint32_t block = quant_info(type)->block_weights;
    return (struct mixture_shape){n_tokens, (uint32_t)round_up(m->width, block),
                                  (uint32_t)round_up(m->hidden, block), m->n_experts, m->n_choices};
}

static size_t router_bytes(const struct mixture_shape *shape) {
    return sizeof(float) * shape->n_experts * shape->n_embd;
}

static void add_route(struct bench *b, const struct mixture_shape *shape, struct sequence *copies,
                      size_t n_copies) {
    struct kern_route op = route_case_place(b->rig, shape, SCORES_PLAIN, b->model->is_clamped);
    if (b->model->n_delta_values) route_case_share(b->rig, &op);
    expect(b, route_passes(b->rig, &op), "route");
    float *router = rig_get(b->rig, op.router, router_bytes(shape));
    for (size_t i = 0; i < n_copies; i++) {
        copies[i].route = op;
        copies[i].route.router = rig_put(b->rig, router, router_bytes(shape));
    }
    free(router);
}

/* A layer's experts on the device, checked, with even routing. */
struct mixture {
    struct kern_experts experts;
    struct kern_mix mix;
    bool is_used[KERN_MAX_EXPERTS]; /* it is chosen and present */
    size_t used_bytes;
    double n_products;
    struct kern_expert all[KERN_MAX_EXPERTS], tables[MAX_COPIES][KERN_MAX_EXPERTS];
};

/* An expert is present if it first appears among a token's first n_present choices. */
static void choose_present(struct bench *b, struct mixture *m, uint32_t n_present) {
    const struct kern_experts *op = &m->experts;
    size_t n_weights = (size_t)KERN_EXPERT_MATRICES * op->n_embd * op->n_ffn;
    size_t count = (size_t)op->n_tokens * op->n_choices;
    struct kern_choice *choices = rig_get(b->rig, op->choices, count * sizeof *choices);
    bool is_seen[KERN_MAX_EXPERTS] = {0};
    for (size_t i = 0; i < count; i++) {
        uint32_t expert = choices[i].expert;
        if (!is_seen[expert] && i % op->n_choices < n_present) {
            m->is_used[expert] = true;
            m->used_bytes += quant_bytes(op->types[0], n_weights);
        }
        is_seen[expert] = true;
        if (m->is_used[expert]) m->n_products += (double)n_weights;
    }
    free(choices);
}

/* The caller frees it, after the last run. */
static struct mixture *place_mixture(struct bench *b, const struct mixture_shape *shape,
                                     enum quant_type type, uint32_t n_present) {
    struct mixture_spec spec = {.shape = *shape, .types = {type, type, type}};
    if (b->model->is_clamped) {
        spec.gating = KERN_GATING_CLAMPED;
        spec.biased = ALL_BIASED;
    }
    struct mixture *m = xcalloc(1, sizeof *m);
    struct mixture_case *c = mixture_case_new(&spec);
    m->experts = mixture_case_place(c, b->rig, m->all);
    RIG_DO(b->rig, experts, &m->experts);
    expect(b, mixture_case_check(c, b->rig, &m->experts), mixture_case_name(c));
    mixture_case_free(c);

    size_t y_count = (size_t)shape->n_tokens * shape->n_embd;
    float *zeros = xcalloc(y_count, sizeof *zeros);
    m->mix = (struct kern_mix){.n_tokens = shape->n_tokens,
                               .n_embd = shape->n_embd,
                               .n_choices = shape->n_choices,
                               .choices = m->experts.choices,
                               .outputs = m->experts.outputs,
                               .y = rig_put(b->rig, zeros, y_count * sizeof *zeros)};
    free(zeros);
    expect(b, mix_passes(b->rig, &m->mix), "mix");
    choose_present(b, m, n_present);
    return m;
}

/* All copies have the same choices, but their tables hand out the layer's weights in turn. */
static void add_experts(struct mixture *m, struct sequence *copies, size_t n_copies) {
    for (size_t i = 0, turn = 0; i < n_copies; i++) {
        for (uint32_t e = 0; e < m->experts.n_experts; e++)
            if (m->is_used[e]) m->tables[i][e] = m->all[turn++ % m->experts.n_experts];
        copies[i].experts = m->experts;
        copies[i].experts.host_experts = m->tables[i];
    }
}

static double bench_product(struct bench *b, enum part part, enum quant_type type,
                            uint32_t n_tokens) {
    struct matmul_spec spec = part_spec(b->model, part, type, n_tokens);
    struct matmul_case *c = matmul_case_new(&spec);
    struct sequence copies[MAX_COPIES] = {0};
    size_t size = count_bytes(&spec), n_copies = copies_for(size);
    add_product(b, c, copies, n_copies);
    double seconds = measure(b, copies, n_copies);
    report(matmul_case_name(c), seconds, size, (double)count_weights(&spec) * spec.n_tokens);
    matmul_case_free(c);
    return seconds;
}

static void bench_attention(struct bench *b, uint32_t n_tokens, uint32_t depth) {
    const struct model *m = b->model;
    struct sequence copies[MAX_COPIES] = {0};
    size_t size = (size_t)(depth + n_tokens) * 2 * m->n_kv_heads * m->head_size * sizeof(uint16_t);
    size_t n_copies = copies_for(2 * size);
    struct attention_case *c = add_attention(b, n_tokens, depth, copies, n_copies);
    report(c->name, measure(b, copies, n_copies), size,
           2.0 * m->n_heads * m->head_size * n_tokens * (depth + (n_tokens + 1) / 2.0));
    attention_case_free(c);
}

/* With `commits`, it times the commit of the first span's last guess. */
static void bench_delta(struct bench *b, uint32_t n_spans, struct delta_span_spec span,
                        bool commits) {
    struct delta_spec spec = {.heads = delta_heads_of(b->model)};
    for (uint32_t i = 0; i < n_spans; i++) spec.spans[i] = span;
    struct delta_case *c = delta_case_new(&spec);
    struct sequence copies[MAX_COPIES] = {0};
    size_t size = 2 * kern_delta_state_bytes(spec.heads) * n_spans, n_copies = copies_for(size);
    struct delta_pass *pass = add_delta(b, c, copies, n_copies);
    for (struct sequence *s = copies; commits && s < copies + n_copies; s++) {
        s->commit = delta_case_commit(c, b->rig, &s->delta, 0, span.n_guesses - 1);
        s->delta.n_tokens = 0;
    }
    uint32_t n_tokens = commits ? copies->commit.n_guesses : c->n_tokens;
    char *name = commits ? xasprintf("delta net, a commit of %u", n_tokens)
                         : xasprintf("delta net, %u x (%u certain + %u guesses)", n_spans,
                                     span.n_certain, span.n_guesses);
    report(name, measure(b, copies, n_copies), size,
           3.0 * n_tokens * (double)delta_case_width(c) * DELTA_SIZE);
    free(name);
    delta_pass_free(pass);
    delta_case_free(c);
}

static void bench_route(struct bench *b, uint32_t n_tokens) {
    struct mixture_shape shape = mixture_shape_of(b->model, QUANT_F32, n_tokens);
    struct sequence copies[MAX_COPIES] = {0};
    size_t size = router_bytes(&shape), n_copies = copies_for(size);
    add_route(b, &shape, copies, n_copies);
    char *name = xasprintf("%u tokens, route", n_tokens);
    report(name, measure(b, copies, n_copies), size,
           (double)n_tokens * shape.n_experts * shape.n_embd);
    free(name);
}

static void bench_experts(struct bench *b, enum quant_type type, uint32_t n_tokens,
                          uint32_t n_present) {
    struct mixture_shape shape = mixture_shape_of(b->model, type, n_tokens);
    struct sequence copies[MAX_COPIES] = {0};
    struct mixture *m = place_mixture(b, &shape, type, n_present);
    size_t n_copies = copies_for(m->used_bytes);
    add_experts(m, copies, n_copies);
    char *name = xasprintf("%u tokens, %u of %u experts present, %s[%u][%u]", n_tokens, n_present,
                           shape.n_choices, quant_info(type)->name, shape.n_ffn, shape.n_embd);
    report(name, measure(b, copies, n_copies), m->used_bytes, m->n_products);
    free(name);
    free(m);
}

/* As in a real pass, its input may be in a cache. */
static void bench_mix(struct bench *b, uint32_t n_tokens) {
    struct mixture_shape shape = mixture_shape_of(b->model, QUANT_Q4_0, n_tokens);
    size_t count = (size_t)n_tokens * shape.n_choices * shape.n_embd;
    shape.n_ffn = KERN_EXPERT_MULTIPLE;
    struct mixture *m = place_mixture(b, &shape, QUANT_Q4_0, shape.n_choices);
    char *name = xasprintf("%u tokens, mix", n_tokens);
    report(name, measure(b, &(struct sequence){.mix = m->mix}, 1), count * sizeof(float),
           (double)count);
    free(name);
    free(m);
}

static double measure_with_attention(struct bench *b, uint32_t n_tokens, uint32_t depth,
                                     struct sequence *copies, size_t n_copies) {
    struct attention_case *c = add_attention(b, n_tokens, depth, copies, n_copies);
    for (struct sequence *s = copies; s < copies + n_copies; s++) {
        s->attention.q = s->products->y[0];
        s->attention.k = s->products->y[1];
        s->attention.v = s->products->y[2];
    }
    double seconds = measure(b, copies, n_copies);
    attention_case_free(c);
    return seconds;
}

static double measure_with_delta(struct bench *b, uint32_t n_tokens, struct sequence *copies,
                                 size_t n_copies) {
    struct delta_case *c = delta_case_new(
        &(struct delta_spec){delta_heads_of(b->model), .spans = {{.n_certain = n_tokens}}});
    struct delta_pass *pass = add_delta(b, c, copies, n_copies);
    double seconds = measure(b, copies, n_copies);
    delta_pass_free(pass);
    delta_case_free(c);
    return seconds;
}

/* The layer whose first product is `first`. Returns its seconds. */
static double bench_layer(struct bench *b, enum part first, enum quant_type type, uint32_t n_tokens,
                          uint32_t depth) {
    struct sequence copies[MAX_COPIES] = {0};
    struct matmul_spec specs[OUTPUT];
    size_t n_specs = 0, n_weights = 0;
    for (enum part part = first; part < OUTPUT; part = max_u64(part + 1, MIXER_OUT)) {
        if (!has_part(b->model, part)) continue;
        specs[n_specs] = part_spec(b->model, part, type, n_tokens);
        n_weights += count_weights(&specs[n_specs++]);
    }
    struct mixture_shape shape = mixture_shape_of(b->model, type, n_tokens);
    struct mixture *m =
        shape.n_experts ? place_mixture(b, &shape, type, b->n_present.items[0]) : NULL;
    size_t size = quant_bytes(type, n_weights) + (m ? router_bytes(&shape) + m->used_bytes : 0);
    size_t n_copies = copies_for(size);
    if (m) {
        add_route(b, &shape, copies, n_copies);
        add_experts(m, copies, n_copies);
        for (size_t i = 0; i < n_copies; i++) copies[i].mix = m->mix;
    }
    for (size_t i = 0; i < n_specs; i++) {
        struct matmul_case *c = matmul_case_new(&specs[i]);
        add_product(b, c, copies, n_copies);
        matmul_case_free(c);
    }

    double seconds = first == QKV ? measure_with_attention(b, n_tokens, depth, copies, n_copies)
                                  : measure_with_delta(b, n_tokens, copies, n_copies);
    char *name = xasprintf("%s layer, %u tokens, %s", quant_info(type)->name, n_tokens,
                           first == QKV ? "attention" : "delta net");
    report(name, seconds, size, (double)n_weights * n_tokens + (m ? m->n_products : 0));
    free(name);
    free(m);
    return seconds;
}

static void bench_products(struct bench *b) {
    for (uint32_t t = 0; t < b->types.count; t++)
        for (uint32_t n = 0; n < b->batches.count; n++)
            for (enum part part = 0; part < OUTPUT; part++)
                if (has_part(b->model, part))
                    bench_product(b, part, b->types.items[t], b->batches.items[n]);
}

static void bench_attentions(struct bench *b) {
    for (uint32_t n = 0; n < b->batches.count; n++)
        for (uint32_t d = 0; d < b->depths.count; d++)
            bench_attention(b, b->batches.items[n], b->depths.items[d]);
}

/* A batch as a prompt, as a token with a tree below it, and as one token of many sequences. */
static void bench_deltas(struct bench *b) {
    for (uint32_t n = 0; n < b->batches.count; n++) {
        uint32_t n_tokens = b->batches.items[n];
        bench_delta(b, 1, (struct delta_span_spec){.n_certain = n_tokens}, false);
        if (n_tokens > 1 && n_tokens <= KERN_DELTA_MAX_GUESSES)
            bench_delta(b, 1, (struct delta_span_spec){1, .n_guesses = n_tokens - 1}, false);
        if (n_tokens > 1 && n_tokens <= DELTA_MAX_SPANS)
            bench_delta(b, n_tokens, (struct delta_span_spec){.n_certain = 1}, false);
    }
    bench_delta(b, 1, (struct delta_span_spec){.n_guesses = 4, .tree = TREE_CHAIN}, true);
}

static void bench_mixtures(struct bench *b) {
    for (uint32_t n = 0; n < b->batches.count; n++) {
        bench_route(b, b->batches.items[n]);
        for (uint32_t t = 0; t < b->types.count; t++)
            for (uint32_t e = 0; e < b->n_present.count; e++)
                bench_experts(b, b->types.items[t], b->batches.items[n], b->n_present.items[e]);
        bench_mix(b, b->batches.items[n]);
    }
}

/* At the first depth and number of experts only. */
static void bench_model(struct bench *b, enum quant_type type, uint32_t n_tokens,
                        double output_seconds) {
    const struct model *m = b->model;
    uint32_t depth = b->depths.items[0];
    uint32_t n_attending = m->n_delta_values ? m->n_layers / HYBRID_PERIOD : m->n_layers;
    double seconds = output_seconds + n_attending * bench_layer(b, QKV, type, n_tokens, depth);
    if (m->n_delta_values)
        seconds += (m->n_layers - n_attending) * bench_layer(b, DELTA_IN, type, n_tokens, depth);
    printf("%s %s, %u tokens at depth %u: %.1f tok/s\n", m->name, quant_info(type)->name, n_tokens,
           depth, n_tokens / seconds);
}

static void bench_layers(struct bench *b) {
    for (uint32_t t = 0; t < b->types.count; t++) {
        double output_seconds = bench_product(b, OUTPUT, b->types.items[t], 1);
        for (uint32_t n = 0; n < b->batches.count; n++)
            bench_model(b, b->types.items[t], b->batches.items[n], output_seconds);
    }
}

static _Noreturn void refuse(void) {
    fputs(usage, stderr);
    exit(2);
}

static uint32_t parse_depth(const char *text) {
    int64_t value;
    struct err err;
    if (parse_int(text, 0, 1 << 20, &value, &err) < 0) refuse();
    return (uint32_t)value;
}

static uint32_t parse_count(const char *text) {
    uint32_t count = parse_depth(text);
    if (count == 0) refuse();
    return count;
}

static uint32_t parse_type(const char *text) {
    for (uint32_t type = 0; type < QUANT_TYPE_END; type++) {
        const struct quant_info *info = quant_info(type);
        if (info && info->decode_block && strcasecmp(text, info->name) == 0) return type;
    }
    refuse();
}

static const struct model *parse_model(const char *text) {
    for (size_t i = 0; i < ARRAY_SIZE(models); i++)
        if (strcasecmp(text, models[i].name) == 0) return &models[i];
    refuse();
}

static struct list parse_list(char *text, uint32_t (*parse)(const char *)) {
    struct list list = {0};
    while (text) {
        if (list.count == MAX_LIST) refuse();
        list.items[list.count++] = parse(strsep(&text, ","));
    }
    return list;
}

static bool is_wanted(const char *part, char **names) {
    if (!*names) return true;
    while (*names && strcmp(*names, part) != 0) names++;
    return *names != NULL;
}

int main(int argc, char **argv) {
    struct bench b = {
        .model = models,
        .types = {{QUANT_Q8_0, QUANT_Q4_K, QUANT_Q6_K}, 3},
        .batches = {{1, 512}, 2},
        .depths = {{0, 512, 4096, 8192}, 4},
        .duration_ms = 100,
    };
    uint32_t n_threads = 0;
    for (int option; (option = getopt(argc, argv, "m:q:n:d:e:t:s:")) != -1;) {
        switch (option) {
        case 'm': b.model = parse_model(optarg); break;
        case 'q': b.types = parse_list(optarg, parse_type); break;
        case 'n': b.batches = parse_list(optarg, parse_count); break;
        case 'd': b.depths = parse_list(optarg, parse_depth); break;
        case 'e': b.n_present = parse_list(optarg, parse_count); break;
        case 't': n_threads = parse_count(optarg); break;
        case 's': b.duration_ms = parse_count(optarg); break;
        default: refuse();
        }
    }
    if (optind == argc) refuse();
    for (uint32_t e = 0; e < b.n_present.count; e++)
        if (b.n_present.items[e] > b.model->n_choices) refuse();
    if (b.n_present.count == 0) b.n_present = (struct list){{b.model->n_choices}, 1};
    char **parts = argv + optind + 1;

    setvbuf(stdout, NULL, _IOLBF, 0);
    b.rig = rig_open(argv[optind], n_threads);
    puts(b.rig->backend->device_name);
    if (is_wanted("matmul", parts)) bench_products(&b);
    if (is_wanted("attention", parts)) bench_attentions(&b);
    if (is_wanted("delta", parts) && b.model->n_delta_values) bench_deltas(&b);
    if (is_wanted("mixture", parts) && b.model->n_experts) bench_mixtures(&b);
    if (is_wanted("layer", parts)) bench_layers(&b);
    rig_close(b.rig);
    return b.failed;
}
