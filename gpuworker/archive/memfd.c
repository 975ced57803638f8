/* All records in one memfd, which has no name and goes when its last holder does.
 *
 * A memfd takes memory only where it has been written, so it needs no allocator: it is 2^30 slots
 * of 4 GiB, a record lies in the slot that its key picks, and removing it punches a hole. A slot
 * starts with the record's entry, and the first is the ledger. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpuworker/archive/medium.h"
#include "shared/memory.h"
#include "shared/util.h"

#define SLOT_BYTES ((off_t)1 << 32)
#define N_SLOTS (UINT32_C(1) << 30)
#define RESERVE_BYTES (512 * MIB) /* half of what the worker's own plan leaves free */

static off_t slot_of(struct archive_key key) {
    uint32_t bits;
    memcpy(&bits, key.bytes, sizeof bits);
    return (1 + bits % (N_SLOTS - 1)) * SLOT_BYTES;
}

static bool read_entry(const struct medium *m, off_t slot, struct medium_entry *entry) {
    return pread(m->ledger_fd, entry, sizeof *entry, slot) == (ssize_t)sizeof *entry &&
           slot_of(entry->key) == slot;
}

static bool find(struct medium *m, struct archive_key key, struct medium_entry *entry) {
    return read_entry(m, slot_of(key), entry) && memcmp(&entry->key, &key, sizeof key) == 0;
}

static struct medium_entry *list(struct medium *m, size_t *count) {
    struct medium_entry *entries = NULL;
    *count = 0;
    for (off_t at = 0; (at = lseek(m->ledger_fd, at + SLOT_BYTES, SEEK_DATA)) > 0;) {
        at -= at % SLOT_BYTES;
        entries = xrealloc(entries, *count + 1, sizeof *entries);
        *count += read_entry(m, at, &entries[*count]);
    }
    return entries;
}

static bool read_record(struct medium *m, struct archive_key key, const struct iovec *parts) {
    return medium_transfer(preadv, m->ledger_fd, slot_of(key) + (off_t)sizeof(struct medium_entry),
                           parts);
}

static void remove_record(struct medium *m, struct archive_key key) {
    fallocate(m->ledger_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot_of(key), SLOT_BYTES);
}

static bool write_entry(const struct medium *m, const struct medium_entry *entry) {
    return pwrite(m->ledger_fd, entry, sizeof *entry, slot_of(entry->key)) ==
           (ssize_t)sizeof *entry;
}

static void stamp(struct medium *m, const struct medium_entry *entry) {
    write_entry(m, entry);
}

/* The entry goes first, so that what a killed writer leaves is listed, and leaves in its turn. */
static int write_record(struct medium *m, const struct medium_entry *entry,
                        const struct iovec *parts, struct err *err) {
    if (sizeof *entry + entry->size_bytes > (uint64_t)SLOT_BYTES)
        return err_set(err, EFBIG, "%s is too large a record", format_size(entry->size_bytes).text);
    remove_record(m, entry->key);
    if (write_entry(m, entry) &&
        medium_transfer(pwritev, m->ledger_fd, slot_of(entry->key) + (off_t)sizeof *entry, parts))
        return 0;
    err_format_errno(err, "cannot write to shared memory");
    remove_record(m, entry->key);
    return -1;
}

static int64_t spare_bytes(struct medium *m) {
    (void)m;
    return (int64_t)min_u64(memory_room("").size_bytes, INT64_MAX) - (int64_t)RESERVE_BYTES;
}

static void close_memfd(struct medium *m) {
    close(m->ledger_fd);
    free(m);
}

struct medium *medium_open_memfd(int fd, struct err *err) {
    static const struct medium_ops ops = {close_memfd,   find,  list,         read_record,
                                          remove_record, stamp, write_record, spare_bytes};
    if (fcntl(fd, F_GET_SEALS) < 0) {
        err_format(err, EBADF, "descriptor %d is not a memfd", fd);
        return NULL;
    }
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    struct medium *m = xcalloc(1, sizeof *m);
    *m = (struct medium){&ops, fd};
    return m;
}
