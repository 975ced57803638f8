/* A GPU, a link, a CPU and a drive that take time on a clock of their own, and move no data. On
 * them the worker's dispatch, caches and transfers run unchanged, for a model of any size.
 *
 * It fails the test if an expert is used before all of it has arrived, if its slot is written while
 * it is in use, if a guess goes to the drive while a needed expert is being read, or if a chosen
 * expert is not computed exactly once. */
#ifndef NTX_TESTS_WORKER_SIMULATOR_H
#define NTX_TESTS_WORKER_SIMULATOR_H

#include "gpuworker/pass/dispatch.h"

#define SIMULATED_DRIVE_GB_S 2.7

struct simulated_model {
    uint32_t n_layers, n_experts, n_choices;
    uint64_t matrix_bytes;
    uint64_t wide_bytes; /* of the last matrix in odd layers */
};

struct simulator {
    struct model model;
    struct expert_cache *x;
    struct work_expert_stats stats;

    uint64_t now_ns;

    /* The caller's to set. A wrong guess is of any expert, and more often one of the last. */
    uint32_t wrong_guess_percent;
    uint64_t drive_latency_ns;

    /* Since loading. */
    uint64_t read_bytes, copied_bytes;
    uint64_t n_backward_reads, n_repeated_reads; /* of experts, within a pass */
};

/* There is one at a time. `cpu_share` is as --cpu-share, and negative to follow the rates. With
 * DISPATCH_READS_HOST, the host sees to all misses. */
struct simulator *simulator_new(struct simulated_model model, double cpu_share,
                                enum dispatch_reads reads);
void simulator_load(uint64_t vram_bytes, uint64_t ram_bytes);
void simulator_free(void);

/* What a worker would measure of this machine. */
struct rates simulator_rates(void);

/* `choices` is [n_layers][n_tokens][n_choices]. */
void simulator_run_pass(uint32_t n_tokens, const struct kern_choice *choices);

#endif
