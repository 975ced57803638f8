/* Turns requests on sequences into passes. The steps under way share each pass, since a streamed
 * pass takes as long for one token as for hundreds. It runs on the engine's thread.
 *
 * A job that has its reply goes to the `finished` list. A call fails only when the runner is
 * broken; a request that is refused merely gets that as its reply. */
#ifndef NTX_GPUWORKER_SERVE_SCHEDULER_H
#define NTX_GPUWORKER_SERVE_SCHEDULER_H

#include "gpuworker/runner.h"
#include "gpuworker/serve/job.h"

struct scheduler {
    struct runner *runner;
    struct cache *cache;
    struct job_list stepping, finished;
    uint32_t n_last_parts;               /* the sequences of the last pass */
    uint64_t gather_until_ns;            /* the time that they have to come back */
    uint64_t foreground_until_ns;        /* before which the background stays out of the way */
    uint64_t n_passes, pass_ns, n_nodes; /* totals */
};

void scheduler_init(struct scheduler *s, struct runner *runner);
void scheduler_fini(struct scheduler *s);

/* Takes WORK_OPEN, WORK_CLOSE, WORK_STEP and JOB_RELEASE. */
int scheduler_admit(struct scheduler *s, struct job *job, struct err *err);

/* When the next pass should start if no more steps come: UINT64_MAX if there is none to run. */
uint64_t scheduler_due_ns(const struct scheduler *s);

/* Runs one pass for the steps under way, or gives up on it when all are cancelled. */
int scheduler_run_pass(struct scheduler *s, struct err *err);

/* Forgets the cached prefixes. Fails if a sequence is open. */
int scheduler_clear(struct scheduler *s, struct err *err);

/* Gives every step under way this as its reply. */
void scheduler_fail_all(struct scheduler *s, const struct err *err);

#endif
