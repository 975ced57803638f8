/* Physical Region Pages, by which a command names its memory one page at a time (NVMe 1.4, 4.3). */
#ifndef NTX_IOSERVER_NVME_PRP_H
#define NTX_IOSERVER_NVME_PRP_H

#include <stdint.h>

#include "ioserver/nvme/spec.h"

enum { PRP_ENTRIES_A_PAGE = NVME_PAGE_BYTES / sizeof(uint64_t) };

/* The entries, in whole pages, that describe a transfer of so many bytes, links included. */
#define PRP_LIST_ENTRIES(size_bytes)                                                               \
    ((((size_bytes) / NVME_PAGE_BYTES - 3) / (PRP_ENTRIES_A_PAGE - 1) + 1) * PRP_ENTRIES_A_PAGE)

/* Fills a command's `prp` for the bytes at `address`, and as much of `list` as that takes. The
 * device knows the list as `list_address`. Both addresses are those of whole pages. */
void prp_describe(uint64_t prp[2], uint64_t address, uint32_t size_bytes, uint64_t *list,
                  uint64_t list_address);

#endif
