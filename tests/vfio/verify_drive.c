/* verify_drive ADDRESS FILE: compares FILE with the start of a running ntx-ioserver's first source.
 * Reads of many sizes are in flight together, and each gets a new region while the others go on.
 *
 * To check a real drive, run the last two in separate terminals. `dmesg` should then show no DMAR
 * or AMD-Vi fault, and `ntx bench --nvme BDF --ram 0` gives the drive's speed.
 *
 *     make -C build all tests/vfio/verify_drive
 *     sudo build/ntx-ioserver -v --nvme 0000:01:00.0 --listen @verify
 *     sudo build/tests/vfio/verify_drive @verify model.gguf
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpuworker/io/client.h"
#include "shared/log.h"
#include "shared/util.h"

enum { N_LANES = 6 };

/* Around where a command needs a second pointer, a list, and a second page of that list. */
static const uint32_t sizes_in_pages[] = {1, 514, 2, 1024, 3, 513, 33, 1500, 512, 257, 129};

struct lane {
    struct io_region region;
    struct io_read read;
};

struct job {
    struct io_client *io;
    const uint8_t *file;
    uint64_t size_bytes, sent_bytes;
    struct lane lanes[N_LANES];
};

static int start(struct job *job, struct lane *lane, uint64_t size_bytes, struct err *err) {
    lane->region.size_bytes =
        round_up(min_u64(size_bytes, job->size_bytes - job->sent_bytes), IO_ALIGN);
    if (io_regions_new(job->io, &(struct io_region *){&lane->region}, 1, false, err) < 0) return -1;
    lane->read = (struct io_read){
        .offset = job->sent_bytes, .size_bytes = lane->region.size_bytes, .region = &lane->region};
    job->sent_bytes += lane->read.size_bytes;
    return io_submit(job->io, &lane->read, err);
}

static int finish(struct job *job, struct lane *lane, struct err *err) {
    if (!lane->region.data) return 0;
    if (io_wait(job->io, &lane->read, err) < 0) return -1;
    uint64_t offset = lane->read.offset;
    const uint8_t *found = lane->region.data, *wanted = job->file + offset;
    if (memcmp(found, wanted, min_u64(lane->read.size_bytes, job->size_bytes - offset)) != 0) {
        while (*found++ == *wanted++) offset++;
        return err_set(err, EILSEQ, "the drive differs from the file at byte %" PRIu64, offset);
    }
    io_region_free(job->io, &lane->region);
    return 0;
}

static int compare(struct job *job, struct err *err) {
    size_t n = 0;
    for (; job->sent_bytes < job->size_bytes; n++) {
        struct lane *lane = &job->lanes[n % N_LANES];
        uint64_t size_bytes = (uint64_t)sizes_in_pages[n % ARRAY_SIZE(sizes_in_pages)] * IO_ALIGN;
        if (finish(job, lane, err) < 0 || start(job, lane, size_bytes, err) < 0) return -1;
    }
    for (size_t i = 0; i < N_LANES; i++)
        if (finish(job, &job->lanes[(n + i) % N_LANES], err) < 0) return -1;
    printf("all %" PRIu64 " bytes are equal\n", job->size_bytes);
    return 0;
}

static int map_file(struct job *job, const char *path, struct err *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return err_sys(err, "cannot open %s", path);
    job->size_bytes = (uint64_t)lseek(fd, 0, SEEK_END);
    job->file = mmap(NULL, job->size_bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    int result = job->file == MAP_FAILED ? err_sys(err, "cannot map %s", path) : 0;
    close(fd);
    return result;
}

int main(int argc, char **argv) {
    log_init("verify_drive", LOG_NORMAL);
    if (argc != 3) {
        log_error("usage: verify_drive ADDRESS FILE");
        return 2;
    }
    struct job job = {0};
    struct err err;
    bool is_equal = map_file(&job, argv[2], &err) == 0 && (job.io = io_connect(argv[1], &err)) &&
                    compare(&job, &err) == 0;
    if (!is_equal) log_error("%s", err.text);
    io_close(job.io);
    return is_equal ? EXIT_SUCCESS : EXIT_FAILURE;
}
