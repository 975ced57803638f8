/* Keeps how often each of a model's experts is used from one start to the next, so that loading
 * puts the favourites in VRAM and the rarest on storage.
 *
 * Each model has a file in the user's state folder, experts/ID: the line "ntx-use-counts 1", then
 * for each expert its uses in eighths as 16 bits, and then 64 bits of checksum, all little-endian.
 * It holds no text and no name. A file that is missing, torn, another model's or of another version
 * counts as no use. */
#ifndef NTX_GPUWORKER_WEIGHTS_USE_COUNTS_H
#define NTX_GPUWORKER_WEIGHTS_USE_COUNTS_H

#include "gpuworker/plan/miss_curve.h"
#include "gpuworker/weights/expert_cache.h"

/* What the saved counts promise. */
struct miss_curve use_counts_misses(const struct model *model, const struct io_client *io);

/* Before the caches are first filled. Without this call, the next two do nothing. */
void use_counts_load(struct expert_cache *x);

/* If there are new uses. A failure only loses them. */
void use_counts_save(struct expert_cache *x);

/* The same, at most once a minute, for a worker that may be killed. */
void use_counts_save_if_due(struct expert_cache *x);

#endif
