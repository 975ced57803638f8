/* How many bytes of the RAM tier the CPU should compute where they lie, so that the link has less
 * to carry. A pure function of loads and rates. */
#ifndef NTX_GPUWORKER_PLAN_BALANCE_H
#define NTX_GPUWORKER_PLAN_BALANCE_H

struct balance_load { /* GB in a pass */
    double total, streamed;
    double shareable, stored; /* both parts of `streamed` */
    double job, staging;      /* the CPU's largest unit and the link's ring; 0 if not known */
};

struct balance_rates { /* GB/s */
    double device, storage;
    double link;
    double cpu, link_beside_cpu; /* both at once, since they compete for the same RAM */
};

/* The time of a pass in which the CPU takes `cpu_gb`. */
double balance_pass_s(const struct balance_load *load, const struct balance_rates *rates,
                      double cpu_gb);

/* The CPU's share in GB: `fraction` of the RAM tier, as far as that is shareable. If `fraction` is
 * negative, what makes a pass shortest, or 0 if that would gain little. */
double balance_cpu_gb(const struct balance_load *load, const struct balance_rates *rates,
                      double fraction);

#endif
