/* Reads the kernel's small text files: those of /proc, /sys and cgroups. A file that cannot be read
 * counts as empty. Any thread may call these. */
#ifndef NTX_SHARED_SYSFS_H
#define NTX_SHARED_SYSFS_H

#include <stdint.h>

/* The whole of `folder`/`name`, which the caller frees. */
char *sysfs_read(const char *folder, const char *name);

/* What follows `key` on the first line of `text` that starts with it, or "". */
const char *sysfs_after(const char *text, const char *key);

/* The number that follows `key` in that file. "max" and -1, which mean no limit, are no numbers. */
uint64_t sysfs_number(const char *folder, const char *name, const char *key, uint64_t otherwise);

/* Limits are inherited, so this is the least that `measure` gives for the folder of this process's
 * cgroup and of each one above it, or UINT64_MAX. It covers version 2, and the hierarchy of version
 * 1 that has `controller`. `root` goes before /proc and /sys: "" outside tests. */
uint64_t sysfs_least_in_cgroups(const char *root, const char *controller,
                                uint64_t (*measure)(const char *folder));

#endif
