/* An open model file or block device, and the ways to read it. */
#ifndef NTX_IOSERVER_FILE_H
#define NTX_IOSERVER_FILE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

#include "shared/err.h"

enum file_method { FILE_AUTO, FILE_DIRECT, FILE_BUFFERED, FILE_MMAP, FILE_N_METHODS };

extern const char *const file_method_names[FILE_N_METHODS];

/* Constant once open, so any thread may read through it. */
struct file {
    const char *path;
    enum file_method method; /* never FILE_AUTO */
    int fd;
    int direct_fd;          /* -1 where O_DIRECT is refused */
    const uint8_t *mapping; /* for FILE_MMAP */
    uint64_t size_bytes;
    bool is_in_memory;
    struct stat status; /* when it was opened */
};

/* Takes `wanted` or else the next best method. `path` must stay valid. */
int file_open(struct file *file, const char *path, enum file_method wanted, struct err *err);
void file_close(struct file *file);

/* Like pread, but returns minus an errno on failure. Blocks. */
ssize_t file_read(const struct file *file, enum file_method method, void *data, size_t size,
                  uint64_t offset);

/* Whether all of it came from the page cache, which FILE_DIRECT leaves alone. Never blocks. */
bool file_read_cached(const struct file *file, void *data, size_t size, uint64_t offset);

/* Fails if the contents may have changed since file_open. Asked after a read, it vouches for the
 * bytes read, since the kernel stamps a file before it writes. Never blocks. */
int file_check_unchanged(const struct file *file, struct err *err);

/* Fails, saying that the file was `how`, such as "changed". */
int file_blame_change(const struct file *file, const char *how, struct err *err);

#endif
