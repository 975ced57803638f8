/* Preloaded into the worker, this gives the CPU back end a card that others use too. That back end
 * maps with mprotect, and unmaps with a fixed mmap. The file that CARD_FILE names holds a struct
 * card, which the test reads and writes at any time. */

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct card { _Atomic int64_t limit_bytes, mapped_bytes; } * card;

__attribute__((constructor)) static void open_card(void) {
    const char *path = getenv("CARD_FILE");
    int fd = path ? open(path, O_RDWR) : -1;
    card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (card == MAP_FAILED) abort();
    close(fd);
}

int mprotect(void *addr, size_t len, int prot) {
    if (prot == (PROT_READ | PROT_WRITE)) {
        if (card->mapped_bytes + (int64_t)len > card->limit_bytes) {
            errno = ENOMEM;
            return -1;
        }
        card->mapped_bytes += (int64_t)len;
    }
    return (int)syscall(SYS_mprotect, addr, len, prot);
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset) {
    if (prot == PROT_NONE && flags & MAP_FIXED) card->mapped_bytes -= (int64_t)len;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)syscall(SYS_mmap, addr, len, prot, flags, fd, offset);
}

void *mmap64(void *addr, size_t len, int prot, int flags, int fd, off64_t offset)
    __attribute__((alias("mmap")));
