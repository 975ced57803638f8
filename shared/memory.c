#include "shared/memory.h"

#include <stdlib.h>
#include <unistd.h>

#include "shared/sysfs.h"
#include "shared/util.h"

/* What each version of cgroups calls things. Shared memory is on neither list of file pages. */
static const struct dialect {
    const char *usage;
    struct {
        const char *file, *key;
    } limits[2];
    const char *file_pages[2]; /* keys in memory.stat */
} dialects[] = {
    /* Above memory.high nothing is killed, but memory that cannot be reclaimed is stalled. */
    {"memory.current",
     {{"memory.max", ""}, {"memory.high", ""}},
     {"active_file ", "inactive_file "}},
    /* The hierarchical limit covers groups above those that a container can see. */
    {"memory.usage_in_bytes",
     {{"memory.limit_in_bytes", ""}, {"memory.stat", "hierarchical_memory_limit "}},
     {"total_active_file ", "total_inactive_file "}},
};

static uint64_t room_in_group(const char *group) {
    for (const struct dialect *d = dialects; d < dialects + ARRAY_SIZE(dialects); d++) {
        uint64_t limit = UINT64_MAX;
        for (size_t i = 0; i < ARRAY_SIZE(d->limits); i++)
            limit = min_u64(limit, sysfs_number(group, d->limits[i].file, d->limits[i].key, limit));
        if (limit == UINT64_MAX) continue;
        uint64_t used = sysfs_number(group, d->usage, "", 0);
        for (size_t i = 0; i < ARRAY_SIZE(d->file_pages); i++)
            used = sub_or_zero(used, sysfs_number(group, "memory.stat", d->file_pages[i], 0));
        return sub_or_zero(limit, used);
    }
    return UINT64_MAX;
}

/* Each line is a name, the number of its type, and the value. */
static uint64_t arc_figure(const char *arcstats, const char *name) {
    char *value;
    return strtoul(sysfs_after(arcstats, name), &value, 10) ? strtoull(value, NULL, 10) : 0;
}

/* ZFS has a cache of its own, the ARC. It shrinks to c_min on demand, but MemAvailable omits it. */
static uint64_t zfs_cache_bytes(const char *root) {
    char *arcstats = sysfs_read(root, "proc/spl/kstat/zfs/arcstats");
    uint64_t bytes = sub_or_zero(arc_figure(arcstats, "size "), arc_figure(arcstats, "c_min "));
    free(arcstats);
    return bytes;
}

struct memory_room memory_room(const char *root) {
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize() / KIB;
    uint64_t in_machine =
        sysfs_number(root, "proc/meminfo", "MemAvailable:", free_kib) * KIB + zfs_cache_bytes(root);
    uint64_t in_cgroups = sysfs_least_in_cgroups(root, "memory", room_in_group);
    return (struct memory_room){min_u64(in_machine, in_cgroups), in_cgroups < in_machine};
}
