/* `ntx status` and `ntx top`: what the processes, the paths and the device are doing. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/commands/commands.h"
#include "frontend/cli/monitor/report.h"
#include "frontend/cli/output.h"
#include "frontend/cli/terminal.h"
#include "frontend/engine/monitor/report.h"
#include "frontend/server/models/status_socket.h"
#include "frontend/text/field.h"
#include "shared/util.h"

#define STATUS_INTERVAL_S 0.25
#define TOP_INTERVAL_S 1.0

enum { KEY_INTERVAL_NS = 50000000 };

struct watch {
    struct client *client;
    double interval_s;
    int64_t n_reports; /* or -1 for no end */
    bool is_json, redraws, reads_keys, is_quitting;

    struct daemon_trace_rings trace_rings;
    struct snapshot snapshots[2];
    struct usage usage;
};

static void on_alarm(void *has_rung) {
    *(bool *)has_rung = true;
}

/* A signal or the loss of the worker ends it early. */
static int pause_until(struct client *client, uint64_t time_ns, struct err *err) {
    bool has_rung = false;
    int status = 0;
    client_set_alarm(client, time_ns, on_alarm, &has_rung);
    while (status == 0 && !has_rung) status = client_wait_once(client, err);
    client_clear_alarm(client);
    return status;
}

static bool was_q_pressed(void) {
    char keys[256];
    ssize_t size = terminal_is_anothers() ? 0 : read(STDIN_FILENO, keys, sizeof keys);
    return size > 0 && (memchr(keys, 'q', (size_t)size) || memchr(keys, 'Q', (size_t)size));
}

/* If the loop watched the keys, it would make the shell's own descriptor non-blocking. */
static int pause_for_interval(struct watch *w, struct err *err) {
    uint64_t end_ns = now_ns() + (uint64_t)(w->interval_s * 1e9);
    if (!w->reads_keys) return pause_until(w->client, end_ns, err);
    do {
        if (pause_until(w->client, min_u64(end_ns, now_ns() + KEY_INTERVAL_NS), err) < 0) return -1;
        w->is_quitting = was_q_pressed();
    } while (!w->is_quitting && now_ns() < end_ns);
    return 0;
}

static int show(const struct watch *w, bool is_first, struct err *err) {
    if (w->is_json) return output_json(report_json(&w->usage), err);
    if (w->redraws)
        fputs("\033[H\033[J", stdout);
    else if (!is_first)
        putchar('\n');
    report_print(&w->usage);
    return output_flush(err);
}

static int begin_watch(struct watch *w, struct err *err) {
    if (daemon_trace_rings_init(&w->trace_rings, w->client, false, err) < 0) return -1;
    return snapshot_take(&w->snapshots[0], w->client, &w->trace_rings, err);
}

/* Sets the usage to that of interval `i`. */
static int measure(struct watch *w, int64_t i, struct err *err) {
    struct snapshot *before = &w->snapshots[i % 2], *now = &w->snapshots[(i + 1) % 2];
    if (pause_for_interval(w, err) < 0) return -1;
    if (w->is_quitting) return 0;
    if (snapshot_take(now, w->client, &w->trace_rings, err) < 0) return -1;
    usage_between(&w->usage, before, now);
    return 0;
}

static int keep_watch(struct watch *w, struct err *err) {
    if (begin_watch(w, err) < 0) return -1;
    for (int64_t i = 0; i != w->n_reports; i++) {
        if (measure(w, i, err) < 0) return -1;
        if (w->is_quitting) break;
        if (show(w, i == 0, err) < 0) return -1;
    }
    return 0;
}

static int watch(struct session *session, const struct options *options, double interval_s,
                 int64_t n_reports, struct err *err) {
    struct watch *w = xcalloc(1, sizeof *w);
    w->interval_s = is_given(options->interval) ? options->interval.real : interval_s;
    w->n_reports = n_reports;
    w->is_json = is_given(options->json);
    w->redraws = n_reports != 1 && isatty(STDOUT_FILENO) && terminal_has_escapes();
    setvbuf(stdout, NULL, _IOFBF, 0); /* a screen that comes in one write does not flicker */
    w->client = session_connect(session, options, err);
    w->reads_keys = w->client && options->reads_keys;
    if (w->reads_keys) terminal_take_keys();
    int status = w->client ? keep_watch(w, err) : -1;
    terminal_restore();
    daemon_trace_rings_fini(&w->trace_rings);
    free(w);
    return status;
}

/* Servers of several models */

/* What they say (status_socket.h); NULL if there is none, or the command means other daemons. */
static json_t *find_servers(const struct options *options) {
    if (options->model || is_given(options->worker) ||
        attach_check_nothing_up(options, &(struct err){0}) < 0)
        return NULL;
    json_t *servers = status_socket_ask_all(options->run_dir);
    if (json_array_size(servers)) return servers;
    json_decref(servers);
    return NULL;
}

static const char *text_of(const json_t *object, const char *name) {
    return field_span(json_object_get(object, name)).data;
}

/* Prints its report, or adds it to `model`. It may be unloaded meanwhile, and then has none. */
static void report_model(json_t *model, const struct options *options) {
    struct watch *w = xcalloc(1, sizeof *w);
    struct err err;
    w->interval_s = is_given(options->interval) ? options->interval.real : STATUS_INTERVAL_S;
    w->client = client_connect(text_of(model, "worker"), &err);
    json_object_del(model, "worker");
    if (!w->client || begin_watch(w, &err) < 0 || measure(w, 0, &err) < 0) {
        log_note("%s: %s", text_of(model, "name"), err.text);
    } else if (is_given(options->json)) {
        json_object_update_new(model, report_json(&w->usage));
    } else {
        fputs("\nloaded     ", stdout);
        output_name(text_of(model, "name"));
        putchar('\n');
        report_print(&w->usage);
    }
    daemon_trace_rings_fini(&w->trace_rings);
    client_free(w->client);
    free(w);
}

static int report_servers(json_t *servers, const struct options *options, struct err *err) {
    for (size_t i = 0; i < json_array_size(servers); i++) {
        json_t *server = json_array_get(servers, i), *loaded = json_object_get(server, "loaded");
        if (!is_given(options->json))
            printf("%sserver     %s, with %zu of %lld models loaded\n", i ? "\n" : "",
                   text_of(server, "base_url"), json_array_size(loaded),
                   json_integer_value(json_object_get(server, "n_models")));
        for (size_t k = 0; k < json_array_size(loaded); k++)
            report_model(json_array_get(loaded, k), options);
    }
    if (is_given(options->json)) return output_json(json_pack("{s:O}", "servers", servers), err);
    return output_flush(err);
}

int command_status(struct session *session, const struct options *options, struct err *err) {
    json_t *servers = find_servers(options);
    int status = servers ? report_servers(servers, options, err)
                         : watch(session, options, STATUS_INTERVAL_S, 1, err);
    json_decref(servers);
    return status;
}

/* Of a server's models, it watches the most recently used. */
int command_top(struct session *session, const struct options *options, struct err *err) {
    json_t *servers = find_servers(options), *model = NULL;
    for (size_t i = 0; !model && i < json_array_size(servers); i++)
        model = json_array_get(json_object_get(json_array_get(servers, i), "loaded"), 0);
    struct options chosen = *options;
    if (model) chosen.worker.text = text_of(model, "worker");
    bool is_live = isatty(STDOUT_FILENO) && !is_given(options->json);
    int64_t n_reports = integer_or(options->n_reports, is_live ? -1 : 1);
    int status = servers && !model
                     ? err_set(err, ENOENT, "the server has no model loaded; a request loads one")
                     : watch(session, &chosen, TOP_INTERVAL_S, n_reports, err);
    json_decref(servers);
    return status;
}
