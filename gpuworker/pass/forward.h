/* The forward pass of a Llama, written once for every back end and every placement. */
#ifndef NTX_GPUWORKER_PASS_FORWARD_H
#define NTX_GPUWORKER_PASS_FORWARD_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/pass/schedule.h"
#include "gpuworker/pass/share.h"
#include "gpuworker/pass/workspace.h"

struct forward {
    const struct model *model;
    const struct workspace *ws;
    uint8_t *memory; /* the workspace's */
    struct schedule *schedule;
    const struct weights *weights;
    const struct share *share; /* needed if the weights have units on the CPU */
    struct kern_kv *kv;
};

/* Schedules the layers, which turn the uploaded embeddings into hidden states in place.
 * `input` is the host's copy of the upload. */
void forward_layers(const struct forward *f, const struct batch *batch, const uint8_t *input);

/* Schedules the output matrix, which turns uploaded hidden states into logits. */
void forward_output(const struct forward *f, uint32_t n_rows);

#endif
