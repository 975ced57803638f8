#include "shared/ipc/vigil.h"

#include <sched.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "shared/util.h"

static void on_polled(uv_idle_t *handle) {
    const struct vigil *vigil = handle->data;
    if (now_ns() < vigil->until_ns)
        sched_yield(); /* the message may depend on a thread that wants this core */
    else
        uv_idle_stop(handle);
}

static void poll_for(struct vigil *vigil, uint64_t duration_ns) {
    vigil->until_ns = now_ns() + duration_ns;
    uv_idle_start(&vigil->polling, on_polled);
}

static void on_alarm(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct vigil *vigil = handle->data;
    uint64_t count;
    if (read(vigil->timer, &count, sizeof count) > 0)
        poll_for(vigil, VIGIL_EARLY_NS + VIGIL_LATE_NS);
}

void vigil_init(struct vigil *vigil, uv_loop_t *loop) {
    *vigil = (struct vigil){.timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC),
                            .period_ns = UINT64_MAX};
    if (vigil->timer < 0) return;
    if (uv_poll_init(loop, &vigil->alarm, vigil->timer) < 0) {
        close(vigil->timer);
        vigil->timer = -1;
        return;
    }
    uv_idle_init(loop, &vigil->polling);
    vigil->alarm.data = vigil->polling.data = vigil;
    uv_poll_start(&vigil->alarm, UV_READABLE, on_alarm);
    uv_unref((uv_handle_t *)&vigil->alarm);
}

void vigil_close(struct vigil *vigil) {
    if (vigil->timer < 0) return;
    uv_close((uv_handle_t *)&vigil->alarm, NULL);
    uv_close((uv_handle_t *)&vigil->polling, NULL);
    close(vigil->timer);
    vigil->timer = -1;
}

void vigil_beat(struct vigil *vigil) {
    uint64_t now = now_ns(), period_ns = now - vigil->beat_ns;
    /* One late beat says little about the next. */
    uint64_t expected_ns = min_u64(period_ns, vigil->period_ns);
    vigil->beat_ns = now;
    vigil->period_ns = period_ns;
    if (vigil->timer < 0 || expected_ns > VIGIL_SLOWEST_NS) return;

    long sleep_ns = (long)max_u64(sub_or_zero(expected_ns, VIGIL_EARLY_NS), 1);
    timerfd_settime(vigil->timer, 0, &(struct itimerspec){.it_value.tv_nsec = sleep_ns}, NULL);
    poll_for(vigil, VIGIL_LINGER_NS);
}
