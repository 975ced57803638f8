/* A norm of each head and RoPE, for heads that attention does not prepare itself. kernels.h's rules
 * hold. */
#ifndef NTX_KERNELS_TURN_H
#define NTX_KERNELS_TURN_H

#include "kernels/kernels.h"

enum kern_head_norm { KERN_NO_NORM, KERN_RMS_NORM, KERN_LAYER_NORM };

/* What is done to a head, in this order. */
struct kern_head_form {
    enum kern_head_norm norm;
    const float *gain, *bias; /* of a norm: [head_size], or NULL */
    float norm_eps;
    uint32_t first_pair, n_rope_pairs; /* the adjacent pairs that turn */
    const float *rope;                 /* as in kern_attention */
    uint32_t turns_back;
};

struct kern_turn {
    uint32_t n_tokens, n_heads, head_size;
    float *x; /* [n_tokens][n_heads][head_size], in place */
    struct kern_head_form form;
};

/* The rest is shared by the back ends. A norm makes (x - mean) * factor of each element. */
KERN_INLINE float turn_normed(const struct kern_head_form *form, const float *head, size_t d,
                              float mean, float factor) {
    float x = (head[d] - mean) * factor * (form->gain ? form->gain[d] : 1);
    return form->bias ? x + form->bias[d] : x;
}

/* `pair` counts among those that turn. */
KERN_INLINE void turn_pair(const struct kern_head_form *form, size_t token, float *head,
                           size_t pair) {
    const float *turn = form->rope + 2 * (token * form->n_rope_pairs + pair);
    float *x = head + 2 * (form->first_pair + pair), a = x[0], b = x[1];
    float cosine = turn[0], sine = form->turns_back ? -turn[1] : turn[1];
    x[0] = a * cosine - b * sine;
    x[1] = a * sine + b * cosine;
}

#endif
