#include "gpuworker/archive/medium.h"

#include <errno.h>

bool medium_transfer(__typeof__(preadv) *transfer, int fd, off_t at, const struct iovec *parts) {
    for (int i = 0; i < MEDIUM_N_PARTS; i++) {
        for (struct iovec rest = parts[i]; rest.iov_len > 0;) {
            ssize_t count = transfer(fd, &rest, 1, at);
            if (count == 0) errno = EIO;
            if (count <= 0) return false;
            rest = (struct iovec){(char *)rest.iov_base + count, rest.iov_len - (size_t)count};
            at += count;
        }
    }
    return true;
}
