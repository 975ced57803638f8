/* Where an archive's records lie. A medium neither checks nor bounds them. */
#ifndef NTX_GPUWORKER_ARCHIVE_MEDIUM_H
#define NTX_GPUWORKER_ARCHIVE_MEDIUM_H

#include <sys/types.h>
#include <sys/uio.h>

#include "gpuworker/archive/archive.h"

struct medium_entry {
    struct archive_key key;
    uint64_t size_bytes, used_ns;
};

enum { MEDIUM_N_PARTS = 2 }; /* a record is a header and its data */

struct medium {
    const struct medium_ops *ops;
    int ledger_fd; /* whose first 8 bytes, and whose lock, are the archive's */
};

struct medium_ops {
    void (*close)(struct medium *m);

    bool (*find)(struct medium *m, struct archive_key key, struct medium_entry *entry);
    struct medium_entry *(*list)(struct medium *m, size_t *count); /* the caller frees it */
    bool (*read)(struct medium *m, struct archive_key key, const struct iovec *parts);
    void (*remove)(struct medium *m, struct archive_key key);
    void (*stamp)(struct medium *m, const struct medium_entry *entry); /* sets its used_ns */

    /* Under the lock. A write that fails leaves nothing. */
    int (*write)(struct medium *m, const struct medium_entry *entry, const struct iovec *parts,
                 struct err *err);
    /* What it can take without leaving the machine short, or -1 times what it should give back. */
    int64_t (*spare_bytes)(struct medium *m);
};

struct medium *medium_open_folder(const char *path, struct err *err);
struct medium *medium_open_memfd(int fd, struct err *err);

/* Moves all of a record's parts with preadv or pwritev. Sets errno if it cannot. */
bool medium_transfer(__typeof__(preadv) *transfer, int fd, off_t at, const struct iovec *parts);

#endif
