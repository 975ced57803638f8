#include "frontend/text/jinja/format.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "frontend/text/jinja/print.h"

enum { MAX_NUMBER = 99999, MAX_DECIMALS = 100, UNSET = -1 };

/* How to write one value. */
struct field {
    char align; /* '<', '>', '^', '=' for zeros after the sign, or 0 */
    char type;  /* as in printf, or 0 */
    bool plus;
    struct str fill;
    int width, precision;
};

/* Takes the first byte of `rest` if it is one of `set`. */
static char take(struct str *rest, const char *set) {
    if (rest->size == 0 || !rest->data[0] || !strchr(set, rest->data[0])) return 0;
    *rest = str_from(*rest, 1);
    return rest->data[-1];
}

static int take_number(struct vm *vm, struct str *rest) {
    int number = UNSET;
    for (char digit; (digit = take(rest, "0123456789"));) {
        number = 10 * (number == UNSET ? 0 : number) + digit - '0';
        if (number > MAX_NUMBER) vm_fail(vm, "a number in a format is above %d", MAX_NUMBER);
    }
    return number;
}

/* Takes and returns what is before the first byte that is in `set`. */
static struct str take_until(struct str *rest, const char *set) {
    size_t at = 0;
    while (at < rest->size && (!rest->data[at] || !strchr(set, rest->data[at]))) at++;
    struct str taken = str_slice(*rest, 0, at);
    *rest = str_from(*rest, at);
    return taken;
}

static void take_sizes(struct vm *vm, struct str *rest, struct field *field) {
    field->width = take_number(vm, rest);
    field->precision = take(rest, ".") ? take_number(vm, rest) : UNSET;
}

static struct str spell_number(struct vm *vm, const struct field *field, struct value value) {
    char text[512];
    if (strchr("dix", field->type)) {
        if (field->precision != UNSET) vm_fail(vm, "a precision for an integer is not supported");
        int64_t integer = value_as_int(vm, value);
        uint64_t size = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
        snprintf(text, sizeof text, field->type == 'x' ? "%c%" PRIx64 : "%c%" PRIu64,
                 integer < 0 ? '-' : '+', size);
    } else {
        int decimals = field->precision == UNSET ? 6 : field->precision;
        if (decimals > MAX_DECIMALS) vm_fail(vm, "a precision is above %d", MAX_DECIMALS);
        double real = value_as_float(vm, value);
        snprintf(text, sizeof text,
                 field->type == 'f'   ? "%+.*f"
                 : field->type == 'e' ? "%+.*e"
                                      : "%+.*g",
                 decimals, isnan(real) ? NAN : real);
    }
    struct writer out = {0};
    vm_step(vm, 64);
    writer_put(vm, &out, text + (text[0] == '+' && !field->plus), value.foreign);
    return writer_str(&out);
}

static void write_field(struct vm *vm, struct writer *out, struct field field, struct value value) {
    struct str text;
    if (field.type && !strchr("sr", field.type)) {
        text = spell_number(vm, &field, value);
    } else {
        text = field.type == 'r' ? print_repr(vm, value) : print_str(vm, value);
        if (field.precision != UNSET)
            text = str_slice(text, 0, str_offset(vm, text, (size_t)field.precision));
    }
    if (field.align == '=' && text.size > 0 && strchr("+-", text.data[0])) {
        writer_add(vm, out, str_slice(text, 0, 1));
        text = str_from(text, 1);
        field.width--;
    }
    int64_t gap = field.width - (int64_t)str_length(vm, text);
    int64_t before = field.align == '<' ? 0 : field.align == '^' ? gap / 2 : gap;
    writer_repeat(vm, out, field.fill, before);
    writer_add(vm, out, text);
    writer_repeat(vm, out, field.fill, gap - before);
}

static struct field take_percent_field(struct vm *vm, struct str *rest) {
    struct field field = {.align = '>', .fill = str_of(" ")};
    struct str start = *rest;
    bool zeros = false;
    for (char flag; (flag = take(rest, "-+0"));) {
        if (flag == '-') field.align = '<';
        field.plus |= flag == '+';
        zeros |= flag == '0';
    }
    take_sizes(vm, rest, &field);
    field.type = take(rest, "srdixfeg");
    if (!field.type) vm_fail(vm, "the format '%%%.*s' is not supported", STR_QUOTED(start));
    if (zeros && field.align == '>' && !strchr("sr", field.type)) {
        field.align = '=';
        field.fill = str_of("0");
    }
    return field;
}

static struct value named_value(struct vm *vm, const struct dict *named, struct str name) {
    const struct value *value = dict_find(vm, named, value_string(name));
    if (!value) vm_fail(vm, "the format has no value for '%.*s'", STR_QUOTED(name));
    return *value;
}

static struct value listed_value(struct vm *vm, const struct list *listed, size_t index) {
    if (index >= listed->count) vm_fail(vm, "the format has too few values");
    return listed->items[index];
}

struct str format_percent(struct vm *vm, struct str pattern, struct value values) {
    struct list listed = values.kind == VALUE_TUPLE ? *values.list : (struct list){&values, 1, 1};
    struct writer out = {0};
    size_t n_used = 0;
    str_charge(vm, pattern);
    for (struct str rest = pattern;;) {
        writer_add(vm, &out, take_until(&rest, "%"));
        struct str start = rest;
        if (!take(&rest, "%")) break;
        if (take(&rest, "%")) {
            writer_add(vm, &out, str_slice(start, 0, 1));
            continue;
        }
        struct value value;
        if (take(&rest, "(")) {
            if (values.kind != VALUE_DICT) value_reject(vm, values, "a dict");
            value = named_value(vm, values.dict, take_until(&rest, ")"));
            take(&rest, ")");
        } else {
            value = listed_value(vm, &listed, n_used++);
        }
        struct field field = take_percent_field(vm, &rest);
        if (strchr("di", field.type) && value.kind == VALUE_FLOAT && fabs(value.real) < 0x1p63)
            value = (struct value){VALUE_INT, value.foreign, .integer = (int64_t)value.real};
        write_field(vm, &out, field, value);
    }
    bool may_be_unused =
        values.kind == VALUE_DICT || values.kind == VALUE_LIST || values.kind == VALUE_UNDEFINED;
    if (n_used < listed.count && !may_be_unused) vm_fail(vm, "the format has too many values");
    return writer_str(&out);
}

/* What follows the colon in "{:>8.2f}". */
static struct field read_brace_field(struct vm *vm, struct str spec, struct value value) {
    struct field field = {.fill = str_of(" "), .width = UNSET, .precision = UNSET};
    if (spec.size == 0) return field;
    struct str rest = str_from(spec, str_next(spec, 0));
    if ((field.align = take(&rest, "<>^"))) {
        field.fill = str_slice(spec, 0, str_next(spec, 0));
    } else {
        rest = spec;
        field.align = take(&rest, "<>^");
    }
    bool is_text = value.kind == VALUE_STRING;
    field.plus = !is_text && take(&rest, "+");
    bool zeros = take(&rest, "0");
    take_sizes(vm, &rest, &field);
    field.type = take(&rest, is_text ? "s" : "dxfeg");
    if (!field.type && value_is_integer(value)) field.type = 'd';
    if (rest.size > 0 || (zeros && (field.align || is_text)) || (!is_text && !field.type))
        vm_fail(vm, "the format '%.*s' is not supported for %s", STR_QUOTED(spec),
                value_type_name(value));
    if (zeros) field.fill = str_of("0");
    if (!field.align) field.align = zeros ? '=' : is_text ? '<' : '>';
    return field;
}

struct str format_braces(struct vm *vm, struct str pattern, const struct list *listed,
                         const struct dict *named) {
    struct writer out = {0};
    size_t n_used = 0;
    str_charge(vm, pattern);
    for (struct str rest = pattern;;) {
        writer_add(vm, &out, take_until(&rest, "{}"));
        struct str start = rest;
        char brace[2] = {take(&rest, "{}")};
        if (!brace[0]) break;
        if (take(&rest, brace)) {
            writer_add(vm, &out, str_slice(start, 0, 1));
            continue;
        }
        int index = take_number(vm, &rest);
        struct str name = take_until(&rest, "{}!:.[");
        char conversion = take(&rest, "!") ? take(&rest, "sr") : 0;
        struct str spec = take(&rest, ":") ? take_until(&rest, "{}") : str_of("");
        if (brace[0] == '}' || !take(&rest, "}") || (index != UNSET && name.size > 0))
            vm_fail(vm, "the format '%.*s' is not supported", STR_QUOTED(start));

        struct value value =
            name.size > 0 ? named_value(vm, named, name)
                          : listed_value(vm, listed, index == UNSET ? n_used++ : (size_t)index);
        if (conversion)
            value = value_string(conversion == 'r' ? print_repr(vm, value) : print_str(vm, value));
        write_field(vm, &out, read_brace_field(vm, spec, value), value);
    }
    return writer_str(&out);
}
