/* A machine and a mixture for tests of what asks the cost function. */
#ifndef NTX_TESTS_WORKER_RATES_H
#define NTX_TESTS_WORKER_RATES_H

#include "shared/ipc/cost.h"

/* About those of an H100 on PCIe 5 x16, beside 16 cores. */
static const struct rates h100 = {.device_gb_s = 2680,
                                  .experts_gb_s = 1340,
                                  .launch_s = 2.5e-6,
                                  .round_trip_s = 10e-6,
                                  .link_gb_s = 55,
                                  .storage_gb_s = 3,
                                  .cpu = {{69, 45}, {40, 48}, {12, 52}},
                                  .misses = {45, 55, 0}};

/* Qwen3-30B-A3B in Q4_K_M, with these shares of its experts in RAM and on storage. */
static inline struct pass_load thirty_b_load(double in_ram, double stored) {
    const double experts_gb = 17.55;
    return (struct pass_load){.dense_gb = 0.828,
                              .chosen = 8.0 / 128,
                              .experts_gb = experts_gb,
                              .experts_streamed_gb = (in_ram + stored) * experts_gb,
                              .experts_stored_gb = stored * experts_gb,
                              .n_layers = 48,
                              .n_experts = 128};
}

#endif
