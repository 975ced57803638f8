/* Says where a device's time goes, in the process's trace ring. Whoever gives a stream work first
 * marks what that work is. A mark is an event that takes the time, and is read when it has passed.
 *
 * An event between two kernels keeps them from overlapping. So unless the trace ring is wanted in
 * detail, a run of kernels gets one mark, and on an idle stream the host's clock serves for that:
 * a resident pass costs no event at all. */
#ifndef NTX_GPUWORKER_BACKEND_STOPWATCH_H
#define NTX_GPUWORKER_BACKEND_STOPWATCH_H

#include "gpuworker/backend/backend.h"
#include "shared/trace/span.h"

struct activity {
    enum trace_kind kind;
    uint32_t layer;
    uint64_t size_bytes;
};

struct stopwatch *stopwatch_new(struct backend *backend);
void stopwatch_free(struct stopwatch *watch); /* both streams must be idle */

/* What the stream is given from now on. TRACE_WAIT_LINK stands for any wait for weights: the copies
 * show how much of it was for storage. */
int stopwatch_mark(struct stopwatch *watch, enum backend_stream stream, struct activity activity,
                   struct err *err);

/* Reads the marks that have passed, which takes microseconds for each. A caller with time to spare
 * can so keep that from a later stopwatch_mark. */
int stopwatch_collect(struct stopwatch *watch, struct err *err);

/* For a caller that waits for a read: counts the time so far, so that a stalled drive shows. */
int stopwatch_count_stall(struct stopwatch *watch, struct err *err);

/* Around a read without which an idle device cannot go on. The first returns what the second needs.
 */
uint64_t stopwatch_begin_read(struct stopwatch *watch);
void stopwatch_end_read(uint64_t start_ns);

/* For what the device has timed by itself: so much of what is marked as `from` was really `to`,
 * and a kernel has copied from RAM. */
void stopwatch_rebook(struct stopwatch *watch, enum trace_kind from, enum trace_kind to,
                      uint64_t time_ns);
void stopwatch_count_copy(struct stopwatch *watch, uint64_t size_bytes, uint64_t time_ns);

/* The rate of the last few dozen copies from RAM, or 0 if there was none. */
double stopwatch_link_gb_s(const struct stopwatch *watch);

/* Blocks until `event` is done, which must mean that the compute stream is idle. */
int stopwatch_sync(struct stopwatch *watch, struct backend_event *event, struct err *err);

#endif
