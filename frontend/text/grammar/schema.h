/* Compiles a JSON schema into rules. They allow only values that the schema does, though not all of
 * those. docs/api.md says which a user may miss. Also left out are keys and `enum` values in any
 * spelling but the plain one, \u for printable ASCII, and an integer with a point. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_SCHEMA_H
#define NTX_FRONTEND_TEXT_GRAMMAR_SCHEMA_H

#include <jansson.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/grammar/rules.h"
#include "shared/err.h"

/* The rule of the whole value, which some value fits. It keeps nothing of `schema`. */
const struct rule *schema_compile(json_t *schema, struct arena *arena, struct err *err);

#endif
