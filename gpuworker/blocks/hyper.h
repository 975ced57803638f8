/* Hyper-connections, which stand between a block and the residual streams in place of its norm.
 * kernels/hyper.h says what the gated kind computes, and mhc.h has the other. */
#ifndef NTX_GPUWORKER_BLOCKS_HYPER_H
#define NTX_GPUWORKER_BLOCKS_HYPER_H

#include "gpuworker/model/builder.h"

/* Gives the model its streams. It comes before any block is added. */
void hyper_read(struct builder *b, enum stream_mixing mixing);

/* The one block that is added between these two reads the streams through the tensors whose roles
 * begin with `prefix`, and unless it is a head it adds to them. The second returns the block that
 * stands for both. In a model with one stream they add nothing. */
void hyper_begin(struct builder *b, uint32_t layer, const char *prefix, bool is_head);
const struct block *hyper_end(struct builder *b);

/* For mhc.c: what a wrapper leaves to its inner block, and the role of one of its tensors. */
uint32_t hyper_add_state(const struct block *block, struct state_layout *layout);
void hyper_replay(const struct block *block, const struct forward *f, uint32_t slot,
                  const struct replay *path);

struct hyper_role {
    char text[GGUF_MAX_NAME_BYTES + 1];
};

struct hyper_role hyper_role_of(const char *prefix, const char *part);

#endif
