/* Every event only asks for a round of `reconcile`, which runs from the loop and looks at all there
 * is. So no callback ever finds the registry in the middle of a change. */
#include "frontend/server/models/registry.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

#define NS_PER_MS UINT64_C(1000000)

#define FOR_EACH_WAITING(lease, registry)                                                          \
    for (struct lease * (lease) = TAILQ_FIRST(&(registry)->waiting), *next_;                       \
         (lease) && (next_ = TAILQ_NEXT(lease, link), true); (lease) = next_)

static void reconcile(uv_idle_t *handle);

static void wake(struct instance_host *host) {
    struct registry *registry = CONTAINER_OF(host, struct registry, host);
    if (!uv_is_closing((uv_handle_t *)&registry->soon)) uv_idle_start(&registry->soon, reconcile);
}

static bool is_ready(const struct model_entry *entry) {
    return entry->instance && entry->is_loaded && entry->instance->state == INSTANCE_READY;
}

/* Leases */

static void answer(struct registry *registry, struct lease *lease,
                   const struct api_error *failure) {
    TAILQ_REMOVE(&registry->waiting, lease, link);
    lease->is_waiting = false;
    lease->is_using = !failure && lease->kind == LEASE_MODEL;
    if (lease->is_using) {
        lease->entry->n_users++;
        lease->entry->used_ns = now_ns();
    }
    lease->on_ready(lease, failure);
}

static void answer_all(struct registry *registry, const struct model_entry *entry,
                       const struct api_error *failure) {
    FOR_EACH_WAITING(lease, registry) {
        if (lease->entry == entry) answer(registry, lease, failure);
    }
}

static void fail_to_load(const struct model_entry *entry, const struct err *why,
                         struct api_error *error) {
    api_fail(error, API_SERVER_ERROR, "model_load_failed", NULL, "cannot load %s: %s",
             entry->listed.name, why->text);
}

/* A file that could not be read may have been mended since, like one that was not there. */
static void find_entry(struct registry *registry, struct lease *lease) {
    struct model_list *list = &registry->list;
    struct api_error error;
    struct model_entry *entry =
        lease->kind == LEASE_LIST ? NULL : model_list_find(list, lease->name, &error);
    if (entry && lease->kind == LEASE_MODEL && entry->listed.fault.code && !entry->is_loaded) {
        fail_to_load(entry, &entry->listed.fault, &error);
        entry = NULL;
    }
    lease->entry = entry;
    if (entry) {
        if (lease->kind == LEASE_ENTRY) answer(registry, lease, NULL);
    } else if (list->n_scans < lease->scan) {
        model_list_scan(list);
    } else {
        answer(registry, lease, lease->kind == LEASE_LIST ? NULL : &error);
    }
}

void registry_acquire(struct registry *registry, struct lease *lease) {
    lease->is_waiting = true;
    lease->scan = model_list_next_scan(&registry->list);
    TAILQ_INSERT_TAIL(&registry->waiting, lease, link);
    wake(&registry->host);
}

void registry_release(struct registry *registry, struct lease *lease) {
    if (!lease->is_waiting && !lease->is_using) return;
    if (lease->is_waiting) TAILQ_REMOVE(&registry->waiting, lease, link);
    /* A model that is draining has to stay the least recently used, or two would take turns. */
    if (lease->is_using && --lease->entry->n_users == 0) lease->entry->used_ns = now_ns();
    lease->is_waiting = lease->is_using = false;
    wake(&registry->host);
}

uint32_t registry_n_waiting(const struct registry *registry, const struct model_entry *entry) {
    uint32_t count = 0;
    FOR_EACH_WAITING(lease, registry) count += lease->entry == entry;
    return count;
}

struct model_entry *registry_latest(const struct registry *registry) {
    struct model_entry *latest = NULL;
    FOR_EACH_MODEL(entry, &registry->list) {
        if (entry->is_loaded && (!latest || entry->used_ns > latest->used_ns)) latest = entry;
    }
    return latest;
}

/* Memory */

static bool fits_in(struct work_memory need, struct work_memory room) {
    return need.vram_bytes <= room.vram_bytes && need.ram_bytes <= room.ram_bytes;
}

/* Until it has been started, its files are all that is known of it. */
static struct work_memory need_of(const struct registry *registry,
                                  const struct model_entry *entry) {
    uint64_t size_bytes = entry->listed.size_bytes;
    if (entry->has_started) return entry->need;
    return registry->total.vram_bytes ? (struct work_memory){size_bytes, 0}
                                      : (struct work_memory){0, size_bytes};
}

/* What is left of the total when every loaded model has its need. A byte always is, since a budget
 * of 0 would mean another thing. */
static struct work_memory room_left(const struct registry *registry) {
    struct work_memory room = registry->total;
    FOR_EACH_MODEL(entry, &registry->list) {
        if (!entry->instance) continue;
        room.vram_bytes -=
            min_u64(entry->instance->need.vram_bytes, sub_or_zero(room.vram_bytes, 1));
        room.ram_bytes -= min_u64(entry->instance->need.ram_bytes, sub_or_zero(room.ram_bytes, 1));
    }
    return room;
}

/* One that is idle can go at once, so it goes before one that is busy. */
static struct model_entry *least_recently_used(const struct registry *registry) {
    struct model_entry *least = NULL;
    FOR_EACH_MODEL(entry, &registry->list) {
        if (!entry->instance) continue;
        bool is_alike = least && !entry->n_users == !least->n_users;
        if (!least || (is_alike ? entry->used_ns < least->used_ns : !entry->n_users)) least = entry;
    }
    return least;
}

/* An instance's life */

static void unload(struct registry *registry, struct model_entry *entry) {
    if (entry->is_loaded) {
        const struct model *model = entry->instance->model;
        if (registry->watcher.on_unloading)
            registry->watcher.on_unloading(registry->watcher.context, entry);
        model_totals_add(&entry->totals, &model->totals);
        entry->n_preemptions += generator_load(model->generator).n_preemptions;
        entry->n_unloads++;
        entry->is_loaded = false;
    }
    instance_stop(entry->instance);
}

/* The worker has planned, and so says what the model needs. One that lacks it is streamed if it is
 * alone, and then has a use for all that it was given. */
static void judge_plan(struct registry *registry, struct model_entry *entry) {
    struct instance *instance = entry->instance;
    bool fits = fits_in(instance->need, instance->budgets);
    entry->progress = fits || entry->n_beside == 0 ? MODEL_PLANNED : MODEL_CROWDED_OUT;
    entry->has_started = true;
    entry->need = instance->need;
    if (entry->n_beside == 0) registry->total = instance->budgets;
    if (!fits) instance->need = instance->budgets;
    if (entry->progress == MODEL_CROWDED_OUT) instance_stop(instance);
}

static void begin_serving(struct registry *registry, struct model_entry *entry) {
    log_note("loaded %s in %.1f s", entry->listed.name, (double)(now_ns() - entry->used_ns) / 1e9);
    entry->progress = MODEL_SERVED;
    entry->is_loaded = true;
    entry->n_too_many = 0;
    entry->used_ns = now_ns();
    if (registry->watcher.on_loaded) registry->watcher.on_loaded(registry->watcher.context, entry);
    answer_all(registry, entry, NULL);
}

/* A model that failed for another cause than memory will not make others leave the next time. */
static void bury(struct registry *registry, struct model_entry *entry) {
    struct err failure = entry->instance->failure;
    instance_free(entry->instance);
    entry->instance = NULL;
    if (entry->progress == MODEL_SERVED) {
        if (failure.code) log_note("%s has stopped: %s", entry->listed.name, failure.text);
    } else if (entry->progress == MODEL_CROWDED_OUT ||
               (failure.code == ENOMEM && entry->n_beside)) {
        entry->n_too_many = entry->n_beside;
    } else {
        struct api_error error;
        fail_to_load(entry, &failure, &error);
        log_note("%s", error.err.text);
        entry->n_too_many = 0;
        if (entry->progress == MODEL_STARTED) entry->need = (struct work_memory){0};
        entry->has_started = true;
        answer_all(registry, entry, &error);
    }
}

static void follow(struct registry *registry, struct model_entry *entry) {
    struct instance *instance = entry->instance;
    bool has_plan = instance->state == INSTANCE_LOADING || instance->state == INSTANCE_READY;
    if (has_plan && entry->progress == MODEL_STARTED) judge_plan(registry, entry);
    if (instance->state == INSTANCE_READY && !entry->is_loaded) begin_serving(registry, entry);
    if (instance->state == INSTANCE_FAILED && !entry->n_users) unload(registry, entry);
    if (instance->state == INSTANCE_ENDED) bury(registry, entry);
}

/* Making room */

/* Whether all are at rest, with no more than their needs if `shrinks`. */
static bool settle(struct registry *registry, bool shrinks) {
    bool is_settled = true;
    FOR_EACH_MODEL(entry, &registry->list) {
        struct instance *instance = entry->instance;
        if (!instance) continue;
        if (shrinks && !fits_in(instance->budgets, instance->need)) instance_shrink(instance);
        is_settled &= instance->state == INSTANCE_READY && !instance->is_shrinking;
    }
    return is_settled;
}

/* Takes the next step towards loading it. Returns the model that must take no more requests for
 * that, or NULL. */
static struct model_entry *make_way(struct registry *registry, struct model_entry *wanted) {
    if (!settle(registry, false)) return NULL;
    unsigned n_loaded = 0;
    FOR_EACH_MODEL(entry, &registry->list) n_loaded += entry->is_loaded;
    struct work_memory room = n_loaded ? room_left(registry) : (struct work_memory){0};
    bool is_crowded = wanted->n_too_many && n_loaded >= wanted->n_too_many;
    if (n_loaded && (is_crowded || !fits_in(need_of(registry, wanted), room))) {
        struct model_entry *leaving = least_recently_used(registry);
        if (leaving->n_users) return leaving;
        log_note("unloading %s to make room for %s", leaving->listed.name, wanted->listed.name);
        unload(registry, leaving);
    } else if (settle(registry, true)) {
        log_debug("loading %s beside %u others", wanted->listed.name, n_loaded);
        wanted->n_beside = n_loaded;
        wanted->progress = MODEL_STARTED;
        wanted->used_ns = now_ns();
        wanted->instance = instance_start(&registry->host, &wanted->listed, room);
    }
    return NULL;
}

static void on_idle(uv_timer_t *timer) {
    wake(timer->data);
}

static void unload_idle(struct registry *registry) {
    uint64_t now = now_ns(), next_ns = UINT64_MAX;
    FOR_EACH_MODEL(entry, &registry->list) {
        if (!is_ready(entry) || entry->n_users) continue;
        uint64_t due_ns = entry->used_ns + registry->idle_s * 1000 * NS_PER_MS;
        if (due_ns > now) {
            next_ns = min_u64(next_ns, due_ns);
            continue;
        }
        log_note("unloading %s after %" PRIu64 " s without a request", entry->listed.name,
                 registry->idle_s);
        unload(registry, entry);
    }
    if (next_ns != UINT64_MAX)
        uv_timer_start(&registry->idle, on_idle, div_up(next_ns - now, NS_PER_MS), 0);
}

static void reconcile(uv_idle_t *handle) {
    struct registry *registry = CONTAINER_OF(handle, struct registry, soon);
    uv_idle_stop(handle);
    FOR_EACH_WAITING(lease, registry) {
        if (!lease->entry) find_entry(registry, lease);
    }
    FOR_EACH_MODEL(entry, &registry->list) {
        if (entry->instance) follow(registry, entry);
    }
    /* Only the first that cannot be served has a say, and only over those behind it. */
    struct model_entry *wanted = NULL, *leaving = NULL;
    FOR_EACH_WAITING(lease, registry) {
        struct model_entry *entry = lease->entry;
        if (entry && is_ready(entry) && entry != leaving) {
            answer(registry, lease, NULL);
        } else if (entry && !wanted) {
            wanted = entry;
            leaving = make_way(registry, wanted);
        }
    }
    if (registry->idle_s) unload_idle(registry);
}

struct registry *registry_open(const struct instance_host *host, uint64_t idle_s) {
    struct registry *registry = xcalloc(1, sizeof *registry);
    registry->host = *host;
    registry->host.on_change = wake;
    registry->idle_s = idle_s;
    busy_poll_init(&registry->host.busy_poll, host->loop);
    TAILQ_INIT(&registry->waiting);
    uv_idle_init(host->loop, &registry->soon);
    uv_timer_init(host->loop, &registry->idle);
    registry->idle.data = &registry->host;
    model_list_init(&registry->list, &registry->host);
    model_list_scan(&registry->list);
    while (registry->list.scan) uv_run(host->loop, UV_RUN_ONCE);
    return registry;
}

void registry_close(struct registry *registry) {
    if (!registry) return;
    uv_close((uv_handle_t *)&registry->soon, NULL);
    uv_close((uv_handle_t *)&registry->idle, NULL);
    FOR_EACH_MODEL(entry, &registry->list) instance_free(entry->instance);
    model_list_fini(&registry->list);
    busy_poll_close(&registry->host.busy_poll);
    uv_run(registry->host.loop, UV_RUN_NOWAIT);
    free(registry);
}
