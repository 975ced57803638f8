/* Reads the keywords that need no other schema: types, bounds, patterns and lists of values. Each
 * function gives the strictest of what the terms ask. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_SCALARS_H
#define NTX_FRONTEND_TEXT_GRAMMAR_SCALARS_H

#include "frontend/text/grammar/arena.h"
#include "frontend/text/grammar/interner.h"
#include "frontend/text/grammar/rules.h"
#include "frontend/text/grammar/terms.h"

/* Keeps each expression's automaton, as schemas tend to repeat a few. Start from {arena}. */
struct scalars {
    struct arena *arena;
    struct interner expressions;
    struct buffer patterns; /* of const void *, one for each expression */
};

void scalars_fini(struct scalars *scalars);

/* Sets of enum value_type: a value's, those that "type" calls by a name, and what the terms allow.
 */
unsigned scalars_type_of(const json_t *value);
unsigned scalars_types_named(const json_t *name);
int scalars_types(const struct terms *terms, unsigned *types, struct err *err);

void scalars_counts(const struct terms *terms, const char *min_keyword, const char *max_keyword,
                    uint32_t *least, uint32_t *most);

int scalars_number(const struct terms *terms, unsigned types, struct number *number,
                   struct err *err);
int scalars_string(struct scalars *scalars, const struct terms *terms, struct quoted *string,
                   struct err *err);

/* For terms with "enum" or "const": those of the values that the other keywords allow. Sets the
 * shape's literals and types. */
int scalars_literals(struct scalars *scalars, const struct terms *terms, unsigned types,
                     struct shape *shape, struct err *err);

long double scalars_exact(const json_t *number);

/* A value as JSON, in the arena. */
struct span scalars_spell(struct arena *arena, const json_t *value);

#endif
