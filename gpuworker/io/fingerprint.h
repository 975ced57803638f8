/* Tells apart two tunings of one model, whose headers can be equal. Names and dates would not do,
 * since a copy on another machine is the same model, and reading it all would take minutes. So it
 * hashes samples, read from the same open files as the weights: some spread over the first shard,
 * and one of every tensor, since a tuning may change only a few. */
#ifndef NTX_GPUWORKER_IO_FINGERPRINT_H
#define NTX_GPUWORKER_IO_FINGERPRINT_H

#include "gpuworker/io/client.h"
#include "shared/ipc/work_proto.h"
#include "shared/model/gguf.h"

/* Of the model that starts at the ioserver's first source, and has this header there. Blocks. */
int fingerprint_take(struct io_client *io, const struct gguf *header,
                     struct work_fingerprint *fingerprint, struct err *err);

#endif
