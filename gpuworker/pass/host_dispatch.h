/* A pass in which the host sees to the misses. It waits for each router's choices, and then sets
 * storage, the link, the device and the CPU to work at once. That suits a prompt, whose layers take
 * long, and it needs no pinned RAM. A cache too small for one layer takes several rounds. */
#ifndef NTX_GPUWORKER_PASS_HOST_DISPATCH_H
#define NTX_GPUWORKER_PASS_HOST_DISPATCH_H

#include "gpuworker/pass/mixture_step.h"

struct host_dispatch;

/* `options` stay the caller's. */
struct host_dispatch *host_dispatch_new(struct expert_cache *x, struct dispatch_options *options,
                                        struct err *err);
void host_dispatch_free(struct host_dispatch *d);

/* For each layer, after its router. The first launches the experts that the device has, and waits
 * for nothing. The second sees to the others, if there can be any, and completes `mix`. Routing
 * leaves `choices` in host memory. */
int host_dispatch_hits(struct host_dispatch *d, const struct mixture *m, struct err *err);
int host_dispatch_misses(struct host_dispatch *d, const struct mixture *m,
                         const struct kern_choice *choices, struct kern_mix *mix, struct err *err);

/* After the pass, also one that fails. */
void host_dispatch_end(struct host_dispatch *d);

#endif
