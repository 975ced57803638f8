#include "gpuworker/backend/cpu_cores.h"

#include <ctype.h>
#include <stdlib.h>

#include "shared/sysfs.h"
#include "shared/util.h"

/* A pass ends with its slowest thread, so Intel's efficiency cores are used only if we have no
 * others. The kernel lists them as ranges, such as "16-23,28". */
static cpu_set_t fast_processors(const char *root, const cpu_set_t *allowed) {
    cpu_set_t fast = *allowed;
    char *list = sysfs_read(root, "sys/devices/cpu_atom/cpus");
    for (char *at = list; isdigit((unsigned char)*at); at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_CLR(cpu, &fast);
    }
    free(list);
    return CPU_COUNT(&fast) ? fast : *allowed;
}

/* A core goes by the first CPU in its list of siblings. A CPU that lists none is its own core. */
static uint64_t count_physical(const char *root, const cpu_set_t *allowed) {
    cpu_set_t fast = fast_processors(root, allowed), cores;
    CPU_ZERO(&cores);
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &fast)) continue;
        char *folder = xasprintf("%s/sys/devices/system/cpu/cpu%u/topology", root, cpu);
        CPU_SET(sysfs_number(folder, "thread_siblings_list", "", cpu), &cores);
        free(folder);
    }
    return (uint64_t)CPU_COUNT(&cores);
}

/* In whole CPUs. Threads that use up the quota all stop until the period ends, so it is rounded
 * down. Version 2 has one file, "QUOTA PERIOD", and version 1 has two. */
static uint64_t group_quota(const char *group) {
    char *both = sysfs_read(group, "cpu.max"), *rest;
    uint64_t quota_us = strtoull(both, &rest, 10), period_us = strtoull(rest, NULL, 10);
    free(both);
    quota_us = sysfs_number(group, "cpu.cfs_quota_us", "", quota_us);
    period_us = sysfs_number(group, "cpu.cfs_period_us", "", period_us);
    return quota_us && period_us ? quota_us / period_us : UINT64_MAX;
}

unsigned cores_count(const char *root, const cpu_set_t *allowed, unsigned n_other_threads) {
    uint64_t n_running =
        min_u64((uint64_t)CPU_COUNT(allowed), sysfs_least_in_cgroups(root, "cpu", group_quota));
    return (unsigned)max_u64(
        1, min_u64(count_physical(root, allowed), sub_or_zero(n_running, n_other_threads)));
}
