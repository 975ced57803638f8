/* Records that outlive the worker, by key: in a folder, or in a memfd that the launcher holds.
 *
 * The records together stay within a size, and the least recently used leave first. Any number of
 * workers may share an archive. A record is read back exactly as it was put, or not at all, so
 * nothing is flushed to the drive: whatever a crash tears fails its checksum.
 *
 * All calls block. Any thread may look and read, while one at a time writes. */
#ifndef NTX_GPUWORKER_ARCHIVE_ARCHIVE_H
#define NTX_GPUWORKER_ARCHIVE_ARCHIVE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

struct archive_key {
    uint8_t bytes[16]; /* of a cryptographic hash */
};

struct archive;

/* Makes the folder if need be. Files in it that are not the archive's are left alone. */
struct archive *archive_open_folder(const char *path, uint64_t limit_bytes, struct err *err);
/* Takes over the descriptor. */
struct archive *archive_open_memfd(int fd, uint64_t limit_bytes, struct err *err);
void archive_close(struct archive *archive);

/* The clock of `used_ns`, which runs on across reboots. */
uint64_t archive_now_ns(void);

/* Whether there is such a record, which may yet prove torn. The second also counts it as used. */
bool archive_has(struct archive *archive, struct archive_key key);
bool archive_renew(struct archive *archive, struct archive_key key, uint64_t used_ns);

/* False if it is missing, or is not what was put with that key and size; it is then removed. */
bool archive_get(struct archive *archive, struct archive_key key, void *data, size_t size_bytes);

/* Returns 1 if there is no room, because a record displaces only those that were used before it. */
int archive_put(struct archive *archive, struct archive_key key, uint64_t used_ns, const void *data,
                size_t size_bytes, struct err *err);

#endif
