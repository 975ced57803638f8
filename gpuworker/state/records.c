#include "gpuworker/state/records.h"

#include <stdlib.h>
#include <string.h>

#include "shared/sha256.h"
#include "shared/util.h"

struct archive_key record_key_of(struct sha256_ctx *hash) {
    struct archive_key key;
    sha256_take(hash, key.bytes, sizeof key.bytes);
    return key;
}

static struct archive_key derive(struct archive_key parent, const char *kind, const void *data,
                                 size_t size_bytes) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, sizeof parent.bytes, parent.bytes);
    sha256_update(&hash, strlen(kind) + 1, (const uint8_t *)kind);
    sha256_update(&hash, size_bytes, data);
    return record_key_of(&hash);
}

struct record_run record_run_new(struct archive_key identity, const struct prefix_query *query) {
    struct record_run run = {identity, query->scope, query->n_tokens,
                             xcalloc(query->n_tokens, sizeof *run.tokens), NULL};
    memcpy(run.tokens, query->tokens, query->n_tokens * sizeof *run.tokens);
    return run;
}

void record_run_hash(struct record_run *run) {
    size_t n_pages = run->n_tokens / KERN_PAGE_SLOTS;
    run->keys = xrealloc(run->keys, n_pages + 1, sizeof *run->keys);
    run->keys[0] = derive(run->identity, "scope", &run->scope, sizeof run->scope);
    for (size_t i = 0; i < n_pages; i++)
        run->keys[i + 1] = derive(run->keys[i], "page", run->tokens + i * KERN_PAGE_SLOTS,
                                  KERN_PAGE_SLOTS * sizeof *run->tokens);
}

void record_run_fini(struct record_run *run) {
    free(run->tokens);
    free(run->keys);
}

struct archive_key record_checkpoint_key(const struct record_run *run, uint32_t position) {
    size_t n_pages = position / KERN_PAGE_SLOTS;
    return derive(run->keys[n_pages], "checkpoint", run->tokens + n_pages * KERN_PAGE_SLOTS,
                  position % KERN_PAGE_SLOTS * sizeof *run->tokens);
}

struct page_table record_checkpoint_pages(const struct state_layout *layout, uint32_t position,
                                          enum state_kind kind) {
    if (kind == STATE_GUESSES || state_page_bytes(layout, kind) == 0) return (struct page_table){0};
    if (kind == STATE_RECURRENT) return (struct page_table){0, 1, NULL};
    uint32_t first =
        kind == STATE_PAGED ? position / KERN_PAGE_SLOTS : state_window_start(layout, position);
    return (struct page_table){first, state_pages_for(position), NULL};
}

size_t record_checkpoint_bytes(const struct state_layout *layout, uint32_t position) {
    size_t total = layout->n_hidden * sizeof(float);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        struct page_table span = record_checkpoint_pages(layout, position, kind);
        total += (span.end - span.first) * state_page_bytes(layout, kind);
    }
    return total;
}
