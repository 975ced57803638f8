/* Keeps a libuv loop awake around the moment when its next message is due.
 *
 * A resident model answers every few milliseconds, at a steady beat. A core that has slept that
 * long takes some 100 us to wake, and a token passes three such sleepers. So after quick beats the
 * loop wakes a little before the next one, and polls, unless the machine is busy. Passes that
 * miss experts vary in length, and the polling widens with that jitter. */
#ifndef NTX_SHARED_IPC_BUSY_POLL_H
#define NTX_SHARED_IPC_BUSY_POLL_H

#include <stdint.h>
#include <uv.h>

#include "shared/ipc/yield.h"

enum {
    BUSY_POLL_SLOWEST_NS = 20000000,    /* slower beats lose under 2% to sleeping */
    BUSY_POLL_EARLY_NS = 400000,        /* it polls from so long before a beat is due */
    BUSY_POLL_LATE_NS = 600000,         /* until so long after */
    BUSY_POLL_MOST_JITTER_NS = 1000000, /* it widens by at most this before, and twice this after */
    BUSY_POLL_LINGER_NS = 200000,       /* and after each beat, for what that sets off */
};

struct busy_poll {
    int timer; /* a timerfd, since libuv's own count milliseconds; -1 if there is none */
    uv_poll_t alarm;
    uv_idle_t polling;
    uint64_t beat_ns, period_ns, until_ns;
    uint64_t jitter_ns; /* a running mean of the difference between two periods */
    struct yield_backoff backoff;
};

/* Without a descriptor to spare, the busy poll does nothing. */
void busy_poll_init(struct busy_poll *busy_poll, uv_loop_t *loop);

/* The loop must then run once more before the struct goes. */
void busy_poll_close(struct busy_poll *busy_poll);

/* The message has come. Call it after dealing with that. */
void busy_poll_beat(struct busy_poll *busy_poll);

#endif
