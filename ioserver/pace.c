#include "ioserver/pace.h"

#include "shared/util.h"

enum { LEAST_PROBES = 3 }; /* any one of them may have been held up */

void pace_begin_read(struct drive_pace *pace, uint32_t size_bytes, bool comes_alone) {
    if (pace->reading_bytes == 0) {
        pace->counted_ns = now_ns();
        pace->probe = (struct pace_span){0};
        pace->is_probing = comes_alone;
    }
    pace->reading_bytes += size_bytes;
}

static void extend(struct pace_span *span, uint32_t size_bytes, uint64_t time_ns) {
    span->size_bytes += size_bytes;
    span->time_ns += time_ns;
}

void pace_end_read(struct drive_pace *pace, uint32_t size_bytes) {
    uint64_t time_ns = now_ns() - pace->counted_ns;
    pace->counted_ns += time_ns;
    pace->reading_bytes -= size_bytes;
    extend(&pace->done, size_bytes, time_ns);
    extend(&pace->probe, size_bytes, time_ns);
}

/* What the drive could have read in that time, beyond what it did. */
static double latency_bytes(const struct drive_pace *pace, struct pace_span probe) {
    double bytes_a_ns = (double)pace->done.size_bytes / (double)max_u64(pace->done.time_ns, 1);
    return bytes_a_ns * (double)probe.time_ns - (double)probe.size_bytes;
}

void pace_update(struct drive_pace *pace) {
    if (!pace->is_probing || pace->probe.size_bytes == 0) return;
    pace->is_probing = false;
    if (pace->n_probes++ == 0 ||
        latency_bytes(pace, pace->probe) < latency_bytes(pace, pace->best_probe))
        pace->best_probe = pace->probe;
}

bool pace_wants_read(const struct drive_pace *pace, uint32_t size_bytes) {
    if (pace->reading_bytes == 0) return true;
    return pace->n_probes >= LEAST_PROBES &&
           (double)pace->reading_bytes <= latency_bytes(pace, pace->best_probe) + size_bytes / 2.0;
}
