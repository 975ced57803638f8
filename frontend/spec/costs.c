#include "frontend/spec/costs.h"

#include <math.h>

#define UNTRIED_SURCHARGE 1.1 /* so that no size is tried for next to nothing */

static uint32_t size_at(int index) {
    return index < 8 ? (uint32_t)index + 1 : (uint32_t)(5 + index % 4) << (index / 4 - 1);
}

static int index_of(uint32_t n_nodes) {
    int index = 0;
    while (index < COSTS_N_SIZES - 1 && size_at(index) < n_nodes) index++;
    return index;
}

uint32_t costs_next_size(uint32_t n_nodes) {
    return size_at(index_of(n_nodes + 1));
}

static bool is_known(const struct costs *costs, int index) {
    return costs->clock_s < costs->sizes[index].stale_at_s;
}

void costs_record(struct costs *costs, uint32_t n_nodes, uint32_t n_steps, double pass_s) {
    int index = index_of(n_nodes);
    struct cost *cost = &costs->sizes[index];
    /* Noise only ever adds time, so a fast pass says more than a slow one. */
    double weight = !is_known(costs, index) ? 1 : pass_s < cost->pass_s ? 0.5 : 0.125;
    cost->pass_s += weight * (pass_s - cost->pass_s);
    costs->clock_s += pass_s / n_steps;

    /* It lasts for 16, 64 and then 256 times what it would take to measure it again. */
    cost->n_passes = fmin(cost->n_passes + 1.0 / n_steps, 3);
    cost->stale_at_s = costs->clock_s + cost->pass_s * 4 * pow(4, cost->n_passes);
}

bool costs_knows(const struct costs *costs, uint32_t n_nodes) {
    return is_known(costs, index_of(n_nodes));
}

uint32_t costs_largest(const struct costs *costs) {
    for (int index = COSTS_N_SIZES; index-- > 0;)
        if (is_known(costs, index)) return size_at(index);
    return 0;
}

double costs_pass_s(const struct costs *costs, uint32_t n_nodes) {
    int wanted = index_of(n_nodes);
    double least_s = 0, most_s = INFINITY;
    for (int index = 0; index < COSTS_N_SIZES; index++) {
        if (!is_known(costs, index)) continue;
        double pass_s = costs->sizes[index].pass_s;
        if (index >= wanted) most_s = fmin(most_s, pass_s);
        least_s = fmax(least_s, pass_s * fmin((double)size_at(wanted) / size_at(index), 1));
    }
    return is_known(costs, wanted) ? most_s : fmin(least_s * UNTRIED_SURCHARGE, most_s);
}
