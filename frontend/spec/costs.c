#include "frontend/spec/costs.h"

#include <math.h>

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
    if (cost->n_samples < 3) cost->n_samples++;
    cost->stale_at_s = costs->clock_s + cost->pass_s * (4 << 2 * cost->n_samples);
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
    double above_s = INFINITY;
    uint32_t above = 0;
    for (int index = COSTS_N_SIZES; index-- > 0;) {
        if (!is_known(costs, index)) continue;
        uint32_t size = size_at(index);
        double pass_s = fmin(costs->sizes[index].pass_s, above_s);
        if (size <= n_nodes)
            return above ? pass_s + (above_s - pass_s) * (n_nodes - size) / (above - size) : pass_s;
        above = size;
        above_s = pass_s;
    }
    return above ? above_s : 0;
}
