/* The forward pass, written once for every architecture, back end and placement. */
#ifndef NTX_GPUWORKER_PASS_FORWARD_H
#define NTX_GPUWORKER_PASS_FORWARD_H

#include "gpuworker/pass/actor.h"
#include "gpuworker/pass/batch.h"
#include "gpuworker/pass/schedule.h"
#include "gpuworker/pass/share.h"

struct forward {
    const struct actor *actor;
    const struct workspace *ws; /* the actor's, or the CPU's for its share */
    uint8_t *memory;            /* the workspace's */
    struct schedule *schedule;
    struct weights *weights;
    const struct share *share; /* needed if the weights have units on the CPU */
    struct dispatch *dispatch; /* needed for a mixture */
};

/* Schedules one layer, which adds to the uploaded residual stream in place. `input` is the host's
 * copy of the upload. */
void forward_layer(const struct forward *f, const struct batch *batch, const uint8_t *input,
                   uint32_t layer);

/* Schedules the output matrix, which turns rows of the residual stream into logits. */
void forward_output(const struct forward *f, uint32_t first_token, uint32_t n_rows);

#endif
