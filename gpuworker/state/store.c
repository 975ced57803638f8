#include "gpuworker/state/store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels/cpu/pool.h"
#include "shared/util.h"

enum { PIECE_PAGES = 4, MOST_COPIERS = 10 };

#define SLICE_BYTES (2 * MIB) /* a huge page */

struct store {
    struct backend *backend;
    struct kern_kv *kv;
    struct store_lender lender;
    size_t page_bytes, piece_bytes, reserved_bytes, mapped_bytes;
    struct backend_event *idle;
    /* Once a page has been saved: */
    void *bounce; /* a page that the device can reach */
    struct pool *copiers;
};

size_t store_piece_bytes(const struct kern_kv *kv, size_t device_page_bytes) {
    return round_up(PIECE_PAGES * kern_kv_page_bytes(kv), device_page_bytes);
}

struct store *store_new(struct backend *b, struct kern_kv *kv, uint64_t most_bytes,
                        struct store_lender lender, struct err *err) {
    struct store *s = xcalloc(1, sizeof *s);
    *s = (struct store){b, kv, lender, .page_bytes = kern_kv_page_bytes(kv)};
    s->piece_bytes = store_piece_bytes(kv, b->page_bytes);
    s->reserved_bytes = round_up(most_bytes, s->piece_bytes);
    kv->data = b->ops->reserve(b, s->reserved_bytes, err);
    if (kv->data) s->idle = b->ops->event_new(b, err);
    if (s->idle) return s;
    store_free(s);
    return NULL;
}

static void unmap_down_to(struct store *s, size_t size_bytes) {
    while (s->mapped_bytes > size_bytes) {
        s->mapped_bytes -= s->piece_bytes;
        s->backend->ops->unmap(s->backend, (char *)s->kv->data + s->mapped_bytes, s->piece_bytes);
    }
}

void store_free(struct store *s) {
    if (!s) return;
    struct backend *b = s->backend;
    pool_free(s->copiers);
    if (s->bounce) b->ops->host_free(b, s->bounce);
    if (s->idle) b->ops->event_free(b, s->idle);
    unmap_down_to(s, 0);
    if (s->kv->data) b->ops->unreserve(b, s->kv->data, s->reserved_bytes);
    s->kv->data = NULL;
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
    for (; s->mapped_bytes < size_bytes; s->mapped_bytes += s->piece_bytes) {
        if (b->ops->map(b, (char *)s->kv->data + s->mapped_bytes, s->piece_bytes, err) == 0)
            continue;
        struct err ignored; /* the first failure is the one to name */
        unmap_down_to(s, old_bytes);
        s->lender.resize(s->lender.context, old_bytes, &ignored);
        return err_wrap(err, "the KV cache cannot grow to %s", format_size(size_bytes).text);
    }
    return 0;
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

static void *frame_data(const struct store *s, uint32_t frame) {
    assert(frame < store_n_frames(s));
    return (char *)s->kv->data + frame * s->page_bytes;
}

/* `transfer` is one of the back end's three. */
static int transfer_page(struct store *s, __typeof__(s->backend->ops->move) transfer, void *to,
                         const void *from, struct err *err) {
    struct backend *b = s->backend;
    if (transfer(b, to, from, s->page_bytes, err) < 0 ||
        b->ops->record(b, BACKEND_COMPUTE, s->idle, err) < 0)
        return -1;
    return b->ops->sync(b, s->idle, err);
}

int store_copy(struct store *s, uint32_t to, uint32_t from, struct err *err) {
    return transfer_page(s, s->backend->ops->move, frame_data(s, to), frame_data(s, from), err);
}

struct host_copy {
    char *to;
    const char *from;
    size_t size_bytes;
};

static void copy_slices(const void *job, uint32_t begin, uint32_t end) {
    const struct host_copy *copy = job;
    size_t at = begin * SLICE_BYTES;
    memcpy(copy->to + at, copy->from + at, min_u64(end * SLICE_BYTES, copy->size_bytes) - at);
}

/* A prompt may be waiting for the frame, and one thread fills fresh memory at only 2 GB/s. */
static void copy_on_host(struct store *s, void *to, const void *from) {
    struct host_copy copy = {to, from, s->page_bytes};
    pool_run(s->copiers, (uint32_t)div_up(s->page_bytes, SLICE_BYTES), copy_slices, &copy);
}

static int prepare_to_save(struct store *s, struct err *err) {
    uint64_t n_threads = min_u64(div_up(s->page_bytes, SLICE_BYTES), MOST_COPIERS);
    if (!s->copiers)
        s->copiers = pool_new((unsigned)min_u64(n_threads, backend_cpu_threads()), err);
    if (s->copiers && !s->bounce)
        s->bounce = s->backend->ops->host_alloc(s->backend, s->page_bytes, err);
    return s->bounce ? 0 : -1;
}

/* A mapping of its own goes straight back to the system, which memory from malloc might not. */
void *store_save(struct store *s, uint32_t frame, struct err *err) {
    struct backend *b = s->backend;
    if (prepare_to_save(s, err) < 0 ||
        transfer_page(s, b->ops->download, s->bounce, frame_data(s, frame), err) < 0)
        return NULL;
    void *saved =
        mmap(NULL, s->page_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (saved == MAP_FAILED) {
        err_format_errno(err, "cannot allocate %s of memory", format_size(s->page_bytes).text);
        return NULL;
    }
    madvise(saved, s->page_bytes, MADV_HUGEPAGE); /* only faster, so it may fail */
    copy_on_host(s, saved, s->bounce);
    return saved;
}

int store_load(struct store *s, uint32_t frame, const void *saved, struct err *err) {
    copy_on_host(s, s->bounce, saved);
    return transfer_page(s, s->backend->ops->upload, frame_data(s, frame), s->bounce, err);
}

void store_discard(struct store *s, void *saved) {
    munmap(saved, s->page_bytes);
}
