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
    struct vram_block *block = dense->pack ? &dense->pack->vram : &dense->vram;
    if (!block->is_filled && vram_fill(vram, block, err) < 0) return -1;
    if (dense->pack) dense->pack->n_present++;
    dense->where->data[WORK_TIER_VRAM] = block->data + dense->pack_at;
    return 0;
}

int dense_read(struct dense *dense, struct transfers *t, struct err *err) {
    dense->where->data[WORK_TIER_RAM] = dense->ram.data;
    return transfers_read(t, dense->where, &dense->ram, READ_NEEDED, err);
}

int dense_copy(const struct dense *dense, struct transfers *t, uint8_t *device, struct err *err) {
    struct activity copy = {TRACE_COPY_FROM_RAM, dense->unit->layer,
                            unit_weight_bytes(dense->unit)};
    if (transfers_begin(t, copy, err) < 0 || transfers_copy(t, dense->where, device, err) < 0)
        return -1;
    return transfers_end(t, err);
}

void dense_leave_vram(struct dense *dense, struct vram *vram) {
    if (!dense->pack)
        vram_empty(vram, &dense->vram);
    else if (dense_is_in_vram(dense) && --dense->pack->n_present == 0)
        vram_empty(vram, &dense->pack->vram);
    dense->where->data[WORK_TIER_VRAM] = NULL;
}

void dense_leave_ram(struct dense *dense, struct transfers *t) {
    struct err ignored; /* a failed client has nothing under way */
    transfers_wait_for_read(t, dense->where, &ignored);
    transfers_region_free(t, &dense->ram);
    dense->where->data[WORK_TIER_RAM] = NULL;
}
