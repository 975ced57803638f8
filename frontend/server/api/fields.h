/* Typed access to the fields of a request. A field that is null counts as absent, and one that is
 * absent leaves its result as it was. Names must be constants, since errors point to them. */
#ifndef NTX_FRONTEND_SERVER_API_FIELDS_H
#define NTX_FRONTEND_SERVER_API_FIELDS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/server/api/error.h"
#include "frontend/text/field.h"
#include "frontend/text/tokens.h"

int field_bool(const json_t *object, const char *name, bool *value, struct api_error *error);
int field_real(const json_t *object, const char *name, double least, double most, float *value,
               struct api_error *error);

/* Also takes a whole number that is written as 5.0. */
int field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                  int64_t *value, struct api_error *error);

/* The value is lent. `type` is JSON_OBJECT, JSON_ARRAY or JSON_STRING. */
int field_typed(const json_t *object, const char *name, json_type type, json_t **value,
                struct api_error *error);

/* Appends a list of token ids, which may be NULL. */
int field_tokens(const json_t *ids, const char *name, uint32_t n_vocab, struct tokens *tokens,
                 struct api_error *error);

#endif
