/* The models that a server offers, as the launcher last found them, and the names that lead to
 * them. A request's text is only ever compared with these names. */
#ifndef NTX_FRONTEND_SERVER_MODELS_MODEL_LIST_H
#define NTX_FRONTEND_SERVER_MODELS_MODEL_LIST_H

#include <sys/queue.h>

#include "frontend/server/api/error.h"
#include "frontend/server/models/instance.h"

enum model_progress { MODEL_STARTED, MODEL_PLANNED, MODEL_CROWDED_OUT, MODEL_SERVED };

/* It lasts as long as the list, also if its file goes away. */
struct model_entry {
    TAILQ_ENTRY(model_entry) link;
    struct launch_model listed; /* its name is UTF-8 */
    uint64_t seen_scan;         /* the last that found it, counted from 1 */

    /* The rest is the registry's. First what it knows of the present instance, if there is one. */
    struct instance *instance;
    unsigned n_beside; /* the models that were loaded when it was started */
    enum model_progress progress;
    bool is_loaded; /* it has served, and has not been stopped since */
    unsigned n_users;
    uint64_t used_ns; /* when it was started, or a request last began on it, or all had ended */
    void *attachment; /* for the registry's watcher */

    /* And of past ones. */
    bool has_started;
    struct work_memory need;
    unsigned n_too_many; /* beside so many models the last found no room; else 0 */
    struct model_totals totals;
    uint64_t n_preemptions, n_unloads;
};

#define FOR_EACH_MODEL(entry, list)                                                                \
    for (struct model_entry * (entry) = TAILQ_FIRST(&(list)->entries); (entry);                    \
         (entry) = TAILQ_NEXT(entry, link))

struct model_list {
    struct instance_host *host;        /* which hears of the end of each scan */
    TAILQ_HEAD(, model_entry) entries; /* by name */
    struct launch *scan;               /* while one runs */
    uint64_t n_scans;                  /* that have ended */
    uint64_t whole_scan;               /* the last that did not fail */
};

void model_list_init(struct model_list *list, struct instance_host *host);
void model_list_fini(struct model_list *list); /* free the instances first */

/* Starts a scan, unless one runs. */
void model_list_scan(struct model_list *list);

/* What n_scans will be after a scan that has yet to start. */
static inline uint64_t model_list_next_scan(const struct model_list *list) {
    return list->n_scans + 1 + (list->scan != NULL);
}

static inline bool model_list_offers(const struct model_list *list,
                                     const struct model_entry *entry) {
    return entry->seen_scan >= list->whole_scan || entry->is_loaded;
}

unsigned model_list_count(const struct model_list *list);

/* A name may lack its "hf:" or "ollama:", and Ollama's ":latest". If only one model is offered, it
 * may be NULL or empty. */
struct model_entry *model_list_find(const struct model_list *list, const char *name,
                                    struct api_error *error);

#endif
