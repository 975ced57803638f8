#include "shared/ipc/yield.h"

#include <sched.h>

#include "shared/util.h"

enum {
    LOST_CORE_NS = 500000, /* Linux's shortest default slice is 700 us */
    BACKOFF_FACTOR = 200,  /* so trying again costs a thread 0.5% of its time */
    MAX_BACKOFF_NS = 1000000000,
};

bool yield_if_cheap(struct yield_backoff *backoff) {
    uint64_t start_ns = now_ns();
    if (start_ns < backoff->until_ns) return false;
    sched_yield();
    uint64_t end_ns = now_ns(), away_ns = end_ns - start_ns;
    if (away_ns > LOST_CORE_NS)
        backoff->until_ns = end_ns + min_u64(BACKOFF_FACTOR * away_ns, MAX_BACKOFF_NS);
    return true;
}
