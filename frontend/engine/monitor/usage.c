#include "frontend/engine/monitor/usage.h"

#include <math.h>

#include "shared/util.h"

/* Less than this tells a path's latency rather than its bandwidth. */
#define TELLING_BYTES (16 * MIB)

static const enum trace_ring_counter state_counters[DEVICE_N_STATES] = {
    [DEVICE_COMPUTING] = TRACE_RING_COMPUTING_NS,
    [DEVICE_WAIT_LINK] = TRACE_RING_WAIT_LINK_NS,
    [DEVICE_WAIT_STORAGE] = TRACE_RING_WAIT_STORAGE_NS,
    [DEVICE_WAIT_CPU] = TRACE_RING_WAIT_CPU_NS,
};

struct change {
    const uint64_t *before, *now; /* a daemon's counters */
    double interval_ns;
};

static double growth(struct change c, enum trace_ring_counter counter) {
    return (double)sub_or_zero(c.now[counter], c.before[counter]);
}

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : NAN;
}

/* Clocks that are read one after the other can give a little more than all. */
static double share(double part, double whole) {
    return part > whole ? 1 : part / whole;
}

static struct path_usage path_usage(struct change c, enum trace_ring_counter bytes,
                                    enum trace_ring_counter busy_ns) {
    double moved = growth(c, bytes), ceiling = ratio(moved, growth(c, busy_ns));
    if (moved < TELLING_BYTES)
        ceiling =
            fmax(moved > 0 ? ceiling : NAN, ratio((double)c.now[bytes], (double)c.now[busy_ns]));
    return (struct path_usage){fmin(moved / c.interval_ns, ceiling), ceiling};
}

static struct process_usage daemon_usage(const struct process *before, const struct process *now,
                                         struct change c) {
    return (struct process_usage){*now, 1e9 * (now->cpu_s - before->cpu_s) / c.interval_ns,
                                  share(growth(c, TRACE_RING_BUSY_NS), c.interval_ns)};
}

static struct process_usage frontend_usage(const struct snapshot *before, const struct process *now,
                                           double interval_s) {
    struct process then = process_unknown(now->pid);
    for (size_t i = 0; i < before->n_frontends; i++)
        if (before->frontends[i].pid == now->pid) then = before->frontends[i];
    return (struct process_usage){
        *now, (now->cpu_s - then.cpu_s) / interval_s,
        share(now->main_thread_cpu_s - then.main_thread_cpu_s, interval_s)};
}

static bool split_into_states(struct change c, double states[DEVICE_N_STATES]) {
    double total_ns = 0;
    for (int i = 0; i < DEVICE_N_STATES; i++) total_ns += growth(c, state_counters[i]);
    for (int i = 0; i < DEVICE_N_STATES; i++)
        states[i] = total_ns > 0 ? growth(c, state_counters[i]) / total_ns : i == DEVICE_COMPUTING;
    return total_ns > 0;
}

static void describe_passes(struct usage *u, struct work_stats since,
                            const struct work_stats *now) {
    u->passes_s = (double)(now->passes - since.passes) / u->interval_s;
    if (now->passes == since.passes) since = (struct work_stats){0};
    double n_passes = (double)(now->passes - since.passes);
    u->pass_ms = ratio(1e-6 * (double)(now->pass_ns - since.pass_ns), n_passes);
    u->pass_tokens = ratio((double)(now->nodes - since.nodes), n_passes);
    struct work_expert_stats experts = {0};
    hits_add(&experts, &since.experts, &now->experts);
    u->hits = hits_counted(&experts);
}

void usage_between(struct usage *u, const struct snapshot *before, const struct snapshot *now) {
    static const uint64_t at_start[TRACE_RING_N_COUNTERS];
    double interval_ns = (double)(now->time_ns - before->time_ns);
    struct change io = {before->ioserver.counters, now->ioserver.counters, interval_ns};
    struct change work = {before->worker.counters, now->worker.counters, interval_ns};
    u->now = now;
    u->interval_s = 1e-9 * interval_ns;
    u->ioserver = daemon_usage(&before->ioserver.process, &now->ioserver.process, io);
    u->worker = daemon_usage(&before->worker.process, &now->worker.process, work);
    for (size_t i = 0; i < now->n_frontends; i++)
        u->frontends[i] = frontend_usage(before, &now->frontends[i], u->interval_s);
    u->storage = path_usage(io, TRACE_RING_READ_BYTES, TRACE_RING_BUSY_NS);
    u->link = path_usage(work, TRACE_RING_COPIED_BYTES, TRACE_RING_COPYING_NS);
    describe_passes(u, before->stats, &now->stats);
    u->in_passes = share(growth(work, TRACE_RING_DEVICE_NS), interval_ns);

    /* A long run of kernels is booked only at its end, and meanwhile nothing else is. */
    if (!split_into_states(work, u->states) && u->in_passes == 0)
        split_into_states((struct change){at_start, work.now, 0}, u->states);
}

double usage_total_s(const struct snapshot *now, enum device_state state) {
    return 1e-9 * (double)now->worker.counters[state_counters[state]];
}
