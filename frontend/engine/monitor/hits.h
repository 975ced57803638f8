/* Where a mixture's passes find their experts, for people and as JSON. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_HITS_H
#define NTX_FRONTEND_ENGINE_MONITOR_HITS_H

#include <jansson.h>
#include <math.h>

#include "shared/ipc/work_proto.h"

struct hits { /* shares of all choices; NAN where not known */
    double tiers[WORK_N_TIERS];
    double cpu; /* of those too, so it is a part of the RAM's and the storage's */
};

struct hits_text {
    char text[96];
};

/* Adds to `sum` what was counted between `before` and `after`. */
void hits_add(struct work_expert_stats *sum, const struct work_expert_stats *before,
              const struct work_expert_stats *after);

struct hits hits_counted(const struct work_expert_stats *stats);
struct hits hits_expected(const struct work_model *model);

static inline bool hits_are_known(struct hits hits) {
    return !isnan(hits.tiers[WORK_TIER_VRAM]);
}

struct hits_text hits_format(struct hits hits);
json_t *hits_json(struct hits hits); /* null unless they are known */

#endif
