#include "shared/ipc/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/util.h"

int shm_create(const char *label, size_t size, struct err *err) {
    int fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* With its default mode, any holder could open it again for writing through /proc. */
    if (fd >= 0 && fchmod(fd, S_IRUSR) == 0 && ftruncate(fd, (off_t)size) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0)
        return fd;
    err_format_errno(err, "cannot make %s of shared memory", format_size(size).text);
    if (fd >= 0) close(fd);
    return -1;
}

int shm_seal_writable(int fd, struct err *err) {
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL) < 0) return err_sys(err, "cannot seal shared memory");
    return 0;
}

int shm_seal_read_only(int fd, struct err *err) {
    /* Linux before 5.1 and gVisor do not know this seal; there the mode is the only guard. */
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) < 0 && errno != EINVAL)
        return err_sys(err, "cannot seal shared memory");
    return shm_seal_writable(fd, err);
}

static int write_all(int fd, const uint8_t *data, size_t size, struct err *err) {
    for (size_t at = 0; at < size;) {
        ssize_t written = pwrite(fd, data + at, size - at, (off_t)at);
        if (written < 0) return err_sys(err, "cannot fill shared memory");
        at += (size_t)written;
    }
    return 0;
}

int shm_seal_copy(const void *data, size_t size, struct err *err) {
    int fd = shm_create("ntx-copy", size, err);
    if (fd < 0) return -1;
    /* Not F_SEAL_WRITE: before Linux 6.7 that also forbids shared mappings that only read. */
    if (write_all(fd, data, size, err) == 0 && shm_seal_read_only(fd, err) == 0) return fd;
    close(fd);
    return -1;
}

/* The kernel maps a huge page whole only at an address that is a multiple of its size. */
static void *map_aligned(int fd, size_t size, int protection) {
    if (size < SHM_HUGE_PAGE_BYTES) return mmap(NULL, size, protection, MAP_SHARED, fd, 0);
    size = round_up(size, (size_t)getpagesize());
    uint8_t *room =
        mmap(NULL, size + SHM_HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return MAP_FAILED;
    size_t before = round_up((uintptr_t)room, SHM_HUGE_PAGE_BYTES) - (uintptr_t)room;
    if (before > 0) munmap(room, before);
    munmap(room + before + size, SHM_HUGE_PAGE_BYTES - before);
    void *data = mmap(room + before, size, protection, MAP_SHARED | MAP_FIXED, fd, 0);
    if (data == MAP_FAILED) munmap(room + before, size);
    return data;
}

void *shm_map(int fd, size_t size, int protection, struct err *err) {
    struct stat status;
    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size < size) {
        err_format(err, EPROTO, "shared memory is smaller than the %zu bytes promised", size);
        return NULL;
    }
    void *data = map_aligned(fd, size, protection);
    if (data != MAP_FAILED) return data;
    err_format_errno(err, "cannot map %s of shared memory", format_size(size).text);
    return NULL;
}
