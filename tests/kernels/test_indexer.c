/* The indexer against float64, on attention's random spans, trees and pages. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "tests/kernels/attention_case.h"
#include "tests/kernels/suite.h"

enum { SIZE = KERN_INDEX_SIZE, BLOCK = KERN_INDEX_BLOCK, HEADS = KERN_INDEX_HEADS, N_PAIRS = 32 };

#define SCORE_TOLERANCE 0x1p-10 /* of floats, in sums of 512 terms of about 1 */

struct indexer_case {
    struct attention_case *layout;
    struct kern_indexer host;
    size_t n_cells;
    uint16_t *keys; /* [cell][SIZE], as the operation left them */
};

/* The slots from the start of the sequence to the span's token i. Returns their number. */
static uint32_t list_path(const struct indexer_case *c, const struct kern_span *span, uint32_t i,
                          uint32_t *slots) {
    uint32_t count = 0;
    for (uint32_t slot = 0; slot <= span->first_slot + i; slot++)
        if (attention_case_follows(c->layout, span, i, slot)) slots[count++] = slot;
    return count;
}

static const uint16_t *key_at(const struct indexer_case *c, const struct kern_span *span,
                              uint32_t slot) {
    return c->keys + (size_t)attention_case_cell(c->layout, span, slot) * SIZE;
}

static void norm_and_turn(const struct indexer_case *c, double *x, const float *gain,
                          const float *turns) {
    double squares = 0;
    for (size_t d = 0; d < SIZE; d++) squares += x[d] * x[d];
    for (size_t d = 0; d < SIZE; d++) x[d] *= gain[d] / sqrt(squares / SIZE + c->host.norm_eps);
    for (size_t i = 0; i < N_PAIRS; i++) {
        double a = x[i], b = x[i + N_PAIRS];
        x[i] = a * turns[2 * i] - b * turns[2 * i + 1];
        x[i + N_PAIRS] = a * turns[2 * i + 1] + b * turns[2 * i];
    }
}

static void check_key(const struct indexer_case *c, const struct kern_span *span, size_t token,
                      const uint32_t *slots, uint32_t count, struct verdict *verdict) {
    double wanted[SIZE];
    for (size_t d = 0; d < SIZE; d++) {
        wanted[d] = half_to_float(half_from_float(c->host.k[token * SIZE + d]));
        for (uint32_t back = 1; count % BLOCK == 0 && back < BLOCK; back++)
            wanted[d] += half_to_float(key_at(c, span, slots[count - 1 - back])[d]);
        if (count % BLOCK == 0) wanted[d] /= BLOCK;
    }
    if (count % BLOCK == 0)
        norm_and_turn(c, wanted, c->host.k_norm, c->host.block_rope + token * 2 * N_PAIRS);
    for (size_t d = 0; d < SIZE; d++)
        verdict_add(verdict, token * SIZE + d, half_to_float(key_at(c, span, slots[count - 1])[d]),
                    wanted[d], 0x1p-11 * fabs(wanted[d]) + 0x1p-16);
}

static double score_of(double q[HEADS][SIZE], const uint16_t *key) {
    double products[HEADS] = {0}, score = 0;
    for (size_t d = 0; d < SIZE; d++)
        for (size_t head = 0; head < HEADS; head++)
            products[head] += q[head][d] * half_to_float(key[d]);
    for (size_t head = 0; head < HEADS; head++) score += fmax(products[head], 0);
    return score;
}

/* The list must be the unfinished block and enough whole ones, none worse than one that it lacks.
 */
static bool is_best(const struct indexer_case *c, const struct kern_span *span, size_t token,
                    const uint32_t *slots, uint32_t count, const uint32_t *list) {
    uint32_t n_whole = count / BLOCK, n_found = 0;
    if (list[0] != min_u64(n_whole, c->host.n_best) * BLOCK + count % BLOCK) return false;
    double q[HEADS][SIZE], worst_in = INFINITY, best_out = 0;
    for (size_t head = 0; head < HEADS; head++) {
        for (size_t d = 0; d < SIZE; d++) q[head][d] = c->host.q[(token * HEADS + head) * SIZE + d];
        norm_and_turn(c, q[head], c->host.q_norm, c->host.rope + token * 2 * N_PAIRS);
    }
    bool *is_in = xcalloc(c->n_cells, sizeof *is_in), is_whole = true;
    for (uint32_t i = 1; i <= list[0]; i++)
        if (list[i] < c->n_cells) is_in[list[i]] = true;
    for (uint32_t i = 0; i < count; i++) {
        bool has = is_in[attention_case_cell(c->layout, span, slots[i])];
        n_found += has;
        is_whole &= has == (i / BLOCK == n_whole ||
                            is_in[attention_case_cell(c->layout, span, slots[i - i % BLOCK])]);
        if (i % BLOCK != BLOCK - 1) continue;
        double score = score_of(q, key_at(c, span, slots[i]));
        if (has) worst_in = fmin(worst_in, score);
        if (!has) best_out = fmax(best_out, score);
    }
    free(is_in);
    return n_found == list[0] && is_whole && worst_in + SCORE_TOLERANCE >= best_out;
}

static bool check(const struct indexer_case *c, const uint32_t *cells) {
    struct verdict verdict = {0};
    uint32_t *slots = xcalloc(c->n_cells, sizeof *slots), n_wrong = 0;
    for (uint32_t s = 0; s < c->host.n_spans; s++) {
        const struct kern_span *span = &c->layout->spans[s];
        for (uint32_t i = 0; i < span->n_tokens; i++) {
            size_t token = span->first_token + i;
            uint32_t count = list_path(c, span, i, slots);
            check_key(c, span, token, slots, count, &verdict);
            const uint32_t *list = cells + token * kern_index_row_size(c->host.n_best);
            if (!is_best(c, span, token, slots, count, list) && n_wrong++ == 0)
                printf("  token %zu has the wrong cells\n", token);
        }
    }
    free(slots);
    return verdict_passes(&verdict, "keys", SIZE) && n_wrong == 0;
}

/* Slots that the spans have stored are random, and the others poison. */
static uint16_t *random_past(const struct indexer_case *c, uint64_t *seed) {
    size_t size = sizeof(uint16_t) * c->n_cells * SIZE;
    uint16_t *keys = memset(xcalloc(size, 1), RIG_POISON, size);
    for (const struct kern_span *span = c->layout->spans; span < c->layout->spans + c->host.n_spans;
         span++)
        for (uint32_t i = 0; i < span->first_slot * SIZE; i++)
            keys[attention_case_cell(c->layout, span, i / SIZE) * SIZE + i % SIZE] =
                half_from_float(random_normal(seed));
    return keys;
}

static struct kern_indexer place(const struct indexer_case *c, struct rig *rig,
                                 const uint16_t *past) {
    struct kern_indexer op = c->host;
    size_t n_tokens = op.n_tokens, head_bytes = sizeof(float) * SIZE;
    op.q = rig_put(rig, op.q, n_tokens * HEADS * head_bytes);
    op.k = rig_put(rig, op.k, n_tokens * head_bytes);
    op.q_norm = rig_put(rig, op.q_norm, head_bytes);
    op.k_norm = rig_put(rig, op.k_norm, head_bytes);
    op.rope = rig_put(rig, op.rope, n_tokens * 2 * N_PAIRS * sizeof(float));
    op.block_rope = rig_put(rig, op.block_rope, n_tokens * 2 * N_PAIRS * sizeof(float));
    op.keys = (struct kern_frames){rig_put(rig, past, c->n_cells * SIZE * sizeof *past),
                                   sizeof *past * KERN_PAGE_SLOTS * SIZE};
    op.spans = rig_put(rig, c->layout->spans, op.n_spans * sizeof *op.spans);
    op.tables = rig_put(rig, c->layout->tables, c->layout->n_table_words * sizeof *op.tables);
    op.cells = rig_put(rig, NULL, n_tokens * kern_index_row_size(op.n_best) * sizeof *op.cells);
    struct kern_limits limits = {
        .n_tokens = op.n_tokens, .n_cols = SIZE, .n_rows = SIZE, .n_best_blocks = op.n_best};
    op.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    return op;
}

static void run(struct rig *rig, uint32_t n_best, struct attention_spec spec) {
    spec.n_kv_heads = spec.group = 1;
    spec.head_size = 2;
    struct indexer_case c = {.layout = attention_case_new(&spec)};
    uint64_t seed = n_best;
    size_t n_tokens = c.layout->op.n_tokens;
    c.n_cells = c.layout->n_pages * KERN_PAGE_SLOTS;
    c.host = (struct kern_indexer){.n_tokens = c.layout->op.n_tokens,
                                   .norm_eps = 0.25f,
                                   .n_rope_pairs = N_PAIRS,
                                   .n_spans = c.layout->op.n_spans,
                                   .n_best = n_best};
    for (const struct span_spec *s = spec.spans; s < spec.spans + c.host.n_spans; s++)
        c.host.n_blocks = (uint32_t)max_u64(c.host.n_blocks, (s->depth + s->n_tokens) / BLOCK);
    float *all = random_normals((n_tokens + 1) * (HEADS + 2) * SIZE, 1, &seed);
    c.host.q = all;
    c.host.k = c.host.q + n_tokens * HEADS * SIZE;
    c.host.rope = c.host.k + n_tokens * SIZE;
    c.host.block_rope = c.host.rope + n_tokens * 2 * N_PAIRS;
    c.host.q_norm = c.host.block_rope + n_tokens * 2 * N_PAIRS;
    c.host.k_norm = c.host.q_norm + SIZE;

    uint16_t *past = random_past(&c, &seed);
    size_t keys_bytes = c.n_cells * SIZE * sizeof *past;
    struct kern_indexer op = place(&c, rig, past), storing = place(&c, rig, past);
    storing.q = NULL;
    storing.cells = NULL;
    RIG_DO(rig, indexer, &op);
    RIG_DO(rig, indexer, &storing);
    c.keys = rig_get(rig, op.keys.data, keys_bytes);
    uint16_t *stored = rig_get(rig, storing.keys.data, keys_bytes);
    uint32_t *cells =
        rig_get(rig, op.cells, n_tokens * kern_index_row_size(n_best) * sizeof *cells);
    bool passed = check(&c, cells) && memcmp(stored, c.keys, keys_bytes) == 0;
    suite_count(rig_clear(rig) && passed, c.layout->name);
    free(cells);
    free(stored);
    free(c.keys);
    free(past);
    free(all);
    attention_case_free(c.layout);
}

static void chains_across_the_budget(void **state) {
    run(*state, 8, (struct attention_spec){.spans = {{0, 600, 0}}});
    run(*state, 512, (struct attention_spec){.spans = {{2043, 14, 0}}});
    run(*state, 512, (struct attention_spec){.spans = {{20002, 3, 0}}});
    run(*state, 1, (struct attention_spec){.spans = {{7, 1, 0}, {0, 1, 0}, {130, 2, 0}}});
    suite_finish();
}

static void trees(void **state) {
    run(*state, 8, (struct attention_spec){.spans = {{2, 150, 150}}});
    run(*state, 8, (struct attention_spec){.spans = {{90, 40, 70}, {61, 5, 0}, {0, 33, 33}}});
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(chains_across_the_budget),
                                              cmocka_unit_test(trees)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
