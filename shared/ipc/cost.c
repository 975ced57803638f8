#include "shared/ipc/cost.h"

#include <math.h>

/* A share keeps every core busy and moves the logits by rounding, so it must be worth that. */
#define LEAST_GAIN 1.05

/* Units of unlike sizes leave gaps in the staging ring. */
#define USABLE_STAGING 0.75

/* Attention takes three kernels, a feed-forward block two, and a mixture four. */
enum { DENSE_LAYER_LAUNCHES = 5, MIXTURE_LAYER_LAUNCHES = 7 };
enum { FETCH_LAUNCHES = 4 }; /* that its one kernel takes as long as, on an H100 */

/* A path that carries nothing need not have been measured. */
static double time_s(double gb, double gb_s) {
    return gb > 0 ? gb / gb_s : 0;
}

static struct cpu_rates cpu_rates_for(const struct pass_load *load, const struct rates *rates,
                                      uint32_t n_tokens) {
    /* Between two measured sizes, the time that a byte takes grows evenly with the tokens. */
    int i = 0;
    while (i < RATES_N_SIZES - 2 && n_tokens > rates_cpu_tokens[i + 1]) i++;
    double along =
        ((double)n_tokens - rates_cpu_tokens[i]) / (rates_cpu_tokens[i + 1] - rates_cpu_tokens[i]);
    struct cpu_rates cpu = rates->cpu[i];
    cpu.gb_s = 1 / ((1 - along) / cpu.gb_s + along / rates->cpu[i + 1].gb_s);

    /* During a job of the CPU's, nothing leaves the ring, and the link stops when that is full. */
    if (load->job_gb > 0)
        cpu.link_gb_s =
            fmin(cpu.link_gb_s, cpu.gb_s * USABLE_STAGING * load->staging_gb / load->job_gb);
    return cpu;
}

/* The CPU and the device take turns, since each layer needs the one before. The link and the
 * storage run beside both. */
static double dense_s(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens,
                      double cpu_gb) {
    struct cpu_rates cpu = cpu_gb > 0 ? cpu_rates_for(load, rates, n_tokens) : rates->cpu[0];
    double cpu_s = time_s(cpu_gb, cpu.gb_s);
    double device_s = time_s(load->dense_gb - cpu_gb, rates->device_gb_s);
    double link_s = time_s(load->streamed_gb - cpu_gb - cpu_s * cpu.link_gb_s, rates->link_gb_s);
    return fmax(cpu_s + fmax(device_s, link_s), time_s(load->stored_gb, rates->storage_gb_s));
}

double cost_cpu_gb(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens) {
    if (n_tokens > RATES_MAX_CPU_TOKENS || load->shareable_gb == 0) return 0;
    if (load->cpu_share >= 0)
        return fmin(load->cpu_share * (load->streamed_gb - load->stored_gb), load->shareable_gb);

    /* Where link_s, which falls faster, comes down to device_s. */
    struct cpu_rates cpu = cpu_rates_for(load, rates, n_tokens);
    double excess_s = load->streamed_gb / rates->link_gb_s - load->dense_gb / rates->device_gb_s;
    double relief_s_gb = (1 + cpu.link_gb_s / cpu.gb_s) / rates->link_gb_s - 1 / rates->device_gb_s;
    if (excess_s <= 0 || relief_s_gb <= 0) return 0;
    double cpu_gb = fmin(excess_s / relief_s_gb, load->shareable_gb);
    double alone_s = dense_s(load, rates, n_tokens, 0);
    return alone_s >= LEAST_GAIN * dense_s(load, rates, n_tokens, cpu_gb) ? cpu_gb : 0;
}

/* A new share drops what the link has fetched ahead, so small and brief changes are ignored. A CPU
 * that is too slow to get any work is not timed, so its rates creep back up until it gets some. */
void cost_follow_cpu(struct rates *rates, const struct pass_load *load, uint32_t n_tokens,
                     struct cpu_work work, double *lateness) {
    const double weight = 0.25, least_change = 1.2, most_surprise = 8, hope = 1.02;
    double factor = 1;
    if (work.gb > 0) {
        double ratio = work.seconds * cpu_rates_for(load, rates, n_tokens).gb_s / work.gb;
        *lateness += weight * (fmin(ratio, most_surprise) - 1 - *lateness);
        if (fabs(log1p(*lateness)) < log(least_change)) return;
        factor = 1 / (1 + *lateness);
        *lateness = 0;
    } else if (load->shareable_gb > 0 && rates->cpu[0].gb_s < rates->link_gb_s / 2) {
        factor = hope;
    }
    for (int i = 0; i < RATES_N_SIZES; i++) rates->cpu[i].gb_s *= factor;
}

/* n tokens that each choose the part p of some experts touch 1 - (1 - p)^n of them. */
static double touched_part(const struct pass_load *load, double rarity, uint32_t n_tokens) {
    return 1 - pow(1 - load->chosen * (1 - rarity), n_tokens);
}

/* An expert is not split, so in each layer one of the two ends about half an expert late. */
static double misses_s(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens) {
    double gb = touched_part(load, load->streamed_rarity, n_tokens) * load->experts_streamed_gb;
    double link_s = time_s(gb, rates->misses.link_gb_s);
    if (load->cpu_share == 0 || n_tokens > RATES_MAX_CPU_TOKENS) return link_s;
    double n_uses = n_tokens * load->chosen / touched_part(load, 0, n_tokens);
    double both_gb_s = rates->misses.link_gb_s + rates->misses.cpu_gb_s / cost_cpu_work(n_uses);
    return fmin(link_s, time_s(gb + load->experts_gb / load->n_experts / 2, both_gb_s));
}

/* The device computes those that it has while the link and the CPU share the others. A read hides
 * none of that, since a layer's reads end at about the same time and their experts are computed
 * after. */
static double experts_s(const struct pass_load *load, const struct rates *rates,
                        uint32_t n_tokens) {
    double stored_gb = touched_part(load, load->stored_rarity, n_tokens) * load->experts_stored_gb;
    return fmax(time_s(touched_part(load, 0, n_tokens) * load->experts_gb, rates->experts_gb_s),
                misses_s(load, rates, n_tokens)) +
           time_s(stored_gb, rates->storage_gb_s);
}

double cost_pass_s(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens) {
    double launches_s = load->n_layers * rates->launch_s *
                        (load->chosen > 0 ? MIXTURE_LAYER_LAUNCHES : DENSE_LAYER_LAUNCHES);
    double pass_s = fmax(dense_s(load, rates, n_tokens, cost_cpu_gb(load, rates, n_tokens)),
                         time_s(load->dense_gb, rates->device_gb_s) + launches_s);
    if (load->chosen == 0) return pass_s;

    /* If experts can miss, the device takes one more kernel to see to them. For more tokens the
     * host waits for each router, and so cannot launch ahead. */
    if (load->experts_streamed_gb > 0 && n_tokens <= RATES_MAX_FETCH_TOKENS)
        pass_s += load->n_layers * FETCH_LAUNCHES * rates->launch_s;
    else if (load->experts_streamed_gb > 0 || load->experts_stored_gb > 0)
        pass_s += load->n_layers * rates->round_trip_s + launches_s;
    return pass_s + experts_s(load, rates, n_tokens);
}
