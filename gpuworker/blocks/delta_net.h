/* The gated delta net, which takes attention's place in most layers of Qwen 3.5 and GLM-5.3-Flash.
 * kernels/delta_net.h says what it computes. */
#ifndef NTX_GPUWORKER_BLOCKS_DELTA_NET_H
#define NTX_GPUWORKER_BLOCKS_DELTA_NET_H

#include "gpuworker/model/builder.h"

/* Qwen 3.5's converter reorders the value heads so that they are tiled; Qwen3-Next's leaves them
 * grouped by their key head, and so are the rows of the tensors that it joins. */
enum delta_net_order { DELTA_NET_TILED, DELTA_NET_GROUPED };

struct delta_net_shape {
    struct kern_delta_heads heads;
    bool has_sigmoid_gate;
    float least_g; /* as in kern_delta_layer */
};

struct kern_delta_heads delta_net_read(struct builder *b, enum delta_net_order order);

void add_delta_net(struct builder *b, uint32_t layer, const struct delta_net_shape *shape);

/* The kind whose decay is by channel. Its decay and its output's gate come through low ranks. */
struct delta_net_shape kda_read(struct builder *b);
void add_kda(struct builder *b, uint32_t layer, const struct delta_net_shape *shape);

#endif
