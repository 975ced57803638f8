/* How fast one sequence decodes with a draft, before any pass has been timed: a pure function of
 * the plan, the machine's rates and the draft's acceptance. The worker chooses a draft by it, and
 * `ntx plan` shows it. */
#ifndef NTX_SHARED_DRAFT_SPEED_H
#define NTX_SHARED_DRAFT_SPEED_H

#include <stdbool.h>

#include "shared/ipc/work_proto.h"

struct draft_pair {
    struct pass_load target, draft;
    double acceptance; /* from 0 to 1; see acceptance.h */
    bool is_on_gpu;
};

/* Tokens a second with the best size of tree, which may be one without guesses. */
double draft_tok_s(const struct draft_pair *pair, const struct rates *rates);

/* The same for a described model, with its draft if it has one, at its own load and rates or at
 * others. */
double draft_model_tok_s(const struct work_model *model, const struct pass_load *load,
                         const struct rates *rates);

#endif
