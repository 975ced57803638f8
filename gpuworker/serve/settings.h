/* The worker's command line. */
#ifndef NTX_GPUWORKER_SERVE_SETTINGS_H
#define NTX_GPUWORKER_SERVE_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/arch/models.h"
#include "gpuworker/pass/mixture_step.h"
#include "gpuworker/plan/machine.h"
#include "kernels/kernels.h"
#include "shared/err.h"
#include "shared/ipc/work_proto.h"
#include "shared/log.h"

struct settings {
    char *address, *ioserver_address;
    const char *group; /* whose members may attach too, or NULL */
    int launcher_fd;
    enum log_level log_level;

    enum { SETTINGS_AUTO, SETTINGS_CUDA, SETTINGS_CPU } backend;
    unsigned device, n_threads;
    enum kern_matmul_mode matmul;
    struct budgets budgets;
    uint64_t vram_reserve_bytes, pin_limit_bytes;
    double cpu_share;     /* of the RAM tier; negative: automatic */
    uint32_t ctx_size;    /* 0: automatic */
    uint32_t pass_tokens; /* the most in a pass; 0: as many as pay */
    bool plan_only;

    enum work_kv_type kv_type;
    uint32_t kv_size;         /* the most in a KV cache, over all sequences; 0: what memory holds */
    uint64_t cache_ram_bytes; /* for idle prefixes; may be WORK_SIZE_AUTO */
    enum work_draft draft;    /* that was asked for; never the MTP layer */
    enum { SETTINGS_MTP_AUTO, SETTINGS_MTP_ON, SETTINGS_MTP_OFF } mtp;
    struct model_sources sources;
    bool suggests_draft;
    double skip_threshold; /* 0: no layer is skipped */

    /* Where prefixes outlast the worker: in a folder, or else in a memfd. */
    uint64_t cache_disk_bytes; /* 0: not in a folder */
    const char *cache_dir;     /* NULL: the usual one */
    int keep_fd;               /* or -1 */
    uint64_t keep_bytes;

    /* For benchmarks of a mixture. */
    enum work_routing routing;
    enum dispatch_reads reads;
    uint32_t shift_position; /* from which on skewed routing has another hot set */
    bool are_experts_fixed;  /* they stay where loading put them */
};

/* Returns 0, or 1 if it has printed the help or the version, or -1. Call settings_fini in any case.
 */
int settings_parse(struct settings *settings, int argc, char **argv, struct err *err);
void settings_fini(struct settings *settings);

#endif
