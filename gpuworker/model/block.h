/* A block is one update of the residual stream, with its own shapes, tensors and state. Each kind
 * is a file in gpuworker/blocks, whose struct begins with this one. */
#ifndef NTX_GPUWORKER_MODEL_BLOCK_H
#define NTX_GPUWORKER_MODEL_BLOCK_H

#include "gpuworker/model/state_layout.h"

struct forward; /* both in pass/forward.h */
struct replay;

struct block {
    const struct block_ops *ops;
    uint32_t layer;
    uint32_t first_unit, n_units;
    struct block *inner; /* that it wraps and owns, with units of its own; or NULL */
};

/* A `slot` is the block's place among those that keep the same kind of state. */
struct block_ops {
    /* Raises the limits to its own heads and experts, and returns how many floats of activations it
     * takes for each token. */
    size_t (*measure)(const struct block *block, struct kern_limits *limits);
    /* Appends its steps to the pass. */
    void (*emit)(const struct block *block, struct forward *f, uint32_t slot);

    /* Adds what it keeps to the layout, and returns its slot. NULL if it keeps nothing. */
    uint32_t (*add_state)(const struct block *block, struct state_layout *layout);
    /* Appends the steps that advance a recurrent state by accepted guesses. NULL for the others. */
    void (*replay)(const struct block *block, const struct forward *f, uint32_t slot,
                   const struct replay *replay);
    /* Like `emit`, but it only stores the tokens' state. For an MTP layer's attention. */
    void (*store)(const struct block *block, struct forward *f, uint32_t slot);
};

#endif
