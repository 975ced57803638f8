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

struct kern_guess {
    const float *norm, *router, *bias, *rank_bias;
    const uint32_t *listed_experts;
    struct kern_choice *choices;
};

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

    /* DeepSeek V4 has the root of softplus in place of the sigmoid. Its first layers have a table
     * in place of rank_bias, which lists each token's experts: there an expert's rank is how often
     * it is listed, and its weight counts that often. */
    uint32_t weighs_by_root;
    const uint32_t *listed_experts; /* [][n_choices], or NULL */
    const uint32_t *tokens;         /* [n_tokens]: their rows of that table */

    /* Unless its `choices` are NULL, a second router chooses from the same x in the same way, for
     * up to 16 tokens. A later layer's router so tells which experts that layer will likely need.
     */
    struct kern_guess guess;
};

static inline void kern_route_become_guess(struct kern_route *op) {
    op->norm = op->guess.norm, op->router = op->guess.router;
    op->bias = op->guess.bias, op->rank_bias = op->guess.rank_bias;
    op->listed_experts = op->guess.listed_experts;
    op->choices = op->guess.choices;
    op->host_choices = op->guess.choices = NULL;
    op->shared_router = op->expert_scales = op->host_x = NULL;
}

KERN_INLINE float kern_times_listed(const struct kern_route *op, size_t token, uint32_t expert) {
    const uint32_t *row = op->listed_experts + (size_t)op->tokens[token] * op->n_choices;
    uint32_t count = 0;
    for (uint32_t i = 0; i < op->n_choices; i++) count += row[i] == expert;
    return (float)count;
}

/* These two are for weighs_by_root. */
KERN_INLINE float kern_root_weight(const struct kern_route *op, size_t token, uint32_t expert,
                                   float score) {
    float weight = sqrtf(kern_softplus(score));
    return op->listed_experts ? weight * kern_times_listed(op, token, expert) : weight;
}

KERN_INLINE float kern_root_rank(const struct kern_route *op, size_t token, uint32_t expert,
                                 float score) {
    if (op->listed_experts) return kern_times_listed(op, token, expert);
    return kern_root_weight(op, token, expert, score) + (op->rank_bias ? op->rank_bias[expert] : 0);
}

enum kern_expert_matrix { KERN_GATE, KERN_UP, KERN_DOWN, KERN_EXPERT_MATRICES };

struct kern_expert { /* [n_ffn][n_embd] twice, and [n_embd][n_ffn]; all NULL to leave it out */
    const void *matrices[KERN_EXPERT_MATRICES];
};

/* A gating that is bounded: cap(gate) sigmoid(gate) cap(up), with caps as in kern_softcap. Hard
 * caps clamp instead, the gate only from above, and the sigmoid takes the clamped gate. */
struct kern_caps {
    float gate, up;
    uint32_t are_hard;
};

KERN_INLINE float kern_capped_gating(struct kern_caps caps, float gate, float up) {
    return caps.gate * tanhf(gate / caps.gate) * kern_sigmoid(gate) * caps.up * tanhf(up / caps.up);
}

/* The comparisons let a NaN through. */
KERN_INLINE float kern_clamped_gating(struct kern_caps caps, float gate, float up) {
    gate = gate > caps.gate ? caps.gate : gate;
    return gate * kern_sigmoid(gate) * (fabsf(up) > caps.up ? copysignf(caps.up, up) : up);
}

static inline float kern_gate_within(struct kern_caps caps, float gate, float up) {
    return (caps.are_hard ? kern_clamped_gating : kern_capped_gating)(caps, gate, up);
}

/* That gating on its own, for a dense block. The results take the place of the ups. */
struct kern_gate {
    struct kern_caps caps;
    uint32_t n_rows, n_cols;
    const float *gates;
    float *ups; /* both [n_rows][n_cols] */
};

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
    /* [n_experts], or NULL: factors of NVFP4 matrices, or with caps and no biases, of any. */
    const float *scales[KERN_EXPERT_MATRICES];
    enum kern_gating gating;

    float *outputs; /* [n_tokens][n_choices][n_embd] */
    void *scratch;
    struct kern_caps caps; /* unless they are 0, they replace `gating` */

    /* Or NULL. It replaces host_experts: [KERN_MAX_EXPERTS], of which the chosen ones are good. */
    const struct kern_expert *device_experts;

    /* Both NULL, or a shared expert's products in host memory, valid during the call: gate and up,
     * then down. They are computed too, with the bits that they would have on their own. */
    const struct kern_matmul *shared[2];
};

/* A daemon may have been stopped, and a display's watchdog ends a kernel after 2 s. */
enum { KERN_PATIENCE_NS = 1000000000 };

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

    /* Or NULL. It replaces is_on_host: those that it leaves out are the host's. If there are any,
     * it waits until `is_host_done` is not 0, and says for how long. After KERN_PATIENCE_NS it
     * sets `has_given_up`, which ends every wait and leaves y arbitrary. All are in host memory. */
    const struct kern_expert *device_experts;
    const uint32_t *is_host_done;
    uint64_t *waited_ns;
    uint32_t *has_given_up;
};

#endif
