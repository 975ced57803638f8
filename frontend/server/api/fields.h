/* Typed access to the fields of a request. A field that is null counts as absent, and one that is
 * absent leaves its result as it was. Names must be constants, since errors point to them. */
#ifndef NTX_FRONTEND_SERVER_API_FIELDS_H
#define NTX_FRONTEND_SERVER_API_FIELDS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/server/api/error.h"
#include "frontend/text/span.h"

/* NULL if it is absent, or if `object` is no object. */
json_t *field_get(const json_t *object, const char *name);

int field_bool(const json_t *object, const char *name, bool *value, struct openai_error *error);
int field_real(const json_t *object, const char *name, double least, double most, float *value,
               struct openai_error *error);

/* Also takes a whole number that is written as 5.0. */
int field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                  int64_t *value, struct openai_error *error);

static inline struct span field_span(const json_t *string) {
    return (struct span){json_string_value(string), json_string_length(string)};
}

/* Whether `value`, which may be NULL or of any type, is this string. */
static inline bool field_is(const json_t *value, const char *text) {
    return json_is_string(value) && span_equals(field_span(value), span_of(text));
}

/* NULL unless `value` is a string without NUL. */
const char *field_text(const json_t *value);

#endif
