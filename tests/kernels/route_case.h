/* A mixture's two ends, route and mix, on random input and against float64. */
#ifndef NTX_TESTS_KERNELS_ROUTE_CASE_H
#define NTX_TESTS_KERNELS_ROUTE_CASE_H

#include "tests/kernels/mixture_case.h"

enum scores {
    SCORES_PLAIN,
    SCORES_HUGE,        /* too large for exp; x is far above a half's range, within it, far below */
    SCORES_NEGATIVE,    /* all of them, if there is a bias */
    SCORES_TIED,        /* there are only three distinct experts, and some tokens are zeros */
    SCORES_BAD_TOKENS,  /* some have a NaN or an infinity */
    SCORES_BAD_EXPERTS, /* most have */
    SCORES_END,
};

/* Puts a new operation on the device. It has no host copies. */
struct kern_route route_case_place(struct rig *rig, const struct mixture_shape *shape,
                                   enum scores scores, bool has_bias);

/* Gives it a shared expert to weigh. */
void route_case_share(struct rig *rig, struct kern_route *op);

/* Gives each expert a scale of its own. */
void route_case_scale(struct rig *rig, struct kern_route *op);

/* Makes it weigh by sigmoids. */
void route_case_use_sigmoid(struct rig *rig, struct kern_route *op,
                            struct kern_sigmoid_routing routing, enum scores scores);

/* After that, by roots of softplus. If `is_listed`, a table with some repeats names the experts. */
void route_case_use_roots(struct rig *rig, struct kern_route *op, bool is_listed);

/* These run any operation once, and compare with a reference made from its arrays. */
bool route_passes(struct rig *rig, const struct kern_route *op);
bool mix_passes(struct rig *rig, const struct kern_mix *op);

#endif
