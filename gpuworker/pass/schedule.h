/* A pass as data: kernels in order, cut into segments by the plan.
 *
 * Inside a segment nothing waits and every address is known, so it can be launched as a whole. A
 * streamed unit has a segment to itself: before it the compute stream waits for the unit's copy,
 * and after it the unit's room in the staging ring is given back. So has a job of the CPU's, with
 * its hand-offs. */
#ifndef NTX_GPUWORKER_PASS_SCHEDULE_H
#define NTX_GPUWORKER_PASS_SCHEDULE_H

#include "gpuworker/pass/dispatch.h"
#include "gpuworker/weights/weights.h"

struct schedule;

struct schedule *schedule_new(const struct model *model, struct weights *weights,
                              struct backend *backend);
void schedule_free(struct schedule *schedule);

/* Appends a matmul with the matrices of unit `index`, which are filled in here. With `cpu` it runs
 * there, on the matrices in RAM. */
void schedule_matmul(struct schedule *schedule, struct backend *cpu, uint32_t index,
                     struct kern_matmul op);
void schedule_attention(struct schedule *schedule, struct kern_attention op);

/* It sees to its own weights, and to any waiting for them. */
void schedule_mixture(struct schedule *schedule, struct dispatch *dispatch,
                      const struct mixture *mixture);

/* The hand-offs around a CPU job. The first waits for the device. */
void schedule_to_host(struct schedule *schedule, void *host, const void *device, size_t size);
void schedule_to_device(struct schedule *schedule, void *device, const void *host, size_t size);

/* Gives it all to the compute stream, and leaves the schedule empty. Progress, which may be NULL,
 * counts kernels. */
int schedule_run(struct schedule *schedule, const struct progress *progress, struct err *err);

#endif
