/* A model's KV cache as a tenant of the runner's memory: how much it may have, and when it gives
 * some back. */
#ifndef NTX_GPUWORKER_SERVE_KV_BUDGET_H
#define NTX_GPUWORKER_SERVE_KV_BUDGET_H

#include "gpuworker/serve/runner.h"
#include "gpuworker/state/cache.h"

struct kv_budget {
    struct runner *runner;
    enum work_role role;
    struct store *store; /* these two from kv_budget_enter to kv_budget_leave */
    struct cache *cache;
    uint64_t tidy_ns; /* when kv_budget_tidy is due, or UINT64_MAX */
    uint32_t n_peak;  /* the most pages in use since it last ran */
    bool is_broken;   /* weights had to move, and the runner did not survive it */
};

void kv_budget_init(struct kv_budget *t, struct runner *runner, enum work_role role);

/* Makes the cache if there is none. A model's shape is known only once it is loaded. */
int kv_budget_enter(struct kv_budget *t, struct err *err);

/* Frees the cache, but does not tell the runner. */
void kv_budget_leave(struct kv_budget *t);

/* cache_fit and cache_close. */
int kv_budget_fit(struct kv_budget *t, struct sequence *seq, struct err *err);
void kv_budget_close(struct kv_budget *t, struct sequence *seq);

/* Drops idle prefixes until those of both models fit in so much host memory. */
void kv_budget_cap_spill(struct kv_budget *t, uint64_t host_bytes);

/* Gives back memory that has not been needed for a while, a little at a time. */
int kv_budget_tidy(struct kv_budget *t, struct err *err);

/* Gives back at once all that it can. */
int kv_budget_shed(struct kv_budget *t, struct err *err);

#endif
