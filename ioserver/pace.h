/* What a drive's reads show of its latency, and so how much it must be given to stay at work. A
 * drive cannot take back a read, so any more of what may not be needed only delays what is.
 *
 * A probe is a read that finds the drive idle. The time until it ends, less that for the bytes that
 * have come by then, is the latency. Some drives end all that they were given at once. */
#ifndef NTX_IOSERVER_PACE_H
#define NTX_IOSERVER_PACE_H

#include <stdbool.h>
#include <stdint.h>

struct pace_span {
    uint64_t size_bytes, time_ns;
};

struct drive_pace { /* it starts as zeros */
    uint64_t reading_bytes;
    struct pace_span done, probe, best_probe; /* the first is of all the time with any read */
    uint64_t counted_ns;                      /* until when */
    uint32_t n_probes;
    bool is_probing;
};

/* Reads that come in a burst may share the drive, and so make no good probes. */
void pace_begin_read(struct drive_pace *pace, uint32_t size_bytes, bool comes_alone);
void pace_end_read(struct drive_pace *pace, uint32_t size_bytes);

/* Call it once all the reads that have ended have been told. */
void pace_update(struct drive_pace *pace);

/* Whether it is about to idle, to the nearest read of that size. */
bool pace_wants_read(const struct drive_pace *pace, uint32_t size_bytes);

#endif
