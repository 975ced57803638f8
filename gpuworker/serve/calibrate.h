/* Measures the rates of the runner's machine. */
#ifndef NTX_GPUWORKER_SERVE_CALIBRATE_H
#define NTX_GPUWORKER_SERVE_CALIBRATE_H

#include "gpuworker/serve/runner.h"

double calibrate_link_gb_s(struct runner *runner);
int calibrate_share(struct runner *runner, struct err *err);
struct split calibrate_split(const struct runner *runner);

#endif
