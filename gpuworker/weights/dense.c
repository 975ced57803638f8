#include "gpuworker/weights/dense.h"

struct dense dense_of(const struct unit *unit, struct residency *where) {
    *where = (struct residency){.n_tensors = unit->n_tensors};
    for (uint64_t i = 0, read_at = 0; i < unit->n_tensors; i++) {
        struct io_extent extent = where->extents[i] = unit->tensors[i].extent;
        where->at[WORK_TIER_VRAM][i] = unit->device_at[i];
        where->at[WORK_TIER_RAM][i] = read_at + io_extent_lead(extent);
        read_at += io_extent_aligned(extent).size_bytes;
    }
    return (struct dense){.unit = unit, .where = where};
}

int dense_take_vram(struct dense *dense, struct vram *vram, struct err *err) {
    if (vram_fill(vram, &dense->vram, err) < 0) return -1;
    dense->where->data[WORK_TIER_VRAM] = dense->vram.data;
    return 0;
}

int dense_read(struct dense *dense, struct transfers *t, struct err *err) {
    dense->where->data[WORK_TIER_RAM] = dense->ram.data;
    return transfers_read(t, dense->where, &dense->ram, err);
}

int dense_copy(const struct dense *dense, struct transfers *t, uint8_t *device, struct err *err) {
    struct activity copy = {TRACE_COPY_FROM_RAM, dense->unit->layer,
                            unit_weight_bytes(dense->unit)};
    if (transfers_begin(t, copy, err) < 0 || transfers_copy(t, dense->where, device, err) < 0)
        return -1;
    return transfers_end(t, err);
}

void dense_leave_vram(struct dense *dense, struct vram *vram) {
    vram_empty(vram, &dense->vram);
    dense->where->data[WORK_TIER_VRAM] = NULL;
}

void dense_leave_ram(struct dense *dense, struct transfers *t) {
    struct err ignored; /* a failed client has nothing under way */
    transfers_wait_for_read(t, dense->where, &ignored);
    transfers_region_free(t, &dense->ram);
    dense->where->data[WORK_TIER_RAM] = NULL;
}
