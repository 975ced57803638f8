/* Keeps a libuv loop awake around the moment when its next message is due.
 *
 * A resident model answers every few milliseconds, at a steady beat. A core that has slept that
 * long takes some 100 us to wake, and a token passes three such sleepers. So after quick beats the
 * loop wakes a little before the next one, and polls. */
#ifndef NTX_SHARED_IPC_VIGIL_H
#define NTX_SHARED_IPC_VIGIL_H

#include <stdint.h>
#include <uv.h>

enum {
    VIGIL_SLOWEST_NS = 20000000, /* slower beats lose under 2% to sleeping, so the loop sleeps */
    VIGIL_EARLY_NS = 400000,     /* it polls from so long before a beat is due */
    VIGIL_LATE_NS = 600000,      /* until so long after */
    VIGIL_LINGER_NS = 200000,    /* and after each beat, for what that sets off */
};

struct vigil {
    int timer; /* a timerfd, since libuv's own count milliseconds; -1 if there is none */
    uv_poll_t alarm;
    uv_idle_t polling;
    uint64_t beat_ns, period_ns, until_ns;
};

/* Without a descriptor to spare, the vigil does nothing. */
void vigil_init(struct vigil *vigil, uv_loop_t *loop);

/* The loop must then run once more before the struct goes. */
void vigil_close(struct vigil *vigil);

/* The message has come. Call it after dealing with that. */
void vigil_beat(struct vigil *vigil);

#endif
