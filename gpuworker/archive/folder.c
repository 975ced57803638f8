/* A file for each record, named by its key. Its time of modification is when it was last used. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <nettle/base16.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "gpuworker/archive/medium.h"
#include "shared/util.h"

#define SUFFIX ".prefix"
#define LEDGER_NAME "ntx-prefixes.ledger"
#define PARTIAL_NAME "ntx-prefixes.partial" /* the record that is being written */

/* Of the disk, this much or a twentieth stays free for what cannot be computed again. */
#define RESERVE_BYTES GIB
enum { RESERVE_DIVISOR = 20, N_DIGITS = 2 * sizeof(struct archive_key) };

struct folder_medium {
    struct medium base;
    int fd;
};

struct record_name {
    char text[N_DIGITS + sizeof SUFFIX];
};

static int fd_of(struct medium *m) {
    return CONTAINER_OF(m, struct folder_medium, base)->fd;
}

static struct record_name name_of(struct archive_key key) {
    struct record_name name;
    base16_encode_update(name.text, sizeof key.bytes, key.bytes);
    memcpy(name.text + N_DIGITS, SUFFIX, sizeof SUFFIX);
    return name;
}

static bool parse_name(const char *text, struct archive_key *key) {
    if (strspn(text, "0123456789abcdef") != N_DIGITS || strcmp(text + N_DIGITS, SUFFIX) != 0)
        return false;
    struct base16_decode_ctx decoder;
    base16_decode_init(&decoder);
    return base16_decode_update(&decoder, &(size_t){sizeof key->bytes}, key->bytes, N_DIGITS, text);
}

/* Anyone who can write in the folder could make a record with a valid checksum. */
static bool is_ours(const struct stat *st) {
    return S_ISREG(st->st_mode) && st->st_uid == geteuid() && !(st->st_mode & (S_IWGRP | S_IWOTH));
}

static bool find(struct medium *m, struct archive_key key, struct medium_entry *entry) {
    struct stat st;
    if (fstatat(fd_of(m), name_of(key).text, &st, AT_SYMLINK_NOFOLLOW) < 0 || !is_ours(&st))
        return false;
    *entry = (struct medium_entry){key, (uint64_t)st.st_size, timespec_ns(st.st_mtim)};
    return true;
}

static struct medium_entry *list(struct medium *m, size_t *count) {
    struct dirent **names = NULL;
    int n_names = scandirat(fd_of(m), ".", &names, NULL, NULL);
    struct medium_entry *entries = xcalloc(n_names > 0 ? (size_t)n_names : 1, sizeof *entries);
    *count = 0;
    for (int i = 0; i < n_names; i++) {
        struct archive_key key;
        *count += parse_name(names[i]->d_name, &key) && find(m, key, &entries[*count]);
        free(names[i]);
    }
    free(names);
    return entries;
}

static bool read_record(struct medium *m, struct archive_key key, const struct iovec *parts) {
    int fd = openat(fd_of(m), name_of(key).text, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return false;
    struct stat st;
    bool is_read = fstat(fd, &st) == 0 && is_ours(&st) && medium_transfer(preadv, fd, 0, parts);
    close(fd);
    return is_read;
}

static void remove_record(struct medium *m, struct archive_key key) {
    unlinkat(fd_of(m), name_of(key).text, 0);
}

static void stamp(struct medium *m, const struct medium_entry *entry) {
    struct timespec used = {(time_t)(entry->used_ns / 1000000000),
                            (long)(entry->used_ns % 1000000000)};
    utimensat(fd_of(m), name_of(entry->key).text, (struct timespec[]){used, used},
              AT_SYMLINK_NOFOLLOW);
}

static int write_partial(int folder_fd, const struct iovec *parts, struct err *err) {
    unlinkat(folder_fd, PARTIAL_NAME, 0); /* of a writer that was killed */
    int fd = openat(folder_fd, PARTIAL_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return err_sys(err, "cannot create a file");
    int result = medium_transfer(pwritev, fd, 0, parts) ? 0 : err_sys(err, "cannot write a file");
    return close(fd) < 0 && result == 0 ? err_sys(err, "cannot write a file") : result;
}

static int write_record(struct medium *m, const struct medium_entry *entry,
                        const struct iovec *parts, struct err *err) {
    int result = write_partial(fd_of(m), parts, err);
    if (result == 0 && renameat(fd_of(m), PARTIAL_NAME, fd_of(m), name_of(entry->key).text) < 0)
        result = err_sys(err, "cannot rename a file");
    if (result == 0)
        stamp(m, entry);
    else
        unlinkat(fd_of(m), PARTIAL_NAME, 0);
    return result;
}

/* Some network file systems report no size at all; there, a full disk shows when writing. */
static int64_t spare_bytes(struct medium *m) {
    struct statvfs fs;
    if (fstatvfs(fd_of(m), &fs) < 0 || fs.f_blocks == 0) return INT64_MAX;
    uint64_t reserve_bytes = min_u64(RESERVE_BYTES, fs.f_blocks * fs.f_frsize / RESERVE_DIVISOR);
    return (int64_t)(fs.f_bavail * fs.f_frsize) - (int64_t)reserve_bytes;
}

static void close_folder(struct medium *m) {
    if (m->ledger_fd >= 0) close(m->ledger_fd);
    if (fd_of(m) >= 0) close(fd_of(m));
    free(CONTAINER_OF(m, struct folder_medium, base));
}

static int make_folders(const char *path, struct err *err) {
    char *start = xstrdup(path);
    int result = 0;
    for (size_t end = 1; result == 0 && path[end - 1]; end++) {
        if (path[end] != '/' && path[end]) continue;
        start[end] = '\0';
        if (mkdir(start, 0700) < 0 && errno != EEXIST)
            result = err_sys(err, "cannot make the folder %s", start);
        start[end] = path[end];
    }
    free(start);
    return result;
}

static int open_files(struct folder_medium *f, const char *path, struct err *err) {
    f->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (f->fd < 0) return err_sys(err, "cannot open the folder %s", path);
    f->base.ledger_fd =
        openat(f->fd, LEDGER_NAME, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    struct stat st;
    if (f->base.ledger_fd < 0 || fstat(f->base.ledger_fd, &st) < 0)
        return err_sys(err, "cannot write in the folder %s", path);
    if (is_ours(&st)) return 0;
    return err_set(err, EACCES, "%s/" LEDGER_NAME " is not private to this user", path);
}

struct medium *medium_open_folder(const char *path, struct err *err) {
    static const struct medium_ops ops = {close_folder,  find,  list,         read_record,
                                          remove_record, stamp, write_record, spare_bytes};
    struct folder_medium *f = xcalloc(1, sizeof *f);
    *f = (struct folder_medium){{&ops, -1}, -1};
    if (make_folders(path, err) == 0 && open_files(f, path, err) == 0) return &f->base;
    close_folder(&f->base);
    return NULL;
}
