/* All the state of one program: its pages of each kind, and the tree that keeps them for prefixes.
 */
#ifndef NTX_GPUWORKER_STATE_POOL_H
#define NTX_GPUWORKER_STATE_POOL_H

#include "gpuworker/state/prefix_tree.h"

struct state_pool {
    struct state_layout layout;
    struct pages *pages[STATE_N_KINDS]; /* NULL for a kind that the layout lacks */
    struct prefix_tree *tree;
};

struct cache_limits {
    struct page_limits kinds[STATE_N_KINDS];
    uint32_t n_states; /* sequences that may have a recurrent state of their own */
};

#endif
