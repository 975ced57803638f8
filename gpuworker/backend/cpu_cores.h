/* How many threads are worth starting. */
#ifndef NTX_GPUWORKER_BACKEND_CPU_CORES_H
#define NTX_GPUWORKER_BACKEND_CPU_CORES_H

#include <sched.h>

/* One for each fast physical core behind the `allowed` CPUs, as far as those CPUs and the cgroup's
 * quota can run them beside `n_other_threads` busy ones; at least 1. /proc and /sys are looked for
 * under `root`, which is "" outside tests. */
unsigned cores_count(const char *root, const cpu_set_t *allowed, unsigned n_other_threads);

#endif
