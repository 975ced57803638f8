#include "frontend/launcher/prefixes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shared/memory.h"
#include "shared/util.h"

/* Models are unloaded when memory is short, so without --cache-ram their prefixes get little. */
enum { AVAILABLE_DIVISOR = 8 };

static struct {
    int fd;
    uint64_t size_bytes; /* 0 if there is none */
} kept;

int prefixes_keep_in_memory(const struct options *options, struct err *err) {
    uint64_t size_bytes = is_given(options->cache_ram)
                              ? options->cache_ram.size_bytes
                              : memory_room("").size_bytes / AVAILABLE_DIVISOR;
    if (size_bytes == 0 || (is_given(options->cache_disk) && options->cache_disk.size_bytes))
        return 0;
    kept.fd = memfd_create("ntx-prefixes", MFD_CLOEXEC);
    if (kept.fd < 0) return err_sys(err, "cannot make shared memory for prefixes");
    fchmod(kept.fd, 0600);
    kept.size_bytes = size_bytes;
    return 0;
}

void prefixes_share_with(struct child *worker) {
    if (kept.size_bytes == 0) return;
    char *size = xasprintf("%" PRIu64, kept.size_bytes);
    worker->shared_fd = kept.fd;
    child_add_number(worker, "--keep-fd", kept.fd);
    child_add_option(worker, "--keep-size", size);
    free(size);
}
