/* A model on a device: the back end, the plan, and the memory that follows from them. One thread
 * uses it. */
#ifndef NTX_GPUWORKER_RUNNER_H
#define NTX_GPUWORKER_RUNNER_H

#include "gpuworker/pass/pass.h"
#include "gpuworker/placement/machine.h"
#include "gpuworker/settings.h"

/* What sequences of one role run on. */
struct actor {
    const struct model *model; /* NULL if there is no draft */
    struct workspace ws;
    struct kern_kv kv; /* its shape; whoever maps the KV cache sets `data`, which passes follow */
    struct pass *pass; /* while it is loaded */
};

struct runner {
    const struct settings *settings;
    uint32_t n_vocab, ctx_size;
    uint32_t kv_tokens; /* the most in each actor's KV cache: whole pages, and at least ctx_size */
    struct actor actors[WORK_N_ROLES];
    struct backend *backend;
    struct machine machine;
    struct budgets budgets;
    struct plan *plan;
    struct pool pool;
    struct link link;
    struct weights *weights; /* these while it is loaded */
    struct share *share;     /* NULL if the CPU takes none */
};

/* Opens the back end and plans, but loads nothing. */
struct runner *runner_open(const struct settings *settings, struct io_client *io,
                           const struct model *model, struct err *err);
void runner_close(struct runner *runner);

/* If it fails, nothing is loaded. */
int runner_load(struct runner *runner, const struct progress *progress, struct err *err);

/* Gives back all memory but the back end's own. */
void runner_unload(struct runner *runner);

/* Plans with new budgets, of which WORK_SIZE_AUTO keeps the old, and moves what differs if the
 * weights are loaded. On failure the old plan holds, unless that could not be restored either,
 * which sets `*is_broken`. */
int runner_replan(struct runner *runner, struct budgets budgets, const struct progress *progress,
                  bool *is_broken, struct err *err);

/* Lets the role's KV cache map `size_bytes` from now on: ask before mapping more, and tell after
 * unmapping. Weights move out of the way or come back, in coarse steps, so most calls cost nothing.
 * Between passes only; it fails as runner_replan does. */
int runner_resize_kv(struct runner *runner, enum work_role role, uint64_t size_bytes,
                     bool *is_broken, struct err *err);

struct runner_kv_room {
    uint64_t spare_bytes; /* what this cache can have in all without costing any weight its place */
    uint64_t host_bytes;  /* what the plan leaves of the RAM budget */
    bool is_one_memory;
};

struct runner_kv_room runner_kv_room(const struct runner *runner, enum work_role role);

/* Fills in all but what concerns the sources. */
void runner_describe(const struct runner *runner, struct work_model *out);

#endif
