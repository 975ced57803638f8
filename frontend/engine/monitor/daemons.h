/* The trace rings of the worker and its ioserver, which the worker lends to any frontend. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_DAEMONS_H
#define NTX_FRONTEND_ENGINE_MONITOR_DAEMONS_H

#include <stdbool.h>

#include "frontend/engine/client.h"
#include "shared/trace/trace_ring.h"

struct daemon_trace_rings {
    struct trace_ring_reader *ioserver, *worker;
};

/* With `wants_detail` the worker times every kernel until `client` has gone. Call
 * daemon_trace_rings_fini even if this fails. */
int daemon_trace_rings_init(struct daemon_trace_rings *trace_rings, struct client *client,
                            bool wants_detail, struct err *err);
void daemon_trace_rings_fini(struct daemon_trace_rings *trace_rings);

#endif
