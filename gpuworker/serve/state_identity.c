#include "gpuworker/serve/state_identity.h"

#include <nettle/sha2.h>
#include <string.h>

#include "gpuworker/io/fingerprint.h"
#include "gpuworker/state/records.h"

/* Raise it when a kernel comes to store something else, or the same in another order. */
enum { STATE_VERSION = 1 };

static void add_number(struct sha256_ctx *hash, uint64_t value) {
    sha256_update(hash, sizeof value, (const uint8_t *)&value);
}

static void add_bytes(struct sha256_ctx *hash, const void *data, size_t size_bytes) {
    add_number(hash, size_bytes);
    sha256_update(hash, size_bytes, data);
}

/* The model's own, and its companion if that drafts: an MTP layer keeps state in the same pages. */
static uint32_t n_sources_that_count(const struct runner *r, uint32_t n_sources) {
    struct model_sources from = r->settings->sources;
    if (r->draft != WORK_DRAFT_MTP && (from.first_draft || from.companion))
        return from.first_draft ? from.first_draft : from.companion;
    return from.first_candidate ? from.first_candidate : n_sources;
}

/* The header has the shapes and the settings of RoPE. The samples could miss an edit of a single
 * tensor, which a file's inode and time do not; a raw drive has only the samples. */
static int add_weights(struct sha256_ctx *hash, const struct runner *r, struct err *err) {
    const struct gguf *metadata = shards_metadata(r->models->shards);
    struct work_fingerprint fingerprint;
    if (fingerprint_take(r->transfers.io, metadata, &fingerprint, err) < 0) return -1;
    add_bytes(hash, &fingerprint, sizeof fingerprint);
    size_t header_bytes;
    const void *header = gguf_header(metadata, &header_bytes);
    add_bytes(hash, header, header_bytes);

    uint32_t count;
    const struct io_source *sources = io_sources(r->transfers.io, &count);
    count = n_sources_that_count(r, count);
    add_number(hash, count);
    for (uint32_t i = 0; i < count; i++) {
        add_number(hash, sources[i].size_bytes);
        add_number(hash, sources[i].inode);
        add_number(hash, sources[i].modified_ns);
    }
    return 0;
}

static void add_program(struct sha256_ctx *hash, const struct program *program) {
    add_number(hash, program->n_blocks);
    for (uint32_t i = 0; i < program->n_blocks; i++) {
        add_number(hash, program->blocks[i].block->layer);
        add_number(hash, program->blocks[i].slot);
    }
    add_number(hash, KERN_PAGE_SLOTS);
    add_number(hash, program->state.kv[STATE_PAGED].type);
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        add_number(hash, state_page_bytes(&program->state, kind));
    add_number(hash, program->state.window_size);
    add_number(hash, program->state.n_hidden);
}

int state_identity(const struct runner *r, struct archive_key *identity, struct err *err) {
    const char *device = machine_has_gpu(&r->machine) ? r->backend->device_name : "CPU";
    struct sha256_ctx hash;
    sha256_init(&hash);
    add_number(&hash, STATE_VERSION);
    add_bytes(&hash, PACKAGE_VERSION, strlen(PACKAGE_VERSION));
    add_bytes(&hash, device, strlen(device));
    add_number(&hash, r->backend->narrow_in_int8 + r->backend->tiles_in_int8);
    add_number(&hash, r->settings->routing);
    add_number(&hash, r->settings->shift_position);
    add_program(&hash, &r->programs[WORK_TARGET]);
    if (add_weights(&hash, r, err) < 0) return -1;
    *identity = record_key_of(&hash);
    return 0;
}
