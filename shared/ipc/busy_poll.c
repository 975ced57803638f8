#include "shared/ipc/busy_poll.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include "shared/util.h"

static void on_polled(uv_idle_t *handle) {
    struct busy_poll *busy_poll = handle->data;
    /* The message may depend on a thread that wants this core. */
    if (now_ns() >= busy_poll->until_ns || !yield_if_cheap(&busy_poll->backoff))
        uv_idle_stop(handle);
}

static void poll_for(struct busy_poll *busy_poll, uint64_t duration_ns) {
    busy_poll->until_ns = now_ns() + duration_ns;
    uv_idle_start(&busy_poll->polling, on_polled);
}

static uint64_t early_ns(const struct busy_poll *busy_poll) {
    return BUSY_POLL_EARLY_NS + busy_poll->jitter_ns;
}

static uint64_t late_ns(const struct busy_poll *busy_poll) {
    return BUSY_POLL_LATE_NS + 2 * busy_poll->jitter_ns;
}

static void on_alarm(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct busy_poll *busy_poll = handle->data;
    uint64_t count;
    if (read(busy_poll->timer, &count, sizeof count) > 0)
        poll_for(busy_poll, early_ns(busy_poll) + late_ns(busy_poll));
}

void busy_poll_init(struct busy_poll *busy_poll, uv_loop_t *loop) {
    *busy_poll =
        (struct busy_poll){.timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC),
                           .period_ns = UINT64_MAX};
    yield_ask_short_slices();
    if (busy_poll->timer < 0) return;
    if (uv_poll_init(loop, &busy_poll->alarm, busy_poll->timer) < 0) {
        close(busy_poll->timer);
        busy_poll->timer = -1;
        return;
    }
    uv_idle_init(loop, &busy_poll->polling);
    busy_poll->alarm.data = busy_poll->polling.data = busy_poll;
    uv_poll_start(&busy_poll->alarm, UV_READABLE, on_alarm);
    uv_unref((uv_handle_t *)&busy_poll->alarm);
}

void busy_poll_close(struct busy_poll *busy_poll) {
    if (busy_poll->timer < 0) return;
    uv_close((uv_handle_t *)&busy_poll->alarm, NULL);
    uv_close((uv_handle_t *)&busy_poll->polling, NULL);
    close(busy_poll->timer);
    busy_poll->timer = -1;
}

void busy_poll_beat(struct busy_poll *busy_poll) {
    uint64_t now = now_ns(), period_ns = now - busy_poll->beat_ns;
    /* One late beat says little about the next. */
    uint64_t expected_ns = min_u64(period_ns, busy_poll->period_ns);
    uint64_t change_ns = max_u64(period_ns, busy_poll->period_ns) - expected_ns;
    busy_poll->jitter_ns =
        (7 * busy_poll->jitter_ns + min_u64(change_ns, BUSY_POLL_MOST_JITTER_NS)) / 8;
    busy_poll->beat_ns = now;
    busy_poll->period_ns = period_ns;
    if (busy_poll->timer < 0 || expected_ns > BUSY_POLL_SLOWEST_NS) return;

    long sleep_ns = (long)max_u64(sub_or_zero(expected_ns, early_ns(busy_poll)), 1);
    timerfd_settime(busy_poll->timer, 0, &(struct itimerspec){.it_value.tv_nsec = sleep_ns}, NULL);
    poll_for(busy_poll, BUSY_POLL_LINGER_NS);
}
