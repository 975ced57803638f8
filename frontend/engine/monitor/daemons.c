#include "frontend/engine/monitor/daemons.h"

#include <unistd.h>

static struct trace_ring_reader *borrow(struct client *client, bool is_of_ioserver,
                                        bool wants_detail, struct err *err) {
    struct work_request request = {WORK_TRACE_RING, .trace_ring = {is_of_ioserver, wants_detail}};
    int fd;
    if (client_fetch_fd(client, request, &fd, err) < 0) return NULL;
    struct trace_ring_reader *reader = trace_ring_reader_open(fd, err);
    if (!reader) err_prefix(err, "%s", is_of_ioserver ? "ntx-ioserver" : "ntx-gpuworker");
    if (fd >= 0) close(fd);
    return reader;
}

int daemon_trace_rings_init(struct daemon_trace_rings *trace_rings, struct client *client,
                            bool wants_detail, struct err *err) {
    trace_rings->ioserver = borrow(client, true, false, err);
    trace_rings->worker = trace_rings->ioserver ? borrow(client, false, wants_detail, err) : NULL;
    return trace_rings->worker ? 0 : -1;
}

void daemon_trace_rings_fini(struct daemon_trace_rings *trace_rings) {
    trace_ring_reader_close(trace_rings->worker);
    trace_ring_reader_close(trace_rings->ioserver);
}
