#include "frontend/text/grammar/rules.h"

#include "shared/util.h"

/* How far inside two objects to look for the property that tells them apart. */
enum { MAX_TAG_DEPTH = 3 };

int literals_compare(const void *a, const void *b) {
    const struct span *x = a, *y = b;
    int order = memcmp(x->data, y->data, min_u64(x->size, y->size));
    return order ? order : (x->size > y->size) - (x->size < y->size);
}

static uint32_t array_depth(const struct array *array) {
    uint32_t inner = 0;
    uint64_t n_values = 0;
    for (uint32_t i = 0; i < min_u64(array->least, array->n_items); i++)
        inner = max_u64(inner, array->items[i]->depth);
    for (const struct shape *item = array->items[0]->shapes; item; item = item->next)
        n_values += item->kind == SHAPE_LITERALS ? item->literals.count : UINT32_MAX;
    return array->is_unique && array->n_items == 1 && n_values < array->least ? RULE_NEVER : inner;
}

static uint32_t object_depth(const struct object *object) {
    uint32_t inner = 0, n_at_depth[RULE_NEVER + 1] = {0};
    for (uint32_t i = 0; i < object->n_properties; i++) {
        const struct property *property = &object->properties[i];
        if (property->required) inner = max_u64(inner, property->value->depth);
        n_at_depth[property->value->depth]++;
    }
    if (object->other_key)
        n_at_depth[max_u64(object->other_key->depth, object->other_value->depth)] += object->least;
    uint32_t enough = 0;
    for (uint64_t count = n_at_depth[0]; count < object->least && enough < RULE_NEVER;)
        count += n_at_depth[++enough];
    return max_u64(inner, enough);
}

/* By the depths known so far. */
static uint32_t shape_depth(const struct shape *shape) {
    if (shape->kind != SHAPE_ARRAY && shape->kind != SHAPE_OBJECT) return 0;
    uint32_t inner =
        shape->kind == SHAPE_ARRAY ? array_depth(&shape->array) : object_depth(&shape->object);
    return min_u64(inner + 1, RULE_NEVER);
}

/* Round k settles every depth up to k, so there are at most RULE_MAX_DEPTH + 2. */
void rules_measure(struct rule *const *rules, size_t n_rules) {
    for (bool changed = true; changed;) {
        changed = false;
        for (size_t i = n_rules; i-- > 0;) {
            for (struct shape *shape = rules[i]->shapes; shape; shape = shape->next) {
                shape->depth = shape_depth(shape);
                if (shape->depth >= rules[i]->depth) continue;
                rules[i]->depth = shape->depth;
                changed = true;
            }
        }
    }
}

static bool can_afford(struct arena *arena, uint64_t n_steps) {
    struct err ignored;
    return arena_spend(arena, n_steps, &ignored) == 0;
}

static bool literals_are_disjoint(const struct literals *a, const struct literals *b) {
    for (uint32_t i = 0, j = 0; i < a->count && j < b->count;) {
        int order = literals_compare(&a->texts[i], &b->texts[j]);
        if (order == 0) return false;
        i += order < 0;
        j += order > 0;
    }
    return true;
}

static bool lies_below(const struct number *a, const struct number *b) {
    return a->high.value < b->low.value ||
           (a->high.value == b->low.value && (a->high.exclusive || b->low.exclusive));
}

static bool disjoint(const struct shape *a, const struct shape *b, int depth, struct arena *arena);

static bool rules_are_disjoint(const struct rule *a, const struct rule *b, int depth,
                               struct arena *arena) {
    for (const struct shape *x = a->shapes; x; x = x->next)
        for (const struct shape *y = b->shapes; y; y = y->next)
            if (!disjoint(x, y, depth, arena)) return false;
    return true;
}

static const struct rule *value_at(const struct object *object, struct span name) {
    for (uint32_t i = 0; i < object->n_properties; i++)
        if (span_equals(object->properties[i].name, name)) return object->properties[i].value;
    return object->other_value;
}

/* Whether `a` requires a property with a value that `b` does not allow there. */
static bool has_tag(const struct object *a, const struct object *b, int depth,
                    struct arena *arena) {
    for (uint32_t i = 0; i < a->n_properties && can_afford(arena, b->n_properties + 1); i++) {
        const struct property *tag = &a->properties[i];
        if (tag->required && rules_are_disjoint(tag->value, value_at(b, tag->name), depth, arena))
            return true;
    }
    return false;
}

static bool disjoint(const struct shape *a, const struct shape *b, int depth, struct arena *arena) {
    unsigned shared = a->types & b->types;
    if (!can_afford(arena, 1)) return false;
    if (!shared || a->depth == RULE_NEVER || b->depth == RULE_NEVER) return true;
    if (a->kind != b->kind) return false;
    switch (a->kind) {
    case SHAPE_LITERALS: /* equal arrays and objects may be spelt differently */
        return !(shared & (TYPE_ARRAY | TYPE_OBJECT)) &&
               can_afford(arena, a->literals.count + b->literals.count) &&
               literals_are_disjoint(&a->literals, &b->literals);
    case SHAPE_NUMBER:
        return lies_below(&a->number, &b->number) || lies_below(&b->number, &a->number);
    case SHAPE_STRING: return a->string.most < b->string.least || b->string.most < a->string.least;
    case SHAPE_ARRAY: return a->array.most < b->array.least || b->array.most < a->array.least;
    default:
        return depth < MAX_TAG_DEPTH && (has_tag(&a->object, &b->object, depth + 1, arena) ||
                                         has_tag(&b->object, &a->object, depth + 1, arena));
    }
}

bool shapes_are_disjoint(const struct shape *a, const struct shape *b, struct arena *arena) {
    return disjoint(a, b, 0, arena);
}
