/* Preloaded into an ioserver that has no io_uring, this makes each of its threads read 1 MB/s. */

#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    usleep((useconds_t)nbytes);
    return syscall(SYS_pread64, fd, buf, nbytes, offset);
}

ssize_t pread64(int fd, void *buf, size_t nbytes, off64_t offset) __attribute__((alias("pread")));
