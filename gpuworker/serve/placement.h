/* Moves the runner's weights when something else wants their memory, or gives it back.
 *
 * Each call that moves weights plans anew and moves what differs. If it fails the old plan holds,
 * unless that could not be restored either, which sets `is_broken`.
 *
 * Another program may take VRAM that the plan counts on, so any map may fail. The budget then falls
 * to what is left, until a probe finds the memory free again. */
#ifndef NTX_GPUWORKER_SERVE_PLACEMENT_H
#define NTX_GPUWORKER_SERVE_PLACEMENT_H

#include "gpuworker/plan/prompt_cost.h"
#include "gpuworker/serve/runner.h"

/* For a change in anything but the size of the KV caches. Before loading, it only plans. */
int placement_rearrange(struct runner *runner, struct demand demand,
                        const struct progress *progress, struct err *err);

/* After a failure with `err`. If that was the device refusing memory, this moves weights down, and
 * the caller should try again. Otherwise it fails. */
int placement_make_room(struct runner *runner, struct err *err);

/* Brings the weights back if the memory that was refused is there again. */
int placement_probe(struct runner *runner, struct err *err);

/* Before each pass of the target. */
int placement_rebalance(struct runner *runner, struct err *err);

/* The most tokens that the target's next pass should take. */
uint32_t placement_pass_tokens(const struct runner *runner, struct prompt_left prompt);

/* Before a pass of the target with `n_tokens`, or with 0 when none is to come. A prompt's workspace
 * borrows VRAM from the weights, and the next small pass gives it back. This fails only if the
 * runner is broken: n_workspace_tokens tells whether there is room. */
int placement_fit_workspace(struct runner *runner, uint32_t n_tokens, struct err *err);

/* Lets the role's KV cache map `size_bytes` from now on: ask before mapping more, and tell after
 * unmapping. Weights move out of the way or come back, in coarse steps, so most calls cost nothing.
 */
int placement_resize_kv(struct runner *runner, enum work_role role, uint64_t size_bytes,
                        struct err *err);

struct kv_room {
    uint64_t spare_bytes; /* what this cache can have in all without costing any weight its place */
    uint64_t host_bytes;  /* what the weights leave for idle prefixes */
    bool is_one_memory;
};

struct kv_room placement_kv_room(const struct runner *runner, enum work_role role);

#endif
