/* When the next pass of each model starts. It is told the time, and reads no clock.
 *
 * The sequences of a pass get some time to come back. Without that they would settle into two
 * groups that take turns, at half the throughput. */
#ifndef NTX_GPUWORKER_SERVE_PACE_H
#define NTX_GPUWORKER_SERVE_PACE_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/ipc/work_proto.h"

struct step_count {
    uint32_t n_foreground, n_background;
};

struct pace { /* starts out zero */
    struct pace_lane {
        /* The next pass waits for the steps that are `expected`. Each sign of life gives them
         * another `window_ns`, but none after `patience_ns`. */
        struct step_count expected;
        uint64_t ended_ns, pass_ns, window_ns, gather_until_ns, patience_ns;
        uint64_t foreground_until_ns; /* before which the background stays out of the way */
    } lanes[WORK_N_ROLES];
};

/* A request has come for that model. */
void pace_note_life(struct pace *pace, enum work_role role, uint64_t time_ns);

/* A step with nodes is about to wait, having reached the worker at `arrived_ns`. */
void pace_note_step(struct pace *pace, enum work_role role, bool is_background,
                    uint64_t arrived_ns);

struct pace_pass {
    struct step_count steps;
    uint64_t start_ns, end_ns;
    double saving; /* by a step that joins such a pass, as a share of its time; 1 if dense */
};

/* A pass has ended, and the steps in `for_target` still wait for the target. */
void pace_note_pass(struct pace *pace, enum work_role role, struct pace_pass pass,
                    struct step_count for_target);

/* If no more steps come than those `waiting`; UINT64_MAX if the model has none. When both are due,
 * the target goes first. */
uint64_t pace_due_ns(const struct pace *pace, enum work_role role,
                     const struct step_count waiting[WORK_N_ROLES]);

#endif
