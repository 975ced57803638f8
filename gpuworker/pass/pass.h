/* Runs passes: what goes to the device before the kernels, and what comes back after them. Every
 * call leaves the compute stream idle. */
#ifndef NTX_GPUWORKER_PASS_PASS_H
#define NTX_GPUWORKER_PASS_PASS_H

#include "gpuworker/pass/logits.h"

struct pass;

/* Takes the actor's workspace from the pool, and loads the vectors into it and into `share`, which
 * may be NULL. Only a mixture has a `dispatch`. The actor's layers and KV cache may change between
 * calls. */
struct pass *pass_new(const struct actor *actor, struct vram *vram, struct weights *weights,
                      const struct share *share, struct dispatch *dispatch, struct err *err);
void pass_free(struct pass *pass);

/* Evaluates at most ws.n_tokens nodes, whose sequences have their pages. If `progress` cancels it,
 * they stay unevaluated and the next pass is unharmed. */
int pass_eval(struct pass *pass, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err);

/* For each node n_vocab floats, or with n_top a struct work_top whose first token is -1 if the
 * logits are not numbers. Valid until the next call. */
const void *pass_logits(struct pass *pass, const struct pass_rows *rows, struct err *err);

/* sequence_commit, with the keys and values. */
int pass_commit(struct pass *pass, struct sequence *seq, int32_t node, struct err *err);

/* Runs at most WORKSPACE_LEAST_TOKENS through every layer, and gives for each layer the mean cosine
 * similarity of its input and output. It leaves nothing behind in any sequence or KV cache.
 * Progress counts the bytes of the layers, as if they were being loaded. */
int pass_compare_layers(struct pass *pass, const int32_t *tokens, uint32_t n_tokens,
                        double *similarity, const struct progress *progress, struct err *err);

#endif
