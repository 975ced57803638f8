/* The shell's ulimits, whose faults show far from their cause. */
#ifndef NTX_FRONTEND_CLI_LIMITS_H
#define NTX_FRONTEND_CLI_LIMITS_H

#include "shared/err.h"

/* Takes all the descriptors that we may have, and fails if the daemons could not start on them. */
int limits_check(struct err *err);

/* Adds the limit that may have caused `failure`, if one is set. */
void limits_explain(struct err *failure);

#endif
