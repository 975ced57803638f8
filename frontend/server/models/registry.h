/* Loads the models that requests name, and unloads others to make room.
 *
 * Memory. A model that starts alone gets the command line's budgets, as if it were the only one,
 * and those are the total. Another joins it only if each can have its need: all its weights in the
 * fastest memory, beside its whole context. Those that are loaded are then cut to their needs, and
 * the new one gets the rest. So the budgets never add up to more than the total.
 *
 * Order. One model loads at a time, for the request that has waited longest. If it does not fit,
 * the least recently used takes no more requests, and is unloaded when those under way have ended.
 * A model that has just loaded takes all that wait for it. So a request waits for at most one turn
 * of each other model. */
#ifndef NTX_FRONTEND_SERVER_MODELS_REGISTRY_H
#define NTX_FRONTEND_SERVER_MODELS_REGISTRY_H

#include "frontend/server/models/model_list.h"

enum lease_kind {
    LEASE_LIST,  /* a list that is up to date */
    LEASE_ENTRY, /* the entry with that name, loaded or not */
    LEASE_MODEL, /* the same, loaded until the lease is released */
};

struct lease {
    /* Set these, and zero the rest. A name that is not known is looked for on disk first. */
    enum lease_kind kind;
    const char *name; /* as for model_list_find; it must last until on_ready */
    /* Runs once, from the loop. `failure` is NULL after success. It may release this lease. */
    void (*on_ready)(struct lease *lease, const struct api_error *failure);

    struct model_entry *entry;
    TAILQ_ENTRY(lease) link;
    uint64_t scan; /* the one that it waits for, or 0 */
    bool is_waiting, is_using;
};

/* Told when a model has loaded, and before it is freed. */
struct registry_watcher {
    void (*on_loaded)(void *context, struct model_entry *entry);
    void (*on_unloading)(void *context, struct model_entry *entry);
    void *context;
};

struct registry {
    struct instance_host host;
    struct model_list list;
    struct registry_watcher watcher; /* optional */
    uint64_t idle_s;                 /* after which a model is unloaded anyway; 0 is never */
    struct work_memory total;
    TAILQ_HEAD(, lease) waiting; /* in order of arrival */
    uv_idle_t soon;
    uv_timer_t idle;
};

/* Takes the loop, the launcher's socket and the way to open a model from `host`. Runs the loop
 * until the models are listed. */
struct registry *registry_open(const struct instance_host *host, uint64_t idle_s);

/* Once every lease is released, and it has no watcher. Accepts NULL. The launcher sees the daemons
 * off. */
void registry_close(struct registry *registry);

void registry_acquire(struct registry *registry, struct lease *lease);

/* At any time, also for one that is zeroed, has failed or is released already. */
void registry_release(struct registry *registry, struct lease *lease);

uint32_t registry_n_waiting(const struct registry *registry, const struct model_entry *entry);

/* The most recently used of those that are loaded, or NULL. */
struct model_entry *registry_latest(const struct registry *registry);

#endif
