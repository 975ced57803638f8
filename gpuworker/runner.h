/* A model on a device: the back end, the plan, and the memory that follows from them. One thread
 * uses it. */
#ifndef NTX_GPUWORKER_RUNNER_H
#define NTX_GPUWORKER_RUNNER_H

#include "gpuworker/pass/pass.h"
#include "gpuworker/placement/machine.h"
#include "gpuworker/settings.h"

struct runner {
    const struct settings *settings;
    const struct model *model;
    uint32_t ctx_size;
    struct backend *backend;
    struct machine machine;
    struct workspace ws;
    struct budgets budgets;
    struct plan *plan;
    struct pool pool;
    struct link link;
    struct weights *weights; /* these while it is loaded */
    struct share *share;     /* NULL if the CPU takes none */
    struct pass *pass;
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

/* Fills in all but what concerns the sources. */
void runner_describe(const struct runner *runner, struct work_model *out);

#endif
