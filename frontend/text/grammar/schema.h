/* Compiles a JSON schema into rules. They allow only values that the schema does, though not all of
 * those: docs/structured-output.md says which are left out. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_SCHEMA_H
#define NTX_FRONTEND_TEXT_GRAMMAR_SCHEMA_H

#include <jansson.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/grammar/rules.h"
#include "shared/err.h"

/* The rule of the whole value, which some value fits. It keeps nothing of `schema`. */
const struct rule *schema_compile(json_t *schema, struct arena *arena, struct err *err);

#endif
