/* What a block sees of a pass, while it appends its steps. Each block gets its own copy, so the
 * activations that it takes are free again for the next. */
#ifndef NTX_GPUWORKER_PASS_FORWARD_H
#define NTX_GPUWORKER_PASS_FORWARD_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/pass/cpu_share.h"
#include "gpuworker/pass/schedule.h"

struct forward {
    const struct program *program;
    const struct batch *batch; /* NULL for the head and for a replay */
    uint32_t n_tokens;
    float *x; /* the residual, [n_tokens][n_streams][n_embd] */
    /* Within hyper-connections x is one stream, and the block adds to these zeros instead. */
    float *update;

    const struct workspace *ws;
    uint8_t *memory;        /* the workspace's */
    size_t taken_bytes;     /* of its activations */
    uint8_t *const *frames; /* where each kind of state starts on the device */

    struct schedule *schedule;
    struct weights *weights;
    struct ngram_rows *ngrams;     /* or NULL */
    const struct cpu_share *share; /* or NULL */
    struct backend *cpu;           /* in the view that forward_on_cpu gives */
};

/* A path of guesses that a commit keeps; see struct kern_delta_commit. */
struct replay {
    uint32_t state, is_empty, n_guesses;
    const uint32_t *cells;
};

/* Room for so many floats for each token. */
float *forward_take(struct forward *f, size_t n_floats);

/* NULL for NULL. */
const float *forward_vector(const struct forward *f, const struct vector *vector);

static inline void *forward_scratch(const struct forward *f) {
    return f->memory + f->ws->scratch_at;
}

/* The device's copy of what the batch has at `at`. */
static inline const void *forward_input(const struct forward *f, size_t at) {
    return f->memory + f->ws->input_at + at;
}

/* One of the rows that outlast a block, [n_tokens][n_embd]. They follow each other. */
static inline float *forward_sum(const struct forward *f, size_t index) {
    return (float *)(f->memory + f->ws->sums_at) + index * f->n_tokens * f->program->model->n_embd;
}

/* What the block adds its result to. */
static inline float *forward_output(const struct forward *f) {
    return f->update ? f->update : f->x;
}

/* One part of each frame, as state_part_at counts them. */
struct kern_frames forward_recurrent_frames(const struct forward *f, enum state_kind kind,
                                            uint32_t slot);

/* Products for forward_matmul: of the normed residual stream, and of `x` to be added to it. */
struct kern_matmul forward_from_residual(const struct forward *f, const struct vector *norm);
struct kern_matmul forward_into_residual(const struct forward *f, const float *x);

/* Each token's row of `x` normed into `y`. They have the width of the gain. */
struct kern_norm forward_norm(const struct forward *f, const float *x, const struct vector *gain,
                              float *y);

/* A block's last product: into the residual, or if it has a `post_norm`, into room of its own. */
struct kern_matmul forward_block_result(struct forward *f, const float *x,
                                        const struct vector *post_norm);

/* Appends residual = (residual + RMSNorm(x)) * scale, in which `scale` may be NULL. */
void forward_add_normed(const struct forward *f, uint32_t layer, const float *x,
                        const struct vector *gain, const struct vector *scale);

/* Completes `op` for the unit's matrices; for just the last ones if it has an n_matrices. The
 * second also appends it. */
struct kern_matmul forward_product(const struct forward *f, uint32_t unit, struct kern_matmul op);
void forward_matmul(const struct forward *f, uint32_t unit, struct kern_matmul op);

/* Whether the CPU computes that unit in this pass. */
static inline bool forward_is_on_cpu(const struct forward *f, uint32_t unit) {
    return weights_is_on_cpu(f->weights, &f->program->model->units[unit]);
}

/* The same pass in the workspace of the CPU's share, whose products the CPU computes. */
struct forward forward_on_cpu(const struct forward *f);

#endif
