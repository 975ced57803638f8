/* The messages between the worker and the ioserver.
 *
 * Every request gets exactly one reply with its kind and id, in any order. A request that cannot be
 * met fails alone. A peer with more than IO_MAX_IN_FLIGHT unanswered is dropped. */
#ifndef NTX_SHARED_IPC_IO_PROTO_H
#define NTX_SHARED_IPC_IO_PROTO_H

#include <stdint.h>

#include "shared/err.h"
#include "shared/ipc/channel.h"
#include "shared/ipc/io_ring.h"

enum {
    IO_VERSION = 5,
    IO_ALIGN = 4096, /* of a read's offset, size and place in its region, and of a region's size */
    IO_MAX_SOURCES = 256,
    IO_MAX_REGIONS = 32768, /* of one peer; Linux allows a process 65,530 mappings */
    IO_MAX_READ_BYTES = 4 << 20,
    IO_MAX_IN_FLIGHT = CHANNEL_SLOTS,
    IO_GATHER_WINDOW_BYTES = 1 << 20,
    IO_RING_BYTES = (sizeof(struct io_ring) + IO_ALIGN - 1) / IO_ALIGN * IO_ALIGN,
};

#define IO_MAX_REGION_BYTES (UINT64_C(16) << 30)

static const struct channel_protocol io_protocol = {"ntx-ioserver", IO_VERSION, 0};

enum io_request_kind {
    IO_DESCRIBE =
        1,         /* -> server, and the descriptor of its trace ring (shared/trace/trace_ring.h) */
    IO_SOURCE,     /* source -> source */
    IO_REGION_NEW, /* new_region -> region, and its descriptor */
    IO_REGION_FREE, /* region; answered once its reads have ended and the memory is let go */
    IO_READ,        /* read; it may end past the source's end by less than IO_ALIGN */
    IO_RING_START,  /* ring; the ioserver then polls it. Nonsense in it drops the peer. */
    IO_RING_STOP,   /* answered once its reads have ended, with the first that failed */
    IO_GATHER,      /* gather */
};

/* Rows of a table, with any size and alignment. Their region is writable. It starts with a window
 * that the ioserver works in, then has the list of their numbers, and then gets the rows. */
struct io_gather {
    uint64_t offset; /* of row 0 in the source */
    uint32_t row_bytes, n_rows;
};

static inline uint32_t *io_gather_list(uint8_t *region) {
    return (uint32_t *)(region + IO_GATHER_WINDOW_BYTES);
}

static inline uint64_t io_gather_row_at(const struct io_gather *gather, uint32_t index) {
    return IO_GATHER_WINDOW_BYTES + sizeof(uint32_t) * gather->n_rows +
           (uint64_t)index * gather->row_bytes;
}

struct io_request {
    uint32_t kind, id;
    union {
        uint32_t source, region;
        struct {
            uint64_t size_bytes;
            uint32_t is_writable;
        } new_region;
        struct {
            uint32_t source, region;
            uint64_t offset, at; /* in the source, and in the region */
            uint32_t size_bytes;
            uint32_t bypass_cache;
        } read;
        struct {
            uint32_t region, n_earlier; /* requests, which it leaves alone */
        } ring;
        struct {
            uint32_t source, region;
            struct io_gather rows;
        } gather;
    };
};

struct io_source {
    char name[256];  /* the path, or its end if that is longer; or "nvme:0000:01:00.0@BLOCK" */
    char method[16]; /* "direct", "buffered", "mmap" or "vfio" */
    uint64_t size_bytes, device, inode, modified_ns;
};

struct io_reply {
    uint32_t kind, id;
    uint32_t has_failed;
    union {
        struct err err;
        struct {
            uint64_t available_bytes; /* of memory, now */
            uint32_t n_sources;
        } server;
        struct io_source source;
        uint32_t region;
    };
};

_Static_assert(sizeof(struct io_request) == 40, "a change of layout needs a new IO_VERSION");
_Static_assert(sizeof(struct io_ring) == 94288, "a change of layout needs a new IO_VERSION");
_Static_assert((int)IO_RING_ALIGN == IO_ALIGN, "the ring's reads are like any other");
_Static_assert(sizeof(struct io_reply) == 784, "a change of layout needs a new IO_VERSION");

#endif
