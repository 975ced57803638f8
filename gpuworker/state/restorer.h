/* Brings the longest start of a prompt that an archive has into the tree, one prompt at a time.
 * Another thread reads and checks the records, and the caller's copies them to their frames between
 * passes. Whatever goes wrong, the tree just has less of the prompt. */
#ifndef NTX_GPUWORKER_STATE_RESTORER_H
#define NTX_GPUWORKER_STATE_RESTORER_H

#include "gpuworker/state/pool.h"
#include "gpuworker/state/records.h"

struct restorer;

struct restorer *restorer_new(struct archive *archive, struct err *err);
void restorer_free(struct restorer *restorer); /* after restorer_end */

/* From here until restorer_end it uses the prompt's pages, as an open sequence would. */
void restorer_begin(struct restorer *restorer, struct state_pool *pool, struct archive_key identity,
                    const struct prefix_query *query);

/* Takes the next record, if that is read by `until_ns`. Returns whether it is done. */
bool restorer_step(struct restorer *restorer, const struct cache_limits *limits, uint64_t until_ns);

/* At any time. Returns by how many tokens the prompt's start in the tree has grown. */
uint32_t restorer_end(struct restorer *restorer, const struct cache_limits *limits);

#endif
