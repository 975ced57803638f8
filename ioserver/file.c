#include "ioserver/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdalign.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "ioserver/page_cache.h"
#include "shared/ipc/io_proto.h"
#include "shared/log.h"
#include "shared/util.h"

/* With less than this in the page cache, the misses cost about as much as the hits save. */
static const double MOSTLY_CACHED = 0.75;

const char *const file_method_names[FILE_N_METHODS] = {"auto", "direct", "buffered", "mmap"};

static int check_type(const char *path, mode_t mode, struct err *err) {
    if (S_ISREG(mode) || S_ISBLK(mode)) return 0;
    if (S_ISDIR(mode)) return err_set(err, EISDIR, "%s is a folder, not a model file", path);
    const char *type = S_ISFIFO(mode) ? "pipe" : S_ISSOCK(mode) ? "socket" : "character device";
    return err_set(err, EINVAL, "%s is a %s; a model must be a file or a block device", path, type);
}

/* Opening a pipe blocks and opening a device can act on it, so look first; and again afterwards,
 * in case the path was swapped. Fills `status` and returns the descriptor. */
static int open_checked(const char *path, int flags, struct stat *status, struct err *err) {
    if (stat(path, status) < 0) return err_sys(err, "cannot open %s", path);
    if (check_type(path, status->st_mode, err) < 0) return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK | flags);
    if (fd < 0) return err_sys(err, "cannot open %s", path);
    if (fstat(fd, status) < 0 || fcntl(fd, F_SETFL, flags) < 0)
        err_format_errno(err, "cannot open %s", path);
    else if (check_type(path, status->st_mode, err) == 0)
        return fd;
    close(fd);
    return -1;
}

static bool is_in_memory(const struct file *file) {
    struct statfs system;
    return S_ISREG(file->status.st_mode) && fstatfs(file->fd, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

/* Some file systems accept the flag and refuse the reads, or want them aligned more coarsely. */
static bool can_read_direct(int fd, uint64_t size_bytes) {
    alignas(IO_ALIGN) uint8_t block[IO_ALIGN];
    return pread(fd, block, sizeof block, size_bytes > IO_ALIGN ? IO_ALIGN : 0) >= 0;
}

static int open_direct(const struct file *file) {
    /* Newer kernels accept O_DIRECT on tmpfs, but it is the same copy. */
    if (file->is_in_memory) return -1;
    struct stat status;
    struct err refusal;
    int fd = open_checked(file->path, O_DIRECT, &status, &refusal);
    if (fd < 0) return -1;
    if (status.st_dev == file->status.st_dev && status.st_ino == file->status.st_ino &&
        can_read_direct(fd, file->size_bytes))
        return fd;
    close(fd);
    return -1;
}

static bool try_mapping(struct file *file) {
    if (file->size_bytes == 0) return true;
    void *mapping = mmap(NULL, file->size_bytes, PROT_READ, MAP_SHARED, file->fd, 0);
    if (mapping == MAP_FAILED) return false;
    file->mapping = mapping;
    uint8_t byte;
    return file_read(file, FILE_MMAP, &byte, 1, 0) == 1;
}

static enum file_method fall_back(const struct file *file, const char *refused) {
    static bool has_said; /* shards lie side by side: one line speaks for all */
    log_line(has_said ? LOG_VERBOSE : LOG_NORMAL,
             "%s does not allow %s; reading it through the page cache", file->path, refused);
    has_said = true;
    return FILE_BUFFERED;
}

static enum file_method choose_method(struct file *file, enum file_method wanted) {
    if (wanted == FILE_AUTO) {
        double share = file->is_in_memory ? 1 : page_cache_share(file->fd, file->size_bytes);
        log_debug("%.0f%% of %s is in the page cache", 100 * share, file->path);
        wanted = share >= MOSTLY_CACHED ? FILE_BUFFERED : FILE_DIRECT;
    }
    /* Whatever the method, a peer may ask to bypass the cache. */
    file->direct_fd = open_direct(file);
    if (wanted == FILE_DIRECT && file->direct_fd < 0) return fall_back(file, "O_DIRECT");
    if (wanted == FILE_MMAP && !try_mapping(file)) return fall_back(file, "mmap");
    return wanted;
}

int file_open(struct file *file, const char *path, enum file_method wanted, struct err *err) {
    *file = (struct file){.path = path, .direct_fd = -1};
    file->fd = open_checked(path, 0, &file->status, err);
    if (file->fd < 0) return -1;
    off_t size =
        S_ISBLK(file->status.st_mode) ? lseek(file->fd, 0, SEEK_END) : file->status.st_size;
    if (size < 0) {
        err_format_errno(err, "cannot find the size of %s", path);
        file_close(file);
        return -1;
    }
    file->size_bytes = (uint64_t)size;
    file->is_in_memory = is_in_memory(file);
    file->method = choose_method(file, wanted);
    log_debug("reading %s: %s, %s", path, format_size(file->size_bytes).text,
              file_method_names[file->method]);
    return 0;
}

void file_close(struct file *file) {
    if (file->mapping) munmap((void *)file->mapping, file->size_bytes);
    if (file->direct_fd >= 0) close(file->direct_fd);
    close(file->fd);
}

/* Where the file has been cut or the drive fails, memcpy would get SIGBUS; this gets EFAULT. */
static ssize_t copy_from_mapping(const struct file *file, void *data, size_t size,
                                 uint64_t offset) {
    size = min_u64(size, file->size_bytes - offset);
    struct iovec to = {data, size}, from = {(void *)(file->mapping + offset), size};
    ssize_t count = process_vm_readv(getpid(), &to, 1, &from, 1, 0);
    if (count < 0 && errno == EFAULT) errno = EIO;
    return count;
}

ssize_t file_read(const struct file *file, enum file_method method, void *data, size_t size,
                  uint64_t offset) {
    int fd = method == FILE_DIRECT ? file->direct_fd : file->fd;
    ssize_t count = method == FILE_MMAP ? copy_from_mapping(file, data, size, offset)
                                        : pread(fd, data, size, (off_t)offset);
    return count < 0 ? -errno : count;
}

bool file_read_cached(const struct file *file, void *data, size_t size, uint64_t offset) {
    int flags = file->is_in_memory ? 0 : RWF_NOWAIT; /* which tmpfs refuses */
    return file->method != FILE_DIRECT &&
           preadv2(file->fd, &(struct iovec){data, size}, 1, (off_t)offset, flags) == (ssize_t)size;
}

int file_check_unchanged(const struct file *file, struct err *err) {
    /* A device's time stamps belong to its node and say nothing of its contents. */
    if (S_ISBLK(file->status.st_mode)) return 0;
    /* Not ctime: a file that is renamed, or replaced by another, still holds the same bytes. */
    struct statx now;
    if (statx(file->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE | STATX_MTIME, &now) < 0)
        return err_sys(err, "cannot examine %s", file->path);
    if (now.stx_size == file->size_bytes && now.stx_mtime.tv_sec == file->status.st_mtim.tv_sec &&
        now.stx_mtime.tv_nsec == file->status.st_mtim.tv_nsec)
        return 0;
    return file_blame_change(file, now.stx_size < file->size_bytes ? "cut short" : "changed", err);
}

int file_blame_change(const struct file *file, const char *how, struct err *err) {
    return err_set(err, ESTALE, "%s was %s while in use; start again once it is complete",
                   file->path, how);
}
