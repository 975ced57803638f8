/* How many threads are worth starting. */
#ifndef NTX_GPUWORKER_BACKEND_CPU_CORES_H
#define NTX_GPUWORKER_BACKEND_CPU_CORES_H

#include <sched.h>

/* The physical cores behind the `allowed` CPUs, or this process's cgroup quota in whole CPUs if
 * that is less; at least 1. /proc and /sys are looked for under `root`, which is "" outside tests.
 */
unsigned cores_count(const char *root, const cpu_set_t *allowed);

#endif
