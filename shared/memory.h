/* How much more memory this process can take before the OOM killer comes. */
#ifndef NTX_SHARED_MEMORY_H
#define NTX_SHARED_MEMORY_H

#include <stdbool.h>
#include <stdint.h>

struct memory_room {
    uint64_t size_bytes;
    bool is_set_by_cgroup;
};

/* The least of MemAvailable and the room in this process's cgroup and each one above it, v1 or v2.
 * Page cache and ZFS's cache count as room, and swap does not. `root` goes before "/proc" and
 * "/sys": "" for the real ones. Any thread may call it. */
struct memory_room memory_room(const char *root);

#endif
