/* Carries a list of units from storage to the device through a ring of shared memory, with reads
 * running a whole ring ahead of the copies. Loading goes through the list once, and the storage
 * tier goes through it again and again. Only feed_wait and feed_free block. */
#ifndef NTX_GPUWORKER_WEIGHTS_FEED_H
#define NTX_GPUWORKER_WEIGHTS_FEED_H

#include <stdbool.h>

#include "gpuworker/model/model.h"
#include "gpuworker/weights/transfer.h"

struct feed;

/* Borrows `ring`, and keeps its own copy of the list, which must not be empty. */
struct feed *feed_new(struct transfers *transfers, const struct io_region *ring,
                      const struct unit *const *units, size_t n_units, bool repeats);

/* Waits for the reads and copies under way. */
void feed_free(struct feed *feed);

/* Collects finished reads, and starts new ones in the slots that have been copied. */
int feed_read(struct feed *feed, struct err *err);

/* Starts the copies of what has arrived of the next unit, whose place is `device`. Returns 1 when
 * they are all on the copy stream, and 0 if it must be called again for the same unit. */
int feed_copy(struct feed *feed, uint8_t *device, struct err *err);

/* Sleeps until there may be more to read or copy, for a fraction of a millisecond at most if it is
 * a read that it waits for. */
int feed_wait(struct feed *feed, struct err *err);

#endif
