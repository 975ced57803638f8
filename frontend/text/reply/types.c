#include "frontend/text/reply/types.h"

#include "frontend/text/buffer.h"
#include "frontend/text/grammar/scalars.h"
#include "frontend/text/grammar/terms.h"
#include "shared/util.h"

enum { MAX_SCHEMAS_READ = 256 }; /* for one parameter; $ref may go round in circles */

struct search {
    const json_t *root;
    const char *key;
    int n_read;
    struct parameter found;
    unsigned other_types; /* by additionalProperties */
};

typedef void visitor(struct search *search, const json_t *schema, unsigned *types);

/* Visits a schema, and those that it refers to or combines. */
static void visit_all(struct search *search, const json_t *schema, visitor *visit,
                      unsigned *types) {
    static const char *const choices[] = {"anyOf", "oneOf", "allOf"};
    if (!json_is_object(schema) || ++search->n_read > MAX_SCHEMAS_READ) return;
    visit(search, schema, types);
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        const json_t *branches = json_object_get(schema, choices[i]);
        for (size_t j = 0; j < json_array_size(branches); j++)
            visit_all(search, json_array_get(branches, j), visit, types);
    }
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    json_t *base = (json_t *)search->root;
    if (reference) visit_all(search, terms_resolve(reference, &base), visit, types);
}

static void add_types(struct search *search, const json_t *schema, unsigned *types) {
    (void)search;
    const json_t *type = json_object_get(schema, "type"), *values = json_object_get(schema, "enum");
    const json_t *only = json_object_get(schema, "const");
    *types |= scalars_types_named(type) | (only ? scalars_type_of(only) : 0);
    for (size_t i = 0; i < json_array_size(type); i++)
        *types |= scalars_types_named(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(values); i++)
        *types |= scalars_type_of(json_array_get(values, i));
    if (*types && json_is_true(json_object_get(schema, "nullable"))) *types |= TYPE_NULL;
}

static void find_property(struct search *search, const json_t *schema, unsigned *types) {
    const json_t *properties = json_object_get(schema, "properties");
    const json_t *own = json_object_get(properties, search->key);
    search->found.lists_some |= json_object_size(properties) > 0;
    search->found.is_listed |= own != NULL;
    visit_all(search, own, add_types, types);
    if (!own)
        visit_all(search, json_object_get(schema, "additionalProperties"), add_types,
                  &search->other_types);
}

struct parameter types_of_parameter(const json_t *parameters, struct span key) {
    struct buffer name = {0};
    buffer_append(&name, key);
    buffer_push(&name, '\0');
    struct search search = {.root = parameters, .key = name.data};
    unsigned types = 0;
    visit_all(&search, parameters, find_property, &types);
    buffer_fini(&name);
    if (!search.found.is_listed) types = search.other_types;
    search.found.types = types & TYPE_NUMBER ? types | TYPE_NUMBER : types;
    return search.found;
}
