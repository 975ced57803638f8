/* Gemma 4's assistant: a few narrow layers in a file of their own, which draft as an MTP layer
 * does. With h the normed residual of the token before, a token's input is
 *
 *     x = pre_projection * [embedding; h]
 *
 * and post_projection makes the next h of the last layer's normed output.
 *
 * The layers have only queries, which attend to the keys and values of the target's last layer of
 * the same kind. So they keep nothing, and a guess cannot see the guesses before it: each stands at
 * the position after the committed tokens. */
#ifndef NTX_GPUWORKER_BLOCKS_ASSISTANT_H
#define NTX_GPUWORKER_BLOCKS_ASSISTANT_H

#include "gpuworker/blocks/attention.h"

struct assistant_shape {
    uint32_t n_layers, n_embd, ffn_width;
    struct attention_shape attention[2]; /* without a window, and with one */
    uint32_t has_window[WORK_MAX_LAYERS];
};

/* After the model's layers, from the builder's mtp_shards. */
void add_assistant(struct builder *b, const struct assistant_shape *shape);

#endif
