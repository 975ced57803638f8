#include "frontend/text/jinja/value.h"

#include "shared/util.h"

struct value value_list(struct vm *vm, enum value_kind kind, struct list items) {
    struct value value = {.kind = kind, .list = vm_alloc(vm, sizeof items)};
    *value.list = items;
    return value;
}

struct value value_dict(struct vm *vm, enum value_kind kind, struct dict entries) {
    struct value value = {.kind = kind, .dict = vm_alloc(vm, sizeof entries)};
    *value.dict = entries;
    return value;
}

struct value value_pair(struct vm *vm, struct value first, struct value second) {
    struct list items = {0};
    list_push(vm, &items, first);
    list_push(vm, &items, second);
    return value_list(vm, VALUE_TUPLE, items);
}

const char *value_type_name(struct value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",      [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",           [VALUE_BOOL] = "a boolean",
        [VALUE_INT] = "an integer",      [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",     [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",       [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a dict's view",  [VALUE_ITERATOR] = "an iterator",
        [VALUE_DICT] = "a dict",         [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",         [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return names[value.kind];
}

void value_require_defined(struct vm *vm, struct value value) {
    if (value.kind == VALUE_UNDEFINED) vm_fail(vm, "'%.*s' is undefined", STR_QUOTED(value.str));
}

void value_reject(struct vm *vm, struct value value, const char *wanted) {
    value_require_defined(vm, value);
    vm_fail(vm, "expected %s, not %s", wanted, value_type_name(value));
}

int64_t value_as_int(struct vm *vm, struct value value) {
    if (!value_is_integer(value)) value_reject(vm, value, "an integer");
    return value.integer;
}

int64_t value_as_int_or(struct vm *vm, struct value value, int64_t otherwise) {
    return value_is_given(value) ? value_as_int(vm, value) : otherwise;
}

double value_as_float(struct vm *vm, struct value value) {
    if (!value_is_number(value)) value_reject(vm, value, "a number");
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct str value_as_str(struct vm *vm, struct value value) {
    if (value.kind != VALUE_STRING) value_reject(vm, value, "a string");
    return value.str;
}

bool value_is_true(struct value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE: return false;
    case VALUE_BOOL:
    case VALUE_INT: return value.integer != 0;
    case VALUE_FLOAT: return value.real != 0;
    case VALUE_STRING: return value.str.size > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW: return value.list->count > 0;
    case VALUE_DICT: return value.dict->keys.count > 0;
    default: return true;
    }
}

/* A long double holds every integer and every float exactly. */
static long double exact(struct value number) {
    return number.kind == VALUE_FLOAT ? (long double)number.real : (long double)number.integer;
}

static size_t common_prefix(struct vm *vm, const struct list *a, const struct list *b) {
    size_t n = 0;
    while (n < a->count && n < b->count && value_equals(vm, a->items[n], b->items[n])) n++;
    return n;
}

static bool dicts_equal(struct vm *vm, const struct dict *a, const struct dict *b) {
    if (a->keys.count != b->keys.count) return false;
    for (size_t i = 0; i < a->keys.count; i++) {
        const struct value *other = dict_find(vm, b, a->keys.items[i]);
        if (!other || !value_equals(vm, a->values.items[i], *other)) return false;
    }
    return true;
}

static bool same_kinds_equal(struct vm *vm, struct value a, struct value b) {
    switch (a.kind) {
    case VALUE_STRING:
        if (a.str.size == b.str.size) str_charge(vm, a.str);
        return str_equals(a.str, b.str);
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
        return a.list->count == b.list->count && common_prefix(vm, a.list, b.list) == a.list->count;
    case VALUE_DICT: return a.dict == b.dict || dicts_equal(vm, a.dict, b.dict);
    case VALUE_ITERATOR: return a.list == b.list;
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    default: vm_fail(vm, "comparing %s with another is not supported", value_type_name(a));
    }
}

bool value_equals(struct vm *vm, struct value a, struct value b) {
    vm_enter(vm);
    bool equal = value_is_number(a) && value_is_number(b)
                     ? exact(a) == exact(b)
                     : a.kind == b.kind && same_kinds_equal(vm, a, b);
    vm_leave(vm);
    return equal;
}

bool value_is_less(struct vm *vm, struct value a, struct value b) {
    vm_step(vm, 1);
    while (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE)) {
        size_t n = common_prefix(vm, a.list, b.list);
        if (n == a.list->count || n == b.list->count) return n < b.list->count;
        a = a.list->items[n];
        b = b.list->items[n];
    }
    if (value_is_number(a) && value_is_number(b)) return exact(a) < exact(b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        str_charge(vm, a.str);
        int order = memcmp(a.str.data, b.str.data, min_u64(a.str.size, b.str.size));
        return order ? order < 0 : a.str.size < b.str.size;
    }
    value_require_defined(vm, a);
    value_require_defined(vm, b);
    vm_fail(vm, "%s and %s have no order", value_type_name(a), value_type_name(b));
}

bool value_contains(struct vm *vm, struct value container, struct value item) {
    if (container.kind == VALUE_STRING)
        return str_find(vm, container.str, value_as_str(vm, item), 0) != STR_NOWHERE;
    if (container.kind == VALUE_DICT) return dict_find(vm, container.dict, item);
    struct list items = value_iterate(vm, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!value_equals(vm, items.items[i], item)) continue;
        if (container.kind == VALUE_ITERATOR)
            *container.list = (struct list){items.items + i + 1, items.count - i - 1, 0};
        return true;
    }
    return false;
}

size_t value_length(struct vm *vm, struct value value) {
    if (value.kind == VALUE_STRING) return str_length(vm, value.str);
    if (value.kind == VALUE_UNDEFINED) return 0;
    if (value.kind == VALUE_DICT) return value.dict->keys.count;
    if (!value_has_list(value) || value.kind == VALUE_ITERATOR)
        value_reject(vm, value, "something with a length");
    return value.list->count;
}

struct list value_iterate(struct vm *vm, struct value value) {
    struct list items = {0};
    if (value_has_list(value)) {
        items = *value.list;
        if (value.kind == VALUE_ITERATOR) value.list->count = 0;
    } else if (value.kind == VALUE_DICT) {
        items = value.dict->keys;
    } else if (value.kind == VALUE_STRING) {
        struct str str = value.str;
        for (size_t at = 0; at < str.size; at = str_next(str, at))
            list_push(vm, &items, value_string(str_slice(str, at, str_next(str, at))));
    } else if (value.kind != VALUE_UNDEFINED) {
        value_reject(vm, value, "something to iterate over");
    }
    return items;
}

void list_push(struct vm *vm, struct list *list, struct value item) {
    list->items = vm_grow(vm, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

struct list list_reversed(struct vm *vm, struct list list) {
    struct list reversed = {0};
    for (size_t i = list.count; i-- > 0;) list_push(vm, &reversed, list.items[i]);
    return reversed;
}

/* A merge sort of indices, since a comparison may fail and qsort could not be left safely. */
static void sort_indices(struct vm *vm, size_t *order, size_t *spare, size_t count,
                         const struct value *keys, bool descending) {
    if (count < 2) return;
    size_t half = count / 2;
    sort_indices(vm, order, spare, half, keys, descending);
    sort_indices(vm, order + half, spare, count - half, keys, descending);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half, out = 0; left < half; out++) {
        bool right_first = right < count &&
                           (descending ? value_is_less(vm, keys[spare[left]], keys[order[right]])
                                       : value_is_less(vm, keys[order[right]], keys[spare[left]]));
        order[out] = right_first ? order[right++] : spare[left++];
    }
}

struct list list_sorted(struct vm *vm, struct list items, struct list keys, bool descending) {
    size_t *order = vm_alloc(vm, 2 * items.count * sizeof *order);
    for (size_t i = 0; i < items.count; i++) order[i] = i;
    sort_indices(vm, order, order + items.count, items.count, keys.items, descending);
    struct list sorted = {0};
    for (size_t i = 0; i < items.count; i++) list_push(vm, &sorted, items.items[order[i]]);
    return sorted;
}

struct value *dict_find(struct vm *vm, const struct dict *dict, struct value key) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        vm_fail(vm, "%s cannot be a key", value_type_name(key));
    const struct value *keys = dict->keys.items;
    vm_step(vm, dict->keys.count / 8);
    for (size_t i = 0; i < dict->keys.count; i++) {
        bool both_strings = key.kind == VALUE_STRING && keys[i].kind == VALUE_STRING;
        if (both_strings && key.str.size != keys[i].str.size) continue;
        if (value_equals(vm, keys[i], key)) return &dict->values.items[i];
    }
    return NULL;
}

void dict_set(struct vm *vm, struct dict *dict, struct value key, struct value value) {
    struct value *old = dict_find(vm, dict, key);
    if (old) {
        *old = value;
        return;
    }
    list_push(vm, &dict->keys, key);
    list_push(vm, &dict->values, value);
}

struct list dict_items(struct vm *vm, const struct dict *dict) {
    struct list items = {0};
    for (size_t i = 0; i < dict->keys.count; i++)
        list_push(vm, &items, value_pair(vm, dict->keys.items[i], dict->values.items[i]));
    return items;
}
