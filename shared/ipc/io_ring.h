/* The ring through which a device starts reads by itself. It fills a writable region.
 *
 * The device numbers its requests from 1, writes each into its place, and then raises `n_posted`.
 * It reuses a place only when the request before it there has ended. The ioserver looks at the ring
 * between IO_RING_START and IO_RING_STOP, and checks its own copy of each request.
 *
 * A request is needed at once, or it is a guess. Guesses go to the drive in small pieces when it is
 * about to run out of work, until the device says that one is needed after all or drops it.
 *
 * CUDA includes this too, so the words that one side writes for the other are not _Atomic. Each is
 * stored with release and loaded with acquire. */
#ifndef NTX_SHARED_IPC_IO_RING_H
#define NTX_SHARED_IPC_IO_RING_H

#include <stdint.h>

enum { IO_RING_PLACES = 1024, IO_RING_EXTENTS = 3, IO_RING_ALIGN = 4096 };

struct io_ring_extent {
    uint64_t offset, at;
    uint32_t source, size_bytes;
};

/* Each extent is as the read of an io_request, but of any size. */
struct io_ring_request {
    uint32_t region;
    uint32_t rank; /* 0 if it is needed; of guesses, the lowest is the likeliest and goes first */
    struct io_ring_extent extents[IO_RING_EXTENTS];
};

/* The arrays of words hold the number of the latest request in each place of which that is true. */
struct io_ring {
    /* From the device. */
    uint32_t n_posted, padding[15];
    uint32_t needed[IO_RING_PLACES], dropped[IO_RING_PLACES]; /* of guesses */
    struct io_ring_request requests[IO_RING_PLACES];

    /* From the ioserver. A request has ended when nothing more will be written for it. */
    uint32_t ended[IO_RING_PLACES];
    uint64_t read_bytes;
    /* It stays set, and requests may then never end. If the ioserver dies, its peer sets it. */
    uint32_t has_failed;
};

#endif
