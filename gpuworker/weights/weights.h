/* The models' weights, wherever the plan puts them. A pass asks for a unit without knowing its
 * tier: it acquires the unit, launches its product, and releases it. */
#ifndef NTX_GPUWORKER_WEIGHTS_WEIGHTS_H
#define NTX_GPUWORKER_WEIGHTS_WEIGHTS_H

#include "gpuworker/plan/planner.h"
#include "gpuworker/weights/expert_cache.h"
#include "gpuworker/weights/progress.h"

struct weights;

/* Holds nothing until a plan is applied. `draft` may be NULL. */
struct weights *weights_new(const struct model *target, const struct model *draft,
                            struct vram *vram, struct transfers *transfers, struct err *err);
void weights_free(struct weights *weights);

/* The target's, or NULL if it is dense. */
struct expert_cache *weights_experts(const struct weights *weights);

/* Moves what differs from `plan`, between passes; progress, if any, counts bytes. After a failure
 * no pass may run until some plan has been applied. */
int weights_apply(struct weights *weights, const struct plan *plan, const struct progress *progress,
                  struct err *err);

const struct residency *weights_where(const struct weights *weights, const struct unit *unit);

/* Gives the CPU about `gb` of feed-forward units in RAM, spread evenly, for the coming passes. */
void weights_share(struct weights *weights, double gb);
bool weights_is_shareable(const struct weights *weights, const struct unit *unit);
bool weights_is_on_cpu(const struct weights *weights, const struct unit *unit);

/* For the units that are neither in VRAM nor the CPU's, each in its turn: see staging.h. */
const uint8_t *weights_acquire(struct weights *weights, const struct unit *unit, struct err *err);
int weights_release(struct weights *weights, struct err *err);

/* Keeps transfers going; call it now and then while resident units are computed. */
int weights_pump(struct weights *weights, struct err *err);
/* Blocks until the compute stream is idle, keeping transfers going. */
int weights_sync(struct weights *weights, struct err *err);
/* Waits for the device, stops all transfers, and forgets how far the pass had come. */
void weights_rewind(struct weights *weights);

/* Measures the paths that the plan uses, between passes. */
int weights_measure(struct weights *weights, const struct plan *plan,
                    struct work_ceilings *ceilings, struct err *err);

/* Copies about `*gb` of the RAM tier to the device, and calls `meanwhile` again and again until
 * that is done. Gives what was copied, and the time. */
int weights_time_link(struct weights *weights, double *gb,
                      int (*meanwhile)(void *context, struct err *err), void *context,
                      double *seconds, struct err *err);

/* The tokens' rows of a table, as [n_tokens][n_cols] in host memory. */
int weights_embed(struct weights *weights, const struct unit *unit, const int32_t *tokens,
                  uint32_t n_tokens, float *rows, struct err *err);

/* Decodes whole tensors from storage into host memory, one after the other. For small ones. */
int weights_decode(struct weights *weights, const struct tensor *tensors, size_t count, float *out,
                   struct err *err);

#endif
