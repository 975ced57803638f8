/* Attention over depth, as in kernels/depth.h. The pass keeps the sums of the groups of layers, and
 * the residual only carries a value from one block to the next: these blocks fill it with another
 * block's input, and take that block's result from it. */
#ifndef NTX_GPUWORKER_BLOCKS_DEPTH_H
#define NTX_GPUWORKER_BLOCKS_DEPTH_H

#include "gpuworker/model/builder.h"

/* The first two of the pass's sums are room for inputs. The embeddings' is the next. */
enum depth_input { DEPTH_KEYS, DEPTH_VALUES, DEPTH_RESIDUAL };
enum { DEPTH_FIRST_SUM = DEPTH_RESIDUAL };

/* A softmax of the sums that have a bit in `chosen`, by one row of `queries`. */
struct depth_mix {
    uint64_t chosen;
    const struct vector *queries;
    uint32_t row;
};

/* What a layer that runs again is told of its last round: another mix, which enters behind gates of
 * a low rank. Their tensors' roles begin with `prefix`. */
struct depth_message {
    struct depth_mix mix;
    uint32_t rank;
    const char *prefix;
};

/* Makes the first sum of the normed embeddings. */
void add_depth_start(struct builder *b);

/* Fills `to` with the mix. If its queries are NULL, that is its one sum as it is. `message` may be
 * NULL. */
void add_depth_read(struct builder *b, uint32_t layer, enum depth_input to, struct depth_mix mix,
                    const struct depth_message *message);

/* Convolves the residual with the taps of that role. That starts a sum, or is added to it. */
void add_depth_write(struct builder *b, uint32_t layer, const char *role, uint32_t sum, bool adds);

float *depth_input(const struct forward *f, enum depth_input input);

#endif
