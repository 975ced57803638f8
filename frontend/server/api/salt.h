/* Requests find each other's cached prefixes only if their salts are equal. Otherwise
 * cached_tokens, or the time to the first token, would confirm a guess at another's prompt, token
 * by token. A salt starts as 0, and takes in each thing that sets its request apart. */
#ifndef NTX_FRONTEND_SERVER_API_SALT_H
#define NTX_FRONTEND_SERVER_API_SALT_H

#include <stdint.h>

#include "frontend/text/span.h"
#include "shared/ipc/work_proto.h"

/* By SHA-256, so that no choice of `value` leads to another's salt. `kind` names the value. A
 * salt keeps its WORK_SALT_TRANSIENT, or its lack of it. */
uint64_t salt_add(uint64_t salt, const char *kind, struct span value);

#endif
