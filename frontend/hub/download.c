#include "frontend/hub/download.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/hub/files.h"
#include "shared/log.h"
#include "shared/util.h"

enum { CHECK_PIECE_BYTES = 1 << 20 };

struct download {
    const struct remote *remote;
    const struct remote_file *file;
    char *path;
    FILE *stream;           /* unbuffered, and appends */
    struct sha256_ctx hash; /* of all that the stream holds */
    uint64_t hashed_bytes;
};

char *download_path(const struct cache *cache, const struct remote_file *file) {
    return xasprintf("%s/%s.part", cache->work, file->key.text);
}

uint64_t download_missing_bytes(const struct cache *cache, const struct remote_file *file) {
    char *path = download_path(cache, file);
    uint64_t missing_bytes = sub_or_zero(file->size_bytes, path_size(path));
    free(path);
    return missing_bytes;
}

static void add_to_hash(struct download *d, const void *data, size_t size) {
    sha256_update(&d->hash, size, data);
    d->hashed_bytes += size;
}

static int start_again(struct download *d, struct err *err) {
    sha256_init(&d->hash);
    d->hashed_bytes = 0;
    return ftruncate(fileno(d->stream), 0) < 0 ? err_sys(err, "cannot write %s", d->path) : 0;
}

static int hash_earlier_bytes(struct download *d, struct err *err) {
    uint64_t earlier_bytes = path_size(d->path);
    if (earlier_bytes > d->file->size_bytes) return start_again(d, err);
    char *label = xasprintf("checking %s", path_base(d->file->name));
    struct hub_step progress = {d->remote->options, label, earlier_bytes};
    char *piece = xcalloc(CHECK_PIECE_BYTES, 1);
    int result = 0;
    sha256_init(&d->hash);
    while (result == 0 && d->hashed_bytes < earlier_bytes) {
        ssize_t n = pread(fileno(d->stream), piece, CHECK_PIECE_BYTES, (off_t)d->hashed_bytes);
        if (n > 0) add_to_hash(d, piece, (size_t)n);
        result = n > 0 ? progress_report(&progress, d->hashed_bytes, err) : start_again(d, err);
        if (n <= 0) break;
    }
    free(piece);
    free(label);
    return result;
}

static int append(void *context, uint64_t offset, const void *data, size_t size, struct err *err) {
    struct download *d = context;
    if (offset != d->hashed_bytes && start_again(d, err) < 0) return -1;
    if (fwrite(data, 1, size, d->stream) != size) return err_sys(err, "cannot write %s", d->path);
    add_to_hash(d, data, size);
    return 0;
}

static int fetch_rest(struct download *d, struct err *err) {
    if (d->hashed_bytes == d->file->size_bytes) return 0;
    char *label = xasprintf("downloading %s", path_base(d->file->name));
    struct http_request request = {
        .progress = {d->remote->options, label, d->file->size_bytes},
        .have_bytes = d->hashed_bytes,
        .write = append,
        .context = d,
    };
    int result = remote_get(d->remote, d->file, &request, err);
    if (result == 0) result = progress_report(&request.progress, request.have_bytes, err);
    free(label);
    return result;
}

static bool is_intact(struct download *d) {
    const char *expected = d->file->sha256.text;
    return !*expected || strcmp(sha256_finish(&d->hash).text, expected) == 0;
}

static int complete(struct download *d, struct err *err) {
    if (hash_earlier_bytes(d, err) < 0) return -1;
    bool resumed = d->hashed_bytes > 0;
    if (fetch_rest(d, err) < 0) return -1;
    if (is_intact(d)) return 0;
    if (resumed) {
        log_note("the part of %s from an earlier pull is damaged; starting again", d->file->name);
        if (start_again(d, err) < 0 || fetch_rest(d, err) < 0) return -1;
        if (is_intact(d)) return 0;
    }
    unlink(d->path);
    return err_set(
        err, EBADMSG,
        "its SHA-256 is not the one that the server lists, so it was discarded; try again");
}

int download_file(const struct remote *remote, const struct cache *cache,
                  const struct remote_file *file, struct err *err) {
    struct download d = {.remote = remote, .file = file, .path = download_path(cache, file)};
    int result;
    d.stream = fopen(d.path, "a+be");
    if (d.stream) {
        setvbuf(d.stream, NULL, _IONBF, 0);
        result = complete(&d, err);
        if (fclose(d.stream) != 0 && result == 0) result = err_sys(err, "cannot write %s", d.path);
    } else {
        result = err_sys(err, "cannot create %s", d.path);
    }
    free(d.path);
    return result < 0 ? err_wrap(err, "%s", file->name) : 0;
}
