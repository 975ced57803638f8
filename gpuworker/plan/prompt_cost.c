#include "gpuworker/plan/prompt_cost.h"

#include <math.h>

#include "shared/util.h"

#define FLOP_A_GB 3.5e9 /* two for each weight of 4.5 bits */

/* Rare experts are not fetched ahead, so transfers and arithmetic never overlap entirely. */
#define MOST_OVERLAP 0.9

/* Planning, mapping and pinning a larger workspace, and undoing that. */
#define RESIZE_S 0.03

/* The estimates are rough, so a smaller pass is taken unless a larger one wins by this much. */
#define LEAST_GAIN 1.1
#define MOST_DELAY 1.25 /* of those who wait, as a factor of a usual pass */

static double arithmetic_s(const struct prompt_machine *m, const struct pass_load *load,
                           uint32_t n_tokens, uint32_t position) {
    double token_gb = load->dense_gb + load->chosen * load->experts_gb +
                      (position + n_tokens / 2.0) * m->slot_flop / FLOP_A_GB;
    return cost_device_work(m->has_gpu, n_tokens) * token_gb / m->rates->device_gb_s;
}

/* One layer's experts arrive while the last one's are computed only if VRAM has room for both. */
static double overlap(const struct pass_load *load) {
    if (load->chosen == 0) return MOST_OVERLAP;
    double n_cached_layers = load->n_layers * (1 - load->experts_streamed_gb / load->experts_gb);
    return MOST_OVERLAP * fmin(n_cached_layers / 2, 1);
}

static double pass_s(const struct prompt_machine *m, const struct pass_load *load,
                     uint32_t n_tokens, uint32_t position) {
    double moving_s = cost_pass_s(load, m->rates, n_tokens);
    double computing_s = arithmetic_s(m, load, n_tokens, position);
    return moving_s + computing_s - overlap(load) * fmin(moving_s, computing_s);
}

/* Bringing back the weights that the larger workspace has pushed out. */
static double refill_s(const struct prompt_machine *m, const struct pass_load *load) {
    const struct pass_load *usual = m->loads;
    double link_gb = load->streamed_gb + load->experts_streamed_gb - usual->streamed_gb -
                     usual->experts_streamed_gb;
    double stored_gb =
        load->stored_gb + load->experts_stored_gb - usual->stored_gb - usual->experts_stored_gb;
    return fmax(link_gb / m->rates->link_gb_s,
                stored_gb > 0 ? stored_gb / m->rates->storage_gb_s : 0);
}

static double prompt_s(const struct prompt_machine *m, uint32_t index, struct prompt_left prompt) {
    const struct pass_load *load = &m->loads[index];
    uint32_t n_most = (index + 1) * m->n_usual_tokens;
    if (prompt.must_yield &&
        pass_s(m, load, (uint32_t)min_u64(n_most, prompt.n_tokens), prompt.position) >
            MOST_DELAY * pass_s(m, m->loads, m->n_usual_tokens, prompt.position))
        return INFINITY;
    double total_s = index ? RESIZE_S + refill_s(m, load) : 0;
    for (uint32_t done = 0; done < prompt.n_tokens; done += n_most)
        total_s += pass_s(m, load, (uint32_t)min_u64(n_most, prompt.n_tokens - done),
                          prompt.position + done);
    return total_s;
}

uint32_t prompt_cost_pass_tokens(const struct prompt_machine *m, struct prompt_left prompt) {
    double least_s = INFINITY;
    for (uint32_t i = 0; i < m->n_loads; i++) least_s = fmin(least_s, prompt_s(m, i, prompt));
    uint32_t index = 0;
    while (index + 1 < m->n_loads && prompt_s(m, index, prompt) > LEAST_GAIN * least_s) index++;
    return (index + 1) * m->n_usual_tokens;
}
