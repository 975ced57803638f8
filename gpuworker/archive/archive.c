#include "gpuworker/archive/archive.h"

#include <fcntl.h>
#include <nettle/umac.h>
#include <nettle/version.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpuworker/archive/medium.h"
#include "shared/util.h"

enum {
    FORMAT_VERSION = 1,
    BLOCK_BYTES = 4096, /* what a record takes is a multiple of it */
    /* Making room lists all records, so it frees this part of the limit more than it has to. */
    SLACK_DIVISOR = 32,
};

/* A record from further in the future was written before the clock was set back. */
#define CLOCK_SKEW_NS UINT64_C(60000000000)

struct record_header {
    char magic[4];
    uint32_t version;
    uint64_t size_bytes;
    uint8_t checksum[UMAC64_DIGEST_SIZE];
};

struct archive {
    struct medium *medium;
    uint64_t limit_bytes;
};

/* UMAC runs several times as fast as a drive. Keyed by the record's own key, it also tells a whole
 * record that lies under another's name. */
static struct record_header header_of(struct archive_key key, const void *data, size_t size_bytes) {
    struct record_header header = {{'n', 't', 'x', 'p'}, FORMAT_VERSION, size_bytes, {0}};
    struct umac64_ctx umac;
    umac64_set_key(&umac, key.bytes);
    umac64_update(&umac, size_bytes, data);
#if NETTLE_VERSION_MAJOR >= 4
    umac64_digest(&umac, header.checksum);
#else
    umac64_digest(&umac, sizeof header.checksum, header.checksum);
#endif
    return header;
}

uint64_t archive_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return timespec_ns(now);
}

/* The ledger has the size of all records, for the writers to keep to one limit together. It is
 * raised before a write, and only a count lowers it, so a crash can only leave it too high. */

static int lock_ledger(const struct archive *a, int command, short type) {
    return fcntl(a->medium->ledger_fd, command, &(struct flock){.l_type = type});
}

static uint64_t read_ledger(const struct archive *a) {
    uint64_t total_bytes;
    bool is_read = pread(a->medium->ledger_fd, &total_bytes, sizeof total_bytes, 0) ==
                   (ssize_t)sizeof total_bytes;
    return is_read ? total_bytes : UINT64_MAX;
}

static bool write_ledger(const struct archive *a, uint64_t total_bytes) {
    return pwrite(a->medium->ledger_fd, &total_bytes, sizeof total_bytes, 0) ==
           (ssize_t)sizeof total_bytes;
}

static int compare_use(const void *left, const void *right) {
    const struct medium_entry *a = left, *b = right;
    return (a->used_ns > b->used_ns) - (a->used_ns < b->used_ns);
}

/* The limit, or less where the medium is short. */
static uint64_t most_bytes(const struct archive *a, uint64_t total_bytes) {
    int64_t spare_bytes = a->medium->ops->spare_bytes(a->medium);
    return min_u64(a->limit_bytes, spare_bytes < 0
                                       ? sub_or_zero(total_bytes, (uint64_t)-spare_bytes)
                                       : total_bytes + (uint64_t)spare_bytes);
}

/* Counts the records, and removes some from before `used_ns` if `size_bytes` more would not fit.
 * Returns the size of the rest. */
static uint64_t make_room(const struct archive *a, uint64_t size_bytes, uint64_t used_ns) {
    size_t count;
    struct medium_entry *entries = a->medium->ops->list(a->medium, &count);
    uint64_t total_bytes = 0, latest_ns = archive_now_ns() + CLOCK_SKEW_NS;
    for (size_t i = 0; i < count; i++) {
        total_bytes += round_up(entries[i].size_bytes, BLOCK_BYTES);
        if (entries[i].used_ns > latest_ns) entries[i].used_ns = 0;
    }
    uint64_t room_bytes = most_bytes(a, total_bytes);
    if (size_bytes > room_bytes) size_bytes = 0; /* nothing leaves for one that could never fit */
    if (count && total_bytes + size_bytes > room_bytes) {
        qsort(entries, count, sizeof *entries, compare_use);
        uint64_t goal_bytes = sub_or_zero(room_bytes, size_bytes + room_bytes / SLACK_DIVISOR);
        for (size_t i = 0; i < count && total_bytes > goal_bytes && entries[i].used_ns < used_ns;
             i++) {
            a->medium->ops->remove(a->medium, entries[i].key);
            total_bytes -= round_up(entries[i].size_bytes, BLOCK_BYTES);
        }
    }
    free(entries);
    return total_bytes;
}

/* The limit may be lower than last time. If another worker is writing, the next put sees to it. */
static struct archive *open_on(struct medium *medium, uint64_t limit_bytes) {
    if (!medium) return NULL;
    struct archive *a = xcalloc(1, sizeof *a);
    *a = (struct archive){medium, sub_or_zero(limit_bytes, BLOCK_BYTES)}; /* less the ledger */
    if (lock_ledger(a, F_SETLK, F_WRLCK) == 0) {
        write_ledger(a, make_room(a, 0, UINT64_MAX));
        lock_ledger(a, F_SETLK, F_UNLCK);
    }
    return a;
}

struct archive *archive_open_folder(const char *path, uint64_t limit_bytes, struct err *err) {
    return open_on(medium_open_folder(path, err), limit_bytes);
}

struct archive *archive_open_memfd(int fd, uint64_t limit_bytes, struct err *err) {
    return open_on(medium_open_memfd(fd, err), limit_bytes);
}

void archive_close(struct archive *a) {
    if (!a) return;
    a->medium->ops->close(a->medium);
    free(a);
}

bool archive_has(struct archive *a, struct archive_key key) {
    return a->medium->ops->find(a->medium, key, &(struct medium_entry){0});
}

bool archive_renew(struct archive *a, struct archive_key key, uint64_t used_ns) {
    struct medium_entry entry;
    if (!a->medium->ops->find(a->medium, key, &entry)) return false;
    if (entry.used_ns >= used_ns && entry.used_ns <= archive_now_ns()) return true;
    entry.used_ns = used_ns;
    a->medium->ops->stamp(a->medium, &entry);
    return true;
}

bool archive_get(struct archive *a, struct archive_key key, void *data, size_t size_bytes) {
    struct record_header found;
    struct iovec parts[MEDIUM_N_PARTS] = {{&found, sizeof found}, {data, size_bytes}};
    if (a->medium->ops->read(a->medium, key, parts)) {
        struct record_header expected = header_of(key, data, size_bytes);
        if (memcmp(&found, &expected, sizeof found) == 0) return true;
    }
    a->medium->ops->remove(a->medium, key);
    return false;
}

static bool has_room(const struct archive *a, uint64_t total_bytes, uint64_t size_bytes) {
    return total_bytes <= a->limit_bytes && total_bytes + size_bytes <= most_bytes(a, total_bytes);
}

static int put_locked(struct archive *a, const struct medium_entry *entry,
                      const struct iovec *parts, struct err *err) {
    uint64_t size_bytes = round_up(entry->size_bytes, BLOCK_BYTES), total_bytes = read_ledger(a);
    if (!has_room(a, total_bytes, size_bytes))
        total_bytes = make_room(a, size_bytes, entry->used_ns);
    if (!has_room(a, total_bytes, size_bytes)) return 1;
    if (!write_ledger(a, total_bytes + size_bytes)) return err_sys(err, "cannot write its ledger");
    return a->medium->ops->write(a->medium, entry, parts, err);
}

int archive_put(struct archive *a, struct archive_key key, uint64_t used_ns, const void *data,
                size_t size_bytes, struct err *err) {
    struct record_header header = header_of(key, data, size_bytes);
    struct iovec parts[MEDIUM_N_PARTS] = {{&header, sizeof header}, {(void *)data, size_bytes}};
    if (lock_ledger(a, F_SETLKW, F_WRLCK) < 0) return err_sys(err, "cannot lock its ledger");
    int result =
        put_locked(a, &(struct medium_entry){key, sizeof header + size_bytes, used_ns}, parts, err);
    lock_ledger(a, F_SETLK, F_UNLCK);
    return result;
}
