/* A draft's acceptance is how often its likeliest guess is the model's next token. Frontends count
 * that, and the next worker to plan for the same pair of files goes by their counts.
 *
 * Each pair has a file in the user's state folder, drafts/ID, with two lines: "ntx-acceptance 1",
 * and the right guesses and all guesses. It holds no text and no name. A file that is missing,
 * torn or of another version counts as no guess. So does one that is a week old: a draft that was
 * left out for its record gets no new one, and the work that it did badly at may be long over. */
#ifndef NTX_SHARED_DRAFT_ACCEPTANCE_H
#define NTX_SHARED_DRAFT_ACCEPTANCE_H

#include <stdint.h>

struct acceptance {
    uint64_t n_right, n_guesses;
};

struct acceptance acceptance_load(uint64_t pair_id);

/* Adds to the pair's record, in which older guesses fade. A failure only loses them. */
void acceptance_store(uint64_t pair_id, struct acceptance seen);

/* It moves from `assumed` to what was counted as the guesses grow in number. */
double acceptance_estimate(struct acceptance counted, double assumed);

#endif
