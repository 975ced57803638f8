/* The one way to move a weight: reads from storage into regions of shared memory, and copies from
 * there to the device. Both start in the order in which they are asked for, but for guesses.
 *
 * A guess is a read that may not be needed. A drive cannot take back what it has been given, so
 * guesses wait here, where they can be cancelled. They go to the drive only while it has no needed
 * read, and a few at a time.
 *
 * Copies go in batches. Each batch gets a ticket, which counts from 1, and by which the compute
 * stream or the host can wait for it. */
#ifndef NTX_GPUWORKER_WEIGHTS_TRANSFER_H
#define NTX_GPUWORKER_WEIGHTS_TRANSFER_H

#include <stdatomic.h>

#include "gpuworker/backend/backend.h"
#include "gpuworker/backend/stopwatch.h"
#include "gpuworker/weights/residency.h"

/* Tickets share so many events. A later batch's event will do for an earlier one, only late. */
enum { TRANSFERS_N_EVENTS = 256 };

enum read_priority { READ_NEEDED, READ_GUESSED, READ_N_PRIORITIES };

struct transfers {
    struct backend *backend;
    struct io_client *io;

    struct residency *being_read, *guesses; /* lists: at the drive, and waiting in their order */
    uint64_t reading_bytes[READ_N_PRIORITIES], waiting_bytes; /* of those two */
    uint64_t guess_window_bytes; /* with so much at the drive, the other guesses wait */

    uint64_t n_sent, n_landed; /* tickets; the second is only what the host knows */
    struct backend_event *landings[TRANSFERS_N_EVENTS], *idle;
    _Atomic uint64_t copied_bytes; /* any thread may read it */
};

int transfers_init(struct transfers *t, struct backend *backend, struct io_client *io,
                   struct err *err);
void transfers_fini(struct transfers *t);

/* Regions */

/* As io_regions_new, in the form that this back end can pin. */
int transfers_regions_new(struct transfers *t, struct io_region *const *regions, size_t count,
                          struct err *err);
/* As memory_pin. */
void transfers_pin(struct transfers *t, const struct io_region *region);
/* One region, made and pinned. */
int transfers_region_new(struct transfers *t, struct io_region *region, size_t size_bytes,
                         struct err *err);
/* Accepts one that was never made. No copy from it may be under way. */
void transfers_region_free(struct transfers *t, struct io_region *region);

/* Reads */

/* Starts reading the unit to its place in RAM, which lies in `region`. */
int transfers_read(struct transfers *t, struct residency *r, const struct io_region *region,
                   enum read_priority priority, struct err *err);
/* If it is a guess that is still waiting, it will not be read. Returns whether it was. */
bool transfers_cancel(struct transfers *t, struct residency *r);
/* What would be read before a new read of that priority. */
uint64_t transfers_backlog_bytes(const struct transfers *t, enum read_priority priority);
/* Notes the units that have arrived. If none has, it first waits as io_poll does. */
int transfers_poll(struct transfers *t, int64_t timeout_us, struct err *err);
int transfers_wait_for_read(struct transfers *t, const struct residency *r, struct err *err);
/* As io_wait, for a read that is not a unit's. Guesses go on meanwhile. */
int transfers_wait_for_io(struct transfers *t, const struct io_read *read, struct err *err);
/* Guesses move on only in a poll, so call this before blocking for the device. It returns once
 * `event` is done, or no guess is left waiting. */
int transfers_poll_guesses(struct transfers *t, struct backend_event *event, struct err *err);

/* Copies */

/* The copies between these two are a batch, and are timed as one. Its ticket is then `n_sent`. */
int transfers_begin(struct transfers *t, struct activity copy, struct err *err);
int transfers_end(struct transfers *t, struct err *err);
/* Copies a unit from RAM to `device`, which is its place in VRAM or in the staging ring. */
int transfers_copy(struct transfers *t, struct residency *r, uint8_t *device, struct err *err);
int transfers_copy_bytes(struct transfers *t, void *device, const void *host, size_t size,
                         struct err *err);
/* For bytes that a kernel has copied from RAM by itself. */
void transfers_count_copy(struct transfers *t, uint64_t size_bytes, uint64_t time_ns);

/* Returns 1 if that batch is on the device. */
int transfers_has_landed(struct transfers *t, uint64_t ticket, struct err *err);
/* Hold back the compute stream, and the caller, until it is. */
int transfers_await(struct transfers *t, uint64_t ticket, struct err *err);
int transfers_wait_for_copy(struct transfers *t, uint64_t ticket, struct err *err);

/* Blocks until `event` is done, which must be the last thing that the compute stream was given. */
int transfers_sync(struct transfers *t, struct backend_event *event, struct err *err);
/* Blocks until both streams are idle. */
int transfers_drain(struct transfers *t, struct err *err);
/* The same, and until no unit is being read. */
int transfers_settle(struct transfers *t, struct err *err);

#endif
