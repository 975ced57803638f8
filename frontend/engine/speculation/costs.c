#include "frontend/engine/speculation/costs.h"

#include <math.h>

#define UNTRIED_SURCHARGE 1.1 /* so that no size is tried for next to nothing */

/* Of the growth that is expected, since neighbouring tokens choose like experts. */
#define HOPED_GROWTH 0.75

static uint32_t size_at(int index) {
    return index < 8 ? (uint32_t)index + 1 : (uint32_t)(5 + index % 4) << (index / 4 - 1);
}

static int index_of(uint32_t n_nodes) {
    int index = 0;
    while (index < COSTS_N_SIZES - 1 && size_at(index) < n_nodes) index++;
    return index;
}

void costs_init(struct costs *costs, const struct pass_load *load, const struct rates *rates) {
    *costs = (struct costs){.is_mixture = load->chosen > 0};
    for (int index = 0; index < COSTS_N_SIZES; index++)
        costs->sizes[index].expected_s = cost_pass_s(load, rates, size_at(index));
}

uint32_t costs_next_size(uint32_t n_nodes) {
    return size_at(index_of(n_nodes + 1));
}

static bool is_known(const struct costs *costs, int index) {
    return costs->clock_s < costs->sizes[index].stale_at_s;
}

/* Noise only ever adds time, so a fast pass says more than a slow one. But a mixture's pass is also
 * fast by luck, when it misses few experts. */
static double weight_of(const struct costs *costs, int index, double pass_s) {
    if (!is_known(costs, index)) return 1;
    if (costs->is_mixture) return 0.25;
    return pass_s < costs->sizes[index].pass_s ? 0.5 : 0.125;
}

void costs_record(struct costs *costs, uint32_t n_nodes, uint32_t n_steps, double pass_s) {
    int index = index_of(n_nodes);
    struct cost *cost = &costs->sizes[index];
    cost->pass_s += weight_of(costs, index, pass_s) * (pass_s - cost->pass_s);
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

/* From the nearest smaller size that is known; 0 if there is none. */
static double grown_s(const struct costs *costs, int wanted) {
    for (int index = wanted; index-- > 0;) {
        if (!is_known(costs, index)) continue;
        double growth = costs->sizes[wanted].expected_s / costs->sizes[index].expected_s;
        return costs->sizes[index].pass_s * (1 + HOPED_GROWTH * (growth - 1));
    }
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
    if (is_known(costs, wanted)) return most_s;
    return fmin(fmax(least_s, grown_s(costs, wanted)) * UNTRIED_SURCHARGE, most_s);
}
