#include "frontend/text/grammar/terms.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/text/grammar/arena.h"
#include "shared/util.h"

enum expectation {
    ANYTHING,
    TEXT,
    NUMBER,
    BOUND,
    FLAG,
    COUNT,
    LIST,
    BRANCHES,
    NAMES,
    MAP,
    REFUSED
};

/* Every keyword that constrains, from draft 4 to 2020-12. All others are annotations. */
static const struct keyword {
    const char *name;
    enum expectation expects;
} KEYWORDS[] = {
    {"$dynamicRef", REFUSED},
    {"$recursiveRef", REFUSED},
    {"$ref", TEXT},
    {"additionalItems", ANYTHING},
    {"additionalProperties", ANYTHING},
    {"allOf", BRANCHES},
    {"anyOf", BRANCHES},
    {"const", ANYTHING},
    {"contains", REFUSED},
    {"dependencies", REFUSED},
    {"dependentRequired", REFUSED},
    {"dependentSchemas", REFUSED},
    {"discriminator", ANYTHING},
    {"enum", LIST},
    {"exclusiveMaximum", BOUND},
    {"exclusiveMinimum", BOUND},
    {"format", TEXT},
    {"if", REFUSED},
    {"items", ANYTHING},
    {"maxItems", COUNT},
    {"maxLength", COUNT},
    {"maxProperties", COUNT},
    {"maximum", NUMBER},
    {"minItems", COUNT},
    {"minLength", COUNT},
    {"minProperties", COUNT},
    {"minimum", NUMBER},
    {"multipleOf", NUMBER},
    {"not", REFUSED},
    {"oneOf", BRANCHES},
    {"pattern", TEXT},
    {"patternProperties", MAP},
    {"prefixItems", LIST},
    {"properties", MAP},
    {"propertyNames", ANYTHING},
    {"required", NAMES},
    {"type", ANYTHING},
    {"unevaluatedItems", REFUSED},
    {"unevaluatedProperties", REFUSED},
    {"uniqueItems", FLAG},
};

static bool is_count(const json_t *value) {
    double count = json_number_value(value);
    return json_is_number(value) && count >= 0 && count == floor(count);
}

static bool is_names(const json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_string(json_array_get(value, i))) return false;
    return json_is_array(value);
}

/* What the value should have been, or NULL if it is that. */
static const char *unmet(enum expectation expects, const json_t *value) {
    switch (expects) {
    case TEXT: return json_is_string(value) ? NULL : "a string";
    case NUMBER: return json_is_number(value) ? NULL : "a number";
    case BOUND: return json_is_number(value) || json_is_boolean(value) ? NULL : "a number";
    case FLAG: return json_is_boolean(value) ? NULL : "true or false";
    case COUNT: return is_count(value) ? NULL : "a whole number, 0 or more";
    case LIST: return json_is_array(value) ? NULL : "an array";
    case BRANCHES: return json_array_size(value) ? NULL : "an array of one or more schemas";
    case NAMES: return is_names(value) ? NULL : "an array of strings";
    case MAP: return json_is_object(value) ? NULL : "an object";
    default: return NULL;
    }
}

/* How zod writes a value that cannot be given. */
static bool allows_nothing(const json_t *schema) {
    const json_t *negated = json_object_get(schema, "not");
    return json_is_false(schema) || json_is_true(negated) ||
           (json_is_object(negated) && json_object_size(negated) == 0);
}

static int check_keywords(struct term *term, struct err *err) {
    for (size_t i = 0; i < ARRAY_SIZE(KEYWORDS); i++) {
        const char *name = KEYWORDS[i].name;
        const json_t *value = json_object_get(term->schema, name);
        if (!value) continue;
        if (KEYWORDS[i].expects == REFUSED)
            return err_set(err, EINVAL, "\"%s\" is not supported", name);
        const char *wanted = unmet(KEYWORDS[i].expects, value);
        if (wanted) return err_set(err, EINVAL, "\"%s\" must be %s", name, wanted);
        term->constrains |= strcmp(name, "$ref") != 0 && strcmp(name, "allOf") != 0;
    }
    return 0;
}

static json_t *base_within(json_t *schema, json_t *outer_base) {
    const char *id = json_string_value(json_object_get(schema, "$id"));
    return id && id[0] && id[0] != '#' ? schema : outer_base;
}

/* Decodes one part of a JSON pointer in a URI fragment (RFC 6901), and returns where it ends. */
static const char *read_part(const char *at, struct buffer *part) {
    for (part->size = 0; *at && *at != '/'; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_push(part, *++at == '0' ? '~' : '/');
        } else if (at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buffer_push(part, strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else {
            buffer_push(part, *at);
        }
    }
    buffer_push(part, '\0');
    return at;
}

static json_t *child_named(json_t *parent, const char *name) {
    if (!json_is_array(parent)) return json_object_get(parent, name);
    int64_t index;
    struct err ignored;
    if (parse_int(name, 0, INT32_MAX, &index, &ignored) < 0) return NULL;
    return json_array_get(parent, index);
}

static bool is_local(const char *reference) {
    return reference[0] == '#' && (!reference[1] || reference[1] == '/');
}

json_t *terms_resolve(const char *reference, json_t **base) {
    json_t *target = is_local(reference) ? *base : NULL;
    struct buffer part = {0};
    for (const char *at = reference + 1; target && *at;) {
        at = read_part(at + 1, &part);
        target = child_named(target, part.data);
        *base = base_within(target, *base);
    }
    buffer_fini(&part);
    return target;
}

static int add_reference(struct terms *terms, const char *reference, int origin, struct err *err) {
    if (!is_local(reference))
        return err_set(err, EINVAL,
                       "\"$ref\" must point into the schema, as \"#/$defs/NAME\" does, "
                       "but is \"%.100s\"",
                       reference);
    json_t *base = terms->at[origin].base, *target = terms_resolve(reference, &base);
    if (!target) return err_set(err, EINVAL, "\"$ref\" \"%.100s\" points at nothing", reference);
    return terms_add(terms, target, base, origin, err);
}

int terms_add(struct terms *terms, json_t *schema, json_t *base, int origin, struct err *err) {
    terms->impossible |= allows_nothing(schema);
    if (!schema || json_is_true(schema) || allows_nothing(schema)) return 0;
    if (!json_is_object(schema)) return err_set(err, EINVAL, "a schema is an object or a boolean");
    for (int i = origin; i != TERM_NONE; i = terms->at[i].origin)
        if (terms->at[i].schema == schema)
            return err_set(err, EINVAL, "\"$ref\" leads back to itself with no value in between");
    for (int i = 0; i < terms->count; i++)
        if (terms->at[i].schema == schema) return 0;
    if (terms->count == TERMS_MAX)
        return err_set(err, EINVAL, "more than %d schemas apply to one value", TERMS_MAX);

    int index = terms->count++;
    struct term *term = &terms->at[index];
    *term = (struct term){.schema = schema,
                          .base = base_within(schema, base),
                          .origin = origin,
                          .any_of = json_object_get(schema, "anyOf"),
                          .one_of = json_object_get(schema, "oneOf")};
    if (check_keywords(term, err) < 0) return -1;

    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (reference && add_reference(terms, reference, index, err) < 0) return -1;
    json_t *all = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        if (terms_add(terms, json_array_get(all, i), term->base, index, err) < 0) return -1;
    return 0;
}

void terms_identify(const struct terms *terms, struct buffer *identity) {
    uint32_t impossible = terms->impossible;
    LIST_PUSH(identity, impossible);
    for (int i = 0; i < terms->count && !impossible; i++) {
        uintptr_t addresses[] = {(uintptr_t)terms->at[i].schema, (uintptr_t)terms->at[i].base};
        if (terms->at[i].constrains) LIST_PUSH(identity, addresses);
    }
}

json_t *terms_find(const struct terms *terms, const char *keyword) {
    json_t *value = NULL;
    for (int i = 0; i < terms->count && !value; i++) value = terms_get(terms, i, keyword);
    return value;
}
