#include "gpuworker/weights/residency.h"

uint64_t unit_ram_bytes(const struct unit *unit) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        total += io_extent_aligned(unit->tensors[i].extent).size_bytes;
    return total;
}

int home_read(struct home *home, struct io_client *io, struct err *err) {
    size_t at = 0;
    for (uint32_t i = 0; i < home->unit->n_tensors; at += home->reads[i++].size_bytes) {
        struct io_extent extent = home->unit->tensors[i].extent;
        if (io_submit_extent(io, &home->reads[i], extent, &home->ram.io, at, err) < 0) return -1;
    }
    return 0;
}

int home_wait(const struct home *home, struct io_client *io, struct err *err) {
    for (uint32_t i = 0; i < home->unit->n_tensors; i++)
        if (io_wait(io, &home->reads[i], err) < 0) return -1;
    return 0;
}

const uint8_t *home_tensor_in_ram(const struct home *home, uint32_t tensor) {
    return home->ram.io.data + home->reads[tensor].at +
           io_extent_lead(home->unit->tensors[tensor].extent);
}

int home_copy(const struct home *home, struct link *link, uint8_t *device, struct err *err) {
    const struct unit *unit = home->unit;
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        if (link_copy(link, device + unit->device_at[i], home_tensor_in_ram(home, i),
                      unit->tensors[i].extent.size_bytes, err) < 0)
            return -1;
    return 0;
}
