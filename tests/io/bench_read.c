/* Measures a running ntx-ioserver: reserving memory, reading its first source through a ring of
 * regions as the worker does, and latency. Compare the reading with `dd iflag=direct` or fio.
 *
 *     build/ntx-ioserver --io direct --listen /tmp/io.sock MODEL &
 *     build/tests/io/bench_read /tmp/io.sock
 */
#include <stdio.h>
#include <stdlib.h>

#include "gpuworker/io/client.h"
#include "shared/log.h"
#include "shared/util.h"

enum { N_REGIONS = 16, REGION_BYTES = 64 << 20, N_TRIPS = 5000, N_POLLS = 1000000 };

static struct io_region regions[N_REGIONS];

static double ns_since(uint64_t start_ns) {
    return (double)(now_ns() - start_ns);
}

static int measure_reserving(struct io_client *io, struct err *err) {
    struct io_region *list[N_REGIONS];
    for (int i = 0; i < N_REGIONS; i++) {
        regions[i].size_bytes = REGION_BYTES;
        list[i] = &regions[i];
    }
    uint64_t start_ns = now_ns();
    if (io_regions_new(io, list, N_REGIONS, false, err) < 0) return -1;
    printf("reserving   %8.2f GB/s\n", (double)N_REGIONS * REGION_BYTES / ns_since(start_ns));
    return 0;
}

static int measure_reading(struct io_client *io, struct err *err) {
    uint32_t n_sources;
    const struct io_source *source = io_sources(io, &n_sources);
    uint64_t size = round_up(source->size_bytes, IO_ALIGN);
    uint64_t n_reads = div_up(size, REGION_BYTES);
    static struct io_read reads[N_REGIONS];
    uint64_t start_ns = now_ns();
    for (uint64_t i = 0; i < n_reads + N_REGIONS; i++) {
        struct io_read *read = &reads[i % N_REGIONS];
        if (i >= N_REGIONS && io_wait(io, read, err) < 0) return -1;
        uint64_t offset = i * REGION_BYTES;
        *read = (struct io_read){.offset = offset,
                                 .size_bytes = min_u64(sub_or_zero(size, offset), REGION_BYTES),
                                 .region = &regions[i % N_REGIONS]};
        if (io_submit(io, read, err) < 0) return -1;
    }
    printf("%-11s %8.2f GB/s\n", source->method, (double)size / ns_since(start_ns));
    return 0;
}

static int measure_latency(struct io_client *io, struct err *err) {
    static struct io_read read = {.size_bytes = IO_ALIGN, .region = &regions[0]};
    uint64_t start_ns = now_ns();
    for (int i = 0; i < N_TRIPS; i++)
        if (io_submit(io, &read, err) < 0 || io_wait(io, &read, err) < 0) return -1;
    printf("4 KiB read  %8.1f us\n", ns_since(start_ns) / N_TRIPS / 1000);

    start_ns = now_ns();
    for (int i = 0; i < N_POLLS; i++)
        if (io_poll(io, 0, err) < 0) return -1;
    printf("idle poll   %8.1f ns\n", ns_since(start_ns) / N_POLLS);
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        log_error("usage: bench_read ADDRESS");
        return 2;
    }
    struct err err;
    struct io_client *io = io_connect(argv[1], &err);
    bool is_measured = io && measure_reserving(io, &err) == 0 && measure_reading(io, &err) == 0 &&
                       measure_latency(io, &err) == 0;
    if (!is_measured) log_error("%s", err.text);
    for (int i = 0; i < N_REGIONS; i++) io_region_free(io, &regions[i]);
    io_close(io);
    return is_measured ? EXIT_SUCCESS : EXIT_FAILURE;
}
