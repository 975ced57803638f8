/* The nodes that one pass evaluates, and their description for the kernels. */
#ifndef NTX_GPUWORKER_PASS_BATCH_H
#define NTX_GPUWORKER_PASS_BATCH_H

#include <stdint.h>

#include "gpuworker/model/model.h"
#include "gpuworker/state/sequence.h"

/* A sequence's next n_nodes unevaluated nodes. Those from `first_kept` on keep their hidden state.
 */
struct batch_part {
    struct sequence *seq;
    uint32_t n_nodes, first_kept;
    const struct work_step *step; /* optional: the logits that will be asked for afterwards */
};

struct batch {
    const struct batch_part *parts;
    uint32_t n_parts, n_tokens;

    /* All that the device is told goes in one upload: x at offset 0, then these. */
    size_t rope_at, first_slots_at, spans_at, tables_at, size_bytes;
};

/* How many of the part's nodes, at its start, keep no hidden state. */
uint32_t batch_n_unkept(const struct batch_part *part);

/* The most that an upload can take, if the parts' sequences have `n_kv_pages` between them. */
size_t batch_max_bytes(const struct model *model, uint32_t n_tokens, uint32_t n_kv_pages);

/* Writes all of the upload but x into `input`, and the batch's tokens into `tokens`.
 * `rope_turns` is each pair's angle for one position, in radians. */
struct batch batch_describe(const struct model *model, const double *rope_turns,
                            const struct batch_part *parts, uint32_t n_parts, uint8_t *input,
                            int32_t *tokens);

#endif
