/* Multi-token prediction: one more layer, trained to predict a token further, which drafts for the
 * model at a small part of its cost.
 *
 * Its input for a token is that token's embedding and the normed residual h of the token before:
 *
 *     x = eh_proj * [RMSNorm(embedding); RMSNorm(h)]
 *
 * With several residual streams, each has its own h, which the output's norm has not touched.
 * But where the head takes their mean, h is that mean normed, and the layer's streams stay equal.
 *
 * So its keys and values depend on the tokens so far, like any other layer's, and lie in the same
 * pages. Every pass of the target ends by storing them, which takes two small products. Drafting
 * then needs no sequence of its own and never reads a prompt: it adds nodes to the target's
 * sequence, each with its parent's output as h, and the next commit drops them. */
#ifndef NTX_GPUWORKER_BLOCKS_MTP_H
#define NTX_GPUWORKER_BLOCKS_MTP_H

#include "gpuworker/blocks/attention.h"
#include "gpuworker/blocks/ffn.h"

/* After the model's layers. It adds nothing unless the files have such a layer. */
void add_mtp(struct builder *b, const struct attention_shape *attention,
             const struct ffn_shape *ffn);

#endif
