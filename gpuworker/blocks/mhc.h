/* Hyper-connections of the kind in kernels/mhc.h. Families reach them through hyper.h. */
#ifndef NTX_GPUWORKER_BLOCKS_MHC_H
#define NTX_GPUWORKER_BLOCKS_MHC_H

#include "gpuworker/model/builder.h"

/* As hyper_begin. */
void add_mhc(struct builder *b, uint32_t layer, const char *prefix, bool is_head);

#endif
