/* The end of a pass: the output matrix, the choice of candidates, and their way to the host.
 *
 * It remembers whose logits the device holds. So they can be computed right behind the layers, for
 * all the steps of a pass at once, and then be handed out with no further wait. */
#ifndef NTX_GPUWORKER_PASS_LOGITS_H
#define NTX_GPUWORKER_PASS_LOGITS_H

#include "gpuworker/pass/forward.h"

struct pass_rows {
    const struct sequence *seq;
    const int32_t *nodes; /* that were kept */
    uint32_t n_nodes;     /* at most WORKSPACE_LOGIT_ROWS */
    uint32_t n_top;
    bool wants_log_sum;
};

struct logits;

/* Rows have the target's `n_vocab`, which may be above the model's own. */
struct logits *logits_new(const struct model *model, uint32_t n_vocab, struct backend *backend,
                          struct err *err);
void logits_free(struct logits *logits);

/* Call it once the batch's layers are on the compute stream, before waiting for that. If the steps
 * want few enough logits, it puts those on the stream too. */
int logits_follow(struct logits *logits, const struct forward *f, struct err *err);

/* As pass_logits, with the head of f->program. `input` is host memory with room for the rows'
 * hidden states. */
const void *logits_get(struct logits *logits, const struct forward *f,
                       const struct pass_rows *wanted, uint8_t *input, struct err *err);

#endif
