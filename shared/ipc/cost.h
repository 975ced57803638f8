/* How the time of a pass grows with its tokens because they touch more weights. In a dense model it
 * does not. In a mixture n tokens touch about E (1 - (1 - k/E)^n) of a layer's E experts, and each
 * that is missed has to be fetched.
 *
 * This is a prior, from even routing and nominal speeds. It leaves out the arithmetic, which
 * doubles the time of 512 tokens on resident weights. */
#ifndef NTX_SHARED_IPC_COST_H
#define NTX_SHARED_IPC_COST_H

#include "shared/ipc/work_proto.h"

struct pass_cost {     /* {0} is a dense model's */
    double chosen;     /* k/E */
    double on_experts; /* their share of the time of a pass with one token */
};

struct pass_cost cost_of(const struct work_model *model);

/* In passes of one token. */
double cost_growth(struct pass_cost cost, uint32_t n_tokens);

/* The weights that one token reads. */
uint64_t cost_token_bytes(const struct work_model *model);

/* A mixture's weights that are not where its dense ones are. */
uint64_t cost_missing_bytes(const struct work_model *model);

#endif
