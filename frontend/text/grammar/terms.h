/* The schemas that one value must satisfy all at once. Adding a schema also adds what its $ref and
 * allOf name, so later stages only have to take the strictest of each keyword. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_TERMS_H
#define NTX_FRONTEND_TEXT_GRAMMAR_TERMS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/buffer.h"
#include "shared/err.h"

enum { TERMS_MAX = 32, TERM_NONE = -1 };

struct term {
    json_t *schema; /* an object, whose keywords have values of the right kinds */
    json_t *base;   /* what "#" means inside it */
    int origin;     /* the term that brought this one in, or TERM_NONE */
    /* These wait for a branch to be chosen, and are then set to NULL. */
    json_t *any_of, *one_of;
    bool constrains; /* by more than $ref and allOf */
};

/* Start from {0}. */
struct terms {
    struct term at[TERMS_MAX];
    int count;
    bool impossible; /* one of the schemas is `false` */
};

/* Adds nothing for NULL. Fails on a keyword that is malformed or that we do not enforce. */
int terms_add(struct terms *terms, json_t *schema, json_t *base, int origin, struct err *err);

/* What a "$ref" points at within `*base`, which becomes the base there; or NULL. */
json_t *terms_resolve(const char *reference, json_t **base);

/* Appends bytes that are equal for lists that are sure to mean the same. */
void terms_identify(const struct terms *terms, struct buffer *identity);

static inline json_t *terms_get(const struct terms *terms, int index, const char *keyword) {
    return json_object_get(terms->at[index].schema, keyword);
}

/* The first value of a keyword in any of the terms, or NULL. */
json_t *terms_find(const struct terms *terms, const char *keyword);

#endif
