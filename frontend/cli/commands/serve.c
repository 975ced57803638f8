/* `ntx serve`: the HTTP server. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "frontend/server/http/server.h"
#include "frontend/server/models/status_socket.h"
#include "shared/ipc/notify.h"

#define DEFAULT_HOST "127.0.0.1"
enum { DEFAULT_PORT = 8080 };

struct serve {
    struct session *session;
    const struct options *options;
    struct listener listener;
    struct access access;
    struct model *model; /* or else the next two */
    struct registry *registry;
    struct status_socket *status_socket;
    struct http_server *server;

    bool has_failed;
    struct err failure;
};

static void stop_with(void *context, const struct err *why) {
    struct serve *serve = context;
    if (!serve->has_failed) serve->failure = *why;
    serve->has_failed = true;
    if (serve->server) server_stop(serve->server);
}

/* One SIGTERM can arrive twice, from its sender and from the launcher, so a second hurries nothing.
 */
static void on_signal(void *context, int number) {
    struct serve *serve = context;
    if (number == SIGTERM) {
        if (serve->server) server_drain(serve->server);
        return;
    }
    struct err interrupted;
    outcome_interrupted(&interrupted);
    stop_with(serve, &interrupted);
}

static int set_access(struct serve *serve, struct err *err) {
    const struct options *options = serve->options;
    bool has_option = is_given(options->api_key);
    const char *key = has_option ? options->api_key.text : getenv("NTX_API_KEY");
    serve->access = (struct access){key, options->cors_origin.text, options->host.text,
                                    serve->listener.is_loopback};
    if ((!key || access_vet_key(key, has_option ? "--api-key" : "$NTX_API_KEY", err) == 0) &&
        access_vet_origins(options->cors_origin.text, err) == 0)
        return 0;
    err->code = OUTCOME_USAGE;
    return -1;
}

static int open_model(struct serve *serve, struct err *err) {
    struct client *client = session_connect(serve->session, serve->options, err);
    if (client) serve->model = setup_model(client, serve->options, err);
    return serve->model ? 0 : -1;
}

/* What would otherwise fail each request is refused now. */
static int check_for_several(const struct options *options, struct err *err) {
    const char *lone = is_given(options->alias)   ? "--alias"
                       : is_given(options->trace) ? "--trace"
                                                  : NULL;
    if (lone)
        return err_set(err, OUTCOME_USAGE, "%s is for one model: name it, as in `ntx serve MODEL`",
                       lone);
    if (is_given(options->template_file) && access(options->template_file.text, R_OK) < 0)
        return err_sys(err, "cannot read %s", options->template_file.text);
    json_t *variables = setup_variables(options, err);
    json_decref(variables);
    return variables ? 0 : -1;
}

static int open_registry(struct serve *serve, struct err *err) {
    const struct options *options = serve->options;
    if (check_for_several(options, err) < 0) return -1;
    struct instance_host host = {.loop = session_loop(serve->session),
                                 .launcher_fd = (int)options->models_fd.integer,
                                 .open = setup_listed_model,
                                 .open_context = options};
    serve->registry = registry_open(&host, (uint64_t)integer_or(options->idle_unload, 0));
    if (model_list_count(&serve->registry->list) == 0)
        return err_set(err, OUTCOME_USAGE,
                       "no model was found%s%s: give one, as in `ntx serve MODEL`, or a folder of "
                       "GGUF files with --models-dir, or download one with `ntx pull`",
                       is_given(options->models_dir) ? " in " : "",
                       is_given(options->models_dir) ? options->models_dir.text : "");
    serve->status_socket =
        status_socket_open(serve->registry, options->run_dir, serve->listener.url, err);
    if (!serve->status_socket) log_note("`ntx status` will not find this server: %s", err->text);
    return session_watch_signals(serve->session, err);
}

/* The port comes first, so that a busy one is named before anything is loaded. */
static int open_server(struct serve *serve, struct err *err) {
    const struct options *options = serve->options;
    const char *host = is_given(options->host) ? options->host.text : DEFAULT_HOST;
    uint16_t port = (uint16_t)integer_or(options->port, DEFAULT_PORT);
    if (listener_open(&serve->listener, host, port, err) < 0 || set_access(serve, err) < 0)
        return -1;
    if ((is_given(options->models_fd) ? open_registry : open_model)(serve, err) < 0) return -1;

    struct server_config config = {
        .loop = session_loop(serve->session),
        .listener = &serve->listener,
        .access = &serve->access,
        .model = serve->model,
        .registry = serve->registry,
        .idle_unload_s = (uint64_t)integer_or(options->idle_unload, 0),
    };
    serve->server = server_open(&config, err);
    return serve->server ? 0 : -1;
}

static int announce(const struct serve *serve, struct err *err) {
    const char *url = serve->listener.url;
    if (!serve->listener.is_loopback && !serve->access.key)
        log_note("anyone who can reach this machine may use the model; --api-key limits that");
    log_note("to chat and see what limits the speed, open %s", url);
    if (serve->model) {
        log_note("serving %s at %s/v1", serve->model->name, url);
    } else {
        unsigned count = model_list_count(&serve->registry->list);
        log_note("serving %u model%s at %s/v1, each loaded when a request names it", count,
                 count == 1 ? "" : "s", url);
    }
    if (!is_given(serve->options->json)) return 0;
    json_t *name = serve->model ? output_json_text(serve->model->name) : json_null();
    return output_json(json_pack("{s:s+,s:o}", "base_url", url, "/v1", "model", name), err);
}

static int run(struct serve *serve, struct err *err) {
    session_on_lost(serve->session, stop_with, serve);
    if (open_server(serve, err) < 0 || (serve->model && session_await(serve->session, err) < 0))
        return -1;
    if (session_signal(serve->session)) return outcome_interrupted(err);
    session_take_signals(serve->session, on_signal, serve);
    if (announce(serve, err) < 0) return -1;
    notify_ready();
    server_run(serve->server);
    return serve->has_failed ? err_adopt(err, &serve->failure) : 0;
}

int command_serve(struct session *session, const struct options *options, struct err *err) {
    struct serve serve = {.session = session, .options = options};
    int status = run(&serve, err);

    struct http_server *server = serve.server;
    serve.server = NULL; /* closing runs the loop, and with it our callbacks */
    server_close(server);
    status_socket_close(serve.status_socket);
    registry_close(serve.registry);
    session_take_signals(session, NULL, NULL);
    session_on_lost(session, NULL, NULL);
    model_free(serve.model);
    listener_close(&serve.listener);
    return status;
}
