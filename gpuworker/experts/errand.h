/* The CPU's part of a layer's experts, on a thread of its own. Launching a layer takes the host
 * about as long as computing two experts, so it goes on launching, and the device waits for the
 * CPU. */
#ifndef NTX_GPUWORKER_EXPERTS_ERRAND_H
#define NTX_GPUWORKER_EXPERTS_ERRAND_H

#include "gpuworker/backend/backend.h"
#include "gpuworker/experts/expert.h"
#include "gpuworker/experts/split.h"

struct errand;

/* Nobody else may use `cpu` while an errand runs. */
struct errand *errand_new(const struct model *model, struct backend *cpu, struct backend *device,
                          struct err *err);
void errand_free(struct errand *errand);

/* Adds an expert to the next errand. It must stay in RAM until that has finished. */
void errand_add(struct errand *errand, const struct expert *expert, uint32_t n_uses);
void errand_start(struct errand *errand, const struct kern_experts *op, uint32_t layer);

/* Holds back the device's compute stream until the errand has ended. No other may start before the
 * device is past that. */
int errand_await(struct errand *errand, struct err *err);

/* Waits for the errand, if there is one, and tells `split` how it went. */
void errand_finish(struct errand *errand, struct split *split);

#endif
