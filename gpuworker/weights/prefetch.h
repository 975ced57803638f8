/* Fetches experts before a router has chosen them. In a pass of so many tokens that the next
 * layer's are all but sure to be needed, that keeps the link and the storage busy between layers.
 * In other passes it refills RAM. */
#ifndef NTX_GPUWORKER_WEIGHTS_PREFETCH_H
#define NTX_GPUWORKER_WEIGHTS_PREFETCH_H

#include "gpuworker/weights/expert_cache.h"

struct prefetch {      /* zeroed, it has fetched nothing */
    uint32_t n_tokens; /* to guess for; 0 if guessing would not pay */
    uint32_t count;
    struct expert *experts[KERN_MAX_EXPERTS]; /* held in the tier that they are going to */
    enum work_tier origins[KERN_MAX_EXPERTS];
};

/* Decides whether to guess the next layer's experts, by how right it would have been about these.
 * `n_uses` is each one's in this pass. */
void prefetch_judge(struct prefetch *prefetch, const struct expert_cache *x, uint32_t layer,
                    uint32_t n_tokens, const uint32_t *n_uses);

/* Starts moving the likely experts of the layer after `layer` from `from` to the tier above. They
 * take at most half of its slots, so the present layer can always go on. A later call adds those
 * for which there is room by then. */
int prefetch_start(struct prefetch *prefetch, struct expert_cache *x, uint32_t layer,
                   enum work_tier from, struct err *err);

/* Lets go of them all, and cancels the reads that have not begun. */
void prefetch_release(struct prefetch *prefetch, struct expert_cache *x);

/* An expert that leaves VRAM is lost unless RAM has a copy, even where the two could hold all. If
 * the drive is idle, this starts reading back up to `count` of those. */
int prefetch_warm(struct expert_cache *x, uint32_t count, struct err *err);

#endif
