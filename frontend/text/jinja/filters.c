/* Jinja's filters: what may follow a bar. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/jinja/access.h"
#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/operators.h"
#include "frontend/text/jinja/print.h"
#include "frontend/text/jinja/unicode.h"
#include "shared/util.h"

enum selection { SELECT_REJECT = 1, SELECT_ATTRIBUTE = 2 };

static const struct value absent = {0};

static struct value or_else(struct value argument, struct value otherwise) {
    return argument.kind == VALUE_ABSENT ? otherwise : argument;
}

static struct value as_text(struct vm *vm, struct value value) {
    return value_string_like(value, print_str(vm, value));
}

static struct value call_method(struct vm *vm, struct value string, const char *name,
                                struct value argument) {
    struct arguments arguments = {.listed = {&argument, argument.kind != VALUE_ABSENT, 1}};
    return builtin_call(vm, builtin_get(vm, &builtin_string_methods, str_of(name)), string,
                        &arguments);
}

static struct value filter_default(struct vm *vm, const struct invocation *call) {
    (void)vm;
    bool lacking = value_is_true(call->arg[1]) ? !value_is_true(call->self)
                                               : call->self.kind == VALUE_UNDEFINED;
    return lacking ? or_else(call->arg[0], value_string(str_of(""))) : call->self;
}

static struct value filter_string(struct vm *vm, const struct invocation *call) {
    return as_text(vm, call->self);
}

static struct value filter_markup(struct vm *vm, const struct invocation *call) {
    struct value text = as_text(vm, call->self);
    if (call->variant && !text.markup) text.str = str_escape_html(vm, text.str);
    text.markup = true;
    return text;
}

static struct value filter_trim(struct vm *vm, const struct invocation *call) {
    return call_method(vm, as_text(vm, call->self), "strip", call->arg[0]);
}

static struct value filter_recase(struct vm *vm, const struct invocation *call) {
    struct str text = unicode_recase(vm, print_str(vm, call->self), call->variant);
    return call->variant == CASE_WORDS ? value_string(text) : value_string_like(call->self, text);
}

static struct value filter_center(struct vm *vm, const struct invocation *call) {
    return call_method(vm, as_text(vm, call->self), "center", or_else(call->arg[0], value_int(80)));
}

static struct value filter_replace(struct vm *vm, const struct invocation *call) {
    return value_string(str_replace(vm, print_str(vm, call->self), print_str(vm, call->arg[0]),
                                    print_str(vm, call->arg[1]),
                                    value_as_int_or(vm, call->arg[2], -1)));
}

static struct value filter_format(struct vm *vm, const struct invocation *call) {
    bool by_name = call->rest.named.keys.count > 0;
    if (by_name && call->rest.listed.count > 0) vm_fail(vm, "'format' takes names or a list");
    return operation_apply(vm, OPERATION_MODULO, as_text(vm, call->self),
                           by_name ? value_dict(vm, VALUE_DICT, call->rest.named)
                                   : value_list(vm, VALUE_TUPLE, call->rest.listed));
}

/* A string, or a number of spaces. */
static struct str as_indent(struct vm *vm, struct value width) {
    if (width.kind == VALUE_STRING) return width.str;
    return str_pad(vm, str_of(""), value_as_int(vm, width), str_of(" "), STR_LEFT);
}

static struct value filter_indent(struct vm *vm, const struct invocation *call) {
    struct str indent = as_indent(vm, or_else(call->arg[0], value_int(4)));
    struct str text = str_concat(vm, value_as_str(vm, call->self), str_of("\n"));
    struct list lines = *call_method(vm, value_string(text), "splitlines", absent).list;
    struct writer out = {0};
    for (size_t i = 0; i < lines.count; i++) {
        struct str line = lines.items[i].str;
        if (i > 0) writer_put(vm, &out, "\n", str_is_foreign(text, line.data - text.data - 1));
        if (i == 0 ? value_is_true(call->arg[1]) : line.size > 0 || value_is_true(call->arg[2]))
            writer_add(vm, &out, indent);
        writer_add(vm, &out, line);
    }
    return value_string_like(call->self, writer_str(&out));
}

static struct value filter_truncate(struct vm *vm, const struct invocation *call) {
    int64_t length = value_as_int_or(vm, call->arg[0], 255);
    int64_t leeway = value_as_int_or(vm, call->arg[3], 5);
    struct value end = or_else(call->arg[2], value_string(str_of("...")));
    int64_t end_length = (int64_t)str_length(vm, value_as_str(vm, end));
    if (length < end_length || leeway < 0) vm_fail(vm, "'truncate' has too small a length");
    if ((int64_t)value_length(vm, call->self) - leeway <= length) return call->self;
    struct str text = value_as_str(vm, call->self);
    text = str_slice(text, 0, str_offset(vm, text, (size_t)(length - end_length)));
    size_t space = value_is_true(call->arg[1]) ? STR_NOWHERE : str_find_last(vm, text, str_of(" "));
    if (space != STR_NOWHERE) text.size = space;
    return operation_apply(vm, OPERATION_ADD, value_string_like(call->self, text), end);
}

/* Hugging Face's, which is json.dumps; Jinja's own would sort the keys and escape HTML. */
static struct value filter_tojson(struct vm *vm, const struct invocation *call) {
    struct json_style style = {.ascii = value_is_true(call->arg[0]),
                               .multiline = value_is_given(call->arg[1]),
                               .sort_keys = value_is_true(call->arg[3]),
                               .colon = str_of(": ")};
    style.comma = str_of(style.multiline ? "," : ", ");
    if (style.multiline) style.indent = as_indent(vm, call->arg[1]);
    if (value_is_given(call->arg[2])) {
        struct list separators = value_iterate(vm, call->arg[2]);
        if (separators.count != 2) vm_fail(vm, "'tojson' takes two separators");
        style.comma = value_as_str(vm, separators.items[0]);
        style.colon = value_as_str(vm, separators.items[1]);
    }
    return value_string(print_json(vm, call->self, &style));
}

/* The text of a number as C would have it; empty if Python could not read it. */
static const char *number_text(struct vm *vm, struct str str) {
    str = str_strip(vm, str, NULL, STR_BOTH);
    char *text = vm_alloc(vm, str.size + 1), *out = text;
    for (size_t at = 0; at < str.size; at++) {
        if (str.data[at] == '\0' || str.data[at] == '(') return "";
        bool parts_digits = str.data[at] == '_' && at > 0 && at + 1 < str.size &&
                            strchr("0123456789", str.data[at - 1]) &&
                            strchr("0123456789", str.data[at + 1]);
        if (!parts_digits) *out++ = str.data[at];
    }
    return text;
}

static bool read_float(struct vm *vm, struct value value, double *real) {
    value_require_defined(vm, value);
    if (value_is_number(value)) *real = value_as_float(vm, value);
    if (value.kind != VALUE_STRING) return value_is_number(value);
    const char *text = number_text(vm, value.str);
    char *end;
    *real = strtod(text, &end);
    return *text && !*end && !strpbrk(text, "xX");
}

static struct value derived(struct value from, struct value number) {
    number.foreign =
        from.kind == VALUE_STRING ? from.str.size && str_is_foreign(from.str, 0) : from.foreign;
    return number;
}

static struct value filter_float(struct vm *vm, const struct invocation *call) {
    double real;
    if (!read_float(vm, call->self, &real)) return or_else(call->arg[0], value_float(0));
    return derived(call->self, value_float(real));
}

static struct value filter_int(struct vm *vm, const struct invocation *call) {
    struct value self = call->self;
    if (value_is_integer(self)) return derived(self, value_int(self.integer));
    if (self.kind == VALUE_STRING) {
        int64_t base = value_as_int_or(vm, call->arg[1], 10);
        if (base != 10 && base != 16) vm_fail(vm, "'int' is supported only in bases 10 and 16");
        const char *text = number_text(vm, self.str);
        char *end;
        errno = 0;
        int64_t integer = strtoll(text, &end, (int)base);
        if (errno == ERANGE && !*end)
            vm_fail(vm, "integers of more than 64 bits are not supported");
        if (*text && !*end) return derived(self, value_int(integer));
    }
    double real;
    if (!read_float(vm, self, &real) || isnan(real) || (isinf(real) && self.kind == VALUE_STRING))
        return or_else(call->arg[0], value_int(0));
    if (fabs(real) >= 0x1p63) vm_fail(vm, "integers of more than 64 bits are not supported");
    return derived(self, value_int((int64_t)real));
}

static struct value filter_abs(struct vm *vm, const struct invocation *call) {
    int sign = signbit(value_as_float(vm, call->self)) ? -1 : 1;
    return operation_apply(vm, OPERATION_MULTIPLY, call->self, value_int(sign));
}

static struct value filter_round(struct vm *vm, const struct invocation *call) {
    enum { MAX_DECIMALS = 15 };
    double real = value_as_float(vm, call->self);
    int64_t decimals = value_as_int_or(vm, call->arg[0], 0);
    struct str method = value_as_str(vm, or_else(call->arg[1], value_string(str_of("common"))));
    if (decimals < 0 || decimals > MAX_DECIMALS)
        vm_fail(vm, "'round' is supported only for 0 to %d decimals", MAX_DECIMALS);
    if (str_is_among(method, "ceil floor")) {
        double scale = pow(10, (double)decimals);
        double whole = str_is(method, "ceil") ? ceil(real * scale) : floor(real * scale);
        return derived(call->self, value_float(whole / scale + 0.0)); /* never -0.0 */
    }
    if (!str_is(method, "common")) vm_fail(vm, "'round' has no method '%.*s'", STR_QUOTED(method));
    if (value_is_integer(call->self)) return derived(call->self, value_int(call->self.integer));
    char text[512]; /* Python rounds the exact decimal value, as printf does */
    vm_step(vm, 64);
    snprintf(text, sizeof text, "%.*f", (int)decimals, real);
    return derived(call->self, value_float(strtod(text, NULL)));
}

static struct value filter_attr(struct vm *vm, const struct invocation *call) {
    return access_member(vm, call->self, value_as_str(vm, call->arg[0]));
}

static struct value filter_length(struct vm *vm, const struct invocation *call) {
    return value_int((int64_t)value_length(vm, call->self));
}

static struct value filter_list(struct vm *vm, const struct invocation *call) {
    return value_list(vm, VALUE_LIST, value_iterate(vm, call->self));
}

static struct value filter_items(struct vm *vm, const struct invocation *call) {
    if (call->self.kind == VALUE_UNDEFINED) return value_list(vm, VALUE_ITERATOR, (struct list){0});
    if (call->self.kind != VALUE_DICT) value_reject(vm, call->self, "a dict");
    return value_list(vm, VALUE_ITERATOR, dict_items(vm, call->self.dict));
}

static struct value filter_first(struct vm *vm, const struct invocation *call) {
    struct list items = value_iterate(vm, call->self);
    if (items.count == 0) return value_undefined(str_of("the first of no items"));
    if (call->self.kind == VALUE_ITERATOR)
        *call->self.list = (struct list){items.items + 1, items.count - 1, 0};
    return items.items[0];
}

static struct value filter_last(struct vm *vm, const struct invocation *call) {
    if (call->self.kind == VALUE_ITERATOR) value_reject(vm, call->self, "a sequence");
    struct list items = value_iterate(vm, call->self);
    if (items.count == 0) return value_undefined(str_of("the last of no items"));
    return items.items[items.count - 1];
}

static struct value filter_reverse(struct vm *vm, const struct invocation *call) {
    if (call->self.kind == VALUE_STRING)
        return access_slice(vm, call->self, (struct value[3]){[2] = value_int(-1)});
    return value_list(vm, call->self.kind == VALUE_ITERATOR ? VALUE_LIST : VALUE_ITERATOR,
                      list_reversed(vm, value_iterate(vm, call->self)));
}

static struct value filter_join(struct vm *vm, const struct invocation *call) {
    struct str separator = print_str(vm, or_else(call->arg[0], value_string(str_of(""))));
    struct list items = value_iterate(vm, call->self);
    struct writer out = {0};
    vm_step(vm, items.count);
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0) writer_add(vm, &out, separator);
        writer_add(vm, &out, print_str(vm, access_path(vm, items.items[i], call->arg[1], absent)));
    }
    return value_string(writer_str(&out));
}

static struct value filter_sum(struct vm *vm, const struct invocation *call) {
    struct list items = value_iterate(vm, call->self);
    struct value sum = or_else(call->arg[1], value_int(0));
    if (sum.kind == VALUE_STRING) vm_fail(vm, "'sum' cannot add strings");
    vm_step(vm, items.count);
    for (size_t i = 0; i < items.count; i++)
        sum = operation_apply(vm, OPERATION_ADD, sum,
                              access_path(vm, items.items[i], call->arg[0], absent));
    return sum;
}

static struct value filter_batch(struct vm *vm, const struct invocation *call) {
    struct list items = value_iterate(vm, call->self), batches = {0};
    int64_t size = value_as_int(vm, call->arg[0]);
    if (size < 1) vm_fail(vm, "a batch needs at least one item");
    for (size_t i = 0; i < items.count;) {
        struct list batch = {0};
        while ((int64_t)batch.count < size && (i < items.count || value_is_given(call->arg[1])))
            list_push(vm, &batch, i < items.count ? items.items[i++] : call->arg[1]);
        list_push(vm, &batches, value_list(vm, VALUE_LIST, batch));
    }
    return value_list(vm, VALUE_ITERATOR, batches);
}

/* What `items` are compared by. */
static struct list keys_of(struct vm *vm, struct list items, struct value case_sensitive,
                           struct value path) {
    struct list keys = {0};
    for (size_t i = 0; i < items.count; i++) {
        struct value key = access_path(vm, items.items[i], path, absent);
        if (key.kind == VALUE_STRING && !value_is_true(case_sensitive))
            key.str = unicode_recase(vm, key.str, CASE_LOWER);
        list_push(vm, &keys, key);
    }
    return keys;
}

/* The attribute may be several, with commas. */
static struct value filter_sort(struct vm *vm, const struct invocation *call) {
    struct value path = call->arg[2];
    struct list paths = path.kind == VALUE_STRING
                            ? *call_method(vm, path, "split", value_string(str_of(","))).list
                            : (struct list){&path, 1, 1};
    struct list items = value_iterate(vm, call->self), rows = {0};
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &rows, value_list(vm, VALUE_LIST, (struct list){0}));
    for (size_t p = 0; p < paths.count; p++) {
        struct list keys = keys_of(vm, items, call->arg[1], paths.items[p]);
        for (size_t i = 0; i < items.count; i++) list_push(vm, rows.items[i].list, keys.items[i]);
    }
    return value_list(vm, VALUE_LIST, list_sorted(vm, items, rows, value_is_true(call->arg[0])));
}

static struct value filter_dictsort(struct vm *vm, const struct invocation *call) {
    if (call->self.kind != VALUE_DICT) value_reject(vm, call->self, "a dict");
    struct str by = value_as_str(vm, or_else(call->arg[1], value_string(str_of("key"))));
    if (!str_is_among(by, "key value")) vm_fail(vm, "'dictsort' sorts by key or by value");
    struct list items = dict_items(vm, call->self.dict);
    struct list keys = keys_of(vm, items, call->arg[0], value_int(str_is(by, "value")));
    return value_list(vm, VALUE_LIST, list_sorted(vm, items, keys, value_is_true(call->arg[2])));
}

static struct value filter_unique(struct vm *vm, const struct invocation *call) {
    struct list items = value_iterate(vm, call->self);
    struct list keys = keys_of(vm, items, call->arg[0], call->arg[1]);
    struct dict seen = {0};
    for (size_t i = 0; i < items.count; i++)
        if (!dict_find(vm, &seen, keys.items[i]))
            dict_set(vm, &seen, keys.items[i], items.items[i]);
    return value_list(vm, VALUE_ITERATOR, seen.values);
}

static struct value filter_extreme(struct vm *vm, const struct invocation *call) {
    struct list items = value_iterate(vm, call->self);
    struct list keys = keys_of(vm, items, call->arg[0], call->arg[1]);
    if (items.count == 0) return value_undefined(str_of("the extreme of no items"));
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (operation_apply(vm, call->variant, keys.items[i], keys.items[best]).integer) best = i;
    return items.items[best];
}

/* These filters pass over anything false, none included. */
static struct list items_if_true(struct vm *vm, struct value value) {
    return value_is_true(value) ? value_iterate(vm, value) : (struct list){0};
}

/* Applies the filter or test that the argument at `index` names, with the arguments after it. */
static struct value apply_named(struct vm *vm, const struct builtins *table, struct value item,
                                struct arguments arguments, size_t index) {
    struct list listed = arguments.listed;
    const struct builtin *builtin = builtin_get(vm, table, value_as_str(vm, listed.items[index]));
    arguments.listed = (struct list){listed.items + index + 1, listed.count - index - 1, 0};
    return builtin_call(vm, builtin, item, &arguments);
}

static struct value map_item(struct vm *vm, struct value item, const struct arguments *arguments) {
    if (arguments->listed.count > 0) return apply_named(vm, &builtin_filters, item, *arguments, 0);
    const struct value *path = dict_find(vm, &arguments->named, value_string(str_of("attribute")));
    const struct value *fallback =
        dict_find(vm, &arguments->named, value_string(str_of("default")));
    if (!path || arguments->named.keys.count > (fallback ? 2 : 1))
        vm_fail(vm, "'map' takes a filter, or an attribute and a default");
    return access_path(vm, item, *path, fallback ? *fallback : absent);
}

static struct value filter_map(struct vm *vm, const struct invocation *call) {
    struct list items = items_if_true(vm, call->self), mapped = {0};
    for (size_t i = 0; i < items.count; i++)
        list_push(vm, &mapped, map_item(vm, items.items[i], &call->rest));
    return value_list(vm, VALUE_ITERATOR, mapped);
}

static struct value filter_select(struct vm *vm, const struct invocation *call) {
    struct list items = items_if_true(vm, call->self), kept = {0};
    size_t test_index = call->variant & SELECT_ATTRIBUTE ? 1 : 0;
    if (call->rest.listed.count < test_index) vm_fail(vm, "the attribute to select by is missing");
    struct value path = test_index ? call->rest.listed.items[0] : absent;
    vm_step(vm, items.count);
    for (size_t i = 0; i < items.count; i++) {
        struct value verdict = access_path(vm, items.items[i], path, absent);
        if (call->rest.listed.count > test_index)
            verdict = apply_named(vm, &builtin_tests, verdict, call->rest, test_index);
        if (value_is_true(verdict) != (call->variant & SELECT_REJECT))
            list_push(vm, &kept, items.items[i]);
    }
    return value_list(vm, VALUE_ITERATOR, kept);
}

static const struct builtin filters[] = {
    {"default d", "default_value? boolean?", filter_default, 0},
    {"string", "", filter_string, 0},
    {"safe", "", filter_markup, false},
    {"escape e", "", filter_markup, true},
    {"trim", "chars?", filter_trim, 0},
    {"lower", "", filter_recase, CASE_LOWER},
    {"upper", "", filter_recase, CASE_UPPER},
    {"capitalize", "", filter_recase, CASE_CAPITALIZE},
    {"title", "", filter_recase, CASE_WORDS},
    {"center", "width?", filter_center, 0},
    {"replace", "old new count?", filter_replace, 0},
    {"format", "*", filter_format, 0},
    {"indent", "width? first? blank?", filter_indent, 0},
    {"truncate", "length? killwords? end? leeway?", filter_truncate, 0},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", filter_tojson, 0},
    {"int", "default? base?", filter_int, 0},
    {"float", "default?", filter_float, 0},
    {"abs", "", filter_abs, 0},
    {"round", "precision? method?", filter_round, 0},
    {"attr", "name", filter_attr, 0},
    {"length count", "", filter_length, 0},
    {"list", "", filter_list, 0},
    {"items", "", filter_items, 0},
    {"first", "", filter_first, 0},
    {"last", "", filter_last, 0},
    {"reverse", "", filter_reverse, 0},
    {"join", "d? attribute?", filter_join, 0},
    {"sum", "attribute? start?", filter_sum, 0},
    {"batch", "linecount fill_with?", filter_batch, 0},
    {"sort", "reverse? case_sensitive? attribute?", filter_sort, 0},
    {"dictsort", "case_sensitive? by? reverse?", filter_dictsort, 0},
    {"unique", "case_sensitive? attribute?", filter_unique, 0},
    {"min", "case_sensitive? attribute?", filter_extreme, OPERATION_LESS},
    {"max", "case_sensitive? attribute?", filter_extreme, OPERATION_GREATER},
    {"map", "*", filter_map, 0},
    {"select", "*", filter_select, 0},
    {"reject", "*", filter_select, SELECT_REJECT},
    {"selectattr", "*", filter_select, SELECT_ATTRIBUTE},
    {"rejectattr", "*", filter_select, SELECT_ATTRIBUTE | SELECT_REJECT},
};

const struct builtins builtin_filters = {
    "filter", filters, ARRAY_SIZE(filters),
    "filesizeformat forceescape groupby pprint random slice striptags urlencode urlize wordcount "
    "wordwrap xmlattr"};
