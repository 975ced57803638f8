/* A layer's mixture as a step of a pass, and what both ways of running it are given. */
#ifndef NTX_GPUWORKER_PASS_MIXTURE_STEP_H
#define NTX_GPUWORKER_PASS_MIXTURE_STEP_H

#include "gpuworker/pass/path_choice.h"
#include "gpuworker/pass/split.h"
#include "gpuworker/weights/expert_cache.h"

/* Complete, but for what depends on where the experts are. */
struct mixture {
    uint32_t layer;
    struct kern_route route;
    struct kern_experts experts;
    const float *shared; /* a shared expert's rows, or NULL */
    float *y;
    bool overwrites; /* as in kern_mix */

    /* If the CPU may take misses: the same in its own workspace, and the x of that. */
    struct kern_experts on_cpu;
    float *cpu_x; /* or NULL */

    /* The router of the mixture that is KERN_GUESS_DISTANCE later in the pass, or zeros. */
    struct kern_guess later_router;
    uint32_t later_layer;
};

/* Who starts the reads of experts in a pass of a few tokens. */
enum dispatch_reads { DISPATCH_READS_AUTO, DISPATCH_READS_HOST, DISPATCH_READS_DEVICE };

struct dispatch_options {
    uint32_t n_tokens;   /* the most in a pass */
    struct backend *cpu; /* or NULL */
    struct split split;
    struct path_choice path;
    enum work_routing routing;
    uint32_t shift_position;
    enum dispatch_reads reads;
    struct work_expert_stats *stats; /* to add to */
};

/* Counts an expert that a layer's tokens have chosen, and that the pass found in `origin`. */
static inline void dispatch_count_need(const struct dispatch_options *options,
                                       const struct expert_cache *x, uint32_t layer,
                                       enum work_tier origin, uint32_t n_uses) {
    struct work_expert_stats *stats = options->stats;
    stats->choices[origin] += n_uses;
    if (origin == experts_near(x)) return;
    uint64_t size_bytes = layout_expert_bytes(x->layout.model, layer);
    stats->missed_bytes += size_bytes;
    if (origin == WORK_TIER_STORAGE) stats->missed_storage_bytes += size_bytes;
}

#endif
