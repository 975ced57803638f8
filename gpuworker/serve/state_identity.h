/* A hash of all that a sequence's state depends on besides its tokens. Saved state is found only
 * under the identity that it was computed with, so whatever can change a bit of it belongs here. */
#ifndef NTX_GPUWORKER_SERVE_STATE_IDENTITY_H
#define NTX_GPUWORKER_SERVE_STATE_IDENTITY_H

#include "gpuworker/archive/archive.h"
#include "gpuworker/serve/runner.h"

/* Of the target, once it is loaded and its layers are chosen. It reads samples of the weights. */
int state_identity(const struct runner *runner, struct archive_key *identity, struct err *err);

#endif
