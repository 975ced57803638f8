/* The CPU's share of a pass on a GPU. For a few tokens it reads RAM faster than the link does, so
 * it computes some feed-forward products of the RAM tier in place while the link fetches the rest.
 * A layer has at most one hand-off each way, and attention stays with the KV cache. */
#ifndef NTX_GPUWORKER_PASS_CPU_SHARE_H
#define NTX_GPUWORKER_PASS_CPU_SHARE_H

#include "gpuworker/pass/workspace.h"
#include "gpuworker/weights/weights.h"

enum { SHARE_MAX_TOKENS = RATES_MAX_CPU_TOKENS }; /* larger batches stream everything */

struct cpu_share {
    const struct model *model;
    struct backend *device, *cpu;
    struct workspace ws;
    uint8_t *memory; /* the workspace, in host memory that the device can reach */
    double fraction; /* of the RAM tier, or negative to follow the rates */
    struct pass_load load;
    struct rates *rates; /* the machine's */
    double lateness;     /* for cost_follow_cpu */
};

struct cpu_share *share_new(const struct program *program, struct backend *device, double fraction,
                            unsigned n_threads, struct rates *rates, struct err *err);
void share_free(struct cpu_share *share);

/* After each change of plan. */
void share_set_load(struct cpu_share *share, struct pass_load load);

/* Times the CPU and the link side by side on the plan's own weights, of which some must be
 * shareable, and puts that in the rates. It takes about 0.2 s, unless the fraction is fixed. */
int share_calibrate(struct cpu_share *share, struct weights *weights, struct err *err);

/* After each pass, with the time that its jobs took and their number. */
void share_note_pass(struct cpu_share *share, uint32_t n_tokens, struct cpu_work work,
                     uint32_t n_jobs);

/* pool_run, for the host's part in a pass of `n_tokens`. The share's threads have nothing else to
 * do in a pass that is too large for them. In any other, or if `share` is NULL, the caller does
 * all. */
void share_run(const struct cpu_share *share, uint32_t n_tokens, uint32_t n_items,
               void (*work)(const void *job, uint32_t begin, uint32_t end), const void *job);

/* What the CPU should take of a pass, for weights_share. */
static inline double share_gb(const struct cpu_share *share, uint32_t n_tokens) {
    return cost_cpu_gb(&share->load, share->rates, n_tokens);
}

#endif
