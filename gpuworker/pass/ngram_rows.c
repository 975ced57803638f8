#include "gpuworker/pass/ngram_rows.h"

#include <stdlib.h>
#include <string.h>

#include "shared/ipc/yield.h"

/* At 90 bytes a row, that is the n-grams of the last few thousand tokens. */
#define CACHE_BYTES (8 * MIB)

#define NO_ROW UINT32_MAX

enum { POLL_NS = 1000000 }; /* a token's rows come sooner, and waking would take as long again */

struct ngram_rows {
    const struct ngram_table *table;
    struct transfers *transfers;
    const struct cpu_share *share;
    struct yield_backoff backoff;

    /* The cache. Row r can only be in slot r % n_slots, which will do since rows are hashes. */
    uint32_t n_slots, *held;
    uint8_t *slots;

    /* The latest gather, and a hash table of its rows: each one's place in its list, or NO_ROW. */
    struct io_gather gather;
    struct io_region region;
    struct io_read read;
    uint32_t n_buckets, *places;

    /* The present batch, each of its tokens' rows, and which of those are not yet in its input. */
    const struct batch *batch;
    uint32_t *wanted, *missing, n_missing;
    const uint8_t **found; /* for each of the missing: its bytes, or NULL */
};

struct ngram_rows *ngram_rows_new(const struct ngram_table *table, uint32_t n_tokens,
                                  struct transfers *transfers, const struct cpu_share *share,
                                  struct err *err) {
    struct ngram_rows *r = xcalloc(1, sizeof *r);
    struct io_extent first_row = tensor_rows(table->tensor, 0, 1).extent;
    uint32_t n_most = n_tokens * table->n_heads, row_bytes = (uint32_t)first_row.size_bytes;
    *r = (struct ngram_rows){table, transfers, share,
                             .gather = {first_row.offset, row_bytes, n_most},
                             .read = {first_row.source, .region = &r->region, .is_done = true}};
    r->n_slots = (uint32_t)min_u64(CACHE_BYTES / row_bytes, table->tensor.n_rows);
    r->held = xcalloc(r->n_slots, sizeof *r->held);
    for (uint32_t i = 0; i < r->n_slots; i++) r->held[i] = NO_ROW;
    r->slots = xcalloc(r->n_slots, row_bytes);
    r->places = xcalloc(2 * (size_t)n_most, sizeof *r->places);
    r->wanted = xcalloc(n_most, sizeof *r->wanted);
    r->missing = xcalloc(n_most, sizeof *r->missing);
    r->found = xcalloc(n_most, sizeof *r->found);
    r->region.size_bytes = round_up(io_gather_row_at(&r->gather, n_most), IO_ALIGN);
    r->gather.n_rows = 0;
    if (io_regions_new(transfers->io, &(struct io_region *){&r->region}, 1, true, err) == 0)
        return r;
    ngram_rows_free(r);
    return NULL;
}

void ngram_rows_free(struct ngram_rows *r) {
    if (!r) return;
    struct err ignored; /* a failure is kept in the client for its next call */
    io_wait(r->transfers->io, &r->read, &ignored);
    io_region_free(r->transfers->io, &r->region);
    free(r->found);
    free(r->missing);
    free(r->wanted);
    free(r->places);
    free(r->slots);
    free(r->held);
    free(r);
}

/* Gathering */

/* Its bucket, or the empty one that it would take. */
static uint32_t *place_of(const struct ngram_rows *r, uint32_t row) {
    const uint32_t *list = io_gather_list(r->region.data);
    for (uint32_t bucket = row % r->n_buckets;; bucket = (bucket + 1) % r->n_buckets)
        if (r->places[bucket] == NO_ROW || list[r->places[bucket]] == row)
            return &r->places[bucket];
}

/* Asks for the missing rows, each once. */
static int start_gather(struct ngram_rows *r, struct err *err) {
    if (r->n_missing == 0) return 0;
    r->gather.n_rows = 0;
    r->n_buckets = 2 * r->n_missing;
    memset(r->places, 0xff, r->n_buckets * sizeof *r->places);
    for (uint32_t i = 0; i < r->n_missing; i++) {
        uint32_t row = r->wanted[r->missing[i]], *place = place_of(r, row);
        if (*place != NO_ROW) continue;
        *place = r->gather.n_rows++;
        io_gather_list(r->region.data)[*place] = row;
    }
    return io_submit_gather(r->transfers->io, &r->read, &r->gather, err);
}

static int await_gather(struct ngram_rows *r, struct err *err) {
    struct io_client *io = r->transfers->io;
    for (uint64_t end_ns = now_ns() + POLL_NS;
         !r->read.is_done && now_ns() < end_ns && yield_if_cheap(&r->backoff);)
        if (io_poll(io, 0, err) < 0) return -1;
    return transfers_wait_for_io(r->transfers, &r->read, err);
}

/* These two return the row's bytes, or NULL. */

static const uint8_t *from_cache(const struct ngram_rows *r, uint32_t row) {
    size_t slot = row % r->n_slots;
    return r->held[slot] == row ? r->slots + slot * r->gather.row_bytes : NULL;
}

static const uint8_t *from_gather(const struct ngram_rows *r, uint32_t row) {
    uint32_t place = r->gather.n_rows ? *place_of(r, row) : NO_ROW;
    return place == NO_ROW ? NULL : r->region.data + io_gather_row_at(&r->gather, place);
}

static void add_to_cache(struct ngram_rows *r, uint32_t row, const uint8_t *bytes) {
    size_t slot = row % r->n_slots;
    r->held[slot] = row;
    memcpy(r->slots + slot * r->gather.row_bytes, bytes, r->gather.row_bytes);
}

/* Batches */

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

/* Of the batch's nodes, or of as many that come next. Returns how many rows those have. */
static uint32_t list_wanted(struct ngram_rows *r, bool is_next) {
    const struct batch *batch = r->batch;
    uint32_t count = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        const struct sequence *seq = part->seq;
        uint32_t first = is_next ? part->n_nodes : 0;
        uint32_t end = (uint32_t)min_u64(first + part->n_nodes, sequence_n_unevaluated(seq));
        for (uint32_t i = first; i < end; i++, count += r->table->n_heads)
            find_rows(r->table, seq, (int32_t)(seq->n_evaluated + i), r->wanted + count);
    }
    return count;
}

struct search {
    const struct ngram_rows *rows;
    const uint8_t *(*find)(const struct ngram_rows *r, uint32_t row);
};

static void decode_found(const void *job, uint32_t begin, uint32_t end) {
    const struct search *search = job;
    const struct ngram_rows *r = search->rows;
    const struct tensor *tensor = &r->table->tensor;
    float *out = (float *)(r->batch->input + r->batch->ngrams_at);
    for (uint32_t i = begin; i < end; i++) {
        size_t at = r->missing[i];
        if ((r->found[i] = search->find(r, r->wanted[at])))
            quant_decode(tensor->type, r->found[i], out + at * tensor->n_cols, tensor->n_cols);
    }
}

/* Decodes into the batch's input those of the missing rows that `find` has. */
static void take_rows(struct ngram_rows *r,
                      const uint8_t *(*find)(const struct ngram_rows *r, uint32_t row)) {
    share_run(r->share, r->batch->n_tokens, r->n_missing, decode_found, &(struct search){r, find});
    uint32_t n_left = 0;
    for (uint32_t i = 0; i < r->n_missing; i++) {
        if (!r->found[i])
            r->missing[n_left++] = r->missing[i];
        else if (find != from_cache)
            add_to_cache(r, r->wanted[r->missing[i]], r->found[i]);
    }
    r->n_missing = n_left;
}

int ngram_rows_start(struct ngram_rows *r, const struct batch *batch, struct err *err) {
    r->batch = batch;
    r->n_missing = list_wanted(r, false);
    for (uint32_t i = 0; i < r->n_missing; i++) r->missing[i] = i;
    take_rows(r, from_cache);
    if (r->n_missing == 0) return 0;

    uint64_t start_ns =
        r->read.is_done ? 0 : stopwatch_begin_read(r->transfers->backend->stopwatch);
    int result = await_gather(r, err);
    stopwatch_end_read(start_ns);
    if (result < 0) return -1;
    take_rows(r, from_gather);
    return start_gather(r, err);
}

int ngram_rows_finish(struct ngram_rows *r, struct err *err) {
    if (r->n_missing && await_gather(r, err) < 0) return -1;
    take_rows(r, from_gather);
    if (!r->read.is_done) return 0; /* with rows that were read ahead for another batch */

    for (uint32_t i = 0, n_next = list_wanted(r, true); i < n_next; i++)
        if (!from_cache(r, r->wanted[i])) r->missing[r->n_missing++] = i;
    return start_gather(r, err);
}
