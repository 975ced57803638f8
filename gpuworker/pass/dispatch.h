/* Runs a layer's mixture, wherever its experts are.
 *
 * If the device has them all, that is three operations. For a few tokens the device sees to its own
 * misses where it can (device_dispatch.h), and otherwise the host does (host_dispatch.h). Each
 * choice has its own row of output, and the rows are mixed at the end, so no bit depends on the
 * caches. */
#ifndef NTX_GPUWORKER_PASS_DISPATCH_H
#define NTX_GPUWORKER_PASS_DISPATCH_H

#include "gpuworker/pass/mixture_step.h"

struct dispatch;

struct dispatch *dispatch_new(struct expert_cache *x, const struct dispatch_options *options,
                              struct err *err);
void dispatch_free(struct dispatch *dispatch);

/* Around all launches of a pass, also one that fails: the second may wait for the device. The
 * position is that of any of its tokens. `memory` is on the device, and has device_table_bytes;
 * without it the host sees to the misses. */
int dispatch_begin_pass(struct dispatch *dispatch, uint32_t n_tokens, uint32_t position,
                        uint8_t *memory, struct err *err);
int dispatch_end_pass(struct dispatch *dispatch, bool is_complete, struct err *err);

/* Whether the host waits for each router of this pass. */
bool dispatch_waits(const struct dispatch *dispatch);

/* The first launches the router and the experts that the device has, and waits for nothing. The
 * second sees to the others, and mixes. The device may be given other work between them. */
int dispatch_route(struct dispatch *dispatch, const struct mixture *mixture, struct err *err);
int dispatch_mix(struct dispatch *dispatch, const struct mixture *mixture, struct err *err);

#endif
