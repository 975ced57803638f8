#include "frontend/server/http/inquiry.h"

#include <stdlib.h>

#include "frontend/server/http/health.h"
#include "frontend/server/http/status.h"
#include "shared/util.h"

/* What watches a loaded model. */
struct model_probes {
    struct health *health;
    struct status *status;
};

struct inquiry {
    struct inquiries *owner;
    LIST_ENTRY(inquiry) link;
    enum inquiry_kind kind;
    char *name;
    struct exchange *exchange; /* NULL once it is answered or its client has left */
    struct lease lease;

    /* While it is on the thread pool, that owns the last three. */
    bool is_on_pool;
    uv_work_t work;
    struct launch_model listed;
    json_t *props;
    struct api_error error;
};

static void on_loaded(void *context, struct model_entry *entry) {
    uv_loop_t *loop = ((struct inquiries *)context)->registry->host.loop;
    struct model *model = entry->instance->model;
    struct model_probes *probes = entry->attachment = xcalloc(1, sizeof *probes);
    *probes = (struct model_probes){health_open(model->client), status_open(loop, model)};
}

static json_t *describe_unloaded(void) {
    return json_pack("{s:b}", "loaded", false);
}

static void on_unloading(void *context, struct model_entry *entry) {
    (void)context;
    struct model_probes *probes = entry->attachment;
    health_close(probes->health);
    status_close(probes->status, describe_unloaded());
    free(probes);
}

static void forget(void *context) {
    struct inquiry *inquiry = context;
    inquiry->exchange = NULL;
    if (inquiry->is_on_pool) {
        uv_cancel((uv_req_t *)&inquiry->work); /* after_work runs either way */
        return;
    }
    registry_release(inquiry->owner->registry, &inquiry->lease);
    LIST_REMOVE(inquiry, link);
    json_decref(inquiry->props);
    free(inquiry->name);
    free(inquiry);
}

/* The properties of a model that is not loaded come from its header. */

static void read_props(uv_work_t *handle) {
    struct inquiry *inquiry = handle->data;
    const struct instance_host *host = &inquiry->owner->registry->host;
    struct err *err = &inquiry->error.err;
    *err = inquiry->listed.fault;
    struct model *model =
        err->code ? NULL : host->open(host->open_context, &inquiry->listed, NULL, err);
    if (model) inquiry->props = api_describe_server(model);
    api_error_mark(&inquiry->error, API_SERVER_ERROR, "model_load_failed", NULL);
    model_free(model);
}

static void after_work(uv_work_t *handle, int status) {
    (void)status;
    struct inquiry *inquiry = handle->data;
    inquiry->is_on_pool = false;
    if (inquiry->exchange && inquiry->props)
        exchange_respond_json(inquiry->exchange, json_incref(inquiry->props));
    else if (inquiry->exchange)
        exchange_fail(inquiry->exchange, &inquiry->error);
    forget(inquiry);
}

static void start_reading_props(struct inquiry *inquiry) {
    inquiry->listed = inquiry->lease.entry->listed;
    inquiry->is_on_pool = true;
    inquiry->work.data = inquiry;
    uv_queue_work(inquiry->owner->registry->host.loop, &inquiry->work, read_props, after_work);
}

/* Answering */

static json_t *describe_model(const struct inquiry *inquiry, const struct model_entry *entry) {
    struct api_listing listing = {entry->listed.name, entry->listed.ctx_size, entry->is_loaded,
                                  inquiry->owner->started};
    if (entry->is_loaded) listing.ctx_size = entry->instance->model->ctx_size;
    return api_describe_model(&listing, exchange_dialect(inquiry->exchange));
}

static json_t *describe_models(const struct inquiry *inquiry) {
    const struct model_list *list = &inquiry->owner->registry->list;
    json_t *models = json_array();
    FOR_EACH_MODEL(entry, list) {
        if (model_list_offers(list, entry))
            json_array_append_new(models, describe_model(inquiry, entry));
    }
    return api_describe_models(models);
}

static void on_ready(struct lease *lease, const struct api_error *failure) {
    struct inquiry *inquiry = CONTAINER_OF(lease, struct inquiry, lease);
    struct exchange *exchange = inquiry->exchange;
    const struct model_entry *entry = lease->entry;
    if (failure) {
        exchange_fail(exchange, failure);
    } else if (inquiry->kind == INQUIRY_MODELS) {
        exchange_respond_json(exchange, describe_models(inquiry));
    } else if (inquiry->kind == INQUIRY_MODEL) {
        exchange_respond_json(exchange, describe_model(inquiry, entry));
    } else if (inquiry->kind == INQUIRY_STATUS && entry->is_loaded) {
        status_report(((struct model_probes *)entry->attachment)->status, exchange);
    } else if (inquiry->kind == INQUIRY_STATUS) {
        exchange_respond_json(exchange, describe_unloaded());
    } else if (entry->is_loaded) {
        exchange_respond_json(exchange, api_describe_server(entry->instance->model));
    } else {
        start_reading_props(inquiry);
        return;
    }
    forget(inquiry);
}

void inquiries_add(struct inquiries *inquiries, struct exchange *exchange, enum inquiry_kind kind,
                   const char *name) {
    const struct model_entry *latest = registry_latest(inquiries->registry);
    if (!name && latest) name = latest->listed.name;
    if (!name && kind == INQUIRY_STATUS) {
        exchange_respond_json(exchange, describe_unloaded());
        return;
    }
    struct inquiry *inquiry = xcalloc(1, sizeof *inquiry);
    inquiry->owner = inquiries;
    inquiry->kind = kind;
    inquiry->name = name ? xstrdup(name) : NULL;
    inquiry->exchange = exchange;
    inquiry->lease = (struct lease){kind == INQUIRY_MODELS ? LEASE_LIST : LEASE_ENTRY,
                                    inquiry->name, .on_ready = on_ready};
    LIST_INSERT_HEAD(&inquiries->list, inquiry, link);
    exchange_watch(exchange, &(struct exchange_watcher){.on_gone = forget, .context = inquiry});
    registry_acquire(inquiries->registry, &inquiry->lease);
}

void inquiries_fail(struct inquiries *inquiries, const struct api_error *error) {
    for (struct inquiry *inquiry = LIST_FIRST(&inquiries->list), *next; inquiry; inquiry = next) {
        next = LIST_NEXT(inquiry, link);
        if (!inquiry->exchange) continue;
        exchange_fail(inquiry->exchange, error);
        forget(inquiry);
    }
}

void inquiries_init(struct inquiries *inquiries, struct registry *registry, time_t started) {
    *inquiries = (struct inquiries){.registry = registry, .started = started};
    registry->watcher = (struct registry_watcher){on_loaded, on_unloading, inquiries};
}

void inquiries_fini(struct inquiries *inquiries) {
    inquiries->registry->watcher = (struct registry_watcher){0};
    FOR_EACH_MODEL(entry, &inquiries->registry->list) {
        if (entry->is_loaded) on_unloading(inquiries, entry);
    }
}

int inquiries_check_health(const struct inquiries *inquiries, struct api_error *error) {
    FOR_EACH_MODEL(entry, &inquiries->registry->list) {
        if (!entry->is_loaded || client_failure(entry->instance->model->client)) continue;
        if (health_check(((struct model_probes *)entry->attachment)->health, error) < 0) return -1;
    }
    return 0;
}

/* Metrics */

static struct health *health_of_mixture(const struct model_entry *entry) {
    bool is_mixture = entry->is_loaded && client_model(entry->instance->model->client)->n_experts;
    return is_mixture ? ((struct model_probes *)entry->attachment)->health : NULL;
}

int inquiries_add_metrics(const struct inquiries *inquiries, const char *name,
                          struct metrics *metrics, struct api_error *error) {
    const struct model_list *list = &inquiries->registry->list;
    const struct model_entry *named = name ? model_list_find(list, name, error) : NULL;
    if (name && !named) return -1;
    FOR_EACH_MODEL(entry, list) {
        if (named && entry != named) continue;
        model_totals_add(&metrics->totals, &entry->totals);
        metrics->load.n_preemptions += entry->n_preemptions;
        metrics->load.n_waiting += registry_n_waiting(inquiries->registry, entry);
        metrics->n_unloads += entry->n_unloads;
        if (entry->is_loaded) metrics_add_model(metrics, entry->instance->model);
    }
    if (named && health_of_mixture(named))
        metrics->experts = &health_stats(health_of_mixture(named))->experts;
    return 0;
}

void inquiries_refresh(const struct inquiries *inquiries) {
    FOR_EACH_MODEL(entry, &inquiries->registry->list) {
        if (health_of_mixture(entry)) health_refresh(health_of_mixture(entry));
    }
}
