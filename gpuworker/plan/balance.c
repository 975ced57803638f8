#include "gpuworker/plan/balance.h"

#include <math.h>
#include <stdbool.h>

/* A share keeps every core busy and moves the logits by rounding, so it must be worth that. */
#define LEAST_GAIN 1.05

/* Units of unlike sizes leave gaps in the staging ring. */
#define USABLE_STAGING 0.75

/* During a job of the CPU's, nothing leaves the ring, and the link stops when that is full. */
static double link_beside_cpu(const struct balance_load *load, const struct balance_rates *rates) {
    if (load->job == 0) return rates->link_beside_cpu;
    return fmin(rates->link_beside_cpu, rates->cpu * USABLE_STAGING * load->staging / load->job);
}

/* The CPU and the device take turns, since each layer needs the one before. The link and the
 * storage run beside both. */
double balance_pass_s(const struct balance_load *load, const struct balance_rates *rates,
                      double cpu_gb) {
    double cpu_s = cpu_gb > 0 ? cpu_gb / rates->cpu : 0;
    double device_s = (load->total - cpu_gb) / rates->device;
    double link_s = (load->streamed - cpu_gb - cpu_s * link_beside_cpu(load, rates)) / rates->link;
    return fmax(cpu_s + fmax(device_s, link_s), load->stored / rates->storage);
}

double balance_cpu_gb(const struct balance_load *load, const struct balance_rates *rates,
                      double fraction) {
    if (fraction >= 0) return fmin(fraction * (load->streamed - load->stored), load->shareable);
    if (rates->cpu <= 0) return 0;
    /* Where link_s, which falls faster, comes down to device_s. */
    double excess_s = load->streamed / rates->link - load->total / rates->device;
    double relief_s_gb =
        (1 + link_beside_cpu(load, rates) / rates->cpu) / rates->link - 1 / rates->device;
    if (excess_s <= 0 || relief_s_gb <= 0) return 0;
    double cpu_gb = fmin(excess_s / relief_s_gb, load->shareable);
    bool pays = balance_pass_s(load, rates, 0) >= LEAST_GAIN * balance_pass_s(load, rates, cpu_gb);
    return pays ? cpu_gb : 0;
}
