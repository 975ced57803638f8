#include "gpuworker/backend/cpu_cores.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

/* The two numbers that a file starts with. If it cannot be read, the first is `otherwise`. */
struct numbers {
    long first, second;
};

static struct numbers read_numbers(const char *folder, const char *name, long otherwise) {
    char *path = xasprintf("%s/%s", folder, name), line[64], *rest;
    FILE *file = fopen(path, "re");
    struct numbers numbers = {otherwise, 0};
    if (file && fgets(line, sizeof line, file)) {
        numbers.first = strtol(line, &rest, 10);
        numbers.second = strtol(rest, NULL, 10);
    }
    if (file) fclose(file);
    free(path);
    return numbers;
}

/* A core goes by the first CPU in its list of siblings. A CPU that lists none is its own core. */
static unsigned count_physical(const char *root, const cpu_set_t *allowed) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (long cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, allowed)) continue;
        char *folder = xasprintf("%s/sys/devices/system/cpu/cpu%ld/topology", root, cpu);
        CPU_SET(read_numbers(folder, "thread_siblings_list", cpu).first, &cores);
        free(folder);
    }
    return (unsigned)CPU_COUNT(&cores);
}

/* Version 2 has one file that says "max" for no limit, and version 1 has two and says -1. */
static uint64_t own_quota(const char *folder) {
    struct numbers us = read_numbers(folder, "cpu.max", 0);
    if (us.first <= 0)
        us = (struct numbers){read_numbers(folder, "cpu.cfs_quota_us", 0).first,
                              read_numbers(folder, "cpu.cfs_period_us", 0).first};
    return us.first > 0 && us.second > 0 ? div_up((uint64_t)us.first, (uint64_t)us.second)
                                         : UINT_MAX;
}

/* Limits are inherited. A container may see its own group as the top, under the host's name for it.
 */
static uint64_t inherited_quota(const char *root, const char *controllers, const char *group) {
    char *folder = xasprintf("%s/sys/fs/cgroup/%s%s", root, controllers, group);
    char *below_top = folder + strlen(folder) - strlen(group);
    uint64_t quota = own_quota(folder);
    for (char *slash; (slash = strrchr(below_top, '/'));) {
        *slash = '\0';
        quota = min_u64(quota, own_quota(folder));
    }
    free(folder);
    return quota;
}

/* Each line is "number:controllers:group". Hierarchies without the CPU controller have no quota. */
static uint64_t cgroup_quota(const char *root) {
    char *path = xasprintf("%s/proc/self/cgroup", root), line[PATH_MAX];
    FILE *file = fopen(path, "re");
    uint64_t quota = UINT_MAX;
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group) quota = min_u64(quota, inherited_quota(root, controllers, group));
    }
    if (file) fclose(file);
    free(path);
    return quota;
}

unsigned cores_count(const char *root, const cpu_set_t *allowed) {
    return (unsigned)max_u64(1, min_u64(count_physical(root, allowed), cgroup_quota(root)));
}
