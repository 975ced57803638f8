/* How many tokens of a prompt a pass should take. A pure function.
 *
 * A large pass moves every weight that is not in VRAM, however many tokens it has, so fewer passes
 * move less. But its workspace pushes more weights out, and once the arithmetic hides the transfers
 * a larger pass only keeps others waiting. */
#ifndef NTX_GPUWORKER_PLAN_PROMPT_COST_H
#define NTX_GPUWORKER_PLAN_PROMPT_COST_H

#include <stdbool.h>

#include "shared/ipc/cost.h"

struct prompt_left {
    uint32_t n_tokens, position;
    bool must_yield; /* others wait for each pass, so one may take little longer than the usual */
};

struct prompt_machine {
    const struct rates *rates;
    bool has_gpu;
    double slot_flop; /* of attention in all layers, for one token and one that it sees */
    uint32_t n_usual_tokens;
    /* loads[i] is the plan's beside a workspace for (i + 1) * n_usual_tokens. */
    const struct pass_load *loads;
    uint32_t n_loads;
};

/* A multiple of n_usual_tokens. */
uint32_t prompt_cost_pass_tokens(const struct prompt_machine *machine, struct prompt_left prompt);

#endif
