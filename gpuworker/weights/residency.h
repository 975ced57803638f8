/* Where one unit of weights is now: in its block of VRAM, its region of RAM, both or neither. */
#ifndef NTX_GPUWORKER_WEIGHTS_RESIDENCY_H
#define NTX_GPUWORKER_WEIGHTS_RESIDENCY_H

#include "gpuworker/model/model.h"
#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"

struct home {
    const struct unit *unit;
    struct vram_block vram;
    struct host_region ram; /* the tensors' aligned reads, one after the other */
    struct io_read reads[KERN_MAX_MATRICES];
    bool is_on_cpu; /* it is in RAM, and passes compute it there */
    bool is_unused; /* no pass reads it */
};

uint64_t unit_ram_bytes(const struct unit *unit);

static inline bool home_is_in_ram(const struct home *home) {
    return home->ram.io.data != NULL;
}

static inline bool home_is_only_in_ram(const struct home *home) {
    return home_is_in_ram(home) && !home->vram.is_filled;
}

static inline bool home_is_streamed(const struct home *home) {
    return !home->vram.is_filled && !home->is_on_cpu && !home->is_unused;
}

/* Starts reading the unit into its region, and waits for that. */
int home_read(struct home *home, struct io_client *io, struct err *err);
int home_wait(const struct home *home, struct io_client *io, struct err *err);

const uint8_t *home_tensor_in_ram(const struct home *home, uint32_t tensor);

/* Starts copying the unit from its region to `device`. */
int home_copy(const struct home *home, struct link *link, uint8_t *device, struct err *err);

#endif
