#include "gpuworker/weights/transfer.h"

#include <errno.h>

#include "shared/log.h"
#include "shared/util.h"

int link_init(struct link *link, struct backend *backend, struct io_client *io,
              uint64_t pin_limit_bytes, struct err *err) {
    link->backend = backend;
    link->io = io;
    link->pin_limit_bytes = pin_limit_bytes;
    link->idle = backend->ops->event_new(backend, err);
    return link->idle ? 0 : -1;
}

void link_fini(struct link *link) {
    if (link->idle) link->backend->ops->event_free(link->backend, link->idle);
}

int link_regions_new(struct link *link, struct io_region *const *regions, size_t count,
                     struct err *err) {
    return io_regions_new(link->io, regions, count, !link->backend->pins_read_only, err);
}

static int try_to_pin(struct link *link, const struct io_region *region, struct err *err) {
    if (region->size_bytes > link->pin_limit_bytes - link->pinned_bytes)
        return err_set(err, ENOMEM, "--pin-limit is %s", format_size(link->pin_limit_bytes).text);
    return link->backend->ops->pin(link->backend, region->data, region->size_bytes, err);
}

void link_pin(struct link *link, struct host_region *region) {
    struct err why;
    region->is_pinned = try_to_pin(link, &region->io, &why) == 0;
    if (region->is_pinned) {
        link->pinned_bytes += region->io.size_bytes;
    } else if (!link->has_said_unpinned) {
        link->has_said_unpinned = true;
        log_note(
            "cannot pin more than %s of RAM (%s); the rest goes through a bounce buffer, which "
            "is slower",
            format_size(link->pinned_bytes).text, why.text);
    }
}

int link_region_new(struct link *link, struct host_region *region, size_t size_bytes,
                    struct err *err) {
    region->io.size_bytes = size_bytes;
    if (link_regions_new(link, &(struct io_region *){&region->io}, 1, err) < 0) return -1;
    link_pin(link, region);
    return 0;
}

void link_region_free(struct link *link, struct host_region *region) {
    if (region->is_pinned) {
        link->backend->ops->unpin(link->backend, region->io.data);
        link->pinned_bytes -= region->io.size_bytes;
    }
    io_region_free(link->io, &region->io);
    *region = (struct host_region){0};
}

int link_copy(struct link *link, void *device, const void *host, size_t size, struct err *err) {
    atomic_fetch_add_explicit(&link->copied_bytes, size, memory_order_relaxed);
    return link->backend->ops->copy(link->backend, device, host, size, err);
}

int link_begin(struct link *link, struct activity copy, struct err *err) {
    return stopwatch_mark(link->backend->stopwatch, BACKEND_COPY, copy, err);
}

int link_end(struct link *link, struct backend_event *copied, struct err *err) {
    struct backend *b = link->backend;
    if (stopwatch_mark(b->stopwatch, BACKEND_COPY, (struct activity){.kind = TRACE_NOTHING}, err) <
        0)
        return -1;
    return b->ops->record(b, BACKEND_COPY, copied, err);
}

int link_sync(struct link *link, struct backend_event *event, struct err *err) {
    return stopwatch_sync(link->backend->stopwatch, event, err);
}

int link_drain(struct link *link, struct err *err) {
    struct backend *b = link->backend;
    for (enum backend_stream stream = BACKEND_COMPUTE; stream <= BACKEND_COPY; stream++)
        if (b->ops->record(b, stream, link->idle, err) < 0 || link_sync(link, link->idle, err) < 0)
            return -1;
    return 0;
}
