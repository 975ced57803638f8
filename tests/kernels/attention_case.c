#include "tests/kernels/attention_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/util.h"

enum { N_LAYERS = 3, LAYER = 1, N_SPARE_PAGES = 2 };
enum { N_TERMS = 12, N_DISTANCES = 90 };
enum { LANES = 8 }; /* loops of this fixed length are ones that a compiler vectorizes */

#define DEVIATIONS 6
#define REFERENCE_TERMS 4000000 /* in a span; beyond it, queries are sampled */

/* Of q, k and v. Ordinary scores deviate by 2, so that even in a deep context few keys matter. */
static const float input_sizes[ATTEND_END][3] = {
    [ATTEND_NORMAL] = {2, 1, 1},
    [ATTEND_HUGE_SCORES] = {1000, 1000, 1},
    [ATTEND_HUGE_Q] = {100000, 0x1p-15f, 1},
    [ATTEND_HUGE_ALL] = {100000, 50000, 50000},
};

struct kv_row kv_row_find(const struct kern_kv *kv, uint32_t cell, uint32_t layer, uint32_t side,
                          uint32_t head) {
    bool is_q8 = kv->type == QUANT_Q8_0;
    size_t size = is_q8 ? round_up(kv->head_size, 32) : 2 * round_up(kv->head_size, 8);
    size_t scales_size = is_q8 ? size / 16 : 0, slot = cell % KERN_PAGE_SLOTS;
    size_t page = cell / KERN_PAGE_SLOTS;
    size_t plane = ((page * kv->n_layers + layer) * 2 + side) * kv->n_kv_heads + head;
    if (kv->latent_size) plane /= 2; /* both sides are the key */
    size_t index_size = kv->has_index ? (size_t)kv->n_layers * 2 * KERN_INDEX_SIZE : 0;
    index_size += (size_t)2 * kv->n_extra;
    size_t start = (plane * (size + scales_size) + page * index_size) * KERN_PAGE_SLOTS;
    return (struct kv_row){start + slot * size, size,
                           start + KERN_PAGE_SLOTS * size + slot * scales_size, scales_size};
}

uint32_t attention_case_cell(const struct attention_case *c, const struct kern_span *span,
                             uint32_t slot) {
    uint32_t page = c->tables[span->pages_at + slot / KERN_PAGE_SLOTS];
    return page * KERN_PAGE_SLOTS + slot % KERN_PAGE_SLOTS;
}

static struct kv_row row_at(const struct attention_case *c, const struct kern_span *span,
                            uint32_t slot, uint32_t side, uint32_t head) {
    return kv_row_find(&c->op.kv, attention_case_cell(c, span, slot), LAYER, side, head);
}

static double row_value(const void *cache, struct kv_row row, size_t d) {
    const uint16_t *halves = cache;
    if (!row.scales_size) return half_to_float(halves[row.at / 2 + d]);
    float scale = half_to_float(halves[row.scales_at / 2 + d / 32]);
    return half_to_float(half_from_float(scale * (float)((const int8_t *)cache)[row.at + d]));
}

static void fill_row(uint8_t *cache, struct kv_row row, int byte) {
    memset(cache + row.at, byte, row.size);
    memset(cache + row.scales_at, byte, row.scales_size);
}

bool attention_case_follows(const struct attention_case *c, const struct kern_span *span,
                            uint32_t index, uint32_t slot) {
    if (slot > span->first_slot + index) return false;
    if (!span->mask_words || slot < span->tree_slot) return true;
    uint32_t node = slot - span->tree_slot;
    return c->tables[span->masks_at + index * span->mask_words + node / 32] >> node % 32 & 1;
}

static bool is_chosen(const struct attention_case *c, const struct kern_span *span, uint32_t index,
                      uint32_t slot) {
    uint64_t seed = (uint64_t)index << 32 | slot;
    return attention_case_follows(c, span, index, slot) &&
           (!c->one_in || slot == span->first_slot + index || random_next(&seed) % c->one_in == 0);
}

/* As a cell's top bits have it. */
static uint32_t place_of(const struct attention_case *c, const struct kern_span *span,
                         uint32_t slot) {
    return c->has_compressed && slot < span->first_slot ? slot % (1 + KERN_KEY_PLACES) : 0;
}

/* The latest first, and with poison after them. */
static void list_cells(struct attention_case *c) {
    struct kern_attention *op = &c->op;
    for (const struct kern_span *span = c->spans; span < c->spans + op->n_spans; span++)
        op->cells_stride =
            (uint32_t)max_u64(op->cells_stride, 1 + span->first_slot + span->n_tokens);
    size_t size = sizeof *op->cells * op->n_tokens * op->cells_stride;
    uint32_t *list = memset(xcalloc(size, 1), RIG_POISON, size);
    op->cells = list;
    for (const struct kern_span *span = c->spans; span < c->spans + op->n_spans; span++)
        for (uint32_t i = 0; i < span->n_tokens; i++, list += op->cells_stride) {
            list[0] = 0;
            for (uint32_t slot = span->first_slot + i + 1; slot-- > 0;)
                if (is_chosen(c, span, i, slot))
                    list[++*list] = place_of(c, span, slot) << KERN_CELL_BITS |
                                    attention_case_cell(c, span, slot);
        }
}

static uint32_t window_start(const struct attention_case *c, size_t token) {
    return c->op.first_slots ? c->op.first_slots[token] : 0;
}

/* No token of the span sees a slot below this. */
static uint32_t lowest_start(const struct attention_case *c, const struct kern_span *span) {
    uint32_t lowest = span->first_slot;
    for (uint32_t i = 0; i < span->n_tokens; i++)
        lowest = (uint32_t)min_u64(lowest, window_start(c, span->first_token + i));
    return lowest;
}

static double saturate(const struct kern_kv *kv, double value) {
    double most = kv->type == QUANT_Q8_0 ? KERN_KV_Q8_MAX : HALF_MAX;
    return value > most ? most : value < -most ? -most : value;
}

/* The tables are all spans' pages, and then all their masks. */
static void lay_out_spans(struct attention_case *c, const struct attention_spec *spec) {
    for (uint32_t i = 0; i < ATTENTION_MAX_SPANS && spec->spans[i].n_tokens; i++) {
        struct span_spec s = spec->spans[i];
        c->spans[c->op.n_spans++] = (struct kern_span){
            .first_token = c->op.n_tokens,
            .n_tokens = s.n_tokens,
            .first_slot = s.depth,
            .pages_at = (uint32_t)c->n_pages,
            .tree_slot = s.n_nodes ? s.depth + s.n_tokens - s.n_nodes : 0,
            .mask_words = (uint32_t)div_up(s.n_nodes, 32),
        };
        c->op.n_tokens += s.n_tokens;
        c->n_pages += div_up(s.depth + s.n_tokens, KERN_PAGE_SLOTS);
    }
    c->n_table_words = c->n_pages += N_SPARE_PAGES;
    for (uint32_t i = 0; i < c->op.n_spans; i++) {
        c->spans[i].masks_at = (uint32_t)c->n_table_words;
        c->n_table_words += (size_t)c->spans[i].n_tokens * c->spans[i].mask_words;
    }
}

static void shuffle_pages(struct attention_case *c, uint64_t *seed) {
    for (uint32_t i = 0; i < c->n_pages; i++) {
        size_t other = random_next(seed) % (i + 1);
        c->tables[i] = c->tables[other];
        c->tables[other] = i;
    }
}

/* Parents are mostly recent, which makes paths long. A few nodes hang from the trunk itself. */
static void grow_tree(struct attention_case *c, const struct kern_span *span, uint64_t *seed) {
    size_t n_nodes = span->first_slot + span->n_tokens - span->tree_slot, words = span->mask_words;
    uint32_t *masks = xcalloc(n_nodes * words, sizeof *masks);
    for (size_t node = 0; node < n_nodes; node++) {
        uint32_t *mask = masks + node * words;
        size_t back = 1 + random_next(seed) % (node % 16 == 9 ? 2 * node : 3);
        if (back <= node) memcpy(mask, mask - back * words, words * sizeof *mask);
        mask[node / 32] |= 1u << node % 32;
        size_t slot = span->tree_slot + node;
        if (slot >= span->first_slot)
            memcpy(c->tables + span->masks_at + (slot - span->first_slot) * words, mask,
                   words * sizeof *mask);
    }
    free(masks);
}

/* A window counts along the token's own path. */
static void open_windows(const struct attention_case *c, const struct kern_span *span,
                         uint32_t window, uint32_t *first_slots) {
    for (uint32_t i = 0; i < span->n_tokens; i++) {
        uint32_t slot = span->first_slot + i;
        for (uint32_t n_seen = 1; n_seen < window && slot > 0;)
            n_seen += attention_case_follows(c, span, i, --slot);
        first_slots[span->first_token + i] = slot;
    }
}

static void make_up_row(const struct kern_kv *kv, struct kv_row row, float size, uint64_t *seed) {
    uint16_t *halves = kv->data;
    fill_row(kv->data, row, 0);
    for (size_t i = 0; i < row.scales_size / 2; i++) /* each of its own size */
        halves[row.scales_at / 2 + i] =
            half_from_float((float)saturate(kv, size * (3 + random_uniform(seed))) / 127);
    for (size_t d = 0; d < kv->head_size; d++) {
        float value = random_normal(seed);
        if (row.scales_size)
            ((int8_t *)kv->data)[row.at + d] = (int8_t)(value * 36);
        else
            halves[row.at / 2 + d] = half_from_float((float)saturate(kv, value * size));
    }
}

static void store_past(struct attention_case *c, const struct kern_span *span, const float sizes[2],
                       uint64_t *seed) {
    for (uint32_t slot = lowest_start(c, span); slot < span->first_slot; slot++)
        for (uint32_t i = 0; i < 2 * c->op.kv.n_kv_heads; i++)
            make_up_row(&c->op.kv, row_at(c, span, slot, i % 2, i / 2), sizes[i % 2], seed);
}

static float *random_turns(size_t count, float length, uint64_t *seed) {
    float *turns = xcalloc(2 * count + 1, sizeof *turns);
    for (size_t i = 0; i < count; i++) {
        float angle = random_uniform(seed) * (float)M_PI;
        turns[2 * i] = length * cosf(angle);
        turns[2 * i + 1] = length * sinf(angle);
    }
    return turns;
}

/* The epsilon is large enough to matter, and the sinks range from negligible to overwhelming. */
static void add_features(struct kern_attention *op, uint32_t features, uint64_t *seed) {
    op->is_rope_split = !!(features & WITH_SPLIT_ROPE);
    op->norms_values = !!(features & WITH_NORMED_VALUES);
    if (features & WITH_NORMS) {
        op->q_norm = random_normals(op->kv.head_size, 2, seed);
        op->k_norm = random_normals(op->kv.head_size, 1, seed);
        op->norm_eps = 0.25f;
    }
    if (features & WITH_RELATIVE) {
        size_t n_queries = (size_t)op->n_tokens * op->n_heads;
        op->relative = (struct kern_relative){.n_terms = N_TERMS, .n_distances = N_DISTANCES};
        op->relative.table = random_normals((size_t)N_DISTANCES * N_TERMS, 1, seed);
        op->relative.terms = random_normals(n_queries * N_TERMS, 1, seed);
        op->relative.sinks = random_normals(n_queries, 5, seed);
        op->relative.gates = random_normals(n_queries * op->kv.head_size, 2, seed);
    }
    if (features & WITH_SINKS) {
        float *sinks = random_normals(op->n_heads, 2, seed);
        for (uint32_t head = 0; head < op->n_heads; head++)
            sinks[head] += head % 8 == 5 ? 200 : head % 8 == 6 ? -200 : 6;
        op->sinks = sinks;
    }
}

static void make_name(struct attention_case *c, const struct attention_spec *s) {
    static const char *const inputs[] = {"normal", "huge scores", "huge q", "huge q, k and v"};
    int at = snprintf(c->name, sizeof c->name,
                      "%s, %u x %u heads of %u, %u pairs turn, %s, features %#x, window %u; "
                      "depth+tokens/nodes",
                      quant_info(c->op.kv.type)->name, s->n_kv_heads, s->group, s->head_size,
                      c->op.n_rope_pairs, inputs[s->input], s->features, s->window);
    for (uint32_t i = 0; i < c->op.n_spans; i++)
        at += snprintf(c->name + at, sizeof c->name - (size_t)at, " %u+%u/%u", s->spans[i].depth,
                       s->spans[i].n_tokens, s->spans[i].n_nodes);
}

static size_t cache_bytes(const struct attention_case *c) {
    return c->n_pages * kern_kv_page_bytes(&c->op.kv);
}

struct attention_case *attention_case_new(const struct attention_spec *spec) {
    struct attention_case *c = xcalloc(1, sizeof *c);
    struct kern_attention *op = &c->op;
    uint64_t seed = (uint64_t)spec->spans[0].depth << 32 | spec->head_size << 8 | spec->group;
    const float *sizes = input_sizes[spec->input];
    *op = (struct kern_attention){
        .n_heads = spec->n_kv_heads * spec->group,
        .scale = 1 / sqrtf((float)spec->head_size),
        .n_rope_pairs = spec->head_size / 2 - spec->n_unturned_pairs,
        .kv = {NULL, N_LAYERS, spec->n_kv_heads, spec->head_size,
               spec->is_q8 ? QUANT_Q8_0 : QUANT_F16, spec->one_in > 0,
               spec->features & WITH_LATENT ? 2 * spec->n_unturned_pairs : 0, 0},
        .layer = LAYER,
        .host_spans = c->spans,
    };
    lay_out_spans(c, spec);
    make_name(c, spec);

    c->tables = xcalloc(c->n_table_words, sizeof *c->tables);
    shuffle_pages(c, &seed);
    op->kv.data = memset(xcalloc(cache_bytes(c), 1), RIG_POISON, cache_bytes(c));
    uint32_t *first_slots = spec->window ? xcalloc(op->n_tokens, sizeof *first_slots) : NULL;
    op->first_slots = op->host_first_slots = first_slots;
    for (uint32_t i = 0; i < op->n_spans; i++) {
        if (c->spans[i].mask_words) grow_tree(c, &c->spans[i], &seed);
        if (first_slots) open_windows(c, &c->spans[i], spec->window, first_slots);
        store_past(c, &c->spans[i], sizes + 1, &seed);
    }

    c->one_in = spec->one_in;
    c->has_compressed = spec->features & WITH_COMPRESSED;
    if (c->one_in) list_cells(c);

    size_t kv_count = (size_t)op->n_tokens * spec->n_kv_heads * spec->head_size;
    op->is_gated = !!(spec->features & WITH_GATES);
    op->q = random_normals(kv_count * spec->group << op->is_gated, sizes[0], &seed);
    op->k = random_normals(kv_count, sizes[1], &seed);
    op->v = random_normals(kv_count, sizes[2], &seed);
    op->rope = random_turns((size_t)op->n_tokens * op->n_rope_pairs,
                            spec->features & WITH_SCALED_ROPE ? 1.35f : 1, &seed);
    add_features(op, spec->features, &seed);
    return c;
}

void attention_case_free(struct attention_case *c) {
    free((void *)c->op.relative.table);
    free((void *)c->op.relative.terms);
    free((void *)c->op.relative.sinks);
    free((void *)c->op.relative.gates);
    free((void *)c->op.cells);
    free((void *)c->op.sinks);
    free((void *)c->op.k_norm);
    free((void *)c->op.q_norm);
    free((void *)c->op.first_slots);
    free((void *)c->op.rope);
    free(c->op.v);
    free(c->op.k);
    free(c->op.q);
    free(c->op.kv.data);
    free(c->tables);
    free(c);
}

static uint32_t *place_tables(const struct attention_case *c, struct rig *rig) {
    size_t size = c->n_table_words * sizeof *c->tables;
    uint32_t *tables = memcpy(xcalloc(size, 1), c->tables, size);
    for (const struct kern_span *span = c->spans; span < c->spans + c->op.n_spans; span++)
        for (uint32_t i = 0; i < lowest_start(c, span) / KERN_PAGE_SLOTS; i++)
            tables[span->pages_at + i] = UINT32_MAX;
    uint32_t *device = rig_put(rig, tables, size);
    free(tables);
    return device;
}

/* Some columns of each of the heads, with as many of poison after each if `is_padded`. */
static float *put_part(struct rig *rig, const float *heads, size_t n_heads, size_t head_size,
                       size_t first, size_t count, bool is_padded) {
    size_t stride = count << is_padded, size = sizeof(float) * n_heads * stride;
    float *part = memset(xcalloc(size, 1), RIG_POISON, size);
    for (size_t i = 0; i < n_heads; i++)
        memcpy(part + i * stride, heads + i * head_size + first, count * sizeof *part);
    float *device = rig_put(rig, part, size);
    free(part);
    return device;
}

static void place_latent(const struct kern_attention *host, struct rig *rig,
                         struct kern_attention *op) {
    uint32_t size = op->kv.head_size, latent_size = op->kv.latent_size,
             n_turned = size - latent_size;
    size_t n_queries = (size_t)op->n_tokens * op->n_heads;
    op->q_turned = put_part(rig, host->q, n_queries, size, 0, n_turned, true);
    op->q_turned_stride = 2 * n_turned;
    op->q = op->out = put_part(rig, host->q, n_queries, size, n_turned, latent_size, false);
    op->k = put_part(rig, host->k, op->n_tokens, size, 0, n_turned, false);
    op->v = put_part(rig, host->k, op->n_tokens, size, n_turned, latent_size, false);
}

/* Copies of the keys that are listed as being in that place, among poison. */
static struct kern_rows put_compressed(const struct attention_case *c, struct rig *rig,
                                       uint32_t place) {
    uint32_t size = c->op.kv.head_size, stride = size + 8;
    struct kern_rows rows = {NULL, (size_t)KERN_PAGE_SLOTS * stride, stride};
    size_t size_bytes = c->n_pages * rows.page_halves * sizeof *rows.data;
    uint16_t *host = rows.data = memset(xcalloc(size_bytes, 1), RIG_POISON, size_bytes);
    for (const struct kern_span *span = c->spans; span < c->spans + c->op.n_spans; span++)
        for (uint32_t slot = 0; slot < span->first_slot; slot++) {
            uint16_t *copy = kern_row_at(&rows, attention_case_cell(c, span, slot));
            struct kv_row row = row_at(c, span, slot, 0, 0);
            for (size_t d = 0; place_of(c, span, slot) == place + 1 && d < size; d++)
                copy[d] = half_from_float((float)row_value(c->op.kv.data, row, d));
        }
    rows.data = rig_put(rig, host, size_bytes);
    free(host);
    return rows;
}

static void place_relative(struct rig *rig, struct kern_attention *op) {
    struct kern_relative *r = &op->relative;
    size_t queries_bytes = sizeof(float) * op->n_tokens * op->n_heads;
    r->table = rig_put(rig, r->table, sizeof(float) * N_DISTANCES * N_TERMS);
    r->terms = rig_put(rig, r->terms, queries_bytes * N_TERMS);
    r->sinks = rig_put(rig, r->sinks, queries_bytes);
    r->gates = rig_put(rig, r->gates, queries_bytes * op->kv.head_size);
}

struct kern_attention attention_case_place(const struct attention_case *c, struct rig *rig) {
    struct kern_attention op = c->op;
    uint32_t width = op.n_heads * op.kv.head_size;
    struct kern_limits limits = {.n_tokens = op.n_tokens,
                                 .n_cols = width,
                                 .n_rows = width,
                                 .n_heads = op.n_heads,
                                 .n_kv_heads = op.kv.n_kv_heads,
                                 .head_size = op.kv.head_size};
    size_t head_bytes = (size_t)op.n_tokens * op.kv.head_size * sizeof(float);
    op.q = rig_put(rig, op.q, op.n_heads * head_bytes << op.is_gated);
    op.k = rig_put(rig, op.k, op.kv.n_kv_heads * head_bytes);
    op.v = rig_put(rig, op.v, op.kv.n_kv_heads * head_bytes);
    op.out = rig_put(rig, NULL, op.n_heads * head_bytes);
    if (op.kv.latent_size) place_latent(&c->op, rig, &op);
    for (uint32_t i = 0; c->has_compressed && i < KERN_KEY_PLACES; i++)
        op.compressed[i] = put_compressed(c, rig, i);
    if (op.relative.table) place_relative(rig, &op);
    op.rope = rig_put(rig, op.rope, (size_t)op.n_tokens * op.n_rope_pairs * 2 * sizeof(float));
    op.kv.data = rig_put(rig, op.kv.data, cache_bytes(c));
    op.spans = rig_put(rig, c->spans, op.n_spans * sizeof *c->spans);
    op.tables = place_tables(c, rig);
    op.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    if (op.q_norm) op.q_norm = rig_put(rig, op.q_norm, op.kv.head_size * sizeof(float));
    if (op.k_norm) op.k_norm = rig_put(rig, op.k_norm, op.kv.head_size * sizeof(float));
    if (op.sinks) op.sinks = rig_put(rig, op.sinks, op.n_heads * sizeof(float));
    if (op.cells)
        op.cells = rig_put(rig, op.cells, sizeof *op.cells * op.n_tokens * op.cells_stride);
    if (op.first_slots)
        op.first_slots = rig_put(rig, op.first_slots, op.n_tokens * sizeof *op.first_slots);
    return op;
}

static double root_mean_square(const struct kern_attention *op, const float *head) {
    double squares = 0;
    for (size_t d = 0; d < op->kv.head_size; d++) squares += (double)head[d] * head[d];
    return sqrt(squares / op->kv.head_size + op->norm_eps);
}

/* RMSNorm, if there is a gain, and RoPE, in the order of a key in the cache. */
static void prepare(const struct kern_attention *op, size_t token, const float *head,
                    const float *gain, double *turned) {
    size_t size = op->kv.head_size;
    double x[KERN_MAX_KEY_SIZE] = {0}, root = root_mean_square(op, head);
    for (size_t d = 0; d < size; d++) turned[d] = x[d] = gain ? head[d] / root * gain[d] : head[d];
    for (size_t i = 0; i < op->n_rope_pairs; i++) {
        const float *turn = op->rope + (token * op->n_rope_pairs + i) * 2;
        size_t a = op->is_rope_split ? i : 2 * i;
        size_t b = op->is_rope_split ? i + op->n_rope_pairs : 2 * i + 1;
        turned[2 * i] = x[a] * turn[0] - x[b] * turn[1];
        turned[2 * i + 1] = x[a] * turn[1] + x[b] * turn[0];
    }
}

/* Half a step of the block's scale, which is itself a half. */
static double q8_error(const struct kern_kv *kv, const double *block) {
    double largest = 0;
    for (int i = 0; i < 32; i++) largest = fmax(largest, fabs(saturate(kv, block[i])));
    return largest / 254 * (1 + 0x1p-9) + 127 * 0x1p-25;
}

/* A half is within 2^-11 of its value, or 2^-25 if subnormal. The rotation adds a few roundings of
 * floats as large as the pair. Checked rows are poisoned again. */
static void check_stored(const struct attention_case *c, const struct kern_span *span,
                         uint32_t index, void *cache, struct verdict verdicts[2]) {
    const struct kern_kv *kv = &c->op.kv;
    size_t token = span->first_token + index, width = kern_kv_row_size(kv);
    for (uint32_t head = 0; head < kv->n_kv_heads; head++) {
        size_t at = token * kv->n_kv_heads + head;
        double wanted[2][KERN_MAX_KEY_SIZE] = {{0}};
        prepare(&c->op, token, c->op.k + at * kv->head_size, c->op.k_norm, wanted[0]);
        const float *v = c->op.v + at * kv->head_size;
        double root = c->op.norms_values ? root_mean_square(&c->op, v) : 1;
        for (size_t d = 0; d < kv->head_size; d++) wanted[1][d] = v[d] / root;
        for (uint32_t side = 0; side < kern_kv_n_sides(kv); side++) {
            struct kv_row row = row_at(c, span, span->first_slot + index, side, head);
            double step = 0;
            for (size_t d = 0; d < width; d++) {
                double value = saturate(kv, wanted[side][d]);
                double pair = fabs(wanted[side][d]) + fabs(wanted[side][d ^ 1]);
                if (row.scales_size && d % 32 == 0) step = q8_error(kv, wanted[side] + d);
                verdict_add(&verdicts[side], at * width + d, row_value(cache, row, d), value,
                            0x1p-11 * fabs(value) + 0x1p-25 + 0x1p-22 * pair + step);
            }
            fill_row(cache, row, RIG_POISON);
        }
    }
}

static bool check_cache(const struct attention_case *c, uint16_t *cache) {
    struct verdict verdicts[2] = {{0}};
    for (const struct kern_span *span = c->spans; span < c->spans + c->op.n_spans; span++)
        for (uint32_t i = 0; i < span->n_tokens; i++) check_stored(c, span, i, cache, verdicts);
    size_t width = (size_t)c->op.kv.n_kv_heads * kern_kv_row_size(&c->op.kv);
    bool passed = verdict_passes(&verdicts[0], "stored keys", width);
    passed &= verdict_passes(&verdicts[1], "stored values", width);
    if (memcmp(cache, c->op.kv.data, cache_bytes(c)) == 0) return passed;
    printf("  the cache changed outside the new tokens' slots\n");
    return false;
}

/* The slots that a span sees, as [slot][KV head][key, value][head_size], and LANES zeros. */
static float *decode_span(const struct attention_case *c, const void *cache,
                          const struct kern_span *span) {
    size_t size = c->op.kv.head_size, n_rows = (size_t)2 * c->op.kv.n_kv_heads;
    uint32_t end = span->first_slot + span->n_tokens;
    float *rows = xcalloc(end * n_rows * size + LANES, sizeof *rows);
    for (uint32_t slot = lowest_start(c, span); slot < end; slot++)
        for (uint32_t i = 0; i < n_rows; i++) {
            struct kv_row row = row_at(c, span, slot, i % 2, i / 2);
            for (size_t d = 0; d < size; d++)
                rows[(slot * n_rows + i) * size + d] = (float)row_value(cache, row, d);
        }
    return rows;
}

struct key {
    const float *value;
    double score, deviation;
};

/* A score is off by the rounding of each of its terms. */
static size_t score_keys(const struct attention_case *c, const struct rig *rig, const float *rows,
                         const struct kern_span *span, uint32_t index, uint32_t head,
                         struct key *keys) {
    const struct kern_attention *op = &c->op;
    size_t token = span->first_token + index, n_keys = 0;
    uint32_t kv_head = head / (op->n_heads / op->kv.n_kv_heads);
    double q[KERN_MAX_KEY_SIZE] = {0};
    prepare(op, token, op->q + ((token * op->n_heads + head) * op->kv.head_size << op->is_gated),
            op->q_norm, q);
    for (uint32_t slot = window_start(c, token); slot <= span->first_slot + index; slot++) {
        if (!is_chosen(c, span, index, slot)) continue;
        const float *k = rows + ((size_t)slot * op->kv.n_kv_heads + kv_head) * 2 * op->kv.head_size;
        double scores[2] = {0}, squares[2] = {0}; /* of the even elements, and the odd */
        for (size_t d = 0; d < op->kv.head_size; d += 2)
            for (size_t i = 0; i < 2; i++) {
                double term = q[d + i] * k[d + i] * op->scale;
                scores[i] += term;
                squares[i] += term * term;
            }
        keys[n_keys++] =
            (struct key){k + (2 * op->kv.head_size - kern_kv_value_size(&op->kv)),
                         scores[0] + scores[1], rig->rounding * sqrt(squares[0] + squares[1])};
    }
    return n_keys;
}

/* `keys` are those that the query sees, the oldest first. */
static void add_biases(const struct kern_relative *r, const struct rig *rig, size_t query,
                       struct key *keys, size_t n_keys) {
    for (size_t back = 0; back < min_u64(n_keys, r->n_distances); back++)
        for (size_t i = 0; i < N_TERMS; i++) {
            struct key *key = &keys[n_keys - 1 - back];
            double term = (double)r->terms[query * N_TERMS + i] * r->table[back * N_TERMS + i];
            key->score += term;
            key->deviation = hypot(key->deviation, rig->rounding * term);
        }
}

/* An error e in the score of a key with weight p moves the output by p e (v - output), and rounding
 * p moves it by a fraction of p v; the largest p sets a floor, where halves turn subnormal. Huge
 * scores have errors that can change which key wins, so p is taken as large as they could make it.
 */
static void check_query(const struct rig *rig, const struct key *keys, size_t n_keys, double sink,
                        const float *gates, size_t size, const float *out, size_t at,
                        struct verdict *verdict) {
    double most = sink, worst = 0;
    double wanted[KERN_MAX_KEY_SIZE] = {0}, variances[KERN_MAX_KEY_SIZE] = {0};
    for (const struct key *k = keys; k < keys + n_keys; k++) {
        most = fmax(most, k->score);
        worst = fmax(worst, k->deviation);
    }
    double total = exp(sink - most);
    for (const struct key *k = keys; k < keys + n_keys; k++) total += exp(k->score - most);
    for (const struct key *k = keys; k < keys + n_keys; k++) {
        double p = exp(k->score - most) / total;
        for (size_t first = 0; first < size; first += LANES)
            for (size_t i = 0; i < LANES; i++) wanted[first + i] += p * k->value[first + i];
    }
    for (const struct key *k = keys; k < keys + n_keys; k++) {
        double p = fmin(1, exp(k->score - most + 2 * DEVIATIONS * worst) / total);
        double by_score = p * fmin(1, k->deviation),
               by_weight = rig->rounding * (p + 0x1p-14 / total);
        for (size_t first = 0; first < size; first += LANES)
            for (size_t i = 0; i < LANES; i++) {
                double v = k->value[first + i];
                double a = by_score * (v - wanted[first + i]), b = by_weight * v;
                variances[first + i] += a * a + b * b;
            }
    }
    for (size_t d = 0; d < size; d++) { /* a fast sigmoid is good to 2^-16, and may end at 2^-100 */
        double gate = gates ? 1 / (1 + exp(-gates[d])) : 1;
        double by_gate = gates ? (0x1p-16 * gate + 0x1p-100) * fabs(wanted[d]) + 0x1p-120 : 0;
        verdict_add(verdict, at + d, out[at + d], gate * wanted[d],
                    gate * DEVIATIONS * sqrt(variances[d]) + by_gate);
    }
}

/* The reference reads the cache as the kernel left it, so the rounding of k and v does not count.
 */
static void check_span(const struct attention_case *c, const struct rig *rig, const uint16_t *cache,
                       const struct kern_span *span, const float *out, struct verdict *verdict) {
    size_t n_slots = span->first_slot + span->n_tokens, size = kern_kv_value_size(&c->op.kv);
    uint32_t n_heads = c->op.n_heads, n_queries = span->n_tokens * n_heads;
    size_t n_seen = n_slots - window_start(c, span->first_token + span->n_tokens - 1);
    uint64_t one_in = 1 + n_queries * n_seen * size / REFERENCE_TERMS, seed = n_slots;
    struct key *keys = xcalloc(n_slots, sizeof *keys);
    float *rows = decode_span(c, cache, span);
    for (uint32_t query = 0; query < n_queries; query++) {
        size_t at = ((size_t)span->first_token * n_heads + query) * size;
        if (query == 0 || query == n_queries - 1 || random_next(&seed) % one_in == 0) {
            size_t n_keys = score_keys(c, rig, rows, span, query / n_heads, query % n_heads, keys);
            double sink = c->op.sinks ? c->op.sinks[query % n_heads] : -INFINITY;
            const float *gates = c->op.is_gated ? c->op.q + 2 * at + size : NULL;
            if (c->op.relative.table) {
                add_biases(&c->op.relative, rig, at / size, keys, n_keys);
                sink = c->op.relative.sinks[at / size];
                gates = c->op.relative.gates + at;
            }
            check_query(rig, keys, n_keys, sink, gates, size, out, at, verdict);
        }
        for (size_t d = 0; d < size; d++)
            if (!isfinite(out[at + d])) verdict_add(verdict, at + d, out[at + d], 0, INFINITY);
    }
    free(rows);
    free(keys);
}

bool attention_case_check(const struct attention_case *c, struct rig *rig,
                          const struct kern_attention *op) {
    size_t width = (size_t)op->n_heads * kern_kv_value_size(&op->kv);
    uint16_t *cache = rig_get(rig, op->kv.data, cache_bytes(c));
    float *out = rig_get(rig, op->out, op->n_tokens * width * sizeof *out);
    struct verdict verdict = {0};
    for (uint32_t i = 0; i < op->n_spans; i++)
        check_span(c, rig, cache, &c->spans[i], out, &verdict);
    bool passed = verdict_passes(&verdict, "out", width);
    passed &= check_cache(c, cache);
    free(out);
    free(cache);
    return passed;
}
