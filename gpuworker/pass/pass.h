/* Runs programs: what goes to the device before their blocks, and what comes back after them. Every
 * call leaves the compute stream idle. */
#ifndef NTX_GPUWORKER_PASS_PASS_H
#define NTX_GPUWORKER_PASS_PASS_H

#include "gpuworker/pass/logits.h"

struct pass_setup {
    const struct program *program; /* it may lose layers between calls */
    const struct program *mtp;     /* for sequences that are drafted, or NULL */
    const struct workspaces *sizes;
    uint32_t n_vocab; /* the target's, which a draft's own may fall short of */

    struct vram *vram;
    struct weights *weights;
    struct transfers *transfers;
    struct cpu_share *share;   /* or NULL */
    struct dispatch *dispatch; /* for a mixture */
};

struct pass;

/* Takes the least workspace from VRAM, and loads the vectors into it and into the share's. */
struct pass *pass_new(const struct pass_setup *setup, struct err *err);
void pass_free(struct pass *pass);

/* The first goes back to the least workspace, unless the pass has that of `wanted` already. The
 * second then makes it so. If it fails, the pass still has the least. */
void pass_shrink(struct pass *pass, const struct workspace *wanted);
int pass_grow(struct pass *pass, const struct workspace *wanted, struct err *err);

/* Says where a kind of state starts on the device, before any sequence has some. */
void pass_set_frames(struct pass *pass, enum state_kind kind, uint8_t *frames);

/* Evaluates as many nodes as the workspace has room for, or fewer; those beyond a usual pass must
 * be of prompts. Their sequences have their pages, and are all drafted or all not. If `progress`
 * or the device cancels it (ECANCELED), they stay unevaluated and the next pass is unharmed, but
 * the recurrent states that certain nodes were to advance are torn. */
int pass_eval(struct pass *pass, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err);

/* For each node n_vocab floats, or with n_top a struct work_top whose first token is -1 if the
 * logits are not numbers. Valid until the next call. */
const void *pass_logits(struct pass *pass, const struct pass_rows *rows, struct err *err);

/* sequence_commit, with the state. */
int pass_commit(struct pass *pass, struct sequence *seq, int32_t node, struct err *err);

/* Runs at most WORKSPACE_LEAST_TOKENS through every layer, and gives for each layer the mean cosine
 * similarity of its input and output. It leaves nothing behind in any sequence or KV cache.
 * Progress counts the bytes of the layers, as if they were being loaded. */
int pass_compare_layers(struct pass *pass, const int32_t *tokens, uint32_t n_tokens,
                        double *similarity, const struct progress *progress, struct err *err);

#endif
