#include "frontend/cli/session.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/monitor/recorder.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/engine/monitor/hits.h"
#include "shared/ipc/busy_poll.h"
#include "shared/util.h"

/* A hang-up is left out: with the terminal gone there is nothing to finish. */
static const int stop_signals[] = {SIGINT, SIGTERM};

struct session {
    uv_loop_t loop;
    uv_signal_t signals[ARRAY_SIZE(stop_signals)];
    uv_poll_t channel, notes;
    uv_timer_t repaint;
    struct busy_poll busy_poll;

    struct client *client;
    struct recorder *recorder;
    int notes_fd; /* or -1 */
    int signal_number;
    bool is_attached; /* to daemons that we did not start, whose notes went to someone else */
    bool is_loaded, is_lost;
    void (*on_signal)(void *context, int number);
    void (*on_lost)(void *context, const struct err *why);
    void *signal_context, *lost_context;
    struct progress bar;
    struct client_progress bar_feed;
};

static int loop_failed(int status, struct err *err) {
    return err_set(err, -status, "cannot set up the event loop: %s", strerror(-status));
}

struct session *session_new(struct err *err) {
    struct session *session = xcalloc(1, sizeof *session);
    int status = uv_loop_init(&session->loop);
    if (status < 0) {
        loop_failed(status, err);
        free(session);
        return NULL;
    }
    session->loop.data = session;
    uv_timer_init(&session->loop, &session->repaint);
    busy_poll_init(&session->busy_poll, &session->loop);
    return session;
}

static void close_handle(uv_handle_t *handle, void *unused) {
    (void)unused;
    if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

void session_free(struct session *session) {
    if (!session) return;
    progress_end(&session->bar);
    /* Closing the handles brings back the signals' default action, and Ctrl-C arrives twice: from
     * the terminal and from the launcher. */
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < ARRAY_SIZE(stop_signals); i++) sigaddset(&signals, stop_signals[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    busy_poll_close(&session->busy_poll);
    uv_walk(&session->loop, close_handle, NULL);
    uv_run(&session->loop, UV_RUN_DEFAULT);
    uv_loop_close(&session->loop);
    client_free(session->client);
    free(session);
}

static void on_signal(uv_signal_t *handle, int number) {
    struct session *session = handle->loop->data;
    if (session->on_signal)
        session->on_signal(session->signal_context, number);
    else if (!session->signal_number)
        session->signal_number = number;
}

static void on_channel(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct session *session = handle->loop->data;
    struct err lost; /* every call, now or later, fails with it */
    int result = client_dispatch(session->client, &lost);
    if (work_is_on_gpu(client_model(session->client))) busy_poll_beat(&session->busy_poll);
    if (result == 0 || session->is_lost) return;
    session->is_lost = true;
    if (session->on_lost) session->on_lost(session->lost_context, &lost);
}

static int run_loop_once(void *context, struct err *err) {
    struct session *session = context;
    if (session->signal_number) return outcome_interrupted(err);
    uv_run(&session->loop, UV_RUN_ONCE);
    return 0;
}

int session_watch_signals(struct session *session, struct err *err) {
    int status = 0;
    for (size_t i = 0; status == 0 && i < ARRAY_SIZE(stop_signals); i++) {
        status = uv_signal_init(&session->loop, &session->signals[i]);
        if (status == 0) status = uv_signal_start(&session->signals[i], on_signal, stop_signals[i]);
    }
    return status < 0 ? loop_failed(status, err) : 0;
}

static int watch(struct session *session, struct err *err) {
    int status = uv_poll_init(&session->loop, &session->channel, client_poll_fd(session->client));
    if (status == 0) status = uv_poll_start(&session->channel, UV_READABLE, on_channel);
    if (status < 0) return loop_failed(status, err);
    client_set_waiter(session->client, run_loop_once, session);
    return session_watch_signals(session, err);
}

static bool only_measures(enum command command) {
    return command == COMMAND_BENCH || command == COMMAND_STATUS || command == COMMAND_TOP;
}

struct client *session_connect(struct session *session, const struct options *options,
                               struct err *err) {
    session->notes_fd = (int)integer_or(options->notes_fd, -1);
    session->is_attached = !is_given(options->worker);
    session->client =
        session->is_attached ? attach(options, err) : client_connect(options->worker.text, err);
    if (!session->client || attach_check_drive(options, session->client, options->model, err) < 0)
        return NULL;
    if (!only_measures(options->command) && client_check_routing(session->client, err) < 0)
        return NULL;
    if (watch(session, err) < 0) return NULL;
    if (!is_given(options->trace)) return session->client;
    session->recorder = recorder_start(session->client, options->trace.text, err);
    return session->recorder ? session->client : NULL;
}

int session_end_trace(struct session *session, struct err *err) {
    return recorder_finish(session->recorder, err);
}

int session_signal(const struct session *session) {
    return session->signal_number;
}

void session_take_signals(struct session *session, void (*handler)(void *context, int number),
                          void *context) {
    session->on_signal = handler;
    session->signal_context = context;
}

void session_on_lost(struct session *session, void (*handler)(void *context, const struct err *why),
                     void *context) {
    session->on_lost = handler;
    session->lost_context = context;
}

uv_loop_t *session_loop(struct session *session) {
    return &session->loop;
}

static void on_progress(void *bar, uint64_t done, uint64_t total) {
    progress_update(bar, done, total);
}

static void on_repaint(uv_timer_t *timer) {
    struct session *session = timer->loop->data;
    progress_tick(&session->bar);
}

const struct client_progress *session_begin_progress(struct session *session, const char *label,
                                                     enum progress_unit unit, uint64_t total) {
    progress_begin(&session->bar, label, unit);
    if (total) progress_update(&session->bar, 0, total);
    if (session->bar.start_ns)
        uv_timer_start(&session->repaint, on_repaint, PROGRESS_INTERVAL_MS, PROGRESS_INTERVAL_MS);
    session->bar_feed = (struct client_progress){on_progress, &session->bar};
    return &session->bar_feed;
}

void session_end_progress(struct session *session) {
    uv_timer_stop(&session->repaint);
    progress_end(&session->bar);
}

static void on_notes(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct session *session = handle->loop->data;
    if (!output_relay_notes(session->notes_fd)) uv_poll_stop(handle);
}

static int show_notes(struct session *session, struct err *err) {
    if (session->notes_fd < 0) return 0;
    int status = uv_poll_init(&session->loop, &session->notes, session->notes_fd);
    if (status == 0) status = uv_poll_start(&session->notes, UV_READABLE, on_notes);
    return status < 0 ? loop_failed(status, err) : 0;
}

int session_await(struct session *session, struct err *err) {
    if (session->is_loaded) return 0;
    if (show_notes(session, err) < 0) return -1;
    int status = client_await(session->client,
                              session_begin_progress(session, "loading", PROGRESS_BYTES, 0), err);
    session_end_progress(session);
    session->is_loaded = status == 0;
    const struct work_model *model = client_model(session->client);
    if (status == 0 && session->is_attached && model->n_skipped_layers)
        log_note("the worker skips %u of %u layers, so the output differs from the model's own",
                 model->n_skipped_layers, model->n_layers);
    if (status == 0 && model->n_experts)
        log_debug("a token takes %u of a layer's %u experts; projected hits: %s", model->n_choices,
                  model->n_experts, hits_format(hits_expected(model)).text);
    return status;
}
