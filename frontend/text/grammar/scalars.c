#include "frontend/text/grammar/scalars.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/text/field.h"
#include "frontend/text/grammar/formats.h"
#include "frontend/text/json.h"
#include "shared/util.h"

void scalars_fini(struct scalars *scalars) {
    interner_fini(&scalars->expressions);
    buffer_fini(&scalars->patterns);
}

unsigned scalars_types_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < ARRAY_SIZE(known) && json_is_string(name); i++)
        if (strcmp(known[i].name, json_string_value(name)) == 0) return known[i].types;
    return 0;
}

static int add_type(const json_t *name, unsigned *types, struct err *err) {
    *types |= scalars_types_named(name);
    if (scalars_types_named(name)) return 0;
    return err_set(err, EINVAL,
                   "\"type\" must be null, boolean, integer, number, string, array or object");
}

int scalars_types(const struct terms *terms, unsigned *types, struct err *err) {
    *types = TYPE_ANY;
    for (int i = 0; i < terms->count; i++) {
        const json_t *type = terms_get(terms, i, "type");
        if (!type) continue;
        unsigned named = 0;
        if (!json_is_array(type) && add_type(type, &named, err) < 0) return -1;
        for (size_t j = 0; j < json_array_size(type); j++)
            if (add_type(json_array_get(type, j), &named, err) < 0) return -1;
        *types &= named;
    }
    return 0;
}

void scalars_counts(const struct terms *terms, const char *min_keyword, const char *max_keyword,
                    uint32_t *least, uint32_t *most) {
    *least = 0;
    *most = LENGTH_UNBOUNDED;
    for (int i = 0; i < terms->count; i++) {
        /* No context is long enough to tell larger counts from INT32_MAX. */
        const json_t *min = terms_get(terms, i, min_keyword),
                     *max = terms_get(terms, i, max_keyword);
        if (min) *least = max_u64(*least, fmin(json_number_value(min), INT32_MAX));
        if (max) *most = min_u64(*most, fmin(json_number_value(max), INT32_MAX));
    }
}

long double scalars_exact(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number)
                                   : json_real_value(number);
}

/* `inwards` is 1 for a lower bound and -1 for an upper. */
static void tighten(struct number_bound *bound, const json_t *limit, bool exclusive, int inwards) {
    if (!limit) return;
    long double value = scalars_exact(limit);
    if (value * inwards > bound->value * inwards || (value == bound->value && exclusive))
        *bound = (struct number_bound){value, exclusive};
}

/* Before draft 6, and in OpenAPI 3.0, "exclusiveMinimum" is true or false. */
static void add_bounds(struct number_bound *bound, const json_t *limit, const json_t *exclusive,
                       int inwards) {
    tighten(bound, limit, json_is_true(exclusive), inwards);
    if (json_is_number(exclusive)) tighten(bound, exclusive, true, inwards);
}

int scalars_number(const struct terms *terms, unsigned types, struct number *number,
                   struct err *err) {
    *number = (struct number){.low = {-INFINITY, false}, .high = {INFINITY, false}};
    if (!(types & TYPE_FRACTION)) number_add_factor(number, 1);
    for (int i = 0; i < terms->count; i++) {
        add_bounds(&number->low, terms_get(terms, i, "minimum"),
                   terms_get(terms, i, "exclusiveMinimum"), 1);
        add_bounds(&number->high, terms_get(terms, i, "maximum"),
                   terms_get(terms, i, "exclusiveMaximum"), -1);
        const json_t *factor = terms_get(terms, i, "multipleOf");
        if (factor && !number_add_factor(number, scalars_exact(factor)))
            return err_set(err, EINVAL,
                           "\"multipleOf\" must be above 0, with at most 18 digits on either side "
                           "of the point");
    }
    return 0;
}

/* What both `known` and the expression take. */
static const struct pattern *intersect(struct scalars *scalars, const struct pattern *known,
                                       struct span source, struct err *err) {
    if (source.size == 0) return known;
    if (arena_spend(scalars->arena, source.size, err) < 0) return NULL;
    struct buffer key = {0};
    uintptr_t address = (uintptr_t)known;
    LIST_PUSH(&key, address);
    buffer_append(&key, source);
    uint32_t id = interner_add(&scalars->expressions, key.data, key.size);
    buffer_fini(&key);
    if (id == LIST_COUNT(&scalars->patterns, const void *)) {
        const void *made = pattern_new(source, false, known, scalars->arena, err);
        if (!made) return NULL;
        LIST_PUSH(&scalars->patterns, made);
    }
    return LIST_ITEMS(&scalars->patterns, const void *)[id];
}

/* Where a format and a pattern have nothing in common, the pattern says what its author means by
 * the format: zod's "time" has no zone. */
int scalars_string(struct scalars *scalars, const struct terms *terms, struct quoted *string,
                   struct err *err) {
    *string = QUOTED_ANY;
    scalars_counts(terms, "minLength", "maxLength", &string->least, &string->most);
    for (int i = 0; i < terms->count; i++) {
        struct span source = field_span(terms_get(terms, i, "pattern"));
        string->pattern = intersect(scalars, string->pattern, source, err);
        if (!string->pattern) return err_wrap(err, "\"pattern\" \"%.100s\"", source.data);
    }
    for (int i = 0; i < terms->count; i++) {
        const char *format = field_span(terms_get(terms, i, "format")).data;
        const struct pattern *both =
            intersect(scalars, string->pattern, span_of(format_expression(format)), err);
        if (!both) return err_wrap(err, "\"format\" \"%.100s\"", format);
        if (!pattern_is_empty(both) || !terms_find(terms, "pattern")) string->pattern = both;
    }
    return quoted_prepare(string, scalars->arena, err);
}

unsigned scalars_type_of(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return TYPE_OBJECT;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_STRING: return TYPE_STRING;
    case JSON_INTEGER: return TYPE_INTEGER;
    case JSON_REAL: return fmod(json_real_value(value), 1) == 0 ? TYPE_INTEGER : TYPE_FRACTION;
    case JSON_NULL: return TYPE_NULL;
    default: return TYPE_BOOLEAN;
    }
}

struct span scalars_spell(struct arena *arena, const json_t *value) {
    /* 1.0 equals 1, so the two must have one spelling. */
    bool whole = json_is_real(value) && scalars_type_of(value) == TYPE_INTEGER &&
                 fabs(json_real_value(value)) < 0x1p63;
    json_t *text =
        whole ? json_sprintf("%lld", (long long)json_real_value(value)) : json_to_text(value);
    struct span spelling = {arena_copy(arena, field_span(text)), json_string_length(text)};
    json_decref(text);
    return spelling;
}

static bool same_value(const json_t *a, const json_t *b) {
    if (json_is_number(a) && json_is_number(b)) return scalars_exact(a) == scalars_exact(b);
    return json_equal(a, b);
}

/* Whether every "const" and "enum" has the value, which was taken from `source`. */
static bool all_list(const struct terms *terms, const json_t *value, const json_t *source,
                     struct arena *arena) {
    for (int i = 0; i < terms->count; i++) {
        const json_t *only = terms_get(terms, i, "const"), *list = terms_get(terms, i, "enum");
        if (only && !same_value(only, value)) return false;
        if (!list || list == source) continue;
        size_t at = 0;
        while (at < json_array_size(list) && !same_value(json_array_get(list, at), value)) at++;
        arena->n_steps += at;
        if (at == json_array_size(list)) return false;
    }
    return true;
}

static int refuse_keywords_of_parts(const struct terms *terms, struct err *err) {
    static const char *const keywords[] = {"items",         "prefixItems",   "minItems",
                                           "maxItems",      "properties",    "additionalProperties",
                                           "required",      "propertyNames", "patternProperties",
                                           "minProperties", "maxProperties", "uniqueItems"};
    for (size_t i = 0; i < ARRAY_SIZE(keywords); i++)
        if (terms_find(terms, keywords[i]))
            return err_set(err, EINVAL,
                           "\"%s\" is not supported beside an \"enum\" or \"const\" "
                           "of arrays or objects",
                           keywords[i]);
    return 0;
}

int scalars_literals(struct scalars *scalars, const struct terms *terms, unsigned types,
                     struct shape *shape, struct err *err) {
    struct number number;
    struct quoted string = QUOTED_ANY;
    if (scalars_number(terms, types, &number, err) < 0) return -1;
    if ((types & TYPE_STRING) && scalars_string(scalars, terms, &string, err) < 0) return -1;

    const json_t *only = terms_find(terms, "const"),
                 *list = only ? NULL : terms_find(terms, "enum");
    size_t count = only ? 1 : json_array_size(list);
    struct literals *literals = &shape->literals;
    literals->texts = arena_alloc(scalars->arena, count, sizeof *literals->texts);
    for (size_t i = 0; i < count; i++) {
        if (arena_spend(scalars->arena, 200, err) < 0) return -1;
        const json_t *value = only ? only : json_array_get(list, i);
        unsigned type = scalars_type_of(value);
        if (!(type & types) || !all_list(terms, value, list, scalars->arena)) continue;
        struct span text = scalars_spell(scalars->arena, value);
        if ((type & TYPE_NUMBER) && !number_matches(&number, scalars_exact(value))) continue;
        if (type == TYPE_STRING && !quoted_matches(&string, text)) continue;
        literals->texts[literals->count++] = text;
        shape->types |= type;
    }
    qsort(literals->texts, literals->count, sizeof *literals->texts, literals_compare);
    return shape->types & (TYPE_ARRAY | TYPE_OBJECT) ? refuse_keywords_of_parts(terms, err) : 0;
}
