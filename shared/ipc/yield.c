#include "shared/ipc/yield.h"

#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shared/util.h"

enum {
    LOST_CORE_NS = 500000,   /* Linux's shortest default slice is 700 us */
    BACKOFF_FACTOR = 200,    /* so trying again costs a thread 0.5% of its time */
    SHORT_SLICE_NS = 100000, /* the least that Linux grants */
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

void yield_or_sleep(struct yield_backoff *backoff, long sleep_ns) {
    if (!yield_if_cheap(backoff)) nanosleep(&(struct timespec){.tv_nsec = sleep_ns}, NULL);
}

void yield_ask_short_slices(void) {
    struct { /* the kernel's sched_attr, which glibc declares only from 2.41 on */
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } own;
    if (syscall(SYS_sched_getattr, 0, &own, sizeof own, 0) < 0 || own.policy != SCHED_OTHER) return;
    own.runtime_ns = SHORT_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &own, 0);
}
