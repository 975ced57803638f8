/* The CPU's part of a layer's experts, on a thread of its own. Launching a layer takes the host
 * about as long as computing two experts, so it goes on launching, and the device waits for the
 * CPU. */
#ifndef NTX_GPUWORKER_PASS_CPU_JOB_H
#define NTX_GPUWORKER_PASS_CPU_JOB_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/pass/split.h"
#include "gpuworker/weights/expert.h"

struct cpu_job;

/* Nobody else may use `cpu` while a job runs. */
struct cpu_job *cpu_job_new(const struct model *model, struct backend *cpu, struct backend *device,
                            struct err *err);
void cpu_job_free(struct cpu_job *job);

/* Adds an expert to the next job. It must stay in RAM until that has finished. */
void cpu_job_add(struct cpu_job *job, const struct expert *expert, uint32_t n_uses);
void cpu_job_start(struct cpu_job *job, const struct kern_experts *op, uint32_t layer);

/* Holds back the device's compute stream until the job has ended. No other may start before the
 * device is past that. */
int cpu_job_await(struct cpu_job *job, struct err *err);

/* Waits for the job, if there is one, and tells `split` how it went. */
void cpu_job_finish(struct cpu_job *job, struct split *split);

#endif
