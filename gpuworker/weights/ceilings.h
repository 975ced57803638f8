/* Measures what each path can do at best, with nothing else to wait for. */
#ifndef NTX_GPUWORKER_WEIGHTS_CEILINGS_H
#define NTX_GPUWORKER_WEIGHTS_CEILINGS_H

#include "gpuworker/model/model.h"
#include "gpuworker/weights/transfer.h"
#include "gpuworker/weights/vram.h"
#include "shared/ipc/cost.h"
#include "shared/util.h"

/* Enough for steady figures. */
#define CEILING_H2D_S 0.25
#define CEILING_STORAGE_S 3.0

#define CEILING_PROBE_BYTES (8 * MIB) /* the least that a probe has in flight, and reads */

/* Copies from `from`, or from a region of its own if that is NULL, into `device`, whose contents
 * are lost. It tries pieces of several sizes for about `seconds` each, and gives the best rate. The
 * device must be idle. */
int ceiling_h2d(struct transfers *transfers, const struct io_region *from,
                const struct vram_block *device, double seconds, double *gb_s, struct err *err);

/* Reads the largest source in order into `ring`, or into a region of its own if that is NULL, past
 * the page cache and for about `seconds`. */
int ceiling_storage(struct io_client *io, const struct io_region *ring, double seconds,
                    double *gb_s, struct err *err);

/* The same in a moment, from a small part of the source. The rate is 0 if that part is a hole, as
 * in a stub, since no drive takes part in reading one. For a mixture the reads are scattered, as
 * its misses are. */
int ceiling_probe_storage(struct io_client *io, const struct model *model, double *gb_s,
                          struct err *err);

/* How many scattered reads of one block it serves in a second. Each n-gram row takes one. */
int ceiling_storage_blocks(struct io_client *io, double *blocks_s, struct err *err);

uint32_t ceiling_largest_source(const struct io_client *io, uint64_t *size_bytes);

/* Sets launch_s and round_trip_s, with kernels that copy a word within `device`. */
int ceiling_launches(struct transfers *transfers, const struct vram_block *device,
                     struct rates *rates, struct err *err);

/* How fast a CPU back end reads 4-bit weights for one token, from about `most_bytes` or less. */
int ceiling_cpu(struct backend *cpu, uint64_t most_bytes, double *gb_s, struct err *err);

#endif
