/* Sorts a request's fields into those that ntx reads, those that cannot change an answer, those
 * that would change it but are not supported, and those that it has never heard of. */
#ifndef NTX_FRONTEND_SERVER_API_SCREEN_H
#define NTX_FRONTEND_SERVER_API_SCREEN_H

#include "frontend/server/api/api.h"

/* Refuses the third kind, and logs each name of the last kind once. Adds to `body` the fields that
 * Ollama's `options` stand for. Any thread may call it. */
int screen_fields(enum api_route route, json_t *body, struct api_error *error);

#endif
