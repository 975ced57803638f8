/* The models on a device: the back end, the plan, and the memory that follows from them. One thread
 * uses it, and only between passes. placement.h says what holds when a call that moves weights
 * fails. */
#ifndef NTX_GPUWORKER_SERVE_RUNNER_H
#define NTX_GPUWORKER_SERVE_RUNNER_H

#include "gpuworker/arch/models.h"
#include "gpuworker/pass/pass.h"
#include "gpuworker/plan/machine.h"
#include "gpuworker/serve/settings.h"

/* Whoever keeps idle prefixes in host memory. Before weights move, it is told what they leave. */
struct runner_spill {
    void (*cap)(void *context, uint64_t host_bytes);
    void *context;
};

struct runner {
    const struct settings *settings;
    const struct models *models;
    uint32_t n_vocab, ctx_size;
    uint32_t kv_tokens;      /* the most in each KV cache: whole pages, and at least ctx_size */
    uint32_t most_kv_tokens; /* that any budget could make of that */
    enum work_draft draft;
    struct draft_file draft_file; /* all 0 without a draft, and for the target's own layers */
    double draft_acceptance;
    uint32_t draft_ctx_size; /* below ctx_size, or even 0, only for an optional draft */
    bool has_lost_draft;     /* its file could not be read, and draft_ctx_size stays 0 */
    bool fits_without_draft; /* the draft is optional, and the target alone would not be streamed */
    struct program programs[WORK_N_ROLES];
    struct workspaces workspaces[WORK_N_ROLES]; /* these two for each role that has a cache */
    struct pass *passes[WORK_N_ROLES];          /* while it is loaded */
    uint32_t n_workspace_tokens; /* that the target's has room for in the present plan */
    uint32_t n_borrowing_tokens; /* that it was made larger for, or 0 */

    struct backend *backend;
    const struct backend_ops *planned_ops; /* another's than its own, in a plan for elsewhere */
    struct machine machine;
    struct budgets budgets;    /* the user's; the demand's is lower while VRAM is short */
    uint64_t refused_bytes;    /* then: a little more than the device lets us map in all */
    uint64_t probe_ns;         /* when placement_probe is due, or UINT64_MAX */
    struct work_memory need;   /* as in struct work_model */
    uint64_t context_kv_bytes; /* likewise */
    bool is_storage_assumed;   /* likewise */
    bool is_broken;
    struct demand demand; /* its kv_bytes run ahead of what the caches hold */
    struct plan *plan;
    uint64_t n_plans;                /* so far; describe_runner says the same until it changes */
    float *worth;                    /* once the layers have been judged */
    uint64_t kv_bytes[WORK_N_ROLES]; /* that the caches hold */
    uint64_t spare_kv_bytes;         /* that they could hold at no weight's expense */
    uint64_t peak_bytes;             /* the most that caches and draft have taken, or soon may */
    enum work_tier explained_tier;   /* the lowest that they are said to have pushed weights to */
    struct runner_spill spill;       /* the caller sets it before loading */

    struct vram vram;
    struct transfers transfers;
    struct weights *weights; /* these while it is loaded */
    struct cpu_share *share; /* NULL if the CPU takes none */
    bool is_share_calibrated;
    struct dispatch *dispatch; /* NULL for a dense model */
    struct work_expert_stats expert_stats;
};

/* The first so many roles have sequences of their own. */
static inline int runner_n_caches(const struct runner *runner) {
    return runner->draft == WORK_DRAFT_MODEL || runner->draft == WORK_DRAFT_SELF ? 2 : 1;
}

/* A draft model that nobody has asked for takes nothing that the target needs. The context is as
 * long as without it, and it leaves when that needs its memory. */
static inline bool runner_is_draft_optional(const struct runner *runner) {
    return runner->draft == WORK_DRAFT_MODEL && runner->settings->draft == WORK_DRAFT_NONE;
}

/* Opens the back end and plans, but loads nothing. */
struct runner *runner_open(const struct settings *settings, struct io_client *io,
                           const struct models *models, struct err *err);
void runner_close(struct runner *runner);

/* Before loading: plans anew, with that draft. `file` is NULL if the draft has none. */
int runner_plan_with(struct runner *runner, enum work_draft draft, const struct draft_file *file,
                     struct err *err);

/* If it fails, nothing is loaded. */
int runner_load(struct runner *runner, const struct progress *progress, struct err *err);

/* Gives back all memory but the back end's own and the KV caches', which may then only be read and
 * freed. */
void runner_unload(struct runner *runner);

/* Takes new budgets, of which WORK_SIZE_AUTO keeps the old, and sizes the context to them. */
int runner_replan(struct runner *runner, struct budgets budgets, const struct progress *progress,
                  struct err *err);

/* Whether the draft is loaded, and if it is the target's own, runs all the layers that it could. */
bool runner_is_draft_ready(const struct runner *runner);

/* Fails if the draft's weights are not all as in its file. Only one that nobody has asked for gets
 * so far; after runner_give_up_draft, no plan has it. */
int runner_check_draft(const struct runner *runner, struct err *err);
void runner_give_up_draft(struct runner *runner);

/* Whether an optional draft holds memory now. */
bool runner_has_optional_draft(const struct runner *runner);

/* Whether, with the present KV caches, the target fits VRAM only without its optional draft. It
 * would lose more by being streamed than the draft gains. */
bool runner_does_draft_cause_streaming(const struct runner *runner);

/* Whether the draft holds memory that the target's weights could use. */
bool runner_is_draft_in_the_way(const struct runner *runner);

/* Makes the draft ready, or gives its memory to the target. The runner must be loaded, and the
 * draft's KV cache gone. */
int runner_place_draft(struct runner *runner, bool is_wanted, struct err *err);

/* Measures the paths that the plan uses. The runner must be loaded. */
int runner_measure(struct runner *runner, struct work_ceilings *ceilings, struct err *err);

struct layer_set {
    bool has[WORK_MAX_LAYERS + 1];
};

/* Those of the target's that are wholly in VRAM. */
struct layer_set runner_resident_layers(const struct runner *runner);

#endif
