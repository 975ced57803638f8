/* ntx-ioserver: reads byte ranges of the sources on its command line into shared memory. It parses
 * no model, takes no path from a peer, and writes to no source. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

#include "ioserver/file_source.h"
#include "ioserver/nvme/drive_source.h"
#include "ioserver/options.h"
#include "ioserver/sandbox.h"
#include "ioserver/server.h"
#include "shared/ipc/daemon.h"
#include "shared/log.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

enum { EXIT_USAGE = 2 };

struct ioserver {
    uv_loop_t loop;
    struct io_server server; /* has a `loop` once that is made */
    struct busy_poll gathers;
    char *address;
    struct daemon *daemon;
};

static void on_peer(void *context, struct channel *channel) {
    struct ioserver *self = context;
    server_add_peer(&self->server, channel);
}

static void on_stop(void *context) {
    struct ioserver *self = context;
    daemon_close(self->daemon);
    server_drop_peers(&self->server);
}

/* Shared memory counts for little in the OOM killer's choice, so it would kill bystanders first. */
static void volunteer_for_oom_killer(void) {
    int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (fd < 0) return;
    dprintf(fd, "500");
    close(fd);
}

static int count_reservers(void) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) < 0) return THREAD_POOL_MAX_THREADS;
    return (int)min_u64((uint64_t)CPU_COUNT(&cpus), THREAD_POOL_MAX_THREADS);
}

static int open_sources(struct io_server *server, const struct options *options, struct err *err) {
    if (options->has_drive) {
        server->device = drive_source_open(&options->drive, err);
        if (!server->device) return -1;
        server->sources[server->n_sources++] = server->device;
    }
    if (options->files.n_paths == 0) return 0;
    if (file_sources_open(&options->files, server->sources + server->n_sources, err) < 0) return -1;
    server->n_sources += (uint32_t)options->files.n_paths;
    return 0;
}

static char *make_default_address(struct err *err) {
    char *dir = daemon_default_run_dir();
    char *address =
        daemon_make_run_dir(dir, err) < 0 ? NULL : xasprintf("%s/%s", dir, DAEMON_IOSERVER_SOCKET);
    free(dir);
    return address;
}

static int start_listening(struct ioserver *self, const struct options *options, struct err *err) {
    int status = uv_loop_init(&self->loop);
    if (status < 0)
        return err_set(err, -status, "cannot start an event loop: %s", strerror(-status));
    self->server.loop = &self->loop;
    busy_poll_init(self->server.gathers = &self->gathers, &self->loop);

    self->address = options->address ? xstrdup(options->address) : make_default_address(err);
    if (!self->address) return -1;
    struct daemon_config config = {.address = self->address,
                                   .protocol = &io_protocol,
                                   .launcher_fd = options->launcher_fd,
                                   .context = self,
                                   .on_peer = on_peer,
                                   .on_stop = on_stop,
                                   .user = options->user,
                                   .group = options->group};
    self->daemon = daemon_open(&self->loop, &config, err);
    if (!self->daemon) return -1;
    log_debug("listening on %s", self->address);
    return 0;
}

static int start_threads(struct io_server *server, struct err *err) {
    server->reservers = thread_pool_open(server->loop, "ntx-reserve", count_reservers(), err);
    if (!server->reservers) return -1;
    for (uint32_t i = 0; i < server->n_sources; i++)
        if (server->sources[i]->ops->start(server->sources[i], server->loop, err) < 0) return -1;
    return 0;
}

/* No peer is accepted before the loop runs, and so none before all of this is done. */
static int set_up(struct ioserver *self, const struct options *options, struct err *err) {
    volunteer_for_oom_killer();
    if (open_sources(&self->server, options, err) < 0) return -1;
    sandbox_forbid_new_rings();
    if (start_listening(self, options, err) < 0) return -1;
    if (trace_ring_open(err) < 0) log_note("%s; this process cannot be profiled", err->text);
    sandbox_drop_privileges(self->address, options->has_drive);
    if (start_threads(&self->server, err) < 0) {
        daemon_close(self->daemon);
        return -1;
    }
    sandbox_filter_calls();
    return 0;
}

static void tear_down(struct ioserver *self) {
    struct io_server *server = &self->server;
    for (uint32_t i = 0; i < server->n_sources; i++)
        server->sources[i]->ops->close(server->sources[i]);
    thread_pool_close(server->reservers);
    free(self->address);
    if (!server->loop) return;
    busy_poll_close(&self->gathers);
    uv_run(&self->loop, UV_RUN_DEFAULT); /* frees what has been closed */
    uv_loop_close(&self->loop);
}

static int run(const struct options *options) {
    struct ioserver self = {0};
    struct err err;
    bool is_up = set_up(&self, options, &err) == 0;
    daemon_report(options->launcher_fd, is_up ? NULL : &err);
    if (is_up) uv_run(&self.loop, UV_RUN_DEFAULT); /* until on_stop, and all work has drained */
    tear_down(&self);
    return is_up ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    struct options options;
    struct err err;
    int parsed = options_parse(&options, argc, argv, &err);
    log_init(options.launcher_fd >= 0 ? "ntx" : "ntx-ioserver", options.log_level);
    if (parsed < 0) {
        daemon_report(options.launcher_fd, &err);
        return EXIT_USAGE;
    }
    if (!options.wants_help && !options.wants_version) return run(&options);
    fputs(options.wants_help ? options_help : "ntx-ioserver " PACKAGE_VERSION "\n", stdout);
    return EXIT_SUCCESS;
}
