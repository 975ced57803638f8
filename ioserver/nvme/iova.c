#include "ioserver/nvme/iova.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

uint64_t iova_take(struct iova_space *space, uint64_t size_bytes, uint64_t alignment) {
    uint64_t address = round_up(space->start, alignment);
    size_t i = 0;
    for (; i < space->n_taken && address + size_bytes > space->taken[i].start; i++)
        address = round_up(space->taken[i].end, alignment);
    if (address + size_bytes > space->end) return 0;

    space->taken = xrealloc(space->taken, space->n_taken + 1, sizeof *space->taken);
    memmove(space->taken + i + 1, space->taken + i, (space->n_taken++ - i) * sizeof *space->taken);
    space->taken[i] = (struct iova_extent){address, address + size_bytes};
    return address;
}

void iova_give_back(struct iova_space *space, uint64_t address) {
    size_t i = 0;
    while (i < space->n_taken && space->taken[i].start != address) i++;
    assert(i < space->n_taken);
    memmove(space->taken + i, space->taken + i + 1, (--space->n_taken - i) * sizeof *space->taken);
}

void iova_fini(struct iova_space *space) {
    free(space->taken);
}
