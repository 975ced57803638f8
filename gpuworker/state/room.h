/* Gives a sequence the pages that its slots need, and takes back those that they no longer do. */
#ifndef NTX_GPUWORKER_STATE_ROOM_H
#define NTX_GPUWORKER_STATE_ROOM_H

#include "gpuworker/state/pool.h"
#include "gpuworker/state/sequence.h"

/* Takes back the pages beyond its evaluated nodes, and those behind its window. */
void room_shrink(struct state_pool *pool, struct sequence *seq);

/* Gives it pages for all its pending nodes: on the device, and its own where it is going to write.
 * A long prompt gets its window's pages only pass by pass. Both fail with ENOSPC for lack of room.
 */
int room_fit(struct state_pool *pool, const struct cache_limits *limits, struct sequence *seq,
             struct err *err);
int room_begin_pass(struct state_pool *pool, const struct cache_limits *limits,
                    struct sequence *seq, uint32_t n_nodes, struct err *err);
void room_end_pass(struct state_pool *pool, const struct cache_limits *limits,
                   struct sequence *seq);

/* Takes back all pages of the tables. */
void room_leave(struct state_pool *pool, const struct cache_limits *limits,
                struct page_table tables[STATE_N_KINDS]);

#endif
