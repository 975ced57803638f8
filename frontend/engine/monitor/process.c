#include "frontend/engine/monitor/process.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shared/sysfs.h"
#include "shared/util.h"

/* Fields 14 and 15 in proc_pid_stat(5). Field 2 is the name, which may hold any character. */
static double read_cpu_s(const char *folder, const char *name) {
    char *text = sysfs_read(folder, name), *at = strrchr(text, ')');
    for (int field = 2; at && field < 14; field++) at = strchr(at + 1, ' ');
    double user_ticks = at ? strtod(at, &at) : NAN, system_ticks = at ? strtod(at, NULL) : NAN;
    free(text);
    return (user_ticks + system_ticks) / (double)sysconf(_SC_CLK_TCK);
}

static double number_after(const char *text, const char *key) {
    const char *value = sysfs_after(text, key);
    return *value ? strtod(value, NULL) : NAN;
}

struct process process_unknown(int32_t pid) {
    return (struct process){pid, NAN, NAN, NAN, NAN, NAN};
}

struct process process_look(int32_t pid) {
    char *folder = xasprintf("/proc/%d", pid), *main_thread = xasprintf("task/%d/stat", pid);
    char *status = sysfs_read(folder, "status");
    struct process process = {
        .pid = pid,
        .uid = number_after(status, "Uid:"),
        .cpu_s = read_cpu_s(folder, "stat"),
        .main_thread_cpu_s = read_cpu_s(folder, main_thread),
        .resident_bytes = number_after(status, "VmRSS:") * KIB,
        .shared_bytes = number_after(status, "RssShmem:") * KIB,
    };
    free(status);
    free(main_thread);
    free(folder);
    return process;
}
