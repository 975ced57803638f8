/* Checks a finished value against rules, however it is spelled and in whatever order. */
#include <stdlib.h>

#include "frontend/text/grammar/scalars.h"

static bool fits_array(const struct array *array, const json_t *value, struct arena *arena) {
    size_t count = json_array_size(value);
    if (count < array->least || count > array->most) return false;
    for (size_t i = 0; i < count; i++) {
        json_t *item = json_array_get(value, i);
        for (size_t j = 0; array->is_unique && j < i; j++, arena->n_steps++)
            if (json_equal(item, json_array_get(value, j))) return false;
        if (!rule_accepts(array_item(array, i), item, arena)) return false;
    }
    return true;
}

static bool fits_member(const struct object *object, const char *name, json_t *value,
                        struct arena *arena) {
    for (uint32_t i = 0; i < object->n_properties; i++)
        if (span_equals(object->properties[i].name, span_of(name)))
            return rule_accepts(object->properties[i].value, value, arena);
    json_t *key = json_string(name);
    bool fits = !object->other_key || rule_accepts(object->other_key, key, arena);
    json_decref(key);
    return fits && rule_accepts(object->other_value, value, arena);
}

static bool fits_object(const struct object *object, json_t *value, struct arena *arena) {
    size_t count = json_object_size(value);
    if (count < object->least || count > object->most) return false;
    for (uint32_t i = 0; i < object->n_properties; i++)
        if (object->properties[i].required &&
            !json_object_get(value, object->properties[i].name.data))
            return false;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        if (!fits_member(object, json_object_iter_key(at), json_object_iter_value(at), arena))
            return false;
    return true;
}

static bool fits_shape(const struct shape *shape, json_t *value, struct arena *arena) {
    if (!(scalars_type_of(value) & shape->types)) return false;
    if (shape->kind == SHAPE_ARRAY) return fits_array(&shape->array, value, arena);
    if (shape->kind == SHAPE_OBJECT) return fits_object(&shape->object, value, arena);
    if (shape->kind == SHAPE_NUMBER) return number_matches(&shape->number, scalars_exact(value));
    if (shape->kind == SHAPE_STRING && quoted_is_any(&shape->string)) return true;
    struct span text = scalars_spell(arena, value);
    if (shape->kind == SHAPE_STRING) return quoted_matches(&shape->string, text);
    return bsearch(&text, shape->literals.texts, shape->literals.count, sizeof text,
                   literals_compare) != NULL;
}

bool rule_accepts(const struct rule *rule, json_t *value, struct arena *arena) {
    struct err ignored;
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (arena_spend(arena, 16, &ignored) == 0 && fits_shape(shape, value, arena)) return true;
    return false;
}
