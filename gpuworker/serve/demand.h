/* What the runner's models ask of memory besides the target's weights, as it is or as it might be.
 * This only counts bytes. */
#ifndef NTX_GPUWORKER_SERVE_DEMAND_H
#define NTX_GPUWORKER_SERVE_DEMAND_H

#include "gpuworker/plan/capacity.h"
#include "gpuworker/serve/runner.h"

/* As runner_n_caches, but without a draft that is unloaded; and what those caches cost. */
int demand_n_caches(const struct runner *runner, const struct demand *demand);
struct kv_cost demand_kv_cost(const struct runner *runner, const struct demand *demand);

/* What a recurrent model's turn takes besides its own state. */
uint64_t demand_turn_bytes(const struct runner *runner);

/* What of the demand comes and goes. */
uint64_t demand_guest_bytes(const struct runner *runner, const struct demand *demand);

/* The demand with just the KV that a short request needs, so that such a one moves nothing. */
struct demand demand_at_rest(const struct runner *runner, struct demand demand);

/* The demand if the target had that workspace. */
struct demand demand_with_workspace(const struct runner *runner, struct demand demand,
                                    const struct workspace *ws);

/* The present demand with the usual workspace, and with or without the draft. */
struct demand demand_with_draft(const struct runner *runner, bool is_wanted);

/* The same at rest, and within the user's budgets, whatever other programs have taken. */
struct demand demand_afresh(const struct runner *runner, bool has_draft);

/* The demand if the draft had the same tokens in its cache as the target, or were gone. */
struct demand demand_with_like_caches(const struct runner *runner, bool has_draft);

#endif
