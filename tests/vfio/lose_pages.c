/* lose_pages ADDRESS: gives back the pages of a writable region, and then reads into it. The drive
 * writes to the old pages, which the IOMMU still holds, and reports success. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "gpuworker/io/client.h"
#include "shared/log.h"

static int read_into_lost_pages(struct io_client *io, struct err *err) {
    struct io_region region = {.size_bytes = IO_ALIGN};
    if (io_regions_new(io, &(struct io_region *){&region}, 1, true, err) < 0) return -1;
    if (madvise(region.data, region.size_bytes, MADV_REMOVE) < 0) return err_sys(err, "madvise");
    struct io_read read = {.size_bytes = region.size_bytes, .region = &region};
    return io_submit(io, &read, err) < 0 ? -1 : io_wait(io, &read, err);
}

int main(int argc, char **argv) {
    struct err err = {EINVAL, "usage: lose_pages ADDRESS"};
    struct io_client *io = argc == 2 ? io_connect(argv[1], &err) : NULL;
    bool is_read = io && read_into_lost_pages(io, &err) == 0;
    if (!is_read) log_error("%s", err.text);
    io_close(io);
    return is_read ? EXIT_SUCCESS : EXIT_FAILURE;
}
