#include "frontend/launcher/on_demand.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/launcher/daemons.h"
#include "frontend/launcher/listing.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/prefixes.h"
#include "frontend/launcher/signals.h"
#include "shared/ipc/launch_proto.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"

static void report(int socket, const struct err *failure, const char *worker) {
    struct launch_report report = {0};
    if (failure) err_format(&report.err, failure->code ? failure->code : EIO, "%s", failure->text);
    if (worker) snprintf(report.worker, sizeof report.worker, "%s", worker);
    send(socket, &report, sizeof report, MSG_NOSIGNAL);
}

/* A request's own process */

static void set_budget(struct setting *setting, uint64_t size_bytes, struct size_text *text) {
    if (!size_bytes) return;
    snprintf(text->text, sizeof text->text, "%" PRIu64, size_bytes);
    *setting = (struct setting){text->text, .size_bytes = size_bytes};
}

static void supervise(struct options options, struct launch_request *request, int socket) {
    struct size_text vram, ram;
    set_budget(&options.vram, request->budgets.vram_bytes, &vram);
    set_budget(&options.ram, request->budgets.ram_bytes, &ram);
    options.model = request->source;
    options.offline.text = "--offline";

    struct daemons daemons = DAEMONS;
    struct hub_files model;
    struct err err;
    signals_follow(socket);
    int status = models_resolve(&options, options.model, &model, &err);
    if (status == 0) status = daemons_start(&daemons, &options, &model, STDERR_FILENO, &err);
    signals_follow(-1); /* from now on they are given time to end */
    if (status == 0) report(socket, NULL, daemons.worker_address);
    for (bool is_over = status < 0; !is_over;)
        is_over = !daemons_are_running(&daemons) || signals_wait(socket, SIGNALS_NO_DEADLINE) ||
                  signals_stop();
    if (daemons_stop(&daemons, status, &err) < 0) report(socket, &err, NULL);
    hub_files_fini(&model);
}

/* It leaves the process group, as daemons do, so that a SIGTERM to all lets the server drain. */
static void answer(struct on_demand *on_demand, struct launch_request *request, int socket) {
    close(on_demand->fd);
    signals_leave_to(0, 0);
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    if (request->kind == LAUNCH_LIST)
        listing_send(on_demand->options, socket);
    else
        supervise(*on_demand->options, request, socket);
}

/* The launcher's */

bool on_demand_is_wanted(const struct options *options) {
    if (options->command != COMMAND_SERVE || daemons_may_be_needed(options)) return false;
    return is_given(options->models_dir) || attach_check_nothing_up(options, &(struct err){0}) == 0;
}

static int check_folder(const char *path, struct err *err) {
    DIR *folder = opendir(path);
    if (!folder) return err_sys(err, "--models-dir: cannot read the folder %s", path);
    closedir(folder);
    return 0;
}

int on_demand_init(struct on_demand *on_demand, struct options *options, struct err *err) {
    if (is_given(options->models_dir) && check_folder(options->models_dir.text, err) < 0) return -1;
    if (prefixes_keep_in_memory(options, err) < 0) return -1;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return err_sys(err, "cannot make a socket");
    fcntl(ends[1], F_SETFD, 0);
    *on_demand = (struct on_demand){options, .fd = ends[0], .frontend_fd = ends[1]};
    return 0;
}

static void hang_up(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

static void reap(struct on_demand *on_demand) {
    for (size_t i = on_demand->n_children; i-- > 0;)
        if (!child_is_running(&on_demand->children[i]))
            on_demand->children[i] = on_demand->children[--on_demand->n_children];
}

static void take_request(struct on_demand *on_demand, struct launch_request *request, int socket) {
    pid_t pid = fork();
    if (pid == 0) {
        answer(on_demand, request, socket);
        _exit(EXIT_SUCCESS);
    }
    if (pid < 0) {
        struct err err;
        err_format_errno(&err, "cannot start a process");
        report(socket, &err, NULL);
        return;
    }
    on_demand->children =
        xrealloc(on_demand->children, on_demand->n_children + 1, sizeof(struct child));
    on_demand->children[on_demand->n_children++] = (struct child){.pid = pid, .link = -1};
}

void on_demand_attend(struct on_demand *on_demand) {
    hang_up(&on_demand->frontend_fd);
    bool has_request = signals_wait(on_demand->fd, SIGNALS_NO_DEADLINE);
    reap(on_demand);
    if (!has_request) return;
    struct launch_request request;
    int socket;
    ssize_t size = socket_receive(on_demand->fd, &request, sizeof request, &socket, 1);
    request.source[sizeof request.source - 1] = '\0';
    if (size == sizeof request && socket >= 0) take_request(on_demand, &request, socket);
    if (size == 0) hang_up(&on_demand->fd);
    hang_up(&socket);
}

/* They are never killed, since they have children of their own to see off. */
void on_demand_fini(struct on_demand *on_demand) {
    hang_up(&on_demand->frontend_fd);
    hang_up(&on_demand->fd);
    for (reap(on_demand); on_demand->n_children; reap(on_demand)) {
        for (size_t i = 0; signals_stop() && i < on_demand->n_children; i++)
            kill(on_demand->children[i].pid, signals_stop());
        signals_wait(-1, SIGNALS_NO_DEADLINE);
    }
    free(on_demand->children);
}
