/* A compiled schema: a graph, perhaps with cycles, that lives in an arena. A rule is the shapes
 * that a value may have; arrays and objects name the rules of their parts. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_RULES_H
#define NTX_FRONTEND_TEXT_GRAMMAR_RULES_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/number.h"
#include "frontend/text/grammar/quoted.h"
#include "frontend/text/span.h"

enum {
    RULE_MAX_SHAPES = 256,
    RULE_MAX_DEPTH = 64, /* of arrays and objects within each other, in an answer */
    RULE_NEVER = RULE_MAX_DEPTH + 1,
    RULE_MAX_UNORDERED = 64, /* of an object's properties, where they may come in any order */
};

enum value_type {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3,
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 7) - 1,
};

struct rule {
    struct shape *shapes; /* a list */
    uint32_t n_shapes;
    /* The nesting of the flattest value that fits, or RULE_NEVER. A value is begun only if there is
     * room for this much, which is why recursion has no dead ends. */
    uint32_t depth;
    bool may_have_sets; /* sets.h */
};

struct literals {
    struct span *texts; /* JSON, in the order of literals_compare */
    uint32_t count;
};

struct array {
    const struct rule **items; /* the last is for all that follow, too */
    uint32_t n_items;
    uint32_t least, most;
    bool is_unique;
};

struct property {
    struct span name;          /* a NUL follows it */
    struct span key, bare_key; /* with the colon; in quotes, and without if that is not ambiguous */
    const struct rule *value;
    bool required;
};

/* The properties come in their order, and then any others. */
struct object {
    struct property *properties;
    uint32_t n_properties;
    uint32_t least, most; /* members; `least` is 0 if the required ones are enough */
    /* NULL if no others are written, though the schema may allow it. */
    const struct rule *other_key;
    const struct rule *other_value;
};

enum shape_kind { SHAPE_LITERALS, SHAPE_NUMBER, SHAPE_STRING, SHAPE_ARRAY, SHAPE_OBJECT };

struct shape {
    struct shape *next;
    enum shape_kind kind;
    unsigned types; /* enum value_type */
    uint32_t depth; /* as for a rule */
    union {
        struct literals literals;
        struct number number;
        struct quoted string;
        struct array array;
        struct object object;
    };
};

static inline const struct rule *array_item(const struct array *array, uint32_t index) {
    return array->items[index < array->n_items ? index : array->n_items - 1];
}

/* For qsort, over struct span: by bytes, and a text before those that it begins. */
int literals_compare(const void *a, const void *b);

/* Sets `depth` throughout a graph in which it is RULE_NEVER. */
void rules_measure(struct rule *const *rules, size_t n_rules);

/* True only if no value can fit both; false may also mean that we could not tell. Call it after
 * rules_measure. The work is counted in the arena, and past its limit the answer is false. */
bool shapes_are_disjoint(const struct shape *a, const struct shape *b, struct arena *arena);

/* Checks a finished value, however it is spelled and in whatever order. Past the arena's limit of
 * work the answer is false. */
bool rule_accepts(const struct rule *rule, json_t *value, struct arena *arena);

#endif
