/* What only the CPU back end has. */
#ifndef NTX_GPUWORKER_BACKEND_CPU_H
#define NTX_GPUWORKER_BACKEND_CPU_H

#include "gpuworker/backend/backend.h"
#include "kernels/cpu/pool.h"

struct pool *backend_cpu_pool(struct backend *cpu);

/* For tests and benches. As backend_cpu_open, with the kernels that a processor without AVX2 would
 * get. */
struct backend *backend_cpu_open_portable(unsigned n_threads, struct err *err);

#endif
