/* Random experts with given choices, and their reference in float64. */
#ifndef NTX_TESTS_KERNELS_MIXTURE_CASE_H
#define NTX_TESTS_KERNELS_MIXTURE_CASE_H

#include "tests/kernels/matmul_case.h"

struct mixture_shape {
    uint32_t n_tokens, n_embd, n_ffn, n_experts, n_choices;
};

/* Poison, of the size that the back end asks for. */
void *mixture_put_scratch(struct rig *rig, const struct mixture_shape *shape, bool has_caps);

enum routing {
    ROUTING_EVEN,
    ROUTING_SKEWED, /* one expert has every token, the next ones ever fewer, and the last none */
    ROUTING_SAME,   /* all tokens have the same experts, in any order */
    ROUTING_END,
};

/* Returns [n_tokens][n_choices], which the caller frees. */
struct kern_choice *random_choices(const struct mixture_shape *shape, enum routing routing,
                                   uint64_t *seed);

enum { ALL_BIASED = (1 << KERN_EXPERT_MATRICES) - 1 };

struct mixture_spec {
    struct mixture_shape shape; /* widths are rounded up to whole blocks */
    enum quant_type types[KERN_EXPERT_MATRICES];
    enum kern_gating gating;
    unsigned biased; /* a bit for each matrix */
    enum routing routing;
    enum matmul_input input; /* if huge, the hidden values are beyond a half's range too */
    struct kern_caps caps;
    bool is_as_in_cache; /* the distances between an expert's matrices are nearly the same in all */
};

struct mixture_case;

struct mixture_case *mixture_case_new(const struct mixture_spec *spec);
void mixture_case_free(struct mixture_case *c);
const char *mixture_case_name(const struct mixture_case *c);

/* Puts a new copy of all arrays on the device, with poison as outputs. `experts` gets all of them,
 * aligned no better than they must be, and is the operation's host_experts. */
struct kern_experts mixture_case_place(const struct mixture_case *c, struct rig *rig,
                                       struct kern_expert experts[KERN_MAX_EXPERTS]);

/* Compares the rows of the operation's experts with the reference. The others must be poison. */
bool mixture_case_check(const struct mixture_case *c, struct rig *rig,
                        const struct kern_experts *op);

static inline size_t mixture_output_count(const struct kern_experts *op) {
    return (size_t)op->n_tokens * op->n_choices * op->n_embd;
}

#endif
