#include "gpuworker/serve/calibrate.h"

#include "gpuworker/weights/ceilings.h"
#include "shared/util.h"

/* A few milliseconds of copying tell a PCIe 3 x8 link from a PCIe 5 x16. */
double calibrate_link_gb_s(struct runner *r) {
    struct vram_block block = {0};
    struct err ignored; /* only the expected speed depends on it */
    double gb_s;
    r->vram.limit_bytes = 16 * MIB;
    if (vram_alloc(&r->vram, &block, r->vram.limit_bytes, &ignored) < 0 ||
        ceiling_h2d(&r->transfers, NULL, &block, 0, &gb_s, &ignored) < 0)
        gb_s = MACHINE_TYPICAL_LINK_GB_S;
    vram_release(&r->vram, &block);
    return gb_s;
}

int calibrate_share(struct runner *r, struct err *err) {
    if (!r->share || r->is_share_calibrated) return 0;
    struct balance_rates rates = machine_rates(&r->machine);
    r->is_share_calibrated = weights_load(r->weights).shareable > 0;
    return share_calibrate(r->share, r->weights, &rates, err);
}

struct split calibrate_split(const struct runner *r) {
    struct balance_rates rates = machine_rates(&r->machine);
    return split_start(r->settings->cpu_share, rates.link, rates.cpu);
}
