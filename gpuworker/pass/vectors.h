/* Brings a model's vectors from storage into the workspaces, as floats. */
#ifndef NTX_GPUWORKER_PASS_VECTORS_H
#define NTX_GPUWORKER_PASS_VECTORS_H

#include "gpuworker/pass/forward.h"

/* Fills the workspace on `device`, and the share's if there is one. Blocks. */
int vectors_load(const struct forward *f, struct backend *device, struct err *err);

#endif
