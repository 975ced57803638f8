/* What a pass of one model takes, by its number of nodes: the times that the worker reports, as a
 * correction to cost_pass_s.
 *
 * That function knows neither the arithmetic nor the context, and on a CPU the time grows with each
 * node. So each size is measured as it is used, and guesses at the others lean to the cheap side,
 * so that they get tried. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_COSTS_H
#define NTX_FRONTEND_ENGINE_SPECULATION_COSTS_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/ipc/cost.h"

/* The sizes that are told apart: 1 to 8, and then four to each doubling, up to 2,048. */
enum { COSTS_N_SIZES = 40 };

struct costs {
    bool is_mixture;
    double clock_s; /* it runs only during our share of the passes */
    struct cost {
        double expected_s; /* by cost_pass_s */
        double pass_s, stale_at_s, n_passes;
    } sizes[COSTS_N_SIZES];
};

void costs_init(struct costs *costs, const struct pass_load *load, const struct rates *rates);

/* The first of those sizes above `n_nodes`. */
uint32_t costs_next_size(uint32_t n_nodes);

/* For each step that comes back, with the totals of its pass. */
void costs_record(struct costs *costs, uint32_t n_nodes, uint32_t n_steps, double pass_s);

/* A measurement goes stale in time, since the context grows and weights move. */
bool costs_knows(const struct costs *costs, uint32_t n_nodes);

/* The largest size that it knows, or 0. */
uint32_t costs_largest(const struct costs *costs);

/* A size that is not known gets little more than the least it could take, given that a larger pass
 * takes no less time, and no more for each node. It also grows as cost_pass_s does. */
double costs_pass_s(const struct costs *costs, uint32_t n_nodes);

#endif
