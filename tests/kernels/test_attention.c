#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/attention_case.h"
#include "tests/kernels/suite.h"

static void run_as(struct rig *rig, const struct attention_spec *spec) {
    struct attention_case *c = attention_case_new(spec);
    struct kern_attention op = attention_case_place(c, rig);
    RIG_DO(rig, attention, &op);
    bool passed = attention_case_check(c, rig, &op);
    suite_count(rig_clear(rig) && passed, c->name);
    attention_case_free(c);
}

/* With both types of cache. */
static void run(struct rig *rig, const struct attention_spec *spec) {
    struct attention_spec q8 = *spec;
    q8.is_q8 = true;
    run_as(rig, spec);
    run_as(rig, &q8);
}

static void head_shapes(void **state) {
    static const uint32_t sizes[] = {2, 16, 32, 64, 80, 96, 100, 128, 160, 256};
    static const uint32_t groups[] = {1, 3, 4, 7, 8};
    static const struct span_spec spans[] = {{70, 1, 0}, {45, 21, 0}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (size, sizes)
        foreach (group, groups)
            foreach (span, spans) {
                if (++turn % 7 && rig->is_quick) continue;
                uint32_t n_unturned_pairs = turn % 3 ? 0 : turn % 9 ? *size / 4 : *size / 2;
                run(rig,
                    &(struct attention_spec){2, *group, *size, n_unturned_pairs, .spans = {*span}});
            }
    run(rig, &(struct attention_spec){1, 71, 64, .spans = {{66, 1, 0}}});
    run(rig, &(struct attention_spec){1, 40, 32, .spans = {{60, 9, 0}}});
    suite_finish();
}

static void page_edges(void **state) {
    static const uint32_t depths[] = {0, 1, 31, 63, 64, 127, 128, 257};
    static const uint32_t batches[] = {1, 2, 5, 16, 64, 65, 130};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (depth, depths)
        foreach (n_tokens, batches) {
            if (++turn % 11 && rig->is_quick) continue;
            run(rig,
                &(struct attention_spec){1 + turn % 2, 3, 64, .spans = {{*depth, *n_tokens, 0}}});
        }
    suite_finish();
}

static const struct attention_spec mixtures[] = {
    {2, 4, 64, .spans = {{10, 1, 0}, {200, 1, 0}, {0, 1, 0}, {63, 1, 0}, {64, 1, 0}, {700, 1, 0}}},
    {3, 3, 80, .spans = {{130, 1, 0}, {0, 70, 0}, {61, 5, 0}, {300, 1, 0}}},
    {1, 7, 128, .spans = {{100, 9, 9}, {5, 33, 0}, {190, 1, 0}, {62, 40, 45}}},
    {2, 4, 100, .spans = {{300, 1, 0}, {62, 40, 45}}, .is_q8 = true},
    {2, 8, 64, .spans = {{900, 1, 0}, {3, 1, 0}, {191, 2, 0}}, .features = WITH_ALL, .window = 300},
    {1, 5, 128, .spans = {{400, 30, 30}, {0, 150, 0}, {700, 1, 0}}, .features = WITH_ALL,
     .window = 70},
};

static void several_spans(void **state) {
    foreach (spec, mixtures) run(*state, spec);
    suite_finish();
}

static void trees(void **state) {
    static const struct span_spec spans[] = {
        {0, 7, 7},    {64, 32, 32},    {50, 33, 33},   {100, 1, 20},   {130, 4, 70},
        {40, 30, 12}, {120, 200, 200}, {300, 60, 256}, {1000, 16, 16},
    };
    struct rig *rig = *state;
    foreach (span, spans) {
        if (rig->is_quick && span->depth + span->n_tokens > 150) continue;
        run(rig, &(struct attention_spec){2, 4, 128, .spans = {*span}});
        run(rig, &(struct attention_spec){3, 1, 20, .spans = {*span}});
    }
    suite_finish();
}

/* With one split and with several, in both kinds of tile, and in a tree. */
static void features_alone_and_together(void **state) {
    static const uint32_t features[] = {WITH_SPLIT_ROPE, WITH_SCALED_ROPE, WITH_NORMS,
                                        WITH_SINKS,      WITH_GATES,       WITH_ALL};
    static const struct {
        uint32_t n_kv_heads, group, size, n_unturned_pairs;
    } shapes[] = {
        {2, 8, 128, 0},  {2, 8, 64, 0}, {1, 7, 80, 7},   {3, 5, 20, 0},
        {1, 2, 256, 32}, {2, 1, 2, 0},  {1, 3, 160, 80},
    };
    static const struct span_spec spans[] = {{0, 1, 0}, {300, 1, 0}, {45, 21, 0}, {250, 6, 9}};
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (feature, features)
        foreach (shape, shapes)
            foreach (span, spans) {
                if (++turn % 13 && rig->is_quick) continue;
                run(rig, &(struct attention_spec){shape->n_kv_heads, shape->group, shape->size,
                                                  shape->n_unturned_pairs, .spans = {*span},
                                                  .features = *feature});
            }
    suite_finish();
}

/* A GPU has a kernel of its own for these, which reads 64 to 256 slots at a time. */
static void short_contexts(void **state) {
    static const uint32_t sizes[] = {64, 128, 256};
    static const struct span_spec spans[] = {{0, 1, 0},   {63, 2, 0},  {128, 1, 0},
                                             {255, 1, 0}, {40, 32, 0}, {170, 12, 50}};
    uint32_t turn = 0;
    foreach (size, sizes)
        foreach (span, spans) {
            uint32_t features = turn++ % 5 % 2 ? WITH_ALL | WITH_NORMED_VALUES : 0;
            run_as(*state,
                   &(struct attention_spec){2, 2, *size, *size / 8, .spans = {*span},
                                            .features = features, .window = turn % 4 ? 0 : 100});
        }
    suite_finish();
}

/* Each token's queries arrive divided by its scale, so the reference is that of the plain case. */
static void run_with_scaled_queries(struct rig *rig, const struct attention_spec *spec) {
    struct attention_case *c = attention_case_new(spec);
    struct kern_attention op = attention_case_place(c, rig);
    size_t width = (size_t)op.n_heads * op.kv.head_size, count = op.n_tokens * width;
    float *q = xcalloc(count, sizeof *q), *scales = xcalloc(op.n_tokens, sizeof *scales);
    for (uint32_t t = 0; t < op.n_tokens; t++) scales[t] = 1 + (float)((t + 1) % 7) / 4;
    for (size_t i = 0; i < count; i++) q[i] = c->op.q[i] / scales[i / width];
    op.q = rig_put(rig, q, count * sizeof *q);
    op.query_scales = rig_put(rig, scales, op.n_tokens * sizeof *scales);
    RIG_DO(rig, attention, &op);
    bool passed = attention_case_check(c, rig, &op);
    suite_count(rig_clear(rig) && passed, c->name);
    free(scales);
    free(q);
    attention_case_free(c);
}

static void scaled_queries(void **state) {
    foreach (spec, mixtures)
        if (!spec->features) run_with_scaled_queries(*state, spec);
    run_with_scaled_queries(*state, &(struct attention_spec){8, 4, 128, .spans = {{300, 1, 0}}});
    suite_finish();
}

/* They start at a page's edge, inside it, inside the batch and inside a tree, or have not moved. */
static void relative_biases(void **state) {
    static const struct attention_spec specs[] = {
        {2, 3, 128, 64, .spans = {{0, 1, 0}, {700, 1, 0}, {61, 5, 0}}},
        {1, 2, 128, 64, .spans = {{120, 12, 40}}},
        {2, 3, 128, 64, .spans = {{150, 100, 0}}},
        {1, 3, 128, 64, .spans = {{1500, 1, 0}}},
        {1, 3, 128, 64, .spans = {{250, 150, 150}}, .window = 200},
        {1, 1, 20, 10, .spans = {{0, 70, 0}, {0, 9, 9}}},
        {1, 2, 64, 32, .spans = {{600, 3, 0}, {90, 20, 100}}, .window = 80},
        {2, 1, 100, 50, .spans = {{200, 10, 70}, {0, 8, 0}}, .window = 5},
    };
    foreach (each, specs) {
        struct attention_spec spec = *each;
        spec.features = WITH_RELATIVE | WITH_NORMED_VALUES;
        run(*state, &spec);
    }
    suite_finish();
}

static void windows(void **state) {
    static const uint32_t sizes[] = {1, 5, 64, 128, 333};
    static const struct span_spec spans[] = {
        {0, 1, 0},    {127, 1, 0}, {128, 1, 0},  {191, 1, 0},  {2000, 1, 0},  {190, 4, 0},
        {100, 70, 0}, {0, 200, 0}, {1000, 9, 9}, {60, 40, 90}, {400, 30, 12},
    };
    struct rig *rig = *state;
    uint32_t turn = 0;
    foreach (size, sizes)
        foreach (span, spans) {
            if (++turn % 7 && rig->is_quick) continue;
            run(rig, &(struct attention_spec){2, 8, 64, .spans = {*span}, .features = WITH_ALL,
                                              .window = *size});
            run(rig, &(struct attention_spec){1, 1, 100, .spans = {*span}, .window = *size});
        }
    suite_finish();
}

static void deep_contexts(void **state) {
    static const struct attention_spec specs[] = {
        {1, 3, 64, .spans = {{70000, 1, 0}}},
        {1, 7, 64, .spans = {{5000, 24, 40}}},
        {1, 8, 64, .spans = {{9000, 512, 0}}, .features = WITH_SINKS, .window = 128},
        {8, 4, 128, .spans = {{4095, 1, 0}}},
        {2, 8, 128, .spans = {{8192, 1, 0}, {3, 1, 0}}},
        {1, 4, 128, .spans = {{4000, 70, 0}}},
        {2, 4, 128, .spans = {{0, 512, 0}}},
        {1, 2, 64, .spans = {{100, 2048, 0}}},
        {1, 2, 256, .spans = {{2100, 3, 0}}},
        {1, 8, 64, .spans = {{70000, 1, 0}}, .features = WITH_SINKS, .window = 128},
        {2, 2, 256, .spans = {{9000, 1, 0}, {5000, 2, 0}}, .window = 4096},
        {4, 8, 128, .spans = {{4095, 1, 0}}, .features = WITH_ALL},
        {2, 8, 256, 96, .spans = {{12000, 1, 0}}, .features = WITH_ALL},
        {4, 6, 256, 96, .spans = {{300, 512, 0}}, .features = WITH_ALL},
    };
    struct rig *rig = *state;
    if (rig->is_quick) skip();
    foreach (spec, specs) run(rig, spec);
    suite_finish();
}

static void beyond_halves(void **state) {
    static const struct span_spec spans[] = {{0, 1, 0}, {300, 1, 0}, {90, 40, 0}, {70, 12, 12}};
    struct rig *rig = *state;
    for (uint32_t input = ATTEND_HUGE_SCORES; input < ATTEND_END; input++)
        foreach (span, spans) {
            run(rig, &(struct attention_spec){1, 4, 128, 0, input, .spans = {*span}});
            if (rig->is_quick) continue;
            run(rig, &(struct attention_spec){2, 3, 36, 4, input, .spans = {*span}});
            run(rig, &(struct attention_spec){2, 4, 64, 0, input, .spans = {*span},
                                              .features = WITH_ALL});
        }
    suite_finish();
}

static size_t out_count(const struct kern_attention *op) {
    return (size_t)op->n_tokens * op->n_heads * op->kv.head_size;
}

static bool out_equals(struct rig *rig, const struct kern_attention *op, const char *what,
                       const float *wanted) {
    float *got = rig_get(rig, op->out, out_count(op) * sizeof *got);
    bool same = same_bits(what, got, wanted, out_count(op));
    free(got);
    return same;
}

static void same_bits_elsewhere_and_again(void **state) {
    struct rig *rig = *state;
    foreach (spec, mixtures) {
        struct attention_case *c = attention_case_new(spec);
        struct kern_attention first = attention_case_place(c, rig),
                              second = attention_case_place(c, rig);
        second.scratch = first.scratch;
        RIG_DO(rig, attention, &first);
        RIG_DO(rig, attention, &second);
        float *wanted = rig_get(rig, first.out, out_count(&first) * sizeof *wanted);
        bool passed = out_equals(rig, &second, "at another address", wanted);
        suite_count(rig_clear(rig) && passed, c->name);
        free(wanted);
        attention_case_free(c);
    }
    suite_finish();
}

static void storing_alone_gives_the_same_cache(void **state) {
    static const struct attention_spec specs[] = {
        {2, 8, 256, 96, .spans = {{70, 1, 0}}, .features = WITH_ALL},
        {2, 3, 80, .spans = {{7, 1, 0}, {60, 70, 0}}, .is_q8 = true, .features = WITH_NORMS},
        {1, 2, 64, .spans = {{300, 9, 9}}, .features = WITH_SPLIT_ROPE, .window = 70},
    };
    struct rig *rig = *state;
    foreach (spec, specs) {
        struct attention_case *c = attention_case_new(spec);
        struct kern_attention whole = attention_case_place(c, rig),
                              op = attention_case_place(c, rig);
        op.q = op.out = NULL;
        RIG_DO(rig, attention, &whole);
        RIG_DO(rig, attention, &op);
        size_t size = c->n_pages * kern_kv_page_bytes(&op.kv);
        float *wanted = rig_get(rig, whole.kv.data, size), *got = rig_get(rig, op.kv.data, size);
        bool passed = same_bits("the cache, as floats", got, wanted, size / sizeof *got);
        suite_count(rig_clear(rig) && passed, c->name);
        free(got);
        free(wanted);
        attention_case_free(c);
    }
    suite_finish();
}

/* Runs one token of a placed operation alone, as a chain that ends in `slot`. */
static void attend_alone(struct rig *rig, const struct kern_attention *whole, size_t token,
                         uint32_t pages_at, uint32_t slot, uint32_t window) {
    struct kern_span span = {.n_tokens = 1, .first_slot = slot, .pages_at = pages_at};
    struct kern_attention op = *whole;
    size_t q_at = token * op.n_heads * op.kv.head_size;
    size_t kv_at = token * op.kv.n_kv_heads * op.kv.head_size;
    op.n_tokens = op.n_spans = 1;
    op.host_spans = &span;
    op.spans = rig_put(rig, &span, sizeof span);
    op.q += q_at << op.is_gated;
    op.out += q_at;
    op.k += kv_at;
    op.v += kv_at;
    op.rope += token * op.n_rope_pairs * 2;
    uint32_t first_slot = slot < window ? 0 : slot + 1 - window;
    if (window) {
        op.host_first_slots = &first_slot;
        op.first_slots = rig_put(rig, &first_slot, sizeof first_slot);
    }
    RIG_DO(rig, attention, &op);
}

/* Depth first, so that the slots before a token's own hold its ancestors when its turn comes. The
 * span is a chain, or a tree of new tokens only. */
static void attend_descendants(struct rig *rig, const struct attention_case *c,
                               const struct kern_attention *op, const struct kern_span *span,
                               uint32_t window) {
    struct step {
        uint32_t index, slot;
    } *stack = xcalloc(span->n_tokens, sizeof *stack);
    size_t height = 0;
    for (struct step parent = {UINT32_MAX, span->first_slot - 1};; parent = stack[--height]) {
        bool is_trunk = parent.index == UINT32_MAX;
        if (!is_trunk)
            attend_alone(rig, op, span->first_token + parent.index, span->pages_at, parent.slot,
                         window);
        for (uint32_t child = parent.index + 1; child < span->n_tokens; child++) {
            uint32_t nearest = child - 1;
            while (nearest != UINT32_MAX &&
                   !attention_case_follows(c, span, child, span->first_slot + nearest))
                nearest--;
            if (nearest == parent.index) stack[height++] = (struct step){child, parent.slot + 1};
        }
        if (height == 0) break;
    }
    free(stack);
}

static void cpu_ignores_batching_trees_and_threads(void **state) {
    static const struct attention_spec specs[] = {
        {2, 4, 64, .spans = {{100, 90, 0}, {0, 3, 0}}},
        {3, 3, 100, .spans = {{50, 150, 150}, {128, 9, 9}, {0, 20, 20}}},
        {2, 1, 128, .spans = {{7, 1, 0}, {190, 40, 40}, {60, 70, 0}}},
        {2, 3, 80, .spans = {{7, 1, 0}, {190, 40, 40}, {60, 70, 0}}, .is_q8 = true},
        {2, 4, 64, .spans = {{90, 40, 0}, {190, 40, 40}}, .features = WITH_ALL, .window = 100},
        {1, 3, 80, .spans = {{3, 60, 60}}, .is_q8 = true, .features = WITH_SINKS, .window = 6},
    };
    struct rig *rig = *state;
    if (!rig->is_cpu) skip();
    struct rig *others[] = {rig_open(rig->name, 1), rig_open(rig->name, 7)};
    foreach (spec, specs)
        foreach (other, others) {
            struct attention_case *c = attention_case_new(spec);
            struct kern_attention whole = attention_case_place(c, rig),
                                  op = attention_case_place(c, *other);
            RIG_DO(rig, attention, &whole);
            float *wanted = rig_get(rig, whole.out, out_count(&whole) * sizeof *wanted);
            for (uint32_t i = 0; i < op.n_spans; i++)
                attend_descendants(*other, c, &op, &c->spans[i], spec->window);
            bool passed = out_equals(*other, &op, "token by token", wanted);
            passed &= rig_clear(*other);
            suite_count(rig_clear(rig) && passed, c->name);
            free(wanted);
            attention_case_free(c);
        }
    foreach (other, others) rig_close(*other);
    suite_finish();
}

static void lists_of_cells(void **state) {
    enum { FEATURES = WITH_SPLIT_ROPE | WITH_NORMS | WITH_GATES };
    static const struct attention_spec specs[] = {
        {2, 12, 256, 96, .spans = {{3000, 1, 0}}, .features = FEATURES, .one_in = 2},
        {2, 12, 256, 96, .spans = {{300, 150, 0}}, .features = FEATURES, .one_in = 3},
        {2, 2, 64, .spans = {{0, 5, 0}, {200, 9, 40}, {63, 1, 0}, {64, 1, 0}}, .one_in = 1},
        {1, 20, 100, .spans = {{130, 3, 0}, {700, 2, 0}}, .features = WITH_GATES, .one_in = 5},
    };
    foreach (spec, specs) run(*state, spec);
    suite_finish();
}

static const struct attention_spec wide_spans[] = {
    {.spans = {{0, 1, 0}}},
    {.spans = {{300, 1, 0}}},
    {.spans = {{45, 21, 0}, {95, 2, 0}}},
    {.spans = {{250, 6, 9}, {0, 3, 0}}},
    {.spans = {{200, 9, 9}, {130, 12, 0}}, .window = 40},
    {.spans = {{4200, 1, 0}}},
    {.spans = {{20, 150, 0}}},
};

static void run_wide(struct rig *rig, struct attention_spec spec) {
    foreach (spans, wide_spans) {
        if (rig->is_quick && (spans->spans->depth > 1000 || spans->spans->n_tokens > 100)) continue;
        memcpy(spec.spans, spans->spans, sizeof spec.spans);
        spec.window = spans->window;
        run(rig, &spec);
    }
}

static void wide_heads(void **state) {
    enum { GEMMA = WITH_SPLIT_ROPE | WITH_NORMS | WITH_NORMED_VALUES };
    run_wide(*state, (struct attention_spec){2, 8, 512, .features = GEMMA});
    run_wide(*state, (struct attention_spec){1, 3, 300, .n_unturned_pairs = 20});
    run_wide(*state, (struct attention_spec){2, 2, 256, .features = GEMMA});
    suite_finish();
}

static void latents(void **state) {
    run_wide(*state, (struct attention_spec){1, 20, 576, 256, .features = WITH_LATENT});
    run_wide(*state, (struct attention_spec){1, 3, 104, 48, .features = WITH_LATENT});
    run(*state,
        &(struct attention_spec){1, 128, 576, 256, .spans = {{70, 1, 0}}, .features = WITH_LATENT});
    run(*state, &(struct attention_spec){1, 4, 576, 256, ATTEND_HUGE_ALL, .spans = {{70, 3, 0}},
                                         .features = WITH_LATENT});
    suite_finish();
}

static void latents_in_lists_of_cells(void **state) {
    enum { V4 = WITH_LATENT | WITH_SINKS | WITH_COMPRESSED };
    static const struct attention_spec specs[] = {
        {1, 64, 576, 256, .spans = {{900, 1, 0}}, .features = WITH_LATENT, .one_in = 2},
        {1, 3, 104, 48, .spans = {{0, 3, 0}, {100, 9, 40}}, .features = WITH_LATENT, .one_in = 1},
        {1, 40, 512, 256, .spans = {{300, 2, 0}}, .features = V4, .one_in = 2},
        {1, 4, 64, 32, .spans = {{30, 140, 0}, {0, 1, 0}}, .features = V4, .one_in = 3},
    };
    foreach (spec, specs) run(*state, spec);
    run(*state,
        &(struct attention_spec){1, 20, 512, 256, .spans = {{90, 3, 0}}, .features = WITH_LATENT});
    suite_finish();
}

static void move_on_host(const struct kern_kv *kv, void *cache, uint32_t from, uint32_t to) {
    uint8_t *bytes = cache;
    for (uint32_t layer = 0; layer < kv->n_layers; layer++)
        for (uint32_t i = 0; i < 2 * kv->n_kv_heads; i++) {
            struct kv_row source = kv_row_find(kv, from, layer, i % 2, i / 2);
            struct kv_row target = kv_row_find(kv, to, layer, i % 2, i / 2);
            memmove(bytes + target.at, bytes + source.at, source.size);
            memmove(bytes + target.scales_at, bytes + source.scales_at, source.scales_size);
        }
    struct kern_kv host = *kv;
    host.data = cache;
    struct kern_rows extra = kern_kv_extra(&host, 0);
    memmove(kern_row_at(&extra, to), kern_row_at(&extra, from), kv->n_extra * sizeof *extra.data);
    size_t size = sizeof(uint16_t) * KERN_INDEX_SIZE, page_bytes = kern_kv_page_bytes(kv);
    for (size_t back = 1; kv->has_index && back <= kv->n_layers; back++) { /* from the page's end */
        size_t at[2] = {from, to};
        for (int i = 0; i < 2; i++)
            at[i] = (at[i] / KERN_PAGE_SLOTS + 1) * page_bytes -
                    (back * KERN_PAGE_SLOTS - at[i] % KERN_PAGE_SLOTS) * size;
        memmove(bytes + at[1], bytes + at[0], size);
    }
}

/* Later moves read and overwrite what earlier ones wrote, and some stay in place. */
static void run_moves(struct rig *rig, struct kern_kv kv, uint32_t n_moves) {
    enum { N_PAGES = 3, N_CELLS = N_PAGES * KERN_PAGE_SLOTS };
    uint64_t seed = n_moves;
    size_t size = N_PAGES * kern_kv_page_bytes(&kv);
    uint16_t *wanted = xcalloc(size, 1);
    uint32_t(*cells)[2] = xcalloc(n_moves + 1, sizeof *cells);
    for (size_t i = 0; i < size / sizeof *wanted; i++) wanted[i] = (uint16_t)random_next(&seed);
    kv.data = rig_put(rig, wanted, size);
    for (uint32_t i = 0; i < n_moves; i++) {
        cells[i][0] = i % 3 == 1 ? cells[i - 1][1] : (uint32_t)(random_next(&seed) % N_CELLS);
        cells[i][1] = i % 7 == 4 ? cells[i][0] : (uint32_t)(random_next(&seed) % N_CELLS);
        move_on_host(&kv, wanted, cells[i][0], cells[i][1]);
    }
    struct kern_kv_move op = {kv, n_moves, rig_put(rig, cells, n_moves * sizeof *cells)};
    RIG_DO(rig, kv_move, &op);

    uint16_t *got = rig_get(rig, kv.data, size);
    char *name = xasprintf("%s, %u moves in %u layers of %u heads of %u", quant_info(kv.type)->name,
                           n_moves, kv.n_layers, kv.n_kv_heads, kv.head_size);
    suite_count(rig_clear(rig) && memcmp(got, wanted, size) == 0, name);
    free(name);
    free(got);
    free(cells);
    free(wanted);
}

static void kv_moves(void **state) {
    static const struct kern_kv caches[] = {
        {NULL, 1, 1, 2, QUANT_F16, 0, 0, 0},         {NULL, 5, 3, 100, QUANT_F16, 0, 0, 0},
        {NULL, 2, 8, 256, QUANT_F16, 0, 0, 0},       {NULL, 1, 1, 2, QUANT_Q8_0, 0, 0, 0},
        {NULL, 5, 3, 80, QUANT_Q8_0, 0, 0, 0},       {NULL, 2, 8, 256, QUANT_Q8_0, 0, 0, 0},
        {NULL, 3, 2, 256, QUANT_F16, 1, 0, 0},       {NULL, 3, 2, 64, QUANT_Q8_0, 1, 0, 0},
        {NULL, 3, 1, 576, QUANT_F16, 0, 512, 0},     {NULL, 2, 1, 104, QUANT_Q8_0, 0, 96, 0},
        {NULL, 2, 1, 512, QUANT_Q8_0, 0, 512, 2600}, {NULL, 1, 1, 2, QUANT_F16, 0, 0, 8},
    };
    static const uint32_t counts[] = {0, 1, 6, 300};
    foreach (kv, caches)
        foreach (n_moves, counts) run_moves(*state, *kv, *n_moves);
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(head_shapes),
        cmocka_unit_test(page_edges),
        cmocka_unit_test(several_spans),
        cmocka_unit_test(trees),
        cmocka_unit_test(features_alone_and_together),
        cmocka_unit_test(short_contexts),
        cmocka_unit_test(scaled_queries),
        cmocka_unit_test(relative_biases),
        cmocka_unit_test(windows),
        cmocka_unit_test(lists_of_cells),
        cmocka_unit_test(latents_in_lists_of_cells),
        cmocka_unit_test(wide_heads),
        cmocka_unit_test(latents),
        cmocka_unit_test(deep_contexts),
        cmocka_unit_test(beyond_halves),
        cmocka_unit_test(same_bits_elsewhere_and_again),
        cmocka_unit_test(storing_alone_gives_the_same_cache),
        cmocka_unit_test(cpu_ignores_batching_trees_and_threads),
        cmocka_unit_test(kv_moves),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
