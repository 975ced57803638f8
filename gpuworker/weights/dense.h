/* The policy for dense units. Every pass reads each of them once, in the same order, so no cache
 * would ever hit: the plan gives each its memory for good, and the rest go through staging.h. */
#ifndef NTX_GPUWORKER_WEIGHTS_DENSE_H
#define NTX_GPUWORKER_WEIGHTS_DENSE_H

#include "gpuworker/model/model.h"
#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"

/* One block of VRAM for units that come and go together, as a draft model's do. Those are so small
 * that a block for each could double what they take. */
struct dense_pack {
    struct vram_block vram;
    uint32_t n_present; /* it is filled while there are any */
};

struct dense {
    const struct unit *unit;
    struct residency *where;
    struct vram_block vram; /* unless it lies in a pack, so far from the start */
    struct dense_pack *pack;
    size_t pack_at;
    struct io_region ram;
    bool is_on_cpu; /* it is in RAM, and passes compute it there */
    bool is_unused; /* no program has it */
};

/* With no memory yet. It fills in `where`. */
struct dense dense_of(const struct unit *unit, struct residency *where);

static inline bool dense_is_in_vram(const struct dense *dense) {
    return residency_is_in(dense->where, WORK_TIER_VRAM);
}

static inline bool dense_is_in_ram(const struct dense *dense) {
    return residency_is_in(dense->where, WORK_TIER_RAM);
}

static inline bool dense_is_streamed(const struct dense *dense) {
    return dense->unit->kind == UNIT_MOVABLE && !dense_is_in_vram(dense) && !dense->is_on_cpu &&
           !dense->is_unused;
}

/* Gives it its place in VRAM, for the caller to fill. */
int dense_take_vram(struct dense *dense, struct vram *vram, struct err *err);
/* Starts reading it into `ram`, which the caller has made. */
int dense_read(struct dense *dense, struct transfers *t, struct err *err);
/* Starts copying it from RAM to `device`, as a batch of its own. */
int dense_copy(const struct dense *dense, struct transfers *t, uint8_t *device, struct err *err);

/* Both accept a unit that is not there. */
void dense_leave_vram(struct dense *dense, struct vram *vram);
void dense_leave_ram(struct dense *dense, struct transfers *t);

#endif
