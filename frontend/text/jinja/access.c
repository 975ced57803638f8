#include "frontend/text/jinja/access.h"

#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/loop.h"

static struct value find_or_undefined(struct vm *vm, const struct dict *dict, struct str name) {
    const struct value *found = dict_find(vm, dict, value_string(name));
    return found ? *found : value_undefined(name);
}

struct value access_member(struct vm *vm, struct value value, struct str name) {
    value_require_defined(vm, value);
    if (vm->lets_lists_change && value.kind == VALUE_LIST &&
        builtin_find(&builtin_list_changes, name))
        return builtin_bind(vm, &builtin_list_changes, name, value);
    if (value_is_indexed(value)) return builtin_bind(vm, &builtin_list_methods, name, value);
    switch (value.kind) {
    case VALUE_STRING: return builtin_bind(vm, &builtin_string_methods, name, value);
    case VALUE_DICT: return builtin_bind(vm, &builtin_dict_methods, name, value);
    case VALUE_LOOP: return loop_attribute(vm, value.loop, name);
    case VALUE_NAMESPACE:
        if (span_starts_with(str_span(name), span_of("_"))) return value_undefined(name);
        return find_or_undefined(vm, value.dict, name);
    case VALUE_MACRO: vm_fail(vm, "a macro's attributes are not supported");
    default: return value_undefined(name);
    }
}

struct value access_attribute(struct vm *vm, struct value value, struct str name) {
    if (value.kind != VALUE_DICT ||
        str_is_among(name,
                     "items keys values get copy fromkeys clear pop popitem setdefault update"))
        return access_member(vm, value, name);
    return find_or_undefined(vm, value.dict, name);
}

static struct value element_at(struct vm *vm, struct value sequence, int64_t index) {
    int64_t length = (int64_t)value_length(vm, sequence);
    if (index < 0) index += length;
    if (index < 0 || index >= length) return value_undefined(str_of("an item past the end"));
    if (sequence.kind != VALUE_STRING) return sequence.list->items[index];
    size_t at = str_offset(vm, sequence.str, (size_t)index);
    return value_string_like(sequence, str_slice(sequence.str, at, str_next(sequence.str, at)));
}

struct value access_item(struct vm *vm, struct value value, struct value key) {
    value_require_defined(vm, value);
    if (value.kind == VALUE_DICT && key.kind != VALUE_LIST && key.kind != VALUE_DICT) {
        const struct value *found = dict_find(vm, value.dict, key);
        if (found) return *found;
    }
    if (value_is_integer(key) && (value_is_indexed(value) || value.kind == VALUE_STRING))
        return element_at(vm, value, key.integer);
    if (key.kind == VALUE_STRING) return access_member(vm, value, key.str);
    return value_undefined(str_of("a missing item"));
}

static int64_t clamp_bound(struct vm *vm, struct value bound, int64_t length, int64_t step,
                           bool is_start) {
    int64_t least = step < 0 ? -1 : 0, most = least + length;
    int64_t index = value_as_int_or(vm, bound, is_start == (step < 0) ? INT64_MAX : INT64_MIN);
    if (index < 0) index += length;
    return index < least ? least : index > most ? most : index;
}

struct value access_slice(struct vm *vm, struct value value, const struct value bounds[3]) {
    bool is_string = value.kind == VALUE_STRING;
    if (!is_string && !value_is_indexed(value)) value_reject(vm, value, "something to slice");
    int64_t length = (int64_t)value_length(vm, value), step = value_as_int_or(vm, bounds[2], 1);
    if (step == 0) vm_fail(vm, "a slice's step cannot be zero");
    if (step > length) step = length + 1; /* so that no index overflows */
    if (step < -length) step = -length - 1;
    int64_t start = clamp_bound(vm, bounds[0], length, step, true);
    int64_t stop = clamp_bound(vm, bounds[1], length, step, false);

    if (step == 1) {
        size_t count = stop > start ? (size_t)(stop - start) : 0;
        if (!is_string)
            return value_list(vm, value.kind,
                              (struct list){count ? value.list->items + start : NULL, count, 0});
        struct str rest = str_from(value.str, str_offset(vm, value.str, (size_t)start));
        return value_string_like(value, str_slice(rest, 0, str_offset(vm, rest, count)));
    }
    struct list all = value_iterate(vm, value), chosen = {0};
    struct writer text = {0};
    for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) {
        if (is_string)
            writer_add(vm, &text, all.items[i].str);
        else
            list_push(vm, &chosen, all.items[i]);
    }
    return is_string ? value_string_like(value, writer_str(&text))
                     : value_list(vm, value.kind, chosen);
}

static struct value path_key(struct str part) {
    enum { MAX_DIGITS = 18 };
    int64_t index = 0;
    if (part.size == 0 || part.size > MAX_DIGITS) return value_string(part);
    for (size_t at = 0; at < part.size; at++) {
        if (part.data[at] < '0' || part.data[at] > '9') return value_string(part);
        index = 10 * index + (part.data[at] - '0');
    }
    return value_int(index);
}

static struct value item_or(struct vm *vm, struct value value, struct value key,
                            struct value fallback) {
    value = access_item(vm, value, key);
    return value.kind == VALUE_UNDEFINED && value_is_given(fallback) ? fallback : value;
}

struct value access_path(struct vm *vm, struct value value, struct value path,
                         struct value fallback) {
    if (!value_is_given(path)) return value;
    if (path.kind != VALUE_STRING) return item_or(vm, value, path, fallback);
    for (size_t start = 0, end; start <= path.str.size; start = end + 1) {
        end = str_find(vm, path.str, str_of("."), start);
        if (end == STR_NOWHERE) end = path.str.size;
        value = item_or(vm, value, path_key(str_slice(path.str, start, end)), fallback);
    }
    return value;
}
