/* A process's journal: its counters and its latest spans, in shared memory that others can only
 * read. So asking costs the process nothing, and it opens no file for anybody.
 *
 * Until journal_open, writing does nothing. One thread writes, except where noted. */
#ifndef NTX_SHARED_TRACE_JOURNAL_H
#define NTX_SHARED_TRACE_JOURNAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"
#include "shared/trace/span.h"

enum { JOURNAL_SPANS = 32768, JOURNAL_PEERS = 256 };

enum journal_counter { /* totals since the start */
                       JOURNAL_BUSY_NS,
                       JOURNAL_READ_BYTES,
                       JOURNAL_COPIED_BYTES,
                       JOURNAL_COPYING_NS,
                       JOURNAL_DEVICE_NS, /* in passes. The rest say how that was spent, and lag
                                             behind it */
                       JOURNAL_COMPUTING_NS,
                       JOURNAL_WAIT_LINK_NS,
                       JOURNAL_WAIT_STORAGE_NS,
                       JOURNAL_WAIT_CPU_NS,
                       JOURNAL_N_COUNTERS,
};

/* Call before starting threads. The journal lasts as long as the process. */
int journal_open(struct err *err);
int journal_fd(void); /* for readers; it stays the journal's. -1 if that is not open */

/* The process is busy while anything that has begun has not ended. journal_begin returns the time,
 * and journal_end adds the span, on its kind's usual track. */
uint64_t journal_begin(void);
void journal_end(enum trace_kind kind, uint64_t start_ns, uint64_t amount);

void journal_add(struct trace_span span);
void journal_count(enum journal_counter counter, uint64_t amount);

/* Starts and stops, in turn, a counter that follows the clock. Readers see it move meanwhile. */
void journal_run(enum journal_counter counter, bool is_running, uint64_t time_ns);

/* These two may have a thread of their own. A process is listed as often as it has joined. */
void journal_peer_joined(int32_t pid);
void journal_peer_left(int32_t pid);

/* Spans that cost time to take are taken only while somebody wants them. Any thread. */
void journal_want_detail(bool is_wanted); /* counts the wishes */
bool journal_is_detail_wanted(void);

/* Reading, from any process. Nothing in a journal is trusted. */

struct journal_reader;

/* Starts after the latest span. `fd` stays the caller's. */
struct journal_reader *journal_reader_open(int fd, struct err *err);
void journal_reader_close(struct journal_reader *reader);

uint64_t journal_read_counter(const struct journal_reader *reader, enum journal_counter counter);

/* Each process once. Returns how many. */
size_t journal_read_peers(const struct journal_reader *reader, int32_t pids[JOURNAL_PEERS]);

/* Returns false if there is no further span yet. Those that were overwritten before they could be
 * read, or that make no sense, are added to `*n_lost`. */
bool journal_read_span(struct journal_reader *reader, struct trace_span *span, uint64_t *n_lost);

#endif
