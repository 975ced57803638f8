/* The memory behind one kind of state. On the device it is a row of frames, each for one page,
 * which grows and shrinks at its end. Calls come between passes, and leave the compute stream idle.
 */
#ifndef NTX_GPUWORKER_STATE_STORE_H
#define NTX_GPUWORKER_STATE_STORE_H

#include "gpuworker/backend/backend.h"

/* Whoever the device's memory belongs to. */
struct store_lender {
    /* Called before the store maps more, and after it has unmapped. ENOSPC means no more. */
    int (*resize)(void *context, uint64_t size_bytes, struct err *err);
    /* The device has refused memory that was lent, as `err` says. Succeeds if the store should try
     * again, and fails as `resize` does. */
    int (*make_room)(void *context, struct err *err);
    void *context;
};

struct store;

/* What a store maps at a time: a few pages, or one that is large. */
size_t store_piece_bytes(size_t page_bytes, size_t device_page_bytes);

/* Reserves addresses for `n_frames`. */
struct store *store_new(struct backend *backend, size_t page_bytes, uint32_t n_frames,
                        struct store_lender lender, struct err *err);
/* The lender is not told. */
void store_free(struct store *store);

/* Maps whole pieces, so there may be a few more frames than were asked for. */
int store_resize(struct store *store, uint32_t n_frames, struct err *err);
uint8_t *store_data(const struct store *store); /* the first frame, for life */
uint32_t store_n_frames(const struct store *store);
uint64_t store_mapped_bytes(const struct store *store);

/* The most frames that it can have without mapping more than `size_bytes`. */
uint32_t store_frames_within(const struct store *store, uint64_t size_bytes);

int store_copy(struct store *store, uint32_t to, uint32_t from, struct err *err);

/* A copy of a frame in host memory, until store_discard. */
void *store_save(struct store *store, uint32_t frame, struct err *err);
int store_load(struct store *store, uint32_t frame, const void *saved, struct err *err);
void store_discard(struct store *store, void *saved);

/* Copy a frame, or what store_save gave, to the caller's memory. store_load takes that back. */
int store_read(struct store *store, uint32_t frame, void *to, struct err *err);
void store_read_saved(struct store *store, const void *saved, void *to);

/* Host memory for pages. Any thread may call these, and freeing accepts NULL. */
void *store_host_alloc(size_t size_bytes, struct err *err);
void store_host_free(void *host, size_t size_bytes);

#endif
