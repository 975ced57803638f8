#include "ioserver/uring.h"

#include <assert.h>
#include <errno.h>
#include <liburing.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/util.h"

enum {
    /* 9 ms of a 7 GB/s drive. More would only overflow the block layer's own queue, from where the
     * kernel retries on threads and out of order. */
    MAX_BYTES_IN_FLIGHT = 64 << 20,
    MAX_READS_IN_FLIGHT = 128,
    MAX_SMALL_BYTES = 8192,
    RETRY_MS = 1,
};

struct uring {
    struct io_uring ring;
    uv_poll_t completions;
    uv_timer_t timer; /* to submit */
    int n_handles;
    struct queue waiting;
    uint32_t n_in_flight;
    uint64_t bytes_in_flight;
};

static bool has_room(const struct uring *uring) {
    return uring->n_in_flight < MAX_READS_IN_FLIGHT && uring->bytes_in_flight < MAX_BYTES_IN_FLIGHT;
}

static void on_timer(uv_timer_t *timer);

static void start_waiting_reads(struct uring *uring) {
    while (uring->waiting.first && has_room(uring)) {
        struct uring_read *read = CONTAINER_OF(queue_pop(&uring->waiting), struct uring_read, link);
        if (atomic_load(read->is_abandoned)) read->size_bytes = 0;
        struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring);
        io_uring_prep_read(entry, read->file, read->data, read->size_bytes, read->offset);
        io_uring_sqe_set_flags(entry, IOSQE_FIXED_FILE);
        io_uring_sqe_set_data(entry, read);
        uring->n_in_flight++;
        uring->bytes_in_flight += read->size_bytes;
    }
    if (io_uring_sq_ready(&uring->ring) > 0) io_uring_submit(&uring->ring);
    /* A kernel that is short of memory leaves entries in the ring. */
    if (io_uring_sq_ready(&uring->ring) > 0) uv_timer_start(&uring->timer, on_timer, RETRY_MS, 0);

    if (uring->n_in_flight > 0)
        uv_ref((uv_handle_t *)&uring->completions);
    else
        uv_unref((uv_handle_t *)&uring->completions);
}

static void on_timer(uv_timer_t *timer) {
    start_waiting_reads(timer->data);
}

static void on_completions(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct uring *uring = handle->data;
    for (struct io_uring_cqe *entry; io_uring_peek_cqe(&uring->ring, &entry) == 0;) {
        struct uring_read *read = io_uring_cqe_get_data(entry);
        int result = entry->res;
        io_uring_cqe_seen(&uring->ring, entry);
        uring->n_in_flight--;
        uring->bytes_in_flight -= read->size_bytes;
        read->on_done(read, result);
    }
    start_waiting_reads(uring);
}

/* A system call and a drive's doorbell cost more than the rest of a small read, so those of one
 * turn of the loop share them. */
void uring_submit(struct uring *uring, struct uring_read *read) {
    queue_push(&uring->waiting, &read->link);
    if (read->size_bytes > MAX_SMALL_BYTES)
        start_waiting_reads(uring);
    else
        uv_timer_start(&uring->timer, on_timer, 0, 0);
}

/* Returns minus an errno, as do the next two. liburing exports no such function before 2.3. */
static int register_with(const struct io_uring *ring, unsigned opcode, const void *items,
                         unsigned count) {
    return syscall(SYS_io_uring_register, ring->ring_fd, opcode, items, count) < 0 ? -errno : 0;
}

static int restrict_to_reading(struct io_uring *ring, const int *fds, unsigned n_fds) {
    const struct io_uring_restriction rules[] = {
        {.opcode = IORING_RESTRICTION_SQE_OP, .sqe_op = IORING_OP_READ},
        {.opcode = IORING_RESTRICTION_SQE_FLAGS_REQUIRED, .sqe_flags = IOSQE_FIXED_FILE},
    };
    int status = io_uring_register_files(ring, fds, n_fds);
    if (status == 0)
        status = register_with(ring, IORING_REGISTER_RESTRICTIONS, rules, ARRAY_SIZE(rules));
    return status < 0 ? status : register_with(ring, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
}

/* Some sandboxes make a ring, and then refuse to read through it; so try a read, which should get
 * as far as finding that there is no such file. */
static int try_reading(struct io_uring *ring, unsigned n_fds) {
    struct io_uring_sqe *request = io_uring_get_sqe(ring);
    io_uring_prep_read(request, (int)n_fds, NULL, 0, 0);
    io_uring_sqe_set_flags(request, IOSQE_FIXED_FILE);
    int status = io_uring_submit(ring);
    struct io_uring_cqe *entry;
    if (status < 0 || (status = io_uring_wait_cqe(ring, &entry)) < 0) return status;
    status = entry->res == -EBADF ? 0 : -EOPNOTSUPP;
    io_uring_cqe_seen(ring, entry);
    return status;
}

struct uring *uring_open(const int *fds, unsigned n_fds, struct err *err) {
    struct uring *uring = xcalloc(1, sizeof *uring);
    int status = io_uring_queue_init(MAX_READS_IN_FLIGHT, &uring->ring, IORING_SETUP_R_DISABLED);
    if (status == 0) {
        status = restrict_to_reading(&uring->ring, fds, n_fds);
        if (status == 0) status = try_reading(&uring->ring, n_fds);
        if (status == 0) return uring;
        io_uring_queue_exit(&uring->ring);
    }
    free(uring);
    err_format(err, -status, "io_uring is not available (%s)", strerror(-status));
    return NULL;
}

int uring_start(struct uring *uring, uv_loop_t *loop, struct err *err) {
    int status = uv_poll_init(loop, &uring->completions, uring->ring.ring_fd);
    if (status < 0) return err_set(err, -status, "cannot watch io_uring: %s", strerror(-status));
    uv_timer_init(loop, &uring->timer);
    uring->completions.data = uring->timer.data = uring;
    uring->n_handles = 2;
    uv_unref((uv_handle_t *)&uring->completions);
    uv_poll_start(&uring->completions, UV_READABLE, on_completions);
    return 0;
}

static void free_if_unused(struct uring *uring) {
    if (uring->n_handles > 0) return;
    io_uring_queue_exit(&uring->ring);
    free(uring);
}

static void on_closed(uv_handle_t *handle) {
    struct uring *uring = handle->data;
    uring->n_handles--;
    free_if_unused(uring);
}

void uring_close(struct uring *uring) {
    if (!uring) return;
    assert(uring->n_in_flight == 0);
    if (uring->n_handles > 0) {
        uv_close((uv_handle_t *)&uring->completions, on_closed);
        uv_close((uv_handle_t *)&uring->timer, on_closed);
    }
    free_if_unused(uring);
}
