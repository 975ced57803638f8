/* ntx-gpuworker: keeps a model's weights in VRAM, RAM and storage, and runs passes for frontends.
 */
#include <stdlib.h>
#include <uv.h>

#include "gpuworker/serve/server.h"
#include "shared/ipc/daemon.h"
#include "shared/trace/trace_ring.h"

struct worker {
    struct io_client *io;
    struct models *models;
    struct work_server *server;
};

/* The target checks every guess, so a draft's bytes cannot make an answer wrong. */
static void excuse_unasked_drafts(struct io_client *io, const struct settings *settings) {
    struct model_sources from = settings->sources;
    uint32_t first =
        from.companion && settings->mtp != SETTINGS_MTP_ON ? from.companion : from.first_candidate;
    if (first) io_make_optional(io, first);
}

static int start(struct worker *w, uv_loop_t *loop, const struct settings *settings,
                 struct err *err) {
    if (trace_ring_open(err) < 0) return -1;
    w->io = io_connect(settings->ioserver_address, err);
    if (!w->io) return -1;
    excuse_unasked_drafts(w->io, settings);
    w->models = models_read(w->io, settings->sources, err);
    if (w->models) w->server = server_open(loop, settings, w->io, w->models, err);
    return w->server ? 0 : -1;
}

static int run(const struct settings *settings) {
    struct worker worker = {0};
    struct err err;
    uv_loop_t loop;
    int status = uv_loop_init(&loop);
    if (status < 0) {
        err_format(&err, -status, "cannot start an event loop: %s", uv_strerror(status));
        daemon_report(settings->launcher_fd, &err);
        return -1;
    }

    int result = start(&worker, &loop, settings, &err);
    daemon_report(settings->launcher_fd, result < 0 ? &err : NULL);
    if (result == 0) {
        uv_run(&loop, UV_RUN_DEFAULT);
        result = server_close(worker.server);
    }
    models_free(worker.models);
    io_close(worker.io);
    uv_loop_close(&loop);
    return result;
}

int main(int argc, char **argv) {
    struct settings settings;
    struct err err;
    int parsed = settings_parse(&settings, argc, argv, &err), status = EXIT_SUCCESS;
    log_init(settings.launcher_fd < 0 ? "ntx-gpuworker" : "ntx", settings.log_level);
    if (parsed < 0) {
        daemon_report(settings.launcher_fd, &err);
        status = 2;
    } else if (parsed == 0 && run(&settings) < 0) {
        status = EXIT_FAILURE;
    }
    settings_fini(&settings);
    return status;
}
