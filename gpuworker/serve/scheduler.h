/* Turns requests on sequences into passes. The steps under way on one model share each of its
 * passes, since a streamed pass takes as long for one token as for hundreds, and even a mixture's
 * tokens share some weights. It runs on the engine's thread.
 *
 * A job that has its reply goes to the `finished` list. A call fails only when the runner is
 * broken; a request that is refused merely gets that as its reply. */
#ifndef NTX_GPUWORKER_SERVE_SCHEDULER_H
#define NTX_GPUWORKER_SERVE_SCHEDULER_H

#include "gpuworker/serve/batching.h"
#include "gpuworker/serve/disk_tier.h"
#include "gpuworker/serve/job.h"
#include "gpuworker/serve/kv_budget.h"
#include "gpuworker/serve/pace.h"

/* The steps of one program. */
struct lane {
    enum work_role role;
    struct kv_budget *kv;     /* of the sequences that they run on */
    struct job_list stepping; /* in order of arrival */
    uint32_t n_sat_out;       /* passes that the background has waited through */
    uint32_t n_most_nodes;    /* in a pass, if memory was short for a larger one; else 0 */
    uint64_t n_passes, pass_ns, n_nodes; /* totals */
};

struct scheduler {
    struct runner *runner;
    struct lane lanes[WORK_N_ROLES];
    struct kv_budget budgets[WORK_N_ROLES];
    const struct work_model *model; /* the runner's description, which the caller keeps current */
    struct pace pace;
    struct disk_tier *disk; /* the caller's to set, or NULL */

    struct job_list waiting;     /* for room, by rank */
    uint64_t retry_ns, heard_ns; /* for those; see struct eviction_need */
    uint64_t n_tickets;
    /* By index in each cache. It is part of a sequence's number, so no other gets an evicted one's.
     */
    uint32_t n_evictions[WORK_N_ROLES][CACHE_MAX_SEQUENCES];
    struct job_list finished;
};

void scheduler_init(struct scheduler *s, struct runner *runner, const struct work_model *model);
void scheduler_fini(struct scheduler *s);

/* Takes WORK_OPEN, for a model that is loaded, and WORK_CLOSE, WORK_STEP and JOB_RELEASE. */
int scheduler_admit(struct scheduler *s, struct job *job, struct err *err);

/* When the jobs that wait for room should try again, or UINT64_MAX; and doing so, if it is time.
 * All jobs that arrived before `heard_ns` must have been admitted. */
uint64_t scheduler_retry_ns(const struct scheduler *s);
int scheduler_retry(struct scheduler *s, uint64_t heard_ns, struct err *err);

/* Goes on with the opens whose prefixes are being restored. */
int scheduler_restore(struct scheduler *s, struct err *err);

/* When the next pass should start if no more steps come: UINT64_MAX if there is none to run. */
uint64_t scheduler_due_ns(const struct scheduler *s);

/* Runs one pass that is due, or gives up on it when all of its steps are cancelled. */
int scheduler_run_pass(struct scheduler *s, struct err *err);

/* When the weights may get memory back, or UINT64_MAX; and doing so, if it is time. */
uint64_t scheduler_tidy_ns(const struct scheduler *s);
int scheduler_tidy(struct scheduler *s, struct err *err);

/* Shrinks the KV caches as far as they go, for a new plan. */
int scheduler_shed(struct scheduler *s, struct err *err);

uint32_t scheduler_n_open(const struct scheduler *s, enum work_role role);

/* Closes the sequences that frontends have left open. No job may be under way. */
void scheduler_close_all(struct scheduler *s);

/* Frees the KV cache of a model that has no open sequence, with its prefixes. */
int scheduler_forget(struct scheduler *s, enum work_role role, struct err *err);

/* Unloads the runner and frees both KV caches, whose prefixes go to the disk tier. Fails with EBUSY
 * if a sequence is open. */
int scheduler_unload(struct scheduler *s, struct err *err);

/* Evicts the draft's sequences, and gives all its memory to the target. */
int scheduler_dismiss_draft(struct scheduler *s, struct err *err);

/* Gives every job under way this as its reply. */
void scheduler_fail_all(struct scheduler *s, const struct err *err);

/* Fills in what concerns sequences, passes and the KV caches. */
void scheduler_stats(const struct scheduler *s, struct work_stats *stats);

#endif
