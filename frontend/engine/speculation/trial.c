#include "frontend/engine/speculation/trial.h"

#include <math.h>

enum { LEAST_TRIAL_PASSES = 8, MEMORY_PASSES = 16, LEAST_REST_PASSES = 64, REST_FACTOR = 100 };

#define LEAST_GAIN 1.05 /* about what a small draft's VRAM is worth to a streamed target */

bool trial_record(struct trial *trial, const struct trial_cycle *cycle, uint64_t time_ns) {
    if (trial_is_unloaded(trial, time_ns)) return false;
    double part = 1.0 / cycle->n_sharing, kept = 1 - part / MEMORY_PASSES;
    double worth_s = cycle->n_tokens * cycle->plain_s;
    trial->n_passes += part;
    trial->wasted_s += cycle->taken_s - worth_s;
    trial->worth_s = trial->worth_s * kept + worth_s;
    trial->planned_s = trial->planned_s * kept + cycle->planned_s;
    if (trial->n_passes < LEAST_TRIAL_PASSES || trial->worth_s >= LEAST_GAIN * trial->planned_s)
        return false;

    double rest_s = fmax(REST_FACTOR * trial->wasted_s, LEAST_REST_PASSES * cycle->plain_s / part);
    *trial = (struct trial){.resume_ns = time_ns + (uint64_t)(fmin(rest_s, 3600) * 1e9)};
    return true;
}
