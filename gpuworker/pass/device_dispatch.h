/* A pass of a few tokens in which the device sees to its own misses (kernels/fetch.h).
 *
 * The host launches the whole pass without waiting, and the same launches serve the next pass. It
 * then follows the device's reports: it counts the uses, and starts the background copies. The
 * device never waits for that, so a host thread without a core costs only the prefetching. */
#ifndef NTX_GPUWORKER_PASS_DEVICE_DISPATCH_H
#define NTX_GPUWORKER_PASS_DEVICE_DISPATCH_H

#include "gpuworker/pass/mixture_step.h"

struct device_dispatch;

/* `options` stay the caller's. */
struct device_dispatch *device_dispatch_new(struct expert_cache *x,
                                            struct dispatch_options *options, struct err *err);
void device_dispatch_free(struct device_dispatch *d);

/* Returns 1 if it takes the pass, which must then be ended; or 0 if the host has to dispatch it.
 * `memory` is on the device, and has device_table_bytes. */
int device_dispatch_begin(struct device_dispatch *d, uint32_t n_tokens, uint8_t *memory,
                          struct err *err);

/* For each layer in turn. The first and the last complete an operation, which the caller launches.
 * If the CPU may take misses, routing leaves `host_choices` for it. */
void device_dispatch_guess(const struct device_dispatch *d, const struct mixture *m,
                           struct kern_route *op);
int device_dispatch_experts(struct device_dispatch *d, const struct mixture *m,
                            const struct kern_choice *host_choices, struct err *err);
void device_dispatch_mix(const struct device_dispatch *d, const struct mixture *m,
                         struct kern_mix *op);

/* Waits until the device is idle. Fails with ECANCELED if that gave up waiting for the CPU or a
 * read, as it does while this process or the ioserver is stopped. The next pass is then left to the
 * host. */
int device_dispatch_end(struct device_dispatch *d, bool is_complete, struct err *err);

#endif
