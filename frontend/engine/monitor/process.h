/* What /proc says of a process, which may be another user's. */
#ifndef NTX_FRONTEND_ENGINE_MONITOR_PROCESS_H
#define NTX_FRONTEND_ENGINE_MONITOR_PROCESS_H

#include <stdint.h>

/* A figure that cannot be had is NAN: the process may be gone, or hidden by the mount's options. */
struct process {
    int32_t pid;
    double uid;
    double cpu_s, main_thread_cpu_s; /* since its start */
    double resident_bytes, shared_bytes;
};

struct process process_unknown(int32_t pid);
struct process process_look(int32_t pid);

#endif
