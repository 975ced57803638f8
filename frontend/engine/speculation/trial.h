/* Whether the worker's draft earns its keep. Even its smallest use costs time, and VRAM that the
 * target's weights could have. So a draft that gains too little is unloaded, for a hundred times as
 * long as it has wasted, and then tried again. Start from {0}. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_TRIAL_H
#define NTX_FRONTEND_ENGINE_SPECULATION_TRIAL_H

#include <stdbool.h>
#include <stdint.h>

struct trial {
    uint64_t resume_ns;
    double n_passes, wasted_s; /* since it last resumed */
    double worth_s, planned_s; /* the same, with the past fading */
};

/* One sequence's turn of drafting and verifying. The times are its parts of the passes'. */
struct trial_cycle {
    uint32_t n_sharing; /* sequences in the target's pass */
    uint32_t n_tokens;  /* the draft's right guesses, and one */
    double plain_s;     /* what one token takes without guesses */
    double planned_s;   /* what the cycle should have taken: noise is not the draft's fault */
    double taken_s;     /* with any loading of the draft and its reading of the prompt */
};

/* Returns whether this unloads the draft. */
bool trial_record(struct trial *trial, const struct trial_cycle *cycle, uint64_t time_ns);

static inline bool trial_is_unloaded(const struct trial *trial, uint64_t time_ns) {
    return time_ns < trial->resume_ns;
}

#endif
