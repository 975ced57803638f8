/* How long a pass takes: a pure function of what the plan makes it read, of the machine's rates,
 * and of its number of tokens. The worker measures the rates and tells its frontends, so all that
 * weighs one pass against another asks the same function.
 *
 * It counts moving weights and waiting, and takes tokens to choose experts independently. It leaves
 * out attention and the device's arithmetic, which doubles the time of 512 tokens on resident
 * weights. */
#ifndef NTX_SHARED_IPC_COST_H
#define NTX_SHARED_IPC_COST_H

#include <stdbool.h>
#include <stdint.h>

enum {
    RATES_N_SIZES = 3,
    RATES_MAX_CPU_TOKENS = 32,   /* the CPU has no part in a larger pass on a GPU */
    RATES_MAX_FETCH_TOKENS = 16, /* as KERN_FETCH_MAX_TOKENS */
};

/* Memory limits the CPU for a few tokens and arithmetic for more, so one line would not fit. */
static const uint32_t rates_cpu_tokens[RATES_N_SIZES] = {1, 8, RATES_MAX_CPU_TOKENS};

struct rates {
    double device_gb_s, experts_gb_s; /* at which the device reads dense weights, and experts */
    double launch_s;                  /* a kernel with nothing to do, queued behind others */
    double round_trip_s;              /* the same alone, until the host knows that it has run */
    double link_gb_s, storage_gb_s;

    /* The CPU on weights in RAM, and the link meanwhile: they compete for that RAM. */
    struct cpu_rates {
        double gb_s, link_gb_s;
    } cpu[RATES_N_SIZES]; /* for each of rates_cpu_tokens */

    /* The same two on a layer's missing experts, which come in bursts. These are running means. */
    struct miss_rates {
        double cpu_gb_s, link_gb_s; /* the first is of cost_cpu_work */
        double cpu_lead_s;          /* from the decision until the CPU begins */
    } misses;
};

struct pass_load {
    double dense_gb, streamed_gb;   /* what every pass reads, and of that, from outside VRAM */
    double shareable_gb, stored_gb; /* both parts of streamed_gb */
    double job_gb, staging_gb;      /* the largest shareable unit, and the link's ring */
    double cpu_share; /* the CPU's fraction of the RAM tier, or negative to follow the rates */

    /* A mixture's; else all 0. */
    double chosen;                                 /* the part of the experts that a token takes */
    double experts_gb;                             /* all of them */
    double experts_streamed_gb, experts_stored_gb; /* those that need the link, and the storage */
    /* How much less often than the mean those are chosen: from 0 to 1. */
    float streamed_rarity, stored_rarity;

    uint32_t n_layers;
    uint32_t n_experts; /* of a layer */
};

/* A draft's: dense, and all in the device's memory. */
static inline struct pass_load cost_resident_load(uint64_t size_bytes, uint32_t n_layers) {
    return (struct pass_load){.dense_gb = 1e-9 * (double)size_bytes, .n_layers = n_layers};
}

double cost_pass_s(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens);

/* The dense weights that the CPU computes in that pass, so that the link has less to carry. Under a
 * negative cpu_share it is what makes the pass shortest, or 0 if that would gain little. */
double cost_cpu_gb(const struct pass_load *load, const struct rates *rates, uint32_t n_tokens);

/* What the CPU has done of one pass. */
struct cpu_work {
    double gb, seconds;
};

/* Makes the CPU's rates follow what the machine gives it, after a pass of at most
 * RATES_MAX_CPU_TOKENS. `lateness` starts as 0, and is the caller's to keep between passes. */
void cost_follow_cpu(struct rates *rates, const struct pass_load *load, uint32_t n_tokens,
                     struct cpu_work work, double *lateness);

/* The drive's time for so much, or 0 if it has not been timed. */
static inline double cost_read_s(const struct rates *rates, double gb) {
    return rates->storage_gb_s > 0 ? gb / rates->storage_gb_s : 0;
}

/* What an expert of 1 GB costs the CPU for so many tokens, in GB for one. Reading the weights hides
 * the arithmetic of the first token, and little of the others'. */
static inline double cost_cpu_work(double n_tokens) {
    return 0.75 + 0.25 * n_tokens;
}

/* The same for any weights on the device. A GPU multiplies a 4-bit matrix with about 32 tokens in
 * the time that reading it takes: 26 on an H100, and by their data sheets 25 to 55 on GeForces. */
static inline double cost_device_work(bool is_gpu, double n_tokens) {
    return is_gpu ? 1 + (n_tokens - 1) / 32 : cost_cpu_work(n_tokens);
}

#endif
