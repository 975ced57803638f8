#include "ioserver/file_source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ioserver/thread_pool.h"
#include "ioserver/uring.h"
#include "ioserver/watch.h"
#include "shared/log.h"
#include "shared/util.h"

/* What all the files share. */
struct file_readers {
    struct thread_pool *pool; /* NULL until the first is started */
    struct uring *uring;      /* or NULL */
    struct watch watch;
    int n_holders;
};

struct file_source {
    struct source source;
    struct file file;
    int index; /* among the ring's files */
    int watch_number;
    struct file_readers *readers;
};

/* A read under way. */
struct file_read {
    const struct file_source *from;
    struct source_read *read;
    enum file_method method;
    uint32_t done_bytes;
    bool has_failed;
    struct err err;
    union {
        struct uring_read in_ring;
        struct thread_pool_job on_thread;
    };
};

/* Accounts for one attempt's `result`, bytes or minus an errno. True if another must follow. */
static bool advance(struct file_read *transfer, ssize_t result) {
    const struct file *file = &transfer->from->file;
    const struct source_read *read = transfer->read;
    if (result == -EINTR) return true;
    if (result > 0) transfer->done_bytes += (uint32_t)result;
    uint64_t reached = read->offset + transfer->done_bytes;
    if (result > 0 && transfer->done_bytes < read->size_bytes && reached < file->size_bytes)
        return true;
    if (result > 0 && read->is_checked_later) return false;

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

/* A write that had put the time stamp back by the end of a read has been heard of by now. */
static int check_watch(const struct file_source *from, struct err *err) {
    if (!watch_has_heard(&from->readers->watch, from->watch_number)) return 0;
    return file_blame_change(&from->file, "changed", err);
}

static void finish(struct file_read *transfer) {
    if (!transfer->has_failed && !transfer->read->is_checked_later)
        transfer->has_failed = check_watch(transfer->from, &transfer->err) < 0;
    transfer->read->on_done(transfer->read, transfer->has_failed ? &transfer->err : NULL);
    free(transfer);
}

static ssize_t read_rest(const struct file_read *transfer) {
    const struct source_read *read = transfer->read;
    uint32_t done = transfer->done_bytes;
    if (atomic_load(read->is_abandoned)) return -ECANCELED;
    return file_read(&transfer->from->file, transfer->method, read->data + done,
                     read->size_bytes - done, read->offset + done);
}

static void run_on_thread(struct thread_pool_job *job) {
    struct file_read *transfer = CONTAINER_OF(job, struct file_read, on_thread);
    while (advance(transfer, read_rest(transfer))) continue;
}

static void on_thread_done(struct thread_pool_job *job) {
    finish(CONTAINER_OF(job, struct file_read, on_thread));
}

static void send_to_thread(struct file_read *transfer) {
    transfer->on_thread = (struct thread_pool_job){.run = run_on_thread, .on_done = on_thread_done};
    thread_pool_submit(transfer->from->readers->pool, &transfer->on_thread);
}

static void on_ring_done(struct uring_read *in_ring, int result) {
    struct file_read *transfer = CONTAINER_OF(in_ring, struct file_read, in_ring);
    /* What the ring could not finish without blocking is rare, and a thread may block. */
    if (result == -EAGAIN || advance(transfer, result))
        send_to_thread(transfer);
    else
        finish(transfer);
}

static void send_to_ring(struct file_read *transfer) {
    const struct source_read *read = transfer->read;
    transfer->in_ring = (struct uring_read){.file = transfer->from->index,
                                            .size_bytes = read->size_bytes,
                                            .offset = read->offset,
                                            .data = read->data,
                                            .is_abandoned = read->is_abandoned,
                                            .on_done = on_ring_done};
    uring_submit(transfer->from->readers->uring, &transfer->in_ring);
}

static void submit(struct source *source, struct source_read *read) {
    const struct file_source *from = CONTAINER_OF(source, struct file_source, source);
    struct file_read *transfer = xcalloc(1, sizeof *transfer);
    transfer->from = from;
    transfer->read = read;
    transfer->method =
        read->bypass_cache && from->file.direct_fd >= 0 ? FILE_DIRECT : from->file.method;
    if (transfer->method == FILE_DIRECT && from->readers->uring)
        send_to_ring(transfer);
    else
        send_to_thread(transfer);
}

static bool read_cached(struct source *source, void *data, size_t size, uint64_t offset) {
    const struct file_source *from = CONTAINER_OF(source, struct file_source, source);
    return file_read_cached(&from->file, data, size, offset);
}

static int check_unchanged(struct source *source, struct err *err) {
    const struct file_source *from = CONTAINER_OF(source, struct file_source, source);
    return file_check_unchanged(&from->file, err) < 0 ? -1 : check_watch(from, err);
}

static void run_aside(struct source *source, struct thread_pool_job *job) {
    thread_pool_submit(CONTAINER_OF(source, struct file_source, source)->readers->pool, job);
}

static int start(struct source *source, uv_loop_t *loop, struct err *err) {
    struct file_readers *readers = CONTAINER_OF(source, struct file_source, source)->readers;
    if (readers->pool) return 0;
    /* However few the cores: threads that wait for a drive are its queue depth. */
    readers->pool = thread_pool_open(loop, "ntx-read", THREAD_POOL_MAX_THREADS, err);
    if (!readers->pool) return -1;
    return readers->uring ? uring_start(readers->uring, loop, err) : 0;
}

static void let_go(struct file_readers *readers) {
    if (--readers->n_holders > 0) return;
    uring_close(readers->uring);
    thread_pool_close(readers->pool);
    watch_fini(&readers->watch);
    free(readers);
}

static void close_source(struct source *source) {
    struct file_source *self = CONTAINER_OF(source, struct file_source, source);
    let_go(self->readers);
    file_close(&self->file);
    free(self);
}

static const struct source_ops file_ops = {.start = start,
                                           .submit = submit,
                                           .read_cached = read_cached,
                                           .check_unchanged = check_unchanged,
                                           .run_aside = run_aside,
                                           .close = close_source};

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

/* Whoever can write to a folder on the path can make it lead to any file, until it is open. */
static int check_gguf(const struct file *file, struct err *err) {
    char magic[4];
    if (file_read(file, FILE_BUFFERED, magic, sizeof magic, 0) == sizeof magic &&
        memcmp(magic, "GGUF", sizeof magic) == 0)
        return 0;
    return err_set(err, EINVAL, "%s is not a GGUF file, so it is not served to other users",
                   file->path);
}

static struct source *open_one(struct file_readers *readers, const struct file_options *options,
                               int index, struct err *err) {
    struct file file;
    if (file_open(&file, options->paths[index], options->method, err) < 0) return NULL;
    if (options->must_be_gguf && check_gguf(&file, err) < 0) {
        file_close(&file);
        return NULL;
    }
    struct file_source *self = xcalloc(1, sizeof *self);
    *self = (struct file_source){
        .source.ops = &file_ops, .file = file, .index = index, .readers = readers};
    self->watch_number = watch_add(&readers->watch, file.fd);
    describe(&file, &self->source.info);
    readers->n_holders++;
    return &self->source;
}

static struct uring *open_ring(struct source *const *sources, int count) {
    int fds[IO_MAX_SOURCES] = {0};
    bool is_wanted = false;
    for (int i = 0; i < count; i++) {
        const struct file *file = &CONTAINER_OF(sources[i], struct file_source, source)->file;
        fds[i] = file->direct_fd;
        is_wanted |= file->method == FILE_DIRECT;
    }
    struct err why;
    struct uring *uring = uring_open(fds, (unsigned)count, &why);
    if (!uring && is_wanted) log_note("%s; reading with O_DIRECT on threads instead", why.text);
    return uring;
}

int file_sources_open(const struct file_options *options, struct source **sources,
                      struct err *err) {
    struct file_readers *readers = xcalloc(1, sizeof *readers);
    readers->n_holders = 1;
    watch_init(&readers->watch);
    int count = 0;
    while (count < options->n_paths && (sources[count] = open_one(readers, options, count, err)))
        count++;
    bool is_whole = count == options->n_paths;
    if (is_whole) readers->uring = open_ring(sources, count);
    while (!is_whole && count > 0) close_source(sources[--count]);
    let_go(readers);
    return is_whole ? 0 : -1;
}
