#include "ioserver/nvme/prp.h"

#include <stdbool.h>

#include "shared/util.h"

void prp_describe(uint64_t prp[2], uint64_t address, uint32_t size_bytes, uint64_t *list,
                  uint64_t list_address) {
    uint64_t n_pages = div_up(size_bytes, NVME_PAGE_BYTES);
    prp[0] = address;
    prp[1] = n_pages == 1 ? 0 : n_pages == 2 ? address + NVME_PAGE_BYTES : list_address;
    if (n_pages <= 2) return;

    for (uint64_t page = 1, entry = 0; page < n_pages; entry++) {
        /* The last entry of a page links to the next, unless it can finish the list itself. */
        bool is_link = (entry + 1) % PRP_ENTRIES_A_PAGE == 0 && page + 1 < n_pages;
        list[entry] = is_link ? list_address + (entry + 1) * sizeof *list
                              : address + page++ * NVME_PAGE_BYTES;
    }
}
