#include "gpuworker/pass/ngram_rows.h"

#include <stdlib.h>
#include <string.h>

/* At 90 bytes a row, that is the n-grams of the last few thousand tokens. */
#define CACHE_BYTES (8 * MIB)

#define NO_ROW UINT32_MAX

struct ngram_rows {
    const struct ngram_table *table;
    size_t row_bytes;

    /* Row r can only be in slot r % n_slots, which will do since rows are hashes. */
    uint32_t n_slots, *held;
    uint8_t *slots;

    /* Of one batch: each token's rows, which of those missed, and what was read for them. */
    uint32_t *wanted, *misses;
    struct io_extent *extents;
    uint8_t *fetched;
};

struct ngram_rows *ngram_rows_new(const struct ngram_table *table, uint32_t n_tokens) {
    struct ngram_rows *r = xcalloc(1, sizeof *r);
    size_t n_wanted = (size_t)n_tokens * table->n_heads;
    r->table = table;
    r->row_bytes = tensor_rows(table->tensor, 0, 1).extent.size_bytes;
    r->n_slots = (uint32_t)min_u64(CACHE_BYTES / r->row_bytes, table->tensor.n_rows);
    r->held = xcalloc(r->n_slots, sizeof *r->held);
    for (uint32_t i = 0; i < r->n_slots; i++) r->held[i] = NO_ROW;
    r->slots = xcalloc(r->n_slots, r->row_bytes);
    r->wanted = xcalloc(n_wanted, sizeof *r->wanted);
    r->misses = xcalloc(n_wanted, sizeof *r->misses);
    r->extents = xcalloc(n_wanted, sizeof *r->extents);
    r->fetched = xcalloc(n_wanted, r->row_bytes);
    return r;
}

void ngram_rows_free(struct ngram_rows *r) {
    if (!r) return;
    free(r->fetched);
    free(r->extents);
    free(r->misses);
    free(r->wanted);
    free(r->slots);
    free(r->held);
    free(r);
}

static void find_rows(const struct ngram_table *table, const struct sequence *seq, int32_t node,
                      uint32_t *rows) {
    int32_t tokens[NGRAM_MAX_SIZE];
    uint32_t count = 0;
    for (; node != WORK_ROOT && count < table->size; node = seq->nodes[node].parent)
        tokens[count++] = seq->tokens[seq->n_committed + (uint32_t)node];
    for (uint32_t slot = seq->n_committed; slot > 0 && count < table->size;)
        tokens[count++] = seq->tokens[--slot];
    ngram_table_find(table, tokens, count, rows);
}

static uint8_t *slot_of(const struct ngram_rows *r, uint32_t row) {
    return r->slots + row % r->n_slots * r->row_bytes;
}

/* Row i of the batch's, which must be in the cache. */
static void decode(const struct ngram_rows *r, const struct batch *batch, size_t i) {
    const struct tensor *tensor = &r->table->tensor;
    float *out = (float *)(batch->input + batch->ngrams_at) + i * tensor->n_cols;
    quant_decode(tensor->type, slot_of(r, r->wanted[i]), out, tensor->n_cols);
}

int ngram_rows_embed(struct ngram_rows *r, struct weights *weights, const struct batch *batch,
                     struct err *err) {
    uint32_t n_wanted = 0, n_misses = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts; part++)
        for (uint32_t i = 0; i < part->n_nodes; i++, n_wanted += r->table->n_heads)
            find_rows(r->table, part->seq, (int32_t)(part->seq->n_evaluated + i),
                      r->wanted + n_wanted);

    for (uint32_t i = 0; i < n_wanted; i++) {
        uint32_t row = r->wanted[i];
        if (r->held[row % r->n_slots] == row) {
            decode(r, batch, i);
            continue;
        }
        r->extents[n_misses] = tensor_rows(r->table->tensor, row, 1).extent;
        r->misses[n_misses++] = i;
    }
    if (n_misses && weights_read(weights, r->extents, n_misses, r->fetched, err) < 0) return -1;

    for (size_t i = 0; i < n_misses; i++) {
        uint32_t row = r->wanted[r->misses[i]];
        r->held[row % r->n_slots] = row;
        memcpy(slot_of(r, row), r->fetched + i * r->row_bytes, r->row_bytes);
        decode(r, batch, r->misses[i]);
    }
    return 0;
}
