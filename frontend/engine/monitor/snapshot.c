#include "frontend/engine/monitor/snapshot.h"

#include <unistd.h>

#include "shared/util.h"

static void read_counters(struct daemon_snapshot *daemon,
                          const struct trace_ring_reader *trace_ring) {
    for (enum trace_ring_counter counter = 0; counter < TRACE_RING_N_COUNTERS; counter++)
        daemon->counters[counter] = trace_ring_read_counter(trace_ring, counter);
}

void snapshot_read_counters(struct snapshot *s, const struct daemon_trace_rings *trace_rings) {
    s->time_ns = now_ns();
    read_counters(&s->ioserver, trace_rings->ioserver);
    read_counters(&s->worker, trace_rings->worker);
}

static void look_at_processes(struct snapshot *s, const struct trace_ring_reader *worker) {
    int32_t pids[TRACE_RING_PEERS], own_pid = getpid();
    size_t count = trace_ring_read_peers(worker, pids);
    /* If the worker knows us by another number, its numbers mean other processes here. */
    struct process (*look)(int32_t) = process_unknown;
    for (size_t i = 0; i < count; i++)
        if (pids[i] == own_pid) look = process_look;

    s->ioserver.process = look(s->stats.ioserver_pid);
    s->ioserver.process.uid = s->stats.ioserver_uid;
    s->worker.process = look(s->stats.worker_pid);
    s->worker.process.uid = s->stats.worker_uid;
    s->n_frontends = 0;
    for (size_t i = 0; i < count; i++)
        if (pids[i] != own_pid) s->frontends[s->n_frontends++] = look(pids[i]);
}

int snapshot_take(struct snapshot *s, struct client *client,
                  const struct daemon_trace_rings *trace_rings, struct err *err) {
    int header_fd; /* only the plan is of interest, which may have changed */
    if (client_fetch_fd(client, (struct work_request){.kind = WORK_DESCRIBE}, &header_fd, err) < 0)
        return -1;
    if (header_fd >= 0) close(header_fd);
    s->model = *client_model(client);
    if (client_stats(client, &s->stats, err) < 0) return -1;
    snapshot_read_counters(s, trace_rings);
    look_at_processes(s, trace_rings->worker);
    return 0;
}
