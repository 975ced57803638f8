/* The CPU's part in a pass that the device runs by itself: a thread that watches the steps'
 * reports, and computes the experts that they leave to it (kernels/fetch.h).
 *
 * The device gives it work only while it says that it is ready. It says so once it has a core, and
 * takes that back when it has lost more time waiting for one than split.h allows. */
#ifndef NTX_GPUWORKER_PASS_CPU_SERVICE_H
#define NTX_GPUWORKER_PASS_CPU_SERVICE_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/pass/split.h"

struct cpu_service;

/* `reports` has one more than the most steps. From start to finish, the service alone uses `cpu`,
 * `split` and the CPU's words in `terms`. */
struct cpu_service *cpu_service_new(struct backend *cpu, struct split *split,
                                    struct kern_terms *terms, struct kern_report *reports,
                                    uint32_t most_steps, struct err *err);
void cpu_service_free(struct cpu_service *service);

/* Does nothing while the cores are taken to be busy. */
void cpu_service_start(struct cpu_service *service);

/* Before the step is launched. `op` lacks only its experts. */
void cpu_service_expect(struct cpu_service *service, const struct kern_fetch *step, uint32_t layer,
                        const struct kern_experts *op);

/* Once the device is idle. */
void cpu_service_finish(struct cpu_service *service);

#endif
