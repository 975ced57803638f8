/* The methods of Python's strings, lists and dicts. */
#include "frontend/text/jinja/access.h"
#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/format.h"
#include "frontend/text/jinja/unicode.h"
#include "shared/util.h"

enum search { SEARCH_BACKWARDS = 1, SEARCH_MUST_FIND = 2 };
enum character_class { CLASS_ALPHA, CLASS_ALNUM, CLASS_DIGIT, CLASS_SPACE };
enum dict_part { DICT_KEYS, DICT_VALUES, DICT_ITEMS };

/* Markup escapes the arguments of these methods, in ways that differ between its versions. */
static struct str plain_self(struct vm *vm, const struct invocation *call) {
    if (call->self.markup) vm_fail(vm, "this method is not supported for a string marked safe");
    return call->self.str;
}

static struct value string_strip(struct vm *vm, const struct invocation *call) {
    bool has_set = value_is_given(call->arg[0]);
    struct str set = has_set ? value_as_str(vm, call->arg[0]) : str_of("");
    return value_string_like(call->self,
                             str_strip(vm, call->self.str, has_set ? &set : NULL, call->variant));
}

static struct value string_recase(struct vm *vm, const struct invocation *call) {
    return value_string_like(call->self, unicode_recase(vm, call->self.str, call->variant));
}

static struct value string_replace(struct vm *vm, const struct invocation *call) {
    return value_string(str_replace(vm, plain_self(vm, call), value_as_str(vm, call->arg[0]),
                                    value_as_str(vm, call->arg[1]),
                                    value_as_int_or(vm, call->arg[2], -1)));
}

static struct str as_separator(struct vm *vm, struct value value) {
    if (value_as_str(vm, value).size == 0) vm_fail(vm, "the separator is empty");
    return value.str;
}

/* The space nearest to `side`, or STR_NOWHERE. */
static size_t find_space(struct vm *vm, struct str str, enum str_side side) {
    for (size_t at = side == STR_LEFT ? 0 : str.size; side == STR_LEFT ? at < str.size : at > 0;) {
        vm_step(vm, 1);
        if (side == STR_RIGHT) at = str_previous(str, at);
        if (unicode_is_space(str_code(str, at))) return at;
        if (side == STR_LEFT) at = str_next(str, at);
    }
    return STR_NOWHERE;
}

static size_t find_from(struct vm *vm, struct str str, struct str needle, enum str_side side) {
    return side == STR_LEFT ? str_find(vm, str, needle, 0) : str_find_last(vm, str, needle);
}

static struct value string_split(struct vm *vm, const struct invocation *call) {
    enum str_side side = call->variant;
    bool at_space = !value_is_given(call->arg[0]);
    struct str rest = call->self.str;
    struct str separator = at_space ? str_of("") : as_separator(vm, call->arg[0]);
    struct list parts = {0};
    for (int64_t most = value_as_int_or(vm, call->arg[1], -1);; most -= most > 0) {
        if (at_space) rest = str_strip(vm, rest, NULL, side);
        if (most == 0) break;
        size_t at = at_space ? find_space(vm, rest, side) : find_from(vm, rest, separator, side);
        if (at == STR_NOWHERE) break;
        struct str before = str_slice(rest, 0, at);
        struct str after = str_from(rest, at_space ? str_next(rest, at) : at + separator.size);
        list_push(vm, &parts, value_string_like(call->self, side == STR_LEFT ? before : after));
        rest = side == STR_LEFT ? after : before;
    }
    if (!at_space || rest.size > 0) list_push(vm, &parts, value_string_like(call->self, rest));
    return value_list(vm, VALUE_LIST, side == STR_LEFT ? parts : list_reversed(vm, parts));
}

static struct value string_splitlines(struct vm *vm, const struct invocation *call) {
    struct str str = call->self.str;
    struct list lines = {0};
    str_charge(vm, str);
    for (size_t start = 0, next; start < str.size; start = next) {
        size_t end = start;
        while (end < str.size && !unicode_is_line_break(str_code(str, end)))
            end = str_next(str, end);
        next = end < str.size ? str_next(str, end) : end;
        next += span_starts_with(str_span(str_from(str, end)), span_of("\r\n"));
        struct str line = str_slice(str, start, value_is_true(call->arg[0]) ? next : end);
        list_push(vm, &lines, value_string_like(call->self, line));
    }
    return value_list(vm, VALUE_LIST, lines);
}

static struct value string_partition(struct vm *vm, const struct invocation *call) {
    struct str str = plain_self(vm, call), separator = as_separator(vm, call->arg[0]);
    size_t start = find_from(vm, str, separator, call->variant), end = start + separator.size;
    if (start == STR_NOWHERE) start = end = call->variant == STR_LEFT ? str.size : 0;
    struct list parts = {0};
    list_push(vm, &parts, value_string(str_slice(str, 0, start)));
    list_push(vm, &parts, value_string(str_slice(str, start, end)));
    list_push(vm, &parts, value_string(str_from(str, end)));
    return value_list(vm, VALUE_TUPLE, parts);
}

/* The part between the arguments `start` and `end`. False if the start is past the end. */
static bool searched_part(struct vm *vm, const struct invocation *call, struct str *part) {
    *part = call->self.str;
    if (!value_is_given(call->arg[1]) && !value_is_given(call->arg[2])) return true;
    *part = access_slice(vm, call->self, (struct value[3]){call->arg[1], call->arg[2]}).str;
    int64_t length = (int64_t)str_length(vm, call->self.str);
    int64_t start = value_as_int_or(vm, call->arg[1], 0);
    int64_t end = value_as_int_or(vm, call->arg[2], length);
    if (start < 0) start += length;
    if (end < 0) end += length;
    return start <= 0 || (start <= length && start <= end);
}

static bool has_affix(struct vm *vm, struct str str, struct str affix, enum str_side side) {
    str_charge(vm, affix);
    if (affix.size > str.size) return false;
    size_t start = side == STR_LEFT ? 0 : str.size - affix.size;
    return str_equals(str_slice(str, start, start + affix.size), affix);
}

static struct value string_has_affix(struct vm *vm, const struct invocation *call) {
    struct value affix = call->arg[0];
    struct list choices = affix.kind == VALUE_TUPLE ? *affix.list : (struct list){&affix, 1, 1};
    struct str part;
    bool exists = searched_part(vm, call, &part);
    for (size_t i = 0; i < choices.count; i++)
        if (has_affix(vm, part, value_as_str(vm, choices.items[i]), call->variant))
            return value_bool(exists);
    return value_bool(false);
}

static struct value string_remove_affix(struct vm *vm, const struct invocation *call) {
    struct str str = plain_self(vm, call), affix = value_as_str(vm, call->arg[0]);
    if (!has_affix(vm, str, affix, call->variant)) return call->self;
    return value_string(call->variant == STR_LEFT ? str_from(str, affix.size)
                                                  : str_slice(str, 0, str.size - affix.size));
}

static struct value string_find(struct vm *vm, const struct invocation *call) {
    struct str str = call->self.str, needle = value_as_str(vm, call->arg[0]), part;
    enum str_side side = call->variant & SEARCH_BACKWARDS ? STR_RIGHT : STR_LEFT;
    size_t at = searched_part(vm, call, &part) ? find_from(vm, part, needle, side) : STR_NOWHERE;
    if (at != STR_NOWHERE)
        return value_int(
            (int64_t)str_length(vm, str_slice(str, 0, (size_t)(part.data - str.data) + at)));
    if (call->variant & SEARCH_MUST_FIND) vm_fail(vm, "'%.*s' was not found", STR_QUOTED(needle));
    return value_int(-1);
}

static struct value string_count(struct vm *vm, const struct invocation *call) {
    struct str needle = value_as_str(vm, call->arg[0]), part;
    if (!searched_part(vm, call, &part)) return value_int(0);
    if (needle.size == 0) return value_int((int64_t)str_length(vm, part) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = str_find(vm, part, needle, at)) != STR_NOWHERE; at += needle.size)
        count++;
    return value_int(count);
}

static struct value string_join(struct vm *vm, const struct invocation *call) {
    struct str separator = plain_self(vm, call);
    struct list parts = value_iterate(vm, call->arg[0]);
    struct writer out = {0};
    vm_step(vm, parts.count);
    for (size_t i = 0; i < parts.count; i++) {
        if (i > 0) writer_add(vm, &out, separator);
        writer_add(vm, &out, value_as_str(vm, parts.items[i]));
    }
    return value_string(writer_str(&out));
}

static struct value string_format(struct vm *vm, const struct invocation *call) {
    return value_string(
        format_braces(vm, plain_self(vm, call), &call->rest.listed, &call->rest.named));
}

static struct value string_pad(struct vm *vm, const struct invocation *call) {
    struct str fill = value_is_given(call->arg[1]) ? value_as_str(vm, call->arg[1]) : str_of(" ");
    if (str_length(vm, fill) != 1) vm_fail(vm, "the fill must be one character");
    return value_string(
        str_pad(vm, plain_self(vm, call), value_as_int(vm, call->arg[0]), fill, call->variant));
}

static struct value string_zfill(struct vm *vm, const struct invocation *call) {
    struct str str = plain_self(vm, call);
    int64_t width = value_as_int(vm, call->arg[0]);
    int sign = width > 0 && str.size > 0 && (str.data[0] == '-' || str.data[0] == '+');
    struct str digits = str_pad(vm, str_from(str, sign), width - sign, str_of("0"), STR_LEFT);
    return value_string(str_concat(vm, str_slice(str, 0, sign), digits));
}

static bool is_in_class(struct vm *vm, int32_t code, enum character_class class) {
    if (class == CLASS_SPACE) return unicode_is_space(code);
    /* The C library files the digits and vowel signs of other scripts under letters. */
    if (code >= 0x80 && !unicode_is_space(code) && !unicode_is(vm, code, "lower") &&
        !unicode_is(vm, code, "upper"))
        vm_fail(vm, "telling whether U+%04X is a letter or a digit is not supported", code);
    return unicode_is(vm, code, (const char *[]){"alpha", "alnum", "digit"}[class]);
}

static struct value string_is_class(struct vm *vm, const struct invocation *call) {
    struct str str = call->self.str;
    str_charge(vm, str);
    for (size_t at = 0; at < str.size; at = str_next(str, at))
        if (!is_in_class(vm, str_code(str, at), call->variant)) return value_bool(false);
    return value_bool(str.size > 0);
}

static struct value string_is_case(struct vm *vm, const struct invocation *call) {
    return value_bool(unicode_has_only_case(vm, call->self.str, call->variant));
}

static const struct builtin string_methods[] = {
    {"split", "sep? maxsplit?", string_split, STR_LEFT},
    {"rsplit", "sep? maxsplit?", string_split, STR_RIGHT},
    {"splitlines", "keepends?", string_splitlines, 0},
    {"partition", "sep", string_partition, STR_LEFT},
    {"rpartition", "sep", string_partition, STR_RIGHT},
    {"strip", "chars?", string_strip, STR_BOTH},
    {"lstrip", "chars?", string_strip, STR_LEFT},
    {"rstrip", "chars?", string_strip, STR_RIGHT},
    {"startswith", "prefix start? end?", string_has_affix, STR_LEFT},
    {"endswith", "suffix start? end?", string_has_affix, STR_RIGHT},
    {"removeprefix", "prefix", string_remove_affix, STR_LEFT},
    {"removesuffix", "suffix", string_remove_affix, STR_RIGHT},
    {"find", "sub start? end?", string_find, 0},
    {"rfind", "sub start? end?", string_find, SEARCH_BACKWARDS},
    {"index", "sub start? end?", string_find, SEARCH_MUST_FIND},
    {"rindex", "sub start? end?", string_find, SEARCH_MUST_FIND | SEARCH_BACKWARDS},
    {"count", "sub start? end?", string_count, 0},
    {"replace", "old new count?", string_replace, 0},
    {"join", "iterable", string_join, 0},
    {"format", "*", string_format, 0},
    {"lower", "", string_recase, CASE_LOWER},
    {"upper", "", string_recase, CASE_UPPER},
    {"capitalize", "", string_recase, CASE_CAPITALIZE},
    {"title", "", string_recase, CASE_TITLE},
    {"ljust", "width fillchar?", string_pad, STR_RIGHT},
    {"rjust", "width fillchar?", string_pad, STR_LEFT},
    {"center", "width fillchar?", string_pad, STR_BOTH},
    {"zfill", "width", string_zfill, 0},
    {"isalpha", "", string_is_class, CLASS_ALPHA},
    {"isalnum", "", string_is_class, CLASS_ALNUM},
    {"isdigit isdecimal isnumeric", "", string_is_class, CLASS_DIGIT},
    {"isspace", "", string_is_class, CLASS_SPACE},
    {"islower", "", string_is_case, CASE_LOWER},
    {"isupper", "", string_is_case, CASE_UPPER},
};

const struct builtins builtin_string_methods = {
    "method", string_methods, ARRAY_SIZE(string_methods),
    "casefold encode expandtabs format_map isascii isidentifier isprintable istitle maketrans "
    "swapcase translate"};

static struct value copy_self(struct vm *vm, const struct invocation *call) {
    (void)vm;
    return call->self;
}

static struct value list_index(struct vm *vm, const struct invocation *call) {
    for (size_t i = 0; i < call->self.list->count; i++)
        if (value_equals(vm, call->self.list->items[i], call->arg[0])) return value_int((int64_t)i);
    vm_fail(vm, "the value is not in the list");
}

static struct value list_count(struct vm *vm, const struct invocation *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++)
        count += value_equals(vm, call->self.list->items[i], call->arg[0]);
    return value_int(count);
}

static struct value list_copy(struct vm *vm, const struct invocation *call) {
    return value_list(vm, call->self.kind, *call->self.list);
}

static const struct builtin list_methods[] = {
    {"index", "value", list_index, 0},
    {"count", "value", list_count, 0},
    {"copy", "", list_copy, 0},
};

const struct builtins builtin_list_methods = {"method", list_methods, ARRAY_SIZE(list_methods), ""};

/* Other lists may share the items, so the list gets new ones. */
static void leave_out(struct vm *vm, struct list *list, size_t index) {
    struct list rest = {0};
    for (size_t i = 0; i < list->count; i++)
        if (i != index) list_push(vm, &rest, list->items[i]);
    *list = rest;
}

static struct value list_append(struct vm *vm, const struct invocation *call) {
    leave_out(vm, call->self.list, SIZE_MAX);
    list_push(vm, call->self.list, call->arg[0]);
    return value_none();
}

static struct value list_pop(struct vm *vm, const struct invocation *call) {
    struct list *list = call->self.list;
    int64_t index = value_as_int_or(vm, call->arg[0], -1);
    if (index < 0) index += (int64_t)list->count;
    if ((uint64_t)index >= list->count) vm_fail(vm, "the list has no such item to pop");
    struct value item = list->items[index];
    leave_out(vm, list, index);
    return item;
}

static const struct builtin list_changes[] = {
    {"append", "value", list_append, 0},
    {"pop", "index?", list_pop, 0},
};

const struct builtins builtin_list_changes = {"method", list_changes, ARRAY_SIZE(list_changes), ""};

static struct value dict_view(struct vm *vm, const struct invocation *call) {
    const struct dict *dict = call->self.dict;
    if (call->variant == DICT_ITEMS) return value_list(vm, VALUE_VIEW, dict_items(vm, dict));
    return value_list(vm, VALUE_VIEW, call->variant == DICT_KEYS ? dict->keys : dict->values);
}

static struct value dict_get(struct vm *vm, const struct invocation *call) {
    const struct value *found = dict_find(vm, call->self.dict, call->arg[0]);
    return found ? *found : value_is_given(call->arg[1]) ? call->arg[1] : value_none();
}

static const struct builtin dict_methods[] = {
    {"get", "key default?", dict_get, 0}, {"items", "", dict_view, DICT_ITEMS},
    {"keys", "", dict_view, DICT_KEYS},   {"values", "", dict_view, DICT_VALUES},
    {"copy", "", copy_self, 0},
};

const struct builtins builtin_dict_methods = {"method", dict_methods, ARRAY_SIZE(dict_methods),
                                              "fromkeys"};
