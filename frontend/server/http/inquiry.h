/* The routes that describe models, for a server of several. None loads a model, or keeps one
 * loaded. Those about one model take ?model=NAME, and without it mean the most recently used. */
#ifndef NTX_FRONTEND_SERVER_HTTP_INQUIRY_H
#define NTX_FRONTEND_SERVER_HTTP_INQUIRY_H

#include "frontend/server/http/metrics.h"
#include "frontend/server/models/registry.h"

enum inquiry_kind { INQUIRY_NONE, INQUIRY_MODELS, INQUIRY_MODEL, INQUIRY_PROPS, INQUIRY_STATUS };

struct inquiries {
    struct registry *registry;
    time_t started;
    LIST_HEAD(, inquiry) list; /* those that wait for a scan, or for the thread pool */
};

/* It is the registry's watcher from one of these to the other. */
void inquiries_init(struct inquiries *inquiries, struct registry *registry, time_t started);
void inquiries_fini(struct inquiries *inquiries);

/* Answers the exchange, which must be able to wait. `name` is copied, and may be NULL. */
void inquiries_add(struct inquiries *inquiries, struct exchange *exchange, enum inquiry_kind kind,
                   const char *name);

/* Answers them all with `error`. Those on the thread pool stay in the list until it lets go. */
void inquiries_fail(struct inquiries *inquiries, const struct api_error *error);

/* Fails if a loaded model has stalled. One that has failed is loaded again, and so does not count.
 */
int inquiries_check_health(const struct inquiries *inquiries, struct api_error *error);

/* Adds the figures of the model with this name, or for NULL, of all. */
int inquiries_add_metrics(const struct inquiries *inquiries, const char *name,
                          struct metrics *metrics, struct api_error *error);

/* Asks the workers of mixtures for the figures that only they have. */
void inquiries_refresh(const struct inquiries *inquiries);

#endif
