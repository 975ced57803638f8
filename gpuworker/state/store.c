#include "gpuworker/state/store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpuworker/backend/memory.h"
#include "kernels/cpu/pool.h"
#include "shared/util.h"

enum { PIECE_PAGES = 4, MOST_COPIERS = 10 };

#define HUGE_PAGE_BYTES (2 * MIB)
/* Above the keys and values of a 70B, and below recurrent states. */
#define LARGE_PAGE_BYTES (24 * MIB)

struct store {
    struct backend *backend;
    uint8_t *data;
    struct store_lender lender;
    size_t page_bytes, piece_bytes, reserved_bytes, mapped_bytes;
    struct backend_event *idle;
    /* Once a page has been copied to or from the host: */
    void *bounce; /* which the device can reach; a large page goes through it in parts */
    struct pool *copiers;
};

size_t store_piece_bytes(size_t page_bytes, size_t device_page_bytes) {
    return round_up((page_bytes < LARGE_PAGE_BYTES ? PIECE_PAGES : 1) * page_bytes,
                    device_page_bytes);
}

struct store *store_new(struct backend *b, size_t page_bytes, uint32_t n_frames,
                        struct store_lender lender, struct err *err) {
    struct store *s = xcalloc(1, sizeof *s);
    *s = (struct store){b, .lender = lender, .page_bytes = page_bytes};
    s->piece_bytes = store_piece_bytes(page_bytes, b->page_bytes);
    s->reserved_bytes = round_up(n_frames * page_bytes, s->piece_bytes);
    s->data = b->ops->reserve(b, s->reserved_bytes, err);
    if (s->data) s->idle = b->ops->event_new(b, err);
    if (s->idle) return s;
    store_free(s);
    return NULL;
}

static void unmap_down_to(struct store *s, size_t size_bytes) {
    while (s->mapped_bytes > size_bytes) {
        s->mapped_bytes -= s->piece_bytes;
        memory_unmap(s->backend, s->data + s->mapped_bytes, s->piece_bytes);
    }
}

void store_free(struct store *s) {
    if (!s) return;
    struct backend *b = s->backend;
    pool_free(s->copiers);
    memory_host_free(b, s->bounce);
    if (s->idle) b->ops->event_free(b, s->idle);
    unmap_down_to(s, 0);
    if (s->data) b->ops->unreserve(b, s->data, s->reserved_bytes);
    free(s);
}

int store_resize(struct store *s, uint32_t n_frames, struct err *err) {
    struct backend *b = s->backend;
    size_t old_bytes = s->mapped_bytes;
    size_t size_bytes = round_up(n_frames * s->page_bytes, s->piece_bytes);
    assert(size_bytes <= s->reserved_bytes);
    if (size_bytes == old_bytes) return 0;
    unmap_down_to(s, size_bytes);
    if (s->lender.resize(s->lender.context, size_bytes, err) < 0) return -1;
    while (s->mapped_bytes < size_bytes) {
        if (memory_map(b, s->data + s->mapped_bytes, s->piece_bytes, err) == 0) {
            s->mapped_bytes += s->piece_bytes;
        } else if (s->lender.make_room(s->lender.context, err) < 0) {
            struct err ignored; /* the first failure is the one to name */
            unmap_down_to(s, old_bytes);
            s->lender.resize(s->lender.context, old_bytes, &ignored);
            return err_wrap(err, "the KV cache cannot grow to %s", format_size(size_bytes).text);
        }
    }
    return 0;
}

uint8_t *store_data(const struct store *s) {
    return s->data;
}

uint32_t store_n_frames(const struct store *s) {
    return store_frames_within(s, s->mapped_bytes);
}

uint64_t store_mapped_bytes(const struct store *s) {
    return s->mapped_bytes;
}

uint32_t store_frames_within(const struct store *s, uint64_t size_bytes) {
    return (uint32_t)(round_down(min_u64(size_bytes, s->reserved_bytes), s->piece_bytes) /
                      s->page_bytes);
}

static uint8_t *frame_data(const struct store *s, uint32_t frame) {
    assert(frame < store_n_frames(s));
    return s->data + frame * s->page_bytes;
}

/* `transfer` is one of the back end's three. */
static int transfer_now(struct store *s, __typeof__(s->backend->ops->move) transfer, void *to,
                        const void *from, size_t size_bytes, struct err *err) {
    struct backend *b = s->backend;
    if (transfer(b, to, from, size_bytes, err) < 0 ||
        b->ops->record(b, BACKEND_COMPUTE, s->idle, err) < 0)
        return -1;
    return b->ops->sync(b, s->idle, err);
}

int store_copy(struct store *s, uint32_t to, uint32_t from, struct err *err) {
    return transfer_now(s, s->backend->ops->move, frame_data(s, to), frame_data(s, from),
                        s->page_bytes, err);
}

struct host_copy {
    char *to;
    const char *from;
    size_t size_bytes;
};

/* What one thread copies at least. Two would get in each other's way in one huge page, but what is
 * too small for any takes a fault for every 4 KiB, and those are worth sharing. */
static size_t slice_bytes(size_t size_bytes) {
    return size_bytes < HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES / 16 : HUGE_PAGE_BYTES;
}

static void copy_slices(const void *job, uint32_t begin, uint32_t end) {
    const struct host_copy *copy = job;
    size_t each_bytes = slice_bytes(copy->size_bytes), at = begin * each_bytes;
    memcpy(copy->to + at, copy->from + at, min_u64(end * each_bytes, copy->size_bytes) - at);
}

/* A prompt may be waiting for the frame, and one thread fills fresh memory at only 2 GB/s. */
static void copy_on_host(struct store *s, void *to, const void *from, size_t size_bytes) {
    struct host_copy copy = {to, from, size_bytes};
    pool_run(s->copiers, (uint32_t)div_up(size_bytes, slice_bytes(size_bytes)), copy_slices, &copy);
}

/* Of the part of a page that starts at `at`. */
static size_t part_bytes(const struct store *s, size_t at) {
    return min_u64(s->page_bytes - at, LARGE_PAGE_BYTES);
}

static int prepare_to_copy(struct store *s, struct err *err) {
    uint64_t n_threads =
        min_u64(div_up(part_bytes(s, 0), slice_bytes(part_bytes(s, 0))), MOST_COPIERS);
    if (!s->copiers)
        s->copiers = pool_new((unsigned)min_u64(n_threads, backend_cpu_threads()), err);
    if (s->copiers && !s->bounce) s->bounce = memory_host_alloc(s->backend, part_bytes(s, 0), err);
    return s->bounce ? 0 : -1;
}

/* A mapping of its own goes straight back to the system, which memory from malloc might not. */
void *store_host_alloc(size_t size_bytes, struct err *err) {
    void *host = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) {
        err_format_errno(err, "cannot allocate %s of memory", format_size(size_bytes).text);
        return NULL;
    }
    madvise(host, size_bytes, MADV_HUGEPAGE); /* only faster, so it may fail */
    return host;
}

void store_host_free(void *host, size_t size_bytes) {
    if (host) munmap(host, size_bytes);
}

int store_read(struct store *s, uint32_t frame, void *to, struct err *err) {
    if (prepare_to_copy(s, err) < 0) return -1;
    for (size_t at = 0; at < s->page_bytes; at += part_bytes(s, at)) {
        if (transfer_now(s, s->backend->ops->download, s->bounce, frame_data(s, frame) + at,
                         part_bytes(s, at), err) < 0)
            return -1;
        copy_on_host(s, (uint8_t *)to + at, s->bounce, part_bytes(s, at));
    }
    return 0;
}

void store_read_saved(struct store *s, const void *saved, void *to) {
    copy_on_host(s, to, saved, s->page_bytes);
}

void *store_save(struct store *s, uint32_t frame, struct err *err) {
    void *saved = store_host_alloc(s->page_bytes, err);
    if (saved && store_read(s, frame, saved, err) == 0) return saved;
    store_discard(s, saved);
    return NULL;
}

int store_load(struct store *s, uint32_t frame, const void *saved, struct err *err) {
    if (prepare_to_copy(s, err) < 0) return -1;
    for (size_t at = 0; at < s->page_bytes; at += part_bytes(s, at)) {
        copy_on_host(s, s->bounce, (const uint8_t *)saved + at, part_bytes(s, at));
        if (transfer_now(s, s->backend->ops->upload, frame_data(s, frame) + at, s->bounce,
                         part_bytes(s, at), err) < 0)
            return -1;
    }
    return 0;
}

void store_discard(struct store *s, void *saved) {
    store_host_free(saved, s->page_bytes);
}
