/* The prefix tree as records of an archive: one for each whole page, and one for each checkpoint.
 *
 * A record's key is a hash of its tokens and the key of the page before, and the first page's
 * starts from the model's identity and the scope. So a key stands for all that the record's bits
 * depend on, and the archive needs no index: whoever has a prompt can compute its keys and ask for
 * them. */
#ifndef NTX_GPUWORKER_STATE_RECORDS_H
#define NTX_GPUWORKER_STATE_RECORDS_H

#include "gpuworker/archive/archive.h"
#include "gpuworker/state/prefix_tree.h"

/* In each direction, so much waits between the device and the drive, or one larger record. */
#define RECORDS_IN_FLIGHT_BYTES (UINT64_C(128) << 20)

/* Tokens whose state is to be saved or restored. */
struct record_run {
    struct archive_key identity;
    struct prefix_scope scope;
    uint32_t n_tokens;
    int32_t *tokens;
    struct archive_key *keys; /* from record_run_hash: that of the scope, and then of each page */
};

/* It copies the tokens. */
struct record_run record_run_new(struct archive_key identity, const struct prefix_query *query);
void record_run_hash(struct record_run *run);
void record_run_fini(struct record_run *run);

/* For its first `n_tokens`. */
static inline struct prefix_query record_run_query(const struct record_run *run,
                                                   uint32_t n_tokens) {
    return (struct prefix_query){run->scope, run->tokens, .n_tokens = n_tokens};
}

static inline struct archive_key record_page_key(const struct record_run *run, uint32_t index) {
    return run->keys[index + 1];
}

struct archive_key record_checkpoint_key(const struct record_run *run, uint32_t position);

/* A checkpoint's record is these pages of each kind in turn, and then its `hidden`. Of keys and
 * values it has only a last page that is not whole. The table has no array. */
struct page_table record_checkpoint_pages(const struct state_layout *layout, uint32_t position,
                                          enum state_kind kind);
size_t record_checkpoint_bytes(const struct state_layout *layout, uint32_t position);

/* The first bytes of a SHA-256. */
struct sha256_ctx;
struct archive_key record_key_of(struct sha256_ctx *hash);

#endif
