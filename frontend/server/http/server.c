#include "frontend/server/http/server.h"

#include <stdlib.h>
#include <time.h>

#include "frontend/server/http/health.h"
#include "frontend/server/http/inquiry.h"
#include "frontend/server/http/metrics.h"
#include "frontend/server/http/queue.h"
#include "frontend/server/http/status.h"
#include "frontend/server/http/transport.h"
#include "frontend/server/http/web.h"
#include "shared/log.h"
#include "shared/util.h"

enum { FAREWELL_MS = 500 }; /* for the last errors to be sent */

enum phase { LOADING, SERVING, DRAINING, STOPPED };

struct http_server {
    struct server_config config;
    enum phase phase;
    time_t started;
    struct transport *transport;
    struct request_queue queue;
    struct health *health; /* these two for one model */
    struct status *status;
    struct inquiries inquiries; /* this for several */
    uv_timer_t deadline;        /* of a drain */
    uint64_t n_requests[HTTP_STATUS_END];
};

static bool has_experts(const struct http_server *server) {
    return server->config.model && client_model(server->config.model->client)->n_experts > 0;
}

/* The routes without a body. Each answers the exchange, or fails and leaves that to its caller. */

static int fail_as_stopping(struct api_error *error) {
    return api_fail(error, HTTP_UNAVAILABLE, "shutting_down", NULL, "the server is stopping");
}

static int get_health(struct http_server *server, struct exchange *exchange,
                      struct api_error *error) {
    if (server->config.model && server->phase == LOADING)
        return api_fail(error, HTTP_UNAVAILABLE, "loading", NULL, "the model is loading");
    int status = server->config.model ? health_check(server->health, error)
                                      : inquiries_check_health(&server->inquiries, error);
    if (status == 0) exchange_respond_json(exchange, json_pack("{s:s}", "status", "ok"));
    return status;
}

/* It is left to on_body, where an exchange can wait. */
static int get_status(struct http_server *server, struct exchange *exchange,
                      struct api_error *error) {
    (void)server, (void)exchange, (void)error;
    return 0;
}

static int get_metrics(struct http_server *server, struct exchange *exchange,
                       struct api_error *error) {
    struct metrics metrics = {
        .n_requests = server->n_requests,
        .n_connections = transport_n_connections(server->transport),
        .load.n_waiting = server->queue.n_shed_choices,
        .experts = has_experts(server) ? &health_stats(server->health)->experts : NULL,
    };
    if (server->config.model) {
        metrics.n_unloads = unloader_n_unloads(server->queue.unloader);
        metrics_add_model(&metrics, server->config.model);
    } else if (inquiries_add_metrics(&server->inquiries, exchange_query(exchange, "model"),
                                     &metrics, error) < 0) {
        return -1;
    }
    struct buffer text = {0};
    metrics_write(&metrics, &text);
    exchange_respond(exchange, HTTP_OK, METRICS_CONTENT_TYPE, buffer_span(&text));
    buffer_fini(&text);
    return 0;
}

static int get_props(struct http_server *server, struct exchange *exchange,
                     struct api_error *error) {
    (void)error;
    exchange_respond_json(exchange, api_describe_server(server->config.model));
    return 0;
}

static json_t *describe_model(const struct http_server *server, const struct exchange *exchange) {
    const struct model *model = server->config.model;
    bool is_loaded = server->phase != LOADING && !unloader_is_unloaded(server->queue.unloader);
    struct api_listing listing = {model->name, model->ctx_size, is_loaded, server->started};
    return api_describe_model(&listing, exchange_dialect(exchange));
}

static int get_models(struct http_server *server, struct exchange *exchange,
                      struct api_error *error) {
    (void)error;
    exchange_respond_json(exchange,
                          api_describe_models(json_pack("[o]", describe_model(server, exchange))));
    return 0;
}

static const char *id_in_path(const struct exchange *exchange) {
    return strstr(exchange_path(exchange), "/models/") + strlen("/models/");
}

static int get_model(struct http_server *server, struct exchange *exchange,
                     struct api_error *error) {
    const char *id = id_in_path(exchange);
    const char *name = server->config.model->name;
    if (strcmp(id, name) != 0)
        return api_fail(error, HTTP_NOT_FOUND, "model_not_found", "model",
                        "the model here is \"%s\", not \"%.100s\"", name, id);
    exchange_respond_json(exchange, describe_model(server, exchange));
    return 0;
}

static const struct get_route {
    const char *path; /* a last slash stands for all below it */
    int (*get)(struct http_server *server, struct exchange *exchange, struct api_error *error);
    enum inquiry_kind inquiry; /* what takes its place, in on_body, if there are several models */
} pages[] = {
    {"/health", get_health, INQUIRY_NONE},  {"/metrics", get_metrics, INQUIRY_NONE},
    {"/props", get_props, INQUIRY_PROPS},   {"/models", get_models, INQUIRY_MODELS},
    {"/models/", get_model, INQUIRY_MODEL}, {"/status", get_status, INQUIRY_STATUS},
};

/* Or NULL. */
static const struct get_route *find_page(const char *path) {
    if (span_starts_with(span_of(path), span_of("/v1/"))) path += strlen("/v1");
    for (const struct get_route *page = pages; page < pages + ARRAY_SIZE(pages); page++) {
        size_t size = strlen(page->path);
        if (strncmp(path, page->path, size + (page->path[size - 1] != '/')) == 0) return page;
    }
    return NULL;
}

static int check_method(struct exchange *exchange, const char *wanted, struct api_error *error) {
    const char *method = exchange_method(exchange);
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, wanted) == 0) return 0;
    exchange_add_header(exchange, "Allow", wanted);
    return api_fail(error, HTTP_METHOD_NOT_ALLOWED, "method_not_allowed", NULL,
                    "%.100s takes %s, not %.20s", exchange_path(exchange), wanted, method);
}

/* Leaves a request with a body unanswered, to wait for that. */
static int route(struct http_server *server, struct exchange *exchange, struct api_error *error) {
    const char *path = exchange_path(exchange);
    const struct web_file *file = web_find(path); /* public, since the page asks for the key */
    if (file) {
        if (check_method(exchange, "GET", error) < 0) return -1;
        web_respond(file, exchange);
        return 0;
    }
    const struct get_route *page = find_page(path);
    bool is_public = page && page->get == get_health;
    if (!is_public && access_check_key(server->config.access, exchange, error) < 0) return -1;
    if (page && check_method(exchange, "GET", error) < 0) return -1;
    if (page)
        return page->inquiry && server->config.registry ? 0 : page->get(server, exchange, error);
    if (api_find_route(path, &(enum api_route){0})) return check_method(exchange, "POST", error);
    return api_fail(error, HTTP_NOT_FOUND, "unknown_url", NULL,
                    "there is no %.100s; this server has /v1/chat/completions, /v1/completions, "
                    "/v1/messages, /v1/responses, /v1/models, /infill, /tokenize, /detokenize, "
                    "/apply-template, /props, /status, /health, /metrics and a page at /",
                    path);
}

static int admit(struct http_server *server, struct exchange *exchange, struct api_error *error) {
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
    struct api_error error;
    if (admit(context, exchange, &error) < 0) exchange_fail(exchange, &error);
}

static void on_body(void *context, struct exchange *exchange, struct buffer body) {
    struct http_server *server = context;
    enum api_route route;
    if (api_find_route(exchange_path(exchange), &route)) {
        queue_add(&server->queue, exchange, route, body,
                  access_salt(server->config.access, exchange));
        return;
    }
    buffer_fini(&body);
    enum inquiry_kind kind = find_page(exchange_path(exchange))->inquiry;
    if (server->config.registry)
        inquiries_add(&server->inquiries, exchange, kind,
                      kind == INQUIRY_MODEL ? id_in_path(exchange)
                                            : exchange_query(exchange, "model"));
    else
        status_report(server->status, exchange);
}

/* Its life. */

/* A path that is not one of ours is the client's text, and stays out of the log. Monitors ask for
 * pages every few seconds, so those lines are for -v. */
static void log_record(const struct exchange_record *record) {
    enum api_route route;
    const struct get_route *page = find_page(record->path);
    bool is_api = api_find_route(record->path, &route);
    bool is_file = web_find(record->path);
    const char *path = page      ? page->path
                       : is_file ? record->path
                       : is_api  ? api_path(route)
                                 : "an unknown path";
    log_line(page || is_file ? LOG_VERBOSE : LOG_NORMAL, "%s: %u in %.2f s%s%s", path,
             record->status, (double)record->time_ns / 1e9, record->note ? "; " : "",
             record->note ? record->note : "");
}

static void on_done(void *context, const struct exchange_record *record) {
    struct http_server *server = context;
    server->n_requests[record->status]++;
    log_record(record);
    /* After each request, so that /metrics never waits for the worker. */
    if (has_experts(server) && server->phase < DRAINING) health_refresh(server->health);
    if (server->config.registry && server->phase < DRAINING) inquiries_refresh(&server->inquiries);
    if (server->phase == DRAINING && transport_n_exchanges(server->transport) == 0)
        server_stop(server);
}

static void on_deadline(uv_timer_t *timer) {
    server_stop(timer->data);
}

struct http_server *server_open(const struct server_config *config, struct err *err) {
    struct http_server *server = xcalloc(1, sizeof *server);
    server->config = *config;
    server->started = time(NULL);
    struct exchange_handler handler = {on_head, on_body, on_done, server};
    server->transport = transport_open(config->loop, config->listener->fd, &handler, err);
    if (!server->transport) {
        free(server);
        return NULL;
    }
    queue_init(&server->queue, config->loop);
    if (config->registry) {
        server->queue.registry = config->registry;
        inquiries_init(&server->inquiries, config->registry, server->started);
    } else {
        struct client *client = config->model->client;
        server->queue.model = config->model;
        server->queue.unloader = unloader_open(config->loop, client, config->idle_unload_s);
        server->health = health_open(client);
        server->status = status_open(config->loop, config->model);
    }
    uv_timer_init(config->loop, &server->deadline);
    server->deadline.data = server;
    return server;
}

static void run_until_stopped(struct http_server *server) {
    while (server->phase != STOPPED) uv_run(server->config.loop, UV_RUN_DEFAULT);
}

void server_run(struct http_server *server) {
    if (server->phase == LOADING) server->phase = SERVING;
    if (server->queue.unloader) unloader_release(server->queue.unloader);
    run_until_stopped(server);
}

static void drain_for(struct http_server *server, uint64_t limit_ms) {
    transport_stop_accepting(server->transport);
    listener_close(server->config.listener);
    server->phase = DRAINING;
    bool is_idle = transport_n_exchanges(server->transport) == 0;
    uv_timer_start(&server->deadline, on_deadline, is_idle ? 0 : limit_ms, 0);
}

void server_drain(struct http_server *server) {
    if (server->phase >= DRAINING) return;
    unsigned n_exchanges = transport_n_exchanges(server->transport);
    if (n_exchanges)
        log_note("stopping within %d s, after the requests under way (%u)", SERVER_DRAIN_S,
                 n_exchanges);
    drain_for(server, SERVER_DRAIN_S * 1000);
}

void server_stop(struct http_server *server) {
    if (server->phase == STOPPED) return;
    server->phase = STOPPED;
    uv_timer_stop(&server->deadline);
    uv_stop(server->config.loop);
}

static void fail_requests(struct http_server *server) {
    struct api_error error;
    fail_as_stopping(&error);
    queue_fail(&server->queue, &error);
    inquiries_fail(&server->inquiries, &error);
}

void server_close(struct http_server *server) {
    if (!server) return;
    uv_loop_t *loop = server->config.loop;
    fail_requests(server);
    drain_for(server, FAREWELL_MS);
    run_until_stopped(server);

    fail_requests(server); /* those whose bodies came only now */
    if (server->config.model) {
        health_close(server->health);
        status_close(server->status, NULL);
        unloader_close(server->queue.unloader);
    } else {
        inquiries_fini(&server->inquiries);
    }
    transport_close(server->transport);
    uv_close((uv_handle_t *)&server->deadline, NULL);
    uv_run(loop, UV_RUN_NOWAIT);
    while (!TAILQ_EMPTY(&server->queue.list) || !LIST_EMPTY(&server->inquiries.list))
        uv_run(loop, UV_RUN_ONCE);
    free(server);
}
