/* The CPU back end's second door, for tests and benches. */
#ifndef NTX_GPUWORKER_BACKEND_CPU_H
#define NTX_GPUWORKER_BACKEND_CPU_H

#include "gpuworker/backend/backend.h"

/* As backend_cpu_open, with the kernels that a processor without AVX2 would get. */
struct backend *backend_cpu_open_portable(unsigned n_threads, struct err *err);

#endif
