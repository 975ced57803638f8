/* sched_yield for a thread that polls, and should sleep instead while other programs want the
 * cores.
 *
 * On an idle machine a yield returns within a microsecond. Beside a busy process it gives away a
 * whole time slice, some milliseconds, in which no message can wake the thread, whereas a sleeper
 * would have been let in at once. */
#ifndef NTX_SHARED_IPC_YIELD_H
#define NTX_SHARED_IPC_YIELD_H

#include <stdbool.h>
#include <stdint.h>

/* One for each thread. It starts as zeros. */
struct yield_backoff {
    uint64_t until_ns;
};

/* Returns false, without yielding, for a while after a yield that lost the core. */
bool yield_if_cheap(struct yield_backoff *backoff);

/* One turn of a poll that must go on: yields if that is cheap, and otherwise sleeps. */
void yield_or_sleep(struct yield_backoff *backoff, long sleep_ns);

/* Asks for short time slices, for this thread and those that it starts. From Linux 6.12 on, such a
 * thread takes a busy core as soon as it wakes, though it gets no more of it in all. */
void yield_ask_short_slices(void);

#endif
