/* All that is counted about the running system, at one moment. Taking one involves the worker's
 * loop and never its engine, so it holds up no pass. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_SNAPSHOT_H
#define NTX_FRONTEND_ENGINE_MONITOR_SNAPSHOT_H

#include "frontend/engine/monitor/daemons.h"
#include "frontend/engine/monitor/process.h"

struct daemon_snapshot {
    struct process process;
    uint64_t counters[TRACE_RING_N_COUNTERS];
};

struct snapshot {
    uint64_t time_ns;
    struct work_model model;
    struct work_stats stats;
    struct daemon_snapshot ioserver, worker;
    size_t n_frontends; /* other than this one */
    struct process frontends[TRACE_RING_PEERS];
};

int snapshot_take(struct snapshot *snapshot, struct client *client,
                  const struct daemon_trace_rings *trace_rings, struct err *err);

/* The time and the daemons' counters, for a caller that cannot wait and fills in the rest. */
void snapshot_read_counters(struct snapshot *snapshot,
                            const struct daemon_trace_rings *trace_rings);

#endif
