/* What the system did between two snapshots. A pure function; what is not known is NAN. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_USAGE_H
#define NTX_FRONTEND_ENGINE_MONITOR_USAGE_H

#include "frontend/engine/monitor/hits.h"
#include "frontend/engine/monitor/snapshot.h"

enum device_state {
    DEVICE_COMPUTING,
    DEVICE_WAIT_LINK,
    DEVICE_WAIT_STORAGE,
    DEVICE_WAIT_CPU,
    DEVICE_N_STATES
};

struct process_usage {
    struct process now;
    double cpu_cores, busy; /* all shares run from 0 to 1 */
};

struct path_usage {
    double gb_s;
    double ceiling_gb_s; /* its rate while it had work */
};

struct usage {
    const struct snapshot *now;
    double interval_s;
    struct process_usage ioserver, worker, frontends[TRACE_RING_PEERS];
    struct path_usage storage, link;
    double passes_s;
    double pass_ms, pass_tokens; /* of those that ended, or if none did, of all so far */
    struct hits hits;            /* likewise */
    double in_passes;            /* the device's share of the interval; it was idle for the rest */
    /* Shares of its time in passes: those of the interval, or if there were none, all so far. */
    double states[DEVICE_N_STATES];
};

void usage_between(struct usage *usage, const struct snapshot *before, const struct snapshot *now);

/* How long the device has been in that state since the worker's start. */
double usage_total_s(const struct snapshot *now, enum device_state state);

#endif
