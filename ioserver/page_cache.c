#include "ioserver/page_cache.h"

#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shared/util.h"

enum { MAX_SAMPLES = 256 };

/* 1 if the page is cached, 0 if not, or -1. */
static int ask_mincore(int fd, uint64_t offset) {
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, (off_t)offset);
    if (page == MAP_FAILED) return -1;
    unsigned char state;
    int answer = mincore(page, 1, &state) < 0 ? -1 : state & 1;
    munmap(page, 1);
    return answer;
}

static bool is_cached_by_mincore(int fd, uint64_t offset) {
    return ask_mincore(fd, offset) == 1;
}

static bool is_cached_by_reading(int fd, uint64_t offset) {
    char byte;
    return preadv2(fd, &(struct iovec){&byte, 1}, 1, (off_t)offset, RWF_NOWAIT) == 1;
}

double page_cache_share(int fd, uint64_t size_bytes) {
    uint64_t page_bytes = (uint64_t)getpagesize();
    uint64_t n_pages = div_up(size_bytes, page_bytes);
    uint64_t n_samples = min_u64(n_pages, MAX_SAMPLES);
    if (n_samples == 0) return 1;

    /* To a user who could not write to the file, mincore says yes even far past its end. And
     * systemd's filter for services forbids it. */
    bool is_mincore_honest = ask_mincore(fd, n_pages * page_bytes + GIB) == 0;
    bool (*is_cached)(int, uint64_t) =
        is_mincore_honest ? is_cached_by_mincore : is_cached_by_reading;

    /* A read that misses fetches its page: let it fetch no more, and look elsewhere next time. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    uint64_t shift = now_ns() / 1000 % (n_pages / n_samples);
    uint64_t n_cached = 0;
    for (uint64_t i = 0; i < n_samples; i++)
        n_cached += is_cached(fd, (i * n_pages / n_samples + shift) * page_bytes);
    posix_fadvise(fd, 0, 0, POSIX_FADV_NORMAL);
    return (double)n_cached / (double)n_samples;
}
