#include "frontend/server/http/server.h"

#include <stdlib.h>
#include <time.h>

#include "frontend/server/http/completions.h"
#include "frontend/server/http/metrics.h"
#include "frontend/server/http/transport.h"
#include "shared/log.h"
#include "shared/util.h"

enum { FAREWELL_MS = 500 }; /* for the last errors to be sent */

enum phase { LOADING, SERVING, DRAINING, STOPPED };

struct server {
    struct server_config config;
    enum phase phase;
    time_t started;
    struct transport *transport;
    struct completions completions;
    uv_timer_t deadline; /* of a drain */
    uint64_t n_requests[HTTP_STATUS_END];

    /* The worker is asked after each request, so that /metrics never waits for it. */
    struct work_expert_stats experts;
    struct client_call stats_call;
    bool is_asking;
};

static bool has_experts(const struct server *server) {
    return client_model(server->config.client)->n_experts > 0;
}

/* The routes. Each answers the exchange, or fails and leaves that to its caller. */

static int respond_new(struct exchange *exchange, json_t *body) {
    exchange_respond_json(exchange, body);
    json_decref(body);
    return 0;
}

static int fail_as_stopping(struct openai_error *error) {
    return openai_fail(error, HTTP_UNAVAILABLE, "shutting_down", NULL, "the server is stopping");
}

static int get_health(struct server *server, struct exchange *exchange,
                      struct openai_error *error) {
    if (server->phase == LOADING)
        return openai_fail(error, HTTP_UNAVAILABLE, "loading", NULL, "the model is loading");
    return respond_new(exchange, json_pack("{s:s}", "status", "ok"));
}

static int get_metrics(struct server *server, struct exchange *exchange) {
    struct metrics metrics = {
        .n_requests = server->n_requests,
        .n_connections = transport_n_connections(server->transport),
        .n_unloads = unloader_n_unloads(server->completions.unloader),
        .load = openai_load(server->config.openai),
        .totals = openai_totals(server->config.openai),
        .experts = has_experts(server) ? &server->experts : NULL,
    };
    struct buffer text = {0};
    metrics_write(&metrics, &text);
    exchange_respond(exchange, HTTP_OK, METRICS_CONTENT_TYPE, buffer_span(&text));
    buffer_fini(&text);
    return 0;
}

/* max_model_len is vLLM's name, which clients know. */
static json_t *describe_model(const struct server *server) {
    return json_pack("{s:s,s:s,s:I,s:s,s:I}", "id", openai_model_name(server->config.openai),
                     "object", "model", "created", (json_int_t)server->started, "owned_by", "ntx",
                     "max_model_len", (json_int_t)client_model(server->config.client)->ctx_size);
}

static int get_models(struct server *server, struct exchange *exchange) {
    return respond_new(exchange,
                       json_pack("{s:s,s:[o]}", "object", "list", "data", describe_model(server)));
}

static int get_model(struct server *server, struct exchange *exchange, const char *id,
                     struct openai_error *error) {
    const char *name = openai_model_name(server->config.openai);
    if (strcmp(id, name) == 0) return respond_new(exchange, describe_model(server));
    return openai_fail(error, HTTP_NOT_FOUND, "model_not_found", "model",
                       "the model here is \"%s\", not \"%.100s\"", name, id);
}

/* What follows `prefix` in `path`, or NULL. */
static const char *after(const char *path, const char *prefix) {
    return span_starts_with(span_of(path), span_of(prefix)) ? path + strlen(prefix) : NULL;
}

static int check_method(struct exchange *exchange, const char *wanted, struct openai_error *error) {
    const char *method = exchange_method(exchange);
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, wanted) == 0) return 0;
    exchange_add_header(exchange, "Allow", wanted);
    return openai_fail(error, HTTP_METHOD_NOT_ALLOWED, "method_not_allowed", NULL,
                       "%.100s takes %s, not %.20s", exchange_path(exchange), wanted, method);
}

/* Leaves a completion unanswered, to wait for its body. */
static int route(struct server *server, struct exchange *exchange, struct openai_error *error) {
    const char *path = exchange_path(exchange);
    const char *name = after(path, "/v1/") ? path + strlen("/v1") : path;
    if (strcmp(name, "/health") == 0)
        return check_method(exchange, "GET", error) < 0 ? -1 : get_health(server, exchange, error);
    if (access_check_key(server->config.access, exchange, error) < 0) return -1;
    if (openai_find_route(path, &(enum openai_route){0}))
        return check_method(exchange, "POST", error);

    bool is_metrics = strcmp(name, "/metrics") == 0, is_models = strcmp(name, "/models") == 0;
    const char *id = after(name, "/models/");
    if (!is_metrics && !is_models && !id)
        return openai_fail(error, HTTP_NOT_FOUND, "unknown_url", NULL,
                           "there is no %.100s; this server has /v1/chat/completions, "
                           "/v1/completions, /v1/models, /health and /metrics",
                           path);
    if (check_method(exchange, "GET", error) < 0) return -1;
    if (id) return get_model(server, exchange, id, error);
    return is_metrics ? get_metrics(server, exchange) : get_models(server, exchange);
}

static int admit(struct server *server, struct exchange *exchange, struct openai_error *error) {
    if (access_check_source(server->config.access, exchange, error) < 0) return -1;
    if (server->phase >= DRAINING) {
        exchange_add_header(exchange, "Connection", "close");
        return fail_as_stopping(error);
    }
    if (strcmp(exchange_method(exchange), "OPTIONS") != 0) return route(server, exchange, error);
    access_answer_preflight(exchange);
    return 0;
}

static void on_head(void *context, struct exchange *exchange) {
    struct openai_error error;
    if (admit(context, exchange, &error) < 0) exchange_fail(exchange, &error);
}

static void on_body(void *context, struct exchange *exchange, struct buffer body) {
    struct server *server = context;
    enum openai_route route;
    openai_find_route(exchange_path(exchange), &route);
    completions_add(&server->completions, exchange, route, body);
}

/* Its life. */

static void on_stats(struct client_call *call) {
    struct server *server = CONTAINER_OF(call, struct server, stats_call);
    server->is_asking = false;
    if (call->reply.kind == WORK_DONE) server->experts = call->reply.stats.experts;
}

static void ask_for_stats(struct server *server) {
    if (!has_experts(server) || server->is_asking || server->phase >= DRAINING) return;
    struct err ignored; /* the counts stay as they are until the next time */
    server->stats_call = (struct client_call){.on_done = on_stats};
    server->is_asking = client_submit(server->config.client, &server->stats_call,
                                      (struct work_request){.kind = WORK_STATS}, &ignored) == 0;
}

static void on_done(void *context, unsigned status) {
    struct server *server = context;
    server->n_requests[status]++;
    ask_for_stats(server);
    if (server->phase == DRAINING && transport_n_exchanges(server->transport) == 0)
        server_stop(server);
}

static void on_deadline(uv_timer_t *timer) {
    server_stop(timer->data);
}

struct server *server_open(const struct server_config *config, struct err *err) {
    struct server *server = xcalloc(1, sizeof *server);
    server->config = *config;
    server->started = time(NULL);
    struct exchange_handler handler = {on_head, on_body, on_done, server};
    server->transport = transport_open(config->loop, config->listener->fd, &handler, err);
    if (!server->transport) {
        free(server);
        return NULL;
    }
    server->completions = (struct completions){
        .loop = config->loop,
        .openai = config->openai,
        .unloader = unloader_open(config->loop, config->client, config->idle_unload_s),
    };
    uv_timer_init(config->loop, &server->deadline);
    server->deadline.data = server;
    return server;
}

static void run_until_stopped(struct server *server) {
    while (server->phase != STOPPED) uv_run(server->config.loop, UV_RUN_DEFAULT);
}

void server_run(struct server *server) {
    if (server->phase == LOADING) server->phase = SERVING;
    unloader_release(server->completions.unloader);
    run_until_stopped(server);
}

static void drain_for(struct server *server, uint64_t limit_ms) {
    transport_stop_accepting(server->transport);
    listener_close(server->config.listener);
    server->phase = DRAINING;
    bool is_idle = transport_n_exchanges(server->transport) == 0;
    uv_timer_start(&server->deadline, on_deadline, is_idle ? 0 : limit_ms, 0);
}

void server_drain(struct server *server) {
    if (server->phase >= DRAINING) return;
    unsigned n_exchanges = transport_n_exchanges(server->transport);
    if (n_exchanges)
        log_note("stopping within %d s, after the requests under way (%u)", SERVER_DRAIN_S,
                 n_exchanges);
    drain_for(server, SERVER_DRAIN_S * 1000);
}

void server_stop(struct server *server) {
    if (server->phase == STOPPED) return;
    server->phase = STOPPED;
    uv_timer_stop(&server->deadline);
    uv_stop(server->config.loop);
}

void server_close(struct server *server) {
    if (!server) return;
    uv_loop_t *loop = server->config.loop;
    struct openai_error error;
    fail_as_stopping(&error);
    completions_fail(&server->completions, &error);
    drain_for(server, FAREWELL_MS);
    run_until_stopped(server);

    completions_fail(&server->completions, &error); /* those whose bodies came only now */
    transport_close(server->transport);
    if (server->is_asking) client_abandon(server->config.client, &server->stats_call);
    unloader_close(server->completions.unloader);
    uv_close((uv_handle_t *)&server->deadline, NULL);
    uv_run(loop, UV_RUN_NOWAIT);
    while (!LIST_EMPTY(&server->completions.list)) uv_run(loop, UV_RUN_ONCE);
    free(server);
}
