/* Sizes the caches of experts to a plan, and fills them. Between passes only.
 *
 * The experts are ranked by heat, and a tier gets the slots that its part of the ranking calls for.
 * That is what makes slots of several sizes one cache. */
#ifndef NTX_GPUWORKER_WEIGHTS_CACHE_RESIZE_H
#define NTX_GPUWORKER_WEIGHTS_CACHE_RESIZE_H

#include "gpuworker/weights/expert_cache.h"

/* Gives up the memory that the budgets have no room for. Each is 0, or enough for a slot of every
 * size; RAM's is never 0. `runs` is as for layout_init. */
int cache_resize_shrink(struct expert_cache *x, const uint64_t budget_bytes[WORK_N_MEMORIES],
                        const bool *runs, struct err *err);

/* Then takes what they have room for, and fills it with the hottest experts that are missing.
 * Progress counts bytes. It is NULL in the course of serving, when the drive may be spared. */
int cache_resize_fill(struct expert_cache *x, const struct progress *progress, struct err *err);

/* Before each pass, which may run only if this succeeds. Now and then it moves memory between the
 * sizes of slots, if the ranking has changed enough for that. */
int cache_resize_rebalance(struct expert_cache *x, struct err *err);

/* Measures the link, if experts come over it. */
int cache_resize_measure(struct expert_cache *x, double *h2d_gb_s, struct err *err);

#endif
