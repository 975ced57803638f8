#include "frontend/hub/stub.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/hub/files.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

/* Returns its descriptor. */
static int create(const struct cache *cache, const char *name, uint64_t file_bytes,
                  struct hub_files *stubs, struct err *err) {
    name = path_base(name);
    char *path = xasprintf("%s/header-XXXXXX-%s", cache->work, name);
    int fd = mkostemps(path, (int)strlen(name) + 1, O_CLOEXEC);
    files_add(stubs, path);
    stubs->are_stubs = true;
    if (fd >= 0 && ftruncate(fd, (off_t)file_bytes) == 0) return fd;
    err_format(err, EIO, "cannot create %s: %s", path, strerror(errno));
    if (fd >= 0) close(fd);
    return -1;
}

static int write_at(void *fd, uint64_t offset, const void *data, size_t size, struct err *err) {
    errno = ENOSPC; /* if the write is short */
    if (pwrite(*(int *)fd, data, size, (off_t)offset) == (ssize_t)size) return 0;
    return err_sys(err, "cannot store the header");
}

int stub_write(const struct cache *cache, const char *name, const void *header, size_t header_bytes,
               uint64_t file_bytes, struct hub_files *stubs, struct err *err) {
    int fd = create(cache, name, file_bytes, stubs, err);
    if (fd < 0) return -1;
    int status = write_at(&fd, 0, header, header_bytes, err);
    close(fd);
    return status;
}

struct fetch {
    const struct remote *remote;
    const struct remote_file *file;
    int fd;
    struct http_request request;
};

/* A header does not state its size, so the parser says how much more it needs. */
static int read_through(void *context, void *buffer, uint64_t offset, size_t size,
                        struct err *err) {
    struct fetch *f = context;
    f->request.stop_bytes = offset + size;
    if (f->request.have_bytes < offset + size &&
        remote_get(f->remote, f->file, &f->request, err) < 0)
        return -1;
    if (pread(f->fd, buffer, size, (off_t)offset) == (ssize_t)size) return 0;
    return err_sys(err, "cannot read the header back");
}

int stub_fetch(const struct remote *remote, const struct cache *cache,
               const struct remote_file *file, struct hub_files *stubs, struct err *err) {
    struct fetch f = {remote, file, .fd = create(cache, file->name, file->size_bytes, stubs, err)};
    if (f.fd < 0) return -1;
    f.request = (struct http_request){
        .progress = {remote->options, "reading the header", file->size_bytes},
        .write = write_at,
        .context = &f.fd,
    };
    struct gguf *header = gguf_read(read_through, &f, file->size_bytes, err);
    int status = header ? 0 : err_wrap(err, "%s", file->name);
    gguf_free(header);
    close(f.fd);
    return status;
}
