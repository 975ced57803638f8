/* A delta net's plain recurrence in float64. */
#ifndef NTX_TESTS_KERNELS_DELTA_REFERENCE_H
#define NTX_TESTS_KERNELS_DELTA_REFERENCE_H

#include "tests/kernels/delta_case.h"

/* Plausible mistakes, which the reference can make to show that the tolerance would notice them. */
enum delta_fault {
    FAULT_NONE,
    FAULT_TAPS_REVERSED,
    FAULT_DECAY_TOO_LATE,   /* S^T k is read before S decays */
    FAULT_OWN_TERM_MISSING, /* S^T q is read before the token writes */
    FAULT_NO_ALPHA_BIAS,
    FAULT_Q_UNSCALED,
    FAULT_EPSILON_AS_FLOOR,
    FAULT_SIGMOID_GATE,
    FAULT_HISTORY_OF_NEIGHBOUR, /* a guess convolves the one before it, and not its parent */
    FAULT_EARLY_CHECKPOINT,
    FAULT_COMMIT_IN_HALVES,
    FAULT_END,
};

/* Compares outputs, states, checkpoints and commits with the reference, and sees that nothing else
 * in the store changed. `rounding` is the rig's; a commit must keep floats on any back end. */
bool delta_results_pass(const struct delta_case *c, const struct delta_results *results,
                        double rounding, enum delta_fault fault);

#endif
