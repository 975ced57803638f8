/* The nodes that one pass evaluates, and their description for the kernels. */
#ifndef NTX_GPUWORKER_PASS_BATCH_H
#define NTX_GPUWORKER_PASS_BATCH_H

#include "gpuworker/model/program.h"
#include "gpuworker/state/sequence.h"

/* A sequence's next n_nodes unevaluated nodes. Those from `first_kept` on can give logits. */
struct batch_part {
    struct sequence *seq;
    uint32_t n_nodes, first_kept;
    const struct work_step *step; /* optional: the logits that will be asked for afterwards */
};

struct batch {
    const struct batch_part *parts;
    uint32_t n_parts, n_tokens;

    /* All that the device is told goes in one upload: x at offset 0, and then these. */
    uint8_t *input;                   /* the host's copy */
    size_t rope_at[STATE_N_KV_KINDS]; /* the same, unless the windows have their own */
    size_t first_slots_at, parents_at;
    size_t block_rope_at, ngrams_at; /* an indexer's second table, and the n-grams' embeddings */
    size_t compressed_rope_at[MODEL_BLOCK_ROPES]; /* as in kern_compress */
    size_t tokens_at;                             /* if a router needs them */
    size_t spans_at[STATE_GUESSES];               /* struct kern_span, or struct kern_delta_span */
    size_t query_scales_at, tables_at, size_bytes;
    bool scales_queries; /* some token's scale is not 1 */

    /* An MTP layer needs the residual of each token's parent. That is row parents[token] of x
     * followed by `earlier`: rows from earlier passes, the target's and then the layer's own. */
    float *earlier;
    uint32_t n_earlier[WORK_N_ROLES];
    const float *mtp_embeddings; /* on the host: x as the MTP layer's own table has it */
};

static inline const void *batch_input(const struct batch *batch, size_t at) {
    return batch->input + at;
}

/* How many of the part's nodes, at its start, give no logits. */
uint32_t batch_n_unkept(const struct batch_part *part);

/* Whether the host will need the residual of that node of the part's sequence. */
bool batch_keeps_hidden(const struct program *program, const struct batch_part *part,
                        uint32_t node);

/* How many of `n_left` tokens to take next: `n_most`, a multiple of `n_usual`, unless that would
 * leave less than half of `n_usual`.
 *
 * A GPU's kernels, and so their rounding, depend on the number of tokens. Both prompts and the
 * products of a large pass are cut here, so the products are the same whatever the pass's size.
 * And no cut leaves so few tokens that any other operation takes another kernel. */
static inline uint32_t batch_cut(uint32_t n_left, uint32_t n_most, uint32_t n_usual) {
    if (n_left <= n_most) return n_left;
    return n_left - n_most < n_usual / 2 ? n_most - n_usual / 2 : n_most;
}

/* The most that an upload can take, if no sequence is longer than `ctx_size`. */
size_t batch_max_bytes(const struct program *program, uint32_t n_tokens, uint32_t ctx_size);

/* Each pair's angle for one position, by the kind of cache. */
struct rope_turns {
    double of[STATE_N_KV_KINDS][KERN_MAX_HEAD_SIZE / 2];
};

/* Given `parts`, `n_parts`, `input` and `earlier`, it fills in the rest, writes all of the upload
 * but x and the n-grams, and puts the tokens into `tokens`. */
void batch_describe(struct batch *batch, const struct program *program,
                    const struct rope_turns *turns, int32_t *tokens);

#endif
