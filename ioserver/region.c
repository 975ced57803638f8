#include "ioserver/region.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "shared/ipc/io_proto.h"
#include "shared/ipc/shm.h"
#include "shared/log.h"
#include "shared/memory.h"
#include "shared/util.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

enum {
    SLICE_BYTES = 8 * SHM_HUGE_PAGE_BYTES,
    HEADROOM_BYTES = 32 << 20, /* left for the kernel's needs and our own */
    SHM_SPARE_FRACTION = 8,    /* of /dev/shm is left to others, who get SIGBUS when it is full */
};

/* What reservations under way have yet to allocate, which the kernel's figures do not show. */
static _Atomic uint64_t promised_bytes;

struct reservation {
    struct region *region;
    const atomic_bool *is_abandoned;
    uint64_t promised_bytes; /* its part of the above */
};

/* Returns what all others have been promised. */
static uint64_t set_promise(struct reservation *reservation, uint64_t size_bytes) {
    uint64_t before = reservation->promised_bytes;
    reservation->promised_bytes = size_bytes;
    return atomic_fetch_add(&promised_bytes, size_bytes - before) - before;
}

static int check_memory(uint64_t size_bytes, uint64_t others_bytes, struct err *err) {
    struct memory_room room = memory_room("");
    uint64_t left = sub_or_zero(room.size_bytes, others_bytes + HEADROOM_BYTES);
    if (size_bytes <= left) return 0;
    return err_set(err, ENOMEM, "cannot reserve %s of memory: %s has only %s left",
                   format_size(size_bytes).text,
                   room.is_set_by_cgroup ? "the cgroup" : "the machine", format_size(left).text);
}

static int check_dev_shm(uint64_t size_bytes, struct err *err) {
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) < 0) return err_sys(err, "cannot use /dev/shm");
    uint64_t total = shm.f_blocks * shm.f_frsize; /* 0: no limit */
    if (total == 0 || size_bytes + total / SHM_SPARE_FRACTION <= shm.f_bavail * shm.f_frsize)
        return 0;
    return err_set(err, ENOSPC, "/dev/shm is too small (%s)", format_size(total).text);
}

/* Huge pages are five times as fast to make as small ones, and cost next to nothing to map, pin
 * and free. Linux gives shared memory none by default, but will build one around any page. */
static bool allocate_huge(int fd, uint8_t *data, size_t start, size_t end) {
    for (size_t at = start; at < end; at += SHM_HUGE_PAGE_BYTES)
        if (pwrite(fd, "", 1, (off_t)at) != 1) return false;
    return madvise(data + start, end - start, MADV_COLLAPSE) == 0;
}

/* Unlike a page fault, a write reports a full file system as an error; and unlike fallocate it
 * leaves pages ready, which the kernel then maps sixteen to a fault. */
static int allocate_small(int fd, size_t start, size_t end, struct err *err) {
    static const uint8_t zeros[64 << 10];
    while (start < end) {
        ssize_t written = pwrite(fd, zeros, min_u64(sizeof zeros, end - start), (off_t)start);
        if (written < 0) return err_sys(err, "cannot reserve shared memory");
        start += (size_t)written;
    }
    return 0;
}

static void map_pages(const volatile uint8_t *data, size_t start, size_t end) {
    for (size_t at = start; at < end; at += IO_ALIGN) (void)data[at];
}

static int populate(struct reservation *reservation, int fd, struct err *err) {
    const struct region *region = reservation->region;
    bool has_huge_pages = true; /* a failed try can be slow, so there is only one */
    for (size_t start = 0, end; start < region->size_bytes; start = end) {
        if (atomic_load(reservation->is_abandoned)) return err_set(err, ECANCELED, "cancelled");
        set_promise(reservation, region->size_bytes - start);
        end = min_u64(start + SLICE_BYTES, region->size_bytes);
        size_t huge_end = round_down(end, SHM_HUGE_PAGE_BYTES);
        has_huge_pages = has_huge_pages && allocate_huge(fd, region->data, start, huge_end);
        if (allocate_small(fd, has_huge_pages ? huge_end : start, end, err) < 0) return -1;
        map_pages(region->data, start, end);
    }
    return 0;
}

static int map_and_populate(struct reservation *reservation, int fd, struct err *err) {
    struct region *region = reservation->region;
    region->data = shm_map(fd, region->size_bytes, PROT_READ | PROT_WRITE, err);
    return region->data ? populate(reservation, fd, err) : -1;
}

/* Gives two descriptors of one new object, which has a name for only as long as that takes. */
static int open_posix(int *read_write, int *read_only, struct err *err) {
    char name[64];
    snprintf(name, sizeof name, "/ntx-%d-%d-%" PRIx64, getpid(), gettid(), now_ns());
    *read_write = shm_open(name, O_RDWR | O_CREAT | O_EXCL, S_IRUSR);
    if (*read_write < 0) return err_sys(err, "cannot use /dev/shm");
    *read_only = shm_open(name, O_RDONLY, 0);
    if (*read_only < 0) {
        err_format_errno(err, "cannot use /dev/shm");
        close(*read_write);
    }
    shm_unlink(name);
    return *read_only < 0 ? -1 : 0;
}

static int reserve_posix(struct reservation *reservation, struct err *err) {
    int fd, read_only;
    if (open_posix(&fd, &read_only, err) < 0) return -1;
    int result = ftruncate(fd, (off_t)reservation->region->size_bytes) < 0
                     ? err_sys(err, "cannot use /dev/shm")
                     : map_and_populate(reservation, fd, err);
    close(fd);
    if (result == 0) return read_only;
    region_release(reservation->region);
    close(read_only);
    return -1;
}

static int reserve_memfd(struct reservation *reservation, struct err *err) {
    struct region *region = reservation->region;
    int fd = shm_create("ntx-region", region->size_bytes, err);
    if (fd < 0) return -1;
    if (map_and_populate(reservation, fd, err) == 0 &&
        (region->is_writable ? shm_seal_writable(fd, err) : shm_seal_read_only(fd, err)) == 0)
        return fd;
    region_release(region);
    close(fd);
    return -1;
}

static int reserve(struct reservation *reservation, struct err *err) {
    size_t size_bytes = reservation->region->size_bytes;
    uint64_t others_bytes = set_promise(reservation, size_bytes);
    if (check_memory(size_bytes, others_bytes, err) < 0) return -1;
    if (reservation->region->is_writable || reservation->region->is_for_dma)
        return reserve_memfd(reservation, err);

    struct err why;
    int fd =
        check_dev_shm(size_bytes + others_bytes, &why) < 0 ? -1 : reserve_posix(reservation, &why);
    if (fd >= 0) return fd;
    fd = reserve_memfd(reservation, err);
    static atomic_flag has_said = ATOMIC_FLAG_INIT;
    if (fd >= 0 && !atomic_flag_test_and_set(&has_said))
        log_note("%s; using memfd instead, which is as fast", why.text);
    return fd;
}

int region_reserve(struct region *region, const atomic_bool *is_abandoned, struct err *err) {
    struct reservation reservation = {region, is_abandoned, 0};
    int fd = reserve(&reservation, err);
    set_promise(&reservation, 0);
    return fd;
}

void region_release(struct region *region) {
    if (region->data) munmap(region->data, region->size_bytes);
    region->data = NULL;
}
