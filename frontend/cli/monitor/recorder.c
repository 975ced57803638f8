#include "frontend/cli/monitor/recorder.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/cli/monitor/trace_file.h"
#include "frontend/engine/monitor/daemons.h"
#include "shared/log.h"
#include "shared/util.h"

enum { PERIOD_US = 10000 };

struct recorder {
    const char *path;
    struct daemon_trace_rings daemons;
    struct trace_ring_reader *own;
    struct trace_file *file;
    pthread_t thread;
    atomic_bool is_ending;
    uint64_t start_ns, n_lost;
};

/* At most a trace ring's worth, so that a busy one starves no other. A copy that ran ahead of the
 * last pass is booked by the next, which may be hours later. */
static void move_from(struct recorder *r, struct trace_ring_reader *trace_ring) {
    struct trace_span span;
    for (int n = 0; n < TRACE_RING_SPANS && trace_ring_read_span(trace_ring, &span, &r->n_lost);
         n++)
        if (span.end_ns >= r->start_ns) trace_file_add(r->file, &span);
}

/* Returns false when the file takes no more. */
static bool move_spans(struct recorder *r) {
    move_from(r, r->daemons.ioserver);
    move_from(r, r->daemons.worker);
    move_from(r, r->own);
    return trace_file_flush(r->file);
}

static void *record(void *context) {
    struct recorder *r = context;
    pthread_setname_np(pthread_self(), "ntx-trace");
    sigset_t signals; /* they are meant to interrupt the main thread */
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    while (!r->is_ending && move_spans(r)) usleep(PERIOD_US);
    if (r->is_ending) move_spans(r);
    return NULL;
}

static void recorder_free(struct recorder *r) {
    trace_ring_reader_close(r->own);
    daemon_trace_rings_fini(&r->daemons);
    free(r);
}

struct recorder *recorder_start(struct client *client, const char *path, struct err *err) {
    struct recorder *r = xcalloc(1, sizeof *r);
    r->path = path;
    r->start_ns = now_ns();
    struct work_stats stats;
    if (daemon_trace_rings_init(&r->daemons, client, true, err) == 0 &&
        client_stats(client, &stats, err) == 0 && trace_ring_open(err) == 0)
        r->own = trace_ring_reader_open(trace_ring_fd(), err);
    if (r->own) r->file = trace_file_open(path, client_model(client), &stats, err);
    if (r->file) {
        int code = pthread_create(&r->thread, NULL, record, r);
        if (code == 0) return r;
        trace_file_close(r->file, 0, err);
        err_format(err, code, "cannot start a thread for the trace: %s", strerror(code));
    }
    recorder_free(r);
    return NULL;
}

int recorder_finish(struct recorder *r, struct err *err) {
    if (!r) return 0;
    r->is_ending = true;
    pthread_join(r->thread, NULL);
    int status = trace_file_close(r->file, r->n_lost, err);
    if (status == 0 && r->n_lost)
        log_note("%s lacks %" PRIu64 " spans, which came faster than they could be written",
                 r->path, r->n_lost);
    recorder_free(r);
    return status;
}
