/* Runs passes: what goes to the device before the kernels, and what comes back after them. Every
 * call leaves the compute stream idle. */
#ifndef NTX_GPUWORKER_PASS_PASS_H
#define NTX_GPUWORKER_PASS_PASS_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/pass/share.h"
#include "gpuworker/pass/workspace.h"
#include "gpuworker/placement/weights.h"

struct pass;

/* Takes the workspace from the pool, and loads the norms into it and into `share`, which may be
 * NULL. */
struct pass *pass_new(const struct model *model, const struct workspace *ws, struct kern_kv *kv,
                      struct pool *pool, struct weights *weights, const struct share *share,
                      struct err *err);
void pass_free(struct pass *pass);

/* Evaluates at most ws->n_tokens nodes, whose sequences have their pages. If `progress` cancels it,
 * they stay unevaluated and the next pass is unharmed. */
int pass_eval(struct pass *pass, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err);

struct pass_rows {
    const struct sequence *seq;
    const int32_t *nodes; /* that were kept */
    uint32_t n_nodes;     /* at most WORKSPACE_LOGIT_ROWS */
    uint32_t n_top;
    bool wants_log_sum;
};

/* For each node n_vocab floats, or with n_top a struct work_top whose first token is -1 if the
 * logits are not numbers. Valid until the next call. */
const void *pass_logits(struct pass *pass, const struct pass_rows *rows, struct err *err);

/* sequence_commit, with the keys and values. */
int pass_commit(struct pass *pass, struct sequence *seq, int32_t node, struct err *err);

#endif
