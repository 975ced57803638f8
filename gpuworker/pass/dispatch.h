/* Runs a layer's mixture, wherever its experts are.
 *
 * If the device has them all, that is three launches. Otherwise the host waits for the router's
 * choices, and then sets storage, the link, the device and the CPU to work at once. A cache too
 * small for one layer takes several rounds. Each choice has its own row of output, and the rows are
 * mixed at the end, so no bit depends on the caches.
 *
 * Kernels do not read missing experts straight from RAM: what they read would not be cached, and
 * the CPU's share needs the host to wait for the router anyway. */
#ifndef NTX_GPUWORKER_PASS_DISPATCH_H
#define NTX_GPUWORKER_PASS_DISPATCH_H

#include "gpuworker/pass/split.h"
#include "gpuworker/weights/expert_cache.h"

/* Complete, but for host_choices, host_x and host_experts. */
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
};

struct dispatch_options {
    uint32_t n_tokens;   /* the most in a pass */
    struct backend *cpu; /* or NULL */
    struct split split;
    enum work_routing routing;
    uint32_t shift_position;
    struct work_expert_stats *stats; /* to add to */
};

struct dispatch;

struct dispatch *dispatch_new(struct expert_cache *x, const struct dispatch_options *options,
                              struct err *err);
void dispatch_free(struct dispatch *dispatch);

/* Around the layers of a pass, also one that fails. The position is that of any of its tokens. */
void dispatch_begin_pass(struct dispatch *dispatch, uint32_t n_tokens, uint32_t position);
void dispatch_end_pass(struct dispatch *dispatch, bool is_complete);

/* Whether the host waits for each router of this pass. */
bool dispatch_waits(const struct dispatch *dispatch);

/* The first launches the router and the experts that the device has, and waits for nothing. The
 * second sees to the others, and mixes. The device may be given other work between them. */
int dispatch_route(struct dispatch *dispatch, const struct mixture *mixture, struct err *err);
int dispatch_mix(struct dispatch *dispatch, const struct mixture *mixture, struct err *err);

#endif
