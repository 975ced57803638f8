/* The best of an indexer's blocks, which are offered in the order of their positions. */
#ifndef NTX_KERNELS_CPU_SHORTLIST_H
#define NTX_KERNELS_CPU_SHORTLIST_H

#include "kernels/select.h"

/* Those that may be among the best. When the list is full, its worse half is dropped. */
struct shortlist {
    uint32_t n_best, count;
    float bar; /* which a later block must exceed */
    struct scored_block {
        uint32_t index;
        float score;
    } blocks[2 * KERN_SELECT_MAX_BEST];
};

void shortlist_begin(struct shortlist *list, uint32_t n_best);

/* A NaN is the lowest score, and the earlier block wins a tie. */
void shortlist_offer(struct shortlist *list, uint32_t index, float score);

/* Leaves the best, in the order of their positions. */
void shortlist_end(struct shortlist *list);

#endif
