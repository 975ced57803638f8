/* What the runner tells others about its models and their plan. */
#ifndef NTX_GPUWORKER_SERVE_DESCRIBE_H
#define NTX_GPUWORKER_SERVE_DESCRIBE_H

#include "gpuworker/serve/runner.h"

/* Fills in all but what concerns the sources, and what more RAM would gain. If passes read from
 * storage it returns the plan's input, which the caller frees; otherwise NULL. */
struct plan_input *describe_runner(const struct runner *runner, struct work_model *out);

/* Adds that gain, which takes several plans. Any thread may call it. */
void describe_more_ram(const struct plan_input *input, struct work_model *model);

#endif
