/* A model's KV cache as a tenant of the runner's memory: how much it may have, and when it gives
 * some back. */
#ifndef NTX_GPUWORKER_SERVE_TENANT_H
#define NTX_GPUWORKER_SERVE_TENANT_H

#include "gpuworker/kv/cache.h"
#include "gpuworker/runner.h"

struct tenant {
    struct runner *runner;
    enum work_role role;
    struct store *store; /* these two from tenant_enter to tenant_leave */
    struct cache *cache;
    uint64_t tidy_ns; /* when tenant_tidy is due, or UINT64_MAX */
    uint32_t n_peak;  /* the most pages in use since it last ran */
    bool is_broken;   /* weights had to move, and the runner did not survive it */
};

void tenant_init(struct tenant *t, struct runner *runner, enum work_role role);

/* Makes the cache if there is none. A model's shape is known only once it is loaded. */
int tenant_enter(struct tenant *t, struct err *err);

/* Frees the cache, but does not tell the runner. */
void tenant_leave(struct tenant *t);

/* cache_fit and cache_close. */
int tenant_fit(struct tenant *t, struct sequence *seq, struct err *err);
void tenant_close(struct tenant *t, struct sequence *seq);

/* Drops idle prefixes until those of both models fit in so much host memory. */
void tenant_cap_spill(struct tenant *t, uint64_t host_bytes);

/* Gives back memory that has not been needed for a while, a little at a time. */
int tenant_tidy(struct tenant *t, struct err *err);

/* Gives back at once all that it can. */
int tenant_shed(struct tenant *t, struct err *err);

#endif
