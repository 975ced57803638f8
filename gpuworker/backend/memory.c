#include "gpuworker/backend/memory.h"

#include <errno.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

/* Device memory */

int memory_map(struct backend *b, void *device, size_t size_bytes, struct err *err) {
    if (b->ops->map(b, device, size_bytes, err) < 0) {
        if (err->code == ENOMEM) b->refused_bytes = b->mapped_bytes + size_bytes;
        return -1;
    }
    b->mapped_bytes += size_bytes;
    return 0;
}

void memory_unmap(struct backend *b, void *device, size_t size_bytes) {
    b->ops->unmap(b, device, size_bytes);
    b->mapped_bytes -= size_bytes;
}

bool memory_could_map(struct backend *b, uint64_t total_bytes) {
    if (total_bytes <= b->mapped_bytes) return true;
    size_t size_bytes = round_up(total_bytes - b->mapped_bytes, b->page_bytes);
    struct err ignored;
    void *device = b->ops->reserve(b, size_bytes, &ignored);
    if (!device) return false;
    bool could = b->ops->map(b, device, size_bytes, &ignored) == 0;
    if (could) b->ops->unmap(b, device, size_bytes);
    b->ops->unreserve(b, device, size_bytes);
    return could;
}

uint64_t memory_find_limit(struct backend *b, uint64_t too_many_bytes) {
    uint64_t fits_bytes = b->mapped_bytes;
    while (fits_bytes + b->page_bytes < too_many_bytes) {
        uint64_t middle = fits_bytes + (too_many_bytes - fits_bytes) / 2;
        *(memory_could_map(b, middle) ? &fits_bytes : &too_many_bytes) = middle;
    }
    return fits_bytes;
}

/* Pinned memory */

struct pin {
    struct pin *next;
    const void *host;
    size_t size_bytes;
};

static int check_limit(const struct backend *b, size_t size_bytes, struct err *err) {
    if (size_bytes <= b->pins.limit_bytes - b->pins.total_bytes) return 0;
    return err_set(err, ENOMEM, "--pin-limit is %s", format_size(b->pins.limit_bytes).text);
}

static void add(struct backend *b, struct pin **list, const void *host, size_t size_bytes) {
    struct pin *pin = xcalloc(1, sizeof *pin);
    *pin = (struct pin){*list, host, size_bytes};
    *list = pin;
    b->pins.total_bytes += size_bytes;
}

/* Returns whether it was there. */
static bool take_out(struct backend *b, struct pin **link, const void *host) {
    while (*link && (*link)->host != host) link = &(*link)->next;
    struct pin *pin = *link;
    if (!pin) return false;
    *link = pin->next;
    b->pins.total_bytes -= pin->size_bytes;
    free(pin);
    return true;
}

static void explain_unpinned(struct backend *b, const struct err *why) {
    if (b->pins.has_explained) return;
    b->pins.has_explained = true;
    log_note("cannot pin more than %s of RAM (%s); the rest goes through a bounce buffer, which is "
             "slower",
             format_size(b->pins.total_bytes).text, why->text);
}

void *memory_host_alloc(struct backend *b, size_t size_bytes, struct err *err) {
    void *host;
    while (check_limit(b, size_bytes, err) < 0 ||
           !(host = b->ops->host_alloc(b, size_bytes, err))) {
        if (err->code != ENOMEM || !b->pins.ranges) {
            err_prefix(err, "buffers need at least %s of pinned memory",
                       format_size(b->pins.total_bytes + size_bytes).text);
            return NULL;
        }
        explain_unpinned(b, err);
        memory_unpin(b, b->pins.ranges->host);
    }
    add(b, &b->pins.buffers, host, size_bytes);
    return host;
}

void memory_host_free(struct backend *b, void *host) {
    if (take_out(b, &b->pins.buffers, host)) b->ops->host_free(b, host);
}

void memory_pin(struct backend *b, const void *host, size_t size_bytes, bool is_written) {
    struct err why;
    if (check_limit(b, size_bytes, &why) < 0 ||
        b->ops->pin(b, host, size_bytes, is_written, &why) < 0)
        explain_unpinned(b, &why);
    else
        add(b, &b->pins.ranges, host, size_bytes);
}

void memory_unpin(struct backend *b, const void *host) {
    if (take_out(b, &b->pins.ranges, host)) b->ops->unpin(b, host);
}
