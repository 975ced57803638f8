/* Copies prefixes from the tree to an archive. The caller's thread only copies pages to host
 * memory, between passes and for as long as it likes; another thread checksums and writes them.
 *
 * It remembers tokens and not nodes, so it holds no page back: one that is lost before its turn is
 * not saved. */
#ifndef NTX_GPUWORKER_STATE_SAVER_H
#define NTX_GPUWORKER_STATE_SAVER_H

#include "gpuworker/state/pool.h"
#include "gpuworker/state/records.h"
#include "shared/log.h"

struct saver;

/* The first record that cannot be saved is logged at `level`. */
struct saver *saver_new(struct archive *archive, enum log_level level, struct err *err);
void saver_free(struct saver *saver); /* what is not written yet never will be */

/* Notes that these tokens have just been used. The latest are saved first. */
void saver_offer(struct saver *saver, struct archive_key identity,
                 const struct prefix_query *query);

bool saver_has_work(const struct saver *saver);

/* Works until all is written or `until_ns` has come, waiting for the drive if `may_wait`. Returns
 * false if it has stopped for lack of that. */
bool saver_work(struct saver *saver, struct state_pool *pool, uint64_t until_ns, bool may_wait);

#endif
