/* A feed-forward block that is a mixture of experts, as three operations: route, experts and mix.
 * kernels.h's rules hold. They are apart so that a layer's experts can be computed in several
 * batches, as their weights arrive, and some of them on the CPU. */
#ifndef NTX_KERNELS_MIXTURE_H
#define NTX_KERNELS_MIXTURE_H

#include <stdbool.h>

#include "kernels/kernels.h"

enum {
    KERN_MAX_EXPERTS = 512,
    KERN_MAX_CHOICES = 16,     /* experts for one token */
    KERN_MAX_GROUPS = 32,      /* of experts */
    KERN_EXPERT_MULTIPLE = 32, /* of n_embd and n_ffn */
    KERN_EXPERT_ALIGN = 16,    /* of an expert's matrices, in place of KERN_ALIGN */
};

struct kern_choice {
    uint32_t expert;
    float weight;
};

/* DeepSeek V3's way to choose. An expert's weight is the sigmoid of its score, and it is ranked by
 * that weight plus a bias, with which training has balanced the experts' loads. */
struct kern_sigmoid_routing {
    /* The experts come in equal groups of at least two, each ranked by the sum of its best two.
     * Only the best groups are chosen from, and they hold enough experts. Without groups, both 0.
     */
    uint32_t n_groups, n_best_groups;
    uint32_t normalizes; /* the weights are divided by their sum, or by kern_least_sum if more */
    float scale;         /* and then multiplied by this */
};

#define KERN_LEAST_SUM 0x1p-14f

enum { KERN_NORMALIZES_ANY_SUM = 2 }; /* a value of `normalizes` */

KERN_INLINE float kern_least_sum(const struct kern_sigmoid_routing *routing) {
    return routing->normalizes == KERN_NORMALIZES_ANY_SUM ? 1e-20f : KERN_LEAST_SUM;
}

/* Each token chooses the experts with the highest scores, router * RMSNorm(x) + bias, computed in
 * floats: falling, the lower expert first in a tie. Their weights are the softmax of those scores.
 * Whatever the scores are, NaNs too, a token's experts exist and differ. */
struct kern_route {
    uint32_t n_tokens, n_embd, n_experts, n_choices;
    const float *x, *norm; /* as in kern_matmul */
    float norm_eps;
    const float *router;         /* [n_experts][n_embd] */
    const float *bias;           /* [n_experts], or NULL */
    struct kern_choice *choices; /* [n_tokens][n_choices] */

    /* Each is NULL, or host memory that the device can reach, and gets a copy. */
    struct kern_choice *host_choices;
    float *host_x;
    void *scratch;

    const float *shared_router; /* [n_embd], or NULL if there is no shared expert to weigh */
    float *shared_weights;      /* [n_tokens]: sigmoid(shared_router * RMSNorm(x)) */

    const float *rank_bias; /* [n_experts], or NULL. With it, `sigmoid` replaces the softmax. */
    struct kern_sigmoid_routing sigmoid;
    const float *expert_scales; /* [n_experts], or NULL: factors of the softmax's weights */
};

enum kern_expert_matrix { KERN_GATE, KERN_UP, KERN_DOWN, KERN_EXPERT_MATRICES };

struct kern_expert { /* [n_ffn][n_embd] twice, and [n_embd][n_ffn]; all NULL to leave it out */
    const void *matrices[KERN_EXPERT_MATRICES];
};

/* A gating that is bounded: cap(gate) sigmoid(gate) cap(up), with caps as in kern_softcap. */
struct kern_caps {
    float gate, up;
};

KERN_INLINE float kern_capped_gating(struct kern_caps caps, float gate, float up) {
    return caps.gate * tanhf(gate / caps.gate) * kern_sigmoid(gate) * caps.up * tanhf(up / caps.up);
}

/* For each choice of an expert that is not left out, its row of `outputs` becomes
 * down * gating(gate * x', up * x'), where x' is RMSNorm(x) and each product has its bias added.
 * Other rows stay as they are. No bit of a row depends on which other experts are left out. */
struct kern_experts {
    uint32_t n_tokens, n_embd, n_ffn, n_experts, n_choices;
    const float *x, *norm;
    float norm_eps;
    const struct kern_choice *choices;

    const struct kern_expert *host_experts; /* [n_experts] in host memory, valid during the call */
    enum quant_type types[KERN_EXPERT_MATRICES];
    const float *biases[KERN_EXPERT_MATRICES]; /* [n_experts][rows], or NULL */
    const float *scales[KERN_EXPERT_MATRICES]; /* [n_experts], factors of NVFP4 matrices; or NULL */
    enum kern_gating gating;

    float *outputs; /* [n_tokens][n_choices][n_embd] */
    void *scratch;
    struct kern_caps caps; /* unless they are 0, they replace `gating` */
};

/* Adds to each token's y the sum of its weighted outputs, taken in the order of its choices. */
struct kern_mix {
    uint32_t n_tokens, n_embd, n_choices;
    const struct kern_choice *choices;
    const float *outputs;
    const float *host_outputs; /* the same shape, in host memory that the device can reach */
    bool is_on_host[KERN_MAX_EXPERTS]; /* that expert's rows are taken from there */
    float *y;                          /* [n_tokens][n_embd] */

    const float *shared;         /* as y, or NULL: a shared expert's row, which comes last */
    const float *shared_weights; /* [n_tokens], or NULL for 1 */
    uint32_t overwrites;         /* y becomes the sum, whatever it held */
};

#endif
