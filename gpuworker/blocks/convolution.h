/* A short convolution, as a part of a block. Its history is recurrent state. */
#ifndef NTX_GPUWORKER_BLOCKS_CONVOLUTION_H
#define NTX_GPUWORKER_BLOCKS_CONVOLUTION_H

#include "gpuworker/model/builder.h"

struct short_convolution {
    const struct vector *taps;
    uint32_t first_channel, n_channels; /* among those of the model's convolutions */
};

struct short_convolution convolution_take(struct builder *b, const char *role, uint32_t n_channels);

/* The operation from x to y, without the token's own taps. */
struct kern_convolution convolution_in(const struct short_convolution *c, const struct forward *f,
                                       const float *x, float *y);

/* Its part in block_ops. */
void convolution_add_state(const struct short_convolution *c, struct state_layout *layout);
void convolution_replay(const struct short_convolution *c, const struct forward *f, uint32_t layer,
                        const struct replay *path);

#endif
