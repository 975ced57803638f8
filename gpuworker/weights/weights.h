/* A model's weights, wherever the plan puts them. A pass asks for a unit without knowing its tier.
 */
#ifndef NTX_GPUWORKER_WEIGHTS_WEIGHTS_H
#define NTX_GPUWORKER_WEIGHTS_WEIGHTS_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/model/model.h"
#include "gpuworker/plan/balance.h"
#include "gpuworker/plan/planner.h"
#include "gpuworker/weights/progress.h"
#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"

struct weights;

/* Holds nothing until a plan is applied, whose units are the model's and its embedding table, and
 * then those of `draft`, which may be NULL. */
struct weights *weights_new(const struct model *model, const struct model *draft, struct vram *vram,
                            struct link *link, struct err *err);
void weights_free(struct weights *weights);

/* What the draft's passes use, in place of `weights` and for as long as that lives. Pumping it and
 * waiting on it keep the target's transfers going. */
struct weights *weights_of_draft(struct weights *weights);

/* Moves what differs from `plan`, between passes; progress, if any, counts bytes. After a failure
 * no pass may run until some plan has been applied. */
int weights_apply(struct weights *weights, const struct plan *plan, const struct progress *progress,
                  struct err *err);

/* The unit's address if it stays on the device, else NULL. */
const uint8_t *weights_resident(const struct weights *weights, uint32_t unit);

/* Gives the CPU about `gb` of feed-forward units in RAM, spread evenly, for the coming passes. */
void weights_share(struct weights *weights, double gb);
bool weights_is_shareable(const struct weights *weights, uint32_t unit);
bool weights_is_on_cpu(const struct weights *weights, uint32_t unit);
const uint8_t *weights_in_ram(const struct weights *weights, uint32_t unit, uint32_t tensor);
struct balance_load weights_load(const struct weights *weights);

/* For the other units, each in its turn: see stream.h. */
const uint8_t *weights_acquire(struct weights *weights, uint32_t unit, struct err *err);
int weights_release(struct weights *weights, struct err *err);

/* Keeps transfers going; call it now and then while resident units are computed. */
int weights_pump(struct weights *weights, struct err *err);

/* Blocks until the compute stream is idle, keeping transfers going. */
int weights_sync(struct weights *weights, struct err *err);

/* Waits for the device, stops all transfers, and forgets how far the pass had come. */
void weights_rewind(struct weights *weights);

/* Measures the paths that the plan uses, between passes. */
int weights_measure(struct weights *weights, struct work_ceilings *ceilings, struct err *err);

/* Copies about `*gb` of the RAM tier to the device, and calls `meanwhile` again and again until
 * that is done. Gives what was copied, and the time. */
int weights_time_link(struct weights *weights, double *gb,
                      int (*meanwhile)(void *context, struct err *err), void *context,
                      double *seconds, struct err *err);

/* The tokens' rows of the embedding table, as [n_tokens][n_embd] in host memory. */
int weights_embed(struct weights *weights, const int32_t *tokens, uint32_t n_tokens, float *rows,
                  struct err *err);

/* Decodes whole tensors from storage into host memory, one after the other. For small ones. */
int weights_decode(struct weights *weights, const struct tensor *tensors, size_t count, float *out,
                   struct err *err);

#endif
