#include "ioserver/file_source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ioserver/pool.h"
#include "ioserver/uring.h"
#include "shared/log.h"
#include "shared/util.h"

struct file_readers {
    struct pool *pool;
    struct uring *uring; /* or NULL, and `no_uring` says why */
    struct err no_uring;
    bool has_said_why;
};

struct file_source {
    struct source source;
    struct file file;
    struct file_readers *readers;
};

/* A read under way. */
struct transfer {
    const struct file_source *from;
    struct source_read *read;
    enum file_method method;
    uint32_t done_bytes;
    bool has_failed;
    struct err err;
    union {
        struct uring_read in_ring;
        struct pool_job on_thread;
    };
};

/* Accounts for one attempt's `result`, bytes or minus an errno. True if another must follow. */
static bool advance(struct transfer *transfer, ssize_t result) {
    const struct file *file = &transfer->from->file;
    const struct source_read *read = transfer->read;
    if (result == -EINTR) return true;
    if (result > 0) transfer->done_bytes += (uint32_t)result;
    uint64_t reached = read->offset + transfer->done_bytes;
    if (result > 0 && transfer->done_bytes < read->size_bytes && reached < file->size_bytes)
        return true;

    /* A change comes first, since it explains any other failure. */
    if (file_check_unchanged(file, &transfer->err) == 0) {
        if (result > 0) return false;
        err_format(&transfer->err, result < 0 ? (int)-result : EIO,
                   "cannot read %s at byte %" PRIu64 ": %s", file->path, reached,
                   result < 0 ? strerror((int)-result) : "it ends early");
    }
    transfer->has_failed = true;
    return false;
}

static void finish(struct transfer *transfer) {
    transfer->read->on_done(transfer->read, transfer->has_failed ? &transfer->err : NULL);
    free(transfer);
}

static ssize_t read_rest(const struct transfer *transfer) {
    const struct source_read *read = transfer->read;
    uint32_t done = transfer->done_bytes;
    if (atomic_load(read->is_abandoned)) return -ECANCELED;
    return file_read(&transfer->from->file, transfer->method, read->data + done,
                     read->size_bytes - done, read->offset + done);
}

static void run_on_thread(struct pool_job *job) {
    struct transfer *transfer = CONTAINER_OF(job, struct transfer, on_thread);
    while (advance(transfer, read_rest(transfer))) continue;
}

static void on_thread_done(struct pool_job *job) {
    finish(CONTAINER_OF(job, struct transfer, on_thread));
}

static void send_to_thread(struct transfer *transfer) {
    transfer->on_thread = (struct pool_job){.run = run_on_thread, .on_done = on_thread_done};
    pool_submit(transfer->from->readers->pool, &transfer->on_thread);
}

static void on_ring_done(struct uring_read *in_ring, int result) {
    struct transfer *transfer = CONTAINER_OF(in_ring, struct transfer, in_ring);
    /* What the ring could not finish without blocking is rare, and a thread may block. */
    if (result == -EAGAIN || advance(transfer, result))
        send_to_thread(transfer);
    else
        finish(transfer);
}

static void send_to_ring(struct transfer *transfer) {
    const struct source_read *read = transfer->read;
    transfer->in_ring = (struct uring_read){.fd = transfer->from->file.direct_fd,
                                            .size_bytes = read->size_bytes,
                                            .offset = read->offset,
                                            .data = read->data,
                                            .is_abandoned = read->is_abandoned,
                                            .on_done = on_ring_done};
    uring_submit(transfer->from->readers->uring, &transfer->in_ring);
}

static void submit(struct source *source, struct source_read *read) {
    const struct file_source *from = CONTAINER_OF(source, struct file_source, source);
    struct transfer *transfer = xcalloc(1, sizeof *transfer);
    transfer->from = from;
    transfer->read = read;
    transfer->method =
        read->bypass_cache && from->file.direct_fd >= 0 ? FILE_DIRECT : from->file.method;
    if (transfer->method == FILE_DIRECT && from->readers->uring)
        send_to_ring(transfer);
    else
        send_to_thread(transfer);
}

static void close_source(struct source *source) {
    struct file_source *self = CONTAINER_OF(source, struct file_source, source);
    file_close(&self->file);
    free(self);
}

static const struct source_ops file_ops = {.submit = submit, .close = close_source};

static void describe(const struct file *file, struct io_source *info) {
    const char *name = file->path + sub_or_zero(strlen(file->path), sizeof info->name - 1);
    while ((*name & 0xc0) == 0x80) name++; /* start at a whole UTF-8 character */
    snprintf(info->name, sizeof info->name, "%s", name);
    snprintf(info->method, sizeof info->method, "%s", file_method_names[file->method]);
    info->size_bytes = file->size_bytes;
    info->device = file->status.st_dev;
    info->inode = file->status.st_ino;
    info->modified_ns = timespec_ns(file->status.st_mtim);
}

struct source *file_source_open(struct file_readers *readers, const char *path,
                                enum file_method method, struct err *err) {
    struct file_source *self = xcalloc(1, sizeof *self);
    if (file_open(&self->file, path, method, err) < 0) {
        free(self);
        return NULL;
    }
    self->readers = readers;
    self->source.ops = &file_ops;
    describe(&self->file, &self->source.info);
    if (self->file.method == FILE_DIRECT && !readers->uring && !readers->has_said_why) {
        log_note("%s; reading with O_DIRECT on threads instead", readers->no_uring.text);
        readers->has_said_why = true;
    }
    return &self->source;
}

struct file_readers *file_readers_open(uv_loop_t *loop, struct err *err) {
    /* However few the cores: threads that wait for a drive are its queue depth. */
    struct pool *pool = pool_open(loop, "ntx-read", POOL_MAX_THREADS, err);
    if (!pool) return NULL;
    struct file_readers *readers = xcalloc(1, sizeof *readers);
    readers->pool = pool;
    readers->uring = uring_open(loop, &readers->no_uring);
    return readers;
}

void file_readers_close(struct file_readers *readers) {
    if (!readers) return;
    uring_close(readers->uring);
    pool_close(readers->pool);
    free(readers);
}
