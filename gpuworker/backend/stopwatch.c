#include "gpuworker/backend/stopwatch.h"

#include <stdlib.h>

#include "shared/trace/trace_ring.h"
#include "shared/util.h"

enum {
    MAX_MARKS = 1024,     /* unread, on one stream; the next one waits for the oldest */
    DRY_NS = 20000,       /* copies that were queued together follow each other sooner */
    COLLECT_NS = 1000000, /* a new mark looks at the old ones only so often */
};

struct mark {
    struct activity activity;
    bool is_traced;
    uint64_t time_ns; /* 0 until it is known */
};

struct mark_queue {
    struct mark present;    /* the latest that has been read */
    enum trace_kind latest; /* that has been marked */
    uint64_t n_marked, n_read;
    struct mark marks[MAX_MARKS];
    struct backend_event *timers[MAX_MARKS]; /* made when first needed */
};

struct stopwatch {
    struct backend *backend;
    struct mark_queue lanes[BACKEND_N_STREAMS];
    uint64_t collected_ns;
    bool is_idle_for_cpu;            /* the compute stream has had no work since stopwatch_sync */
    uint64_t dry_until_ns;           /* when the link last took up work after waiting for a read */
    uint64_t counted_until_ns;       /* of a wait for storage that has not ended */
    double copied_bytes, copying_ns; /* fading sums */
    uint64_t rebooked_ns[TRACE_RING_N_COUNTERS]; /* yet to be taken from each */
};

struct stopwatch *stopwatch_new(struct backend *backend) {
    struct stopwatch *w = xcalloc(1, sizeof *w);
    w->backend = backend;
    return w;
}

void stopwatch_free(struct stopwatch *w) {
    if (!w) return;
    for (struct mark_queue *lane = w->lanes; lane < w->lanes + BACKEND_N_STREAMS; lane++)
        for (size_t i = 0; i < MAX_MARKS; i++)
            if (lane->timers[i]) w->backend->ops->event_free(w->backend, lane->timers[i]);
    free(w);
}

static enum trace_ring_counter counter_of(enum trace_kind kind) {
    switch (kind) {
    case TRACE_NOTHING: return TRACE_RING_N_COUNTERS;
    case TRACE_COPY_FROM_RAM:
    case TRACE_COPY_FROM_STORAGE: return TRACE_RING_COPYING_NS;
    case TRACE_WAIT_LINK: return TRACE_RING_WAIT_LINK_NS;
    case TRACE_WAIT_STORAGE: return TRACE_RING_WAIT_STORAGE_NS;
    case TRACE_WAIT_CPU: return TRACE_RING_WAIT_CPU_NS;
    default: return TRACE_RING_COMPUTING_NS;
    }
}

static void book(struct stopwatch *w, const struct mark *mark, uint64_t counted_until_ns,
                 uint64_t end_ns) {
    const struct activity *a = &mark->activity;
    if (a->kind == TRACE_NOTHING) return;
    uint64_t time_ns = sub_or_zero(end_ns, max_u64(mark->time_ns, counted_until_ns));
    uint64_t *rebooked_ns = &w->rebooked_ns[counter_of(a->kind)];
    trace_ring_count(counter_of(a->kind), sub_or_zero(time_ns, *rebooked_ns));
    *rebooked_ns = sub_or_zero(*rebooked_ns, time_ns);
    if (counter_of(a->kind) == TRACE_RING_COPYING_NS)
        trace_ring_count(TRACE_RING_COPIED_BYTES, a->size_bytes);
    if (mark->is_traced)
        trace_ring_add((struct trace_span){mark->time_ns, end_ns, a->size_bytes,
                                           trace_kinds[a->kind].usual_track, a->kind, a->layer});
}

/* A faster link would shorten only the unbroken run of copies that ends a wait. Whatever came
 * before that was spent waiting for the read with which the run began. */
static void book_wait_for_storage(struct stopwatch *w, struct mark *wait, uint64_t end_ns) {
    if (w->dry_until_ns <= wait->time_ns) return;
    struct mark for_storage = *wait;
    for_storage.activity.kind = TRACE_WAIT_STORAGE;
    wait->time_ns = min_u64(w->dry_until_ns, end_ns);
    book(w, &for_storage, w->counted_until_ns, wait->time_ns);
}

static void note_copy(struct stopwatch *w, uint64_t size_bytes, uint64_t time_ns) {
    const double fading = 1 - 1.0 / 32;
    w->copied_bytes = fading * w->copied_bytes + (double)size_bytes;
    w->copying_ns = fading * w->copying_ns + (double)time_ns;
}

void stopwatch_rebook(struct stopwatch *w, enum trace_kind from, enum trace_kind to,
                      uint64_t time_ns) {
    if (counter_of(from) == counter_of(to)) return;
    w->rebooked_ns[counter_of(from)] += time_ns;
    trace_ring_count(counter_of(to), time_ns);
}

void stopwatch_count_copy(struct stopwatch *w, uint64_t size_bytes, uint64_t time_ns) {
    note_copy(w, size_bytes, time_ns);
    trace_ring_count(TRACE_RING_COPYING_NS, time_ns);
    trace_ring_count(TRACE_RING_COPIED_BYTES, size_bytes);
}

double stopwatch_link_gb_s(const struct stopwatch *w) {
    return w->copying_ns > 0 ? w->copied_bytes / w->copying_ns : 0;
}

static struct mark *oldest(struct mark_queue *lane) {
    return &lane->marks[lane->n_read % MAX_MARKS];
}

static void read_oldest(struct stopwatch *w, struct mark_queue *lane) {
    struct mark next = *oldest(lane), *present = &lane->present;
    lane->n_read++;
    next.time_ns = max_u64(next.time_ns, present->time_ns); /* two clocks never quite agree */
    if (next.activity.kind == TRACE_COPY_FROM_STORAGE && next.time_ns > present->time_ns + DRY_NS)
        w->dry_until_ns = next.time_ns;
    if (present->activity.kind == TRACE_WAIT_LINK) book_wait_for_storage(w, present, next.time_ns);
    if (present->activity.kind == TRACE_COPY_FROM_RAM)
        note_copy(w, present->activity.size_bytes, next.time_ns - present->time_ns);
    book(w, present, 0, next.time_ns);
    *present = next;
}

/* Gives the time of the lane's oldest unread mark, or UINT64_MAX if that has yet to pass. */
static int time_oldest(struct stopwatch *w, struct mark_queue *lane, uint64_t *time_ns,
                       struct err *err) {
    struct backend *b = w->backend;
    struct mark *mark = oldest(lane);
    *time_ns = UINT64_MAX;
    if (lane->n_read == lane->n_marked) return 0;
    if (!mark->time_ns) {
        struct backend_event *timer = lane->timers[lane->n_read % MAX_MARKS];
        int is_done = b->ops->query(b, timer, err);
        if (is_done <= 0) return is_done;
        if (b->ops->read_timer(b, timer, &mark->time_ns, err) < 0) return -1;
    }
    *time_ns = mark->time_ns;
    return 0;
}

/* Those of both streams are read in the order of their times. */
int stopwatch_collect(struct stopwatch *w, struct err *err) {
    w->collected_ns = now_ns();
    struct mark_queue *compute = &w->lanes[BACKEND_COMPUTE], *copy = &w->lanes[BACKEND_COPY];
    for (;;) {
        uint64_t compute_ns, copy_ns;
        if (time_oldest(w, compute, &compute_ns, err) < 0 ||
            time_oldest(w, copy, &copy_ns, err) < 0)
            return -1;
        if (min_u64(compute_ns, copy_ns) == UINT64_MAX) return 0;
        read_oldest(w, compute_ns < copy_ns ? compute : copy);
    }
}

static int leave_unread(struct stopwatch *w, struct mark_queue *lane, uint64_t most,
                        struct err *err) {
    struct backend *b = w->backend;
    while (stopwatch_collect(w, err) == 0) {
        if (lane->n_marked - lane->n_read <= most) return 0;
        if (b->ops->sync(b, lane->timers[lane->n_read % MAX_MARKS], err) < 0) break;
    }
    return -1;
}

/* With a `time_ns` of 0, the time is taken when the stream gets here. */
static int add_mark(struct stopwatch *w, enum backend_stream stream, struct mark mark,
                    struct err *err) {
    struct backend *b = w->backend;
    struct mark_queue *lane = &w->lanes[stream];
    struct backend_event **timer = &lane->timers[lane->n_marked % MAX_MARKS];
    if (!mark.time_ns) {
        if (!*timer) *timer = b->ops->timer_new(b, err);
        if (!*timer || b->ops->record(b, stream, *timer, err) < 0) return -1;
    }
    lane->marks[lane->n_marked++ % MAX_MARKS] = mark;
    lane->latest = mark.activity.kind;
    if (lane->n_marked - lane->n_read < MAX_MARKS && now_ns() - w->collected_ns < COLLECT_NS)
        return 0;
    return leave_unread(w, lane, MAX_MARKS - 1, err);
}

int stopwatch_mark(struct stopwatch *w, enum backend_stream stream, struct activity activity,
                   struct err *err) {
    struct mark mark = {activity, trace_ring_is_detail_wanted(), 0};
    if (stream == BACKEND_COMPUTE) {
        enum trace_kind latest = w->lanes[stream].latest;
        if (!mark.is_traced && counter_of(activity.kind) == counter_of(latest)) return 0;
        bool is_idle = latest == TRACE_NOTHING || w->is_idle_for_cpu;
        w->is_idle_for_cpu = is_idle && activity.kind == TRACE_WAIT_CPU;
        if (is_idle) mark.time_ns = now_ns();
        if (latest == TRACE_NOTHING) trace_ring_run(TRACE_RING_DEVICE_NS, true, mark.time_ns);
    }
    return add_mark(w, stream, mark, err);
}

static bool is_in(const struct mark_queue *lane, enum trace_kind kind) {
    return lane->n_read == lane->n_marked && lane->present.activity.kind == kind;
}

int stopwatch_count_stall(struct stopwatch *w, struct err *err) {
    const struct mark_queue *compute = &w->lanes[BACKEND_COMPUTE];
    if (stopwatch_collect(w, err) < 0) return -1;
    if (!is_in(compute, TRACE_WAIT_LINK) || !is_in(&w->lanes[BACKEND_COPY], TRACE_NOTHING))
        return 0;
    uint64_t since_ns = max_u64(compute->present.time_ns, w->counted_until_ns);
    w->counted_until_ns = w->dry_until_ns = now_ns();
    trace_ring_count(TRACE_RING_WAIT_STORAGE_NS, sub_or_zero(w->counted_until_ns, since_ns));
    return 0;
}

static uint64_t run_read_counters(bool is_running) {
    uint64_t time_ns = now_ns();
    trace_ring_run(TRACE_RING_DEVICE_NS, is_running, time_ns);
    trace_ring_run(TRACE_RING_WAIT_STORAGE_NS, is_running, time_ns);
    return time_ns;
}

uint64_t stopwatch_begin_read(struct stopwatch *w) {
    return w->lanes[BACKEND_COMPUTE].latest == TRACE_NOTHING ? run_read_counters(true) : 0;
}

void stopwatch_end_read(uint64_t start_ns) {
    if (!start_ns) return;
    uint64_t end_ns = run_read_counters(false);
    trace_ring_add(
        (struct trace_span){start_ns, end_ns, 0, TRACE_ON_DEVICE, TRACE_WAIT_STORAGE, 0});
}

int stopwatch_sync(struct stopwatch *w, struct backend_event *event, struct err *err) {
    struct backend *b = w->backend;
    struct mark_queue *compute = &w->lanes[BACKEND_COMPUTE];
    /* Marks are read while the kernels behind them run, which hides the time that it takes. */
    if (leave_unread(w, compute, 0, err) < 0 || b->ops->sync(b, event, err) < 0) return -1;
    if (compute->latest == TRACE_NOTHING) return stopwatch_collect(w, err);
    struct mark idle = {.time_ns = now_ns()};
    trace_ring_run(TRACE_RING_DEVICE_NS, false, idle.time_ns);
    return add_mark(w, BACKEND_COMPUTE, idle, err) < 0 ? -1 : stopwatch_collect(w, err);
}
