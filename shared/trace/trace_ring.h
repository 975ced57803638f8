/* A process's trace ring: its counters and its latest spans, in shared memory that others can only
 * read. So asking costs the process nothing, and it opens no file for anybody.
 *
 * Until trace_ring_open, writing does nothing. One thread writes, except where noted. */
#ifndef NTX_SHARED_TRACE_TRACE_RING_H
#define NTX_SHARED_TRACE_TRACE_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"
#include "shared/trace/span.h"

enum { TRACE_RING_SPANS = 32768, TRACE_RING_PEERS = 256 };

enum trace_ring_counter { /* totals since the start */
                          TRACE_RING_BUSY_NS,
                          TRACE_RING_READ_BYTES,
                          TRACE_RING_COPIED_BYTES,
                          TRACE_RING_COPYING_NS,
                          TRACE_RING_DEVICE_NS, /* in passes. The rest say how that was spent, and
                                                lag behind it */
                          TRACE_RING_COMPUTING_NS,
                          TRACE_RING_WAIT_LINK_NS,
                          TRACE_RING_WAIT_STORAGE_NS,
                          TRACE_RING_WAIT_CPU_NS,
                          TRACE_RING_N_COUNTERS,
};

/* Call before starting threads. The trace ring lasts as long as the process. */
int trace_ring_open(struct err *err);
int trace_ring_fd(void); /* for readers; it stays the trace ring's. -1 if that is not open */

/* The process is busy while anything that has begun has not ended. trace_ring_begin returns the
 * time, and trace_ring_end adds the span, on its kind's usual track. */
uint64_t trace_ring_begin(void);
void trace_ring_end(enum trace_kind kind, uint64_t start_ns, uint64_t amount);

void trace_ring_add(struct trace_span span);
void trace_ring_count(enum trace_ring_counter counter, uint64_t amount);

/* Starts and stops, in turn, a counter that follows the clock. Readers see it move meanwhile. */
void trace_ring_run(enum trace_ring_counter counter, bool is_running, uint64_t time_ns);

/* These two may have a thread of their own. A process is listed as often as it has joined. */
void trace_ring_peer_joined(int32_t pid);
void trace_ring_peer_left(int32_t pid);

/* Spans that cost time to take are taken only while somebody wants them. Any thread. */
void trace_ring_want_detail(bool is_wanted); /* counts the wishes */
bool trace_ring_is_detail_wanted(void);

/* Reading, from any process. Nothing in a trace ring is trusted. */

struct trace_ring_reader;

/* Starts after the latest span. `fd` stays the caller's. */
struct trace_ring_reader *trace_ring_reader_open(int fd, struct err *err);
void trace_ring_reader_close(struct trace_ring_reader *reader);

uint64_t trace_ring_read_counter(const struct trace_ring_reader *reader,
                                 enum trace_ring_counter counter);

/* Each process once. Returns how many. */
size_t trace_ring_read_peers(const struct trace_ring_reader *reader,
                             int32_t pids[TRACE_RING_PEERS]);

/* Returns false if there is no further span yet. Those that were overwritten before they could be
 * read, or that make no sense, are added to `*n_lost`. */
bool trace_ring_read_span(struct trace_ring_reader *reader, struct trace_span *span,
                          uint64_t *n_lost);

#endif
