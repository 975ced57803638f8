/* Measures the rates of the runner's machine, and keeps them up to date. A mixture's passes update
 * those of its misses themselves: see pass/split.h. */
#ifndef NTX_GPUWORKER_SERVE_CALIBRATE_H
#define NTX_GPUWORKER_SERVE_CALIBRATE_H

#include "gpuworker/serve/runner.h"

/* Before the first plan: the machine's device, the link and the CPU. It takes some tens of ms. */
int calibrate_machine(struct runner *runner, struct err *err);

/* The storage, if `plan` is the first to read from it in every pass. */
int calibrate_storage(struct runner *runner, const struct plan *plan, struct err *err);

/* Once `plan` is applied: takes what the reads and copies so far have shown, and times the CPU on
 * the weights that it may be given. */
int calibrate_on_weights(struct runner *runner, const struct plan *plan, struct err *err);

#endif
