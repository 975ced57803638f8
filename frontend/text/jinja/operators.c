#include "frontend/text/jinja/operators.h"

#include <math.h>

#include "frontend/text/jinja/format.h"
#include "frontend/text/jinja/print.h"

const char *operation_symbol(enum operation operation) {
    static const char *const symbols[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                          "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return symbols[operation];
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Python's division rounds down, so a remainder has the sign of the divisor. */
static bool integers_overflow(enum operation operation, int64_t a, int64_t b, int64_t *result) {
    switch (operation) {
    case OPERATION_ADD: return __builtin_add_overflow(a, b, result);
    case OPERATION_SUBTRACT: return __builtin_sub_overflow(a, b, result);
    case OPERATION_MULTIPLY: return __builtin_mul_overflow(a, b, result);
    case OPERATION_POWER: return power_overflows(a, b, result);
    default:
        if (a == INT64_MIN && b == -1) return true;
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        *result = operation == OPERATION_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
        return false;
    }
}

static double float_modulo(double a, double b) {
    double remainder = fmod(a, b);
    if (remainder == 0) return copysign(0, b);
    return (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

static double apply_to_floats(struct vm *vm, enum operation operation, double a, double b) {
    switch (operation) {
    case OPERATION_ADD: return a + b;
    case OPERATION_SUBTRACT: return a - b;
    case OPERATION_MULTIPLY: return a * b;
    case OPERATION_DIVIDE: return a / b;
    case OPERATION_FLOOR_DIVIDE: return copysign(round((a - float_modulo(a, b)) / b), a / b);
    case OPERATION_MODULO: return float_modulo(a, b);
    default:
        if (!isfinite(pow(a, b))) vm_fail(vm, "%g ** %g is not a finite real number", a, b);
        return pow(a, b);
    }
}

static struct value apply_to_numbers(struct vm *vm, enum operation operation, struct value a,
                                     struct value b) {
    bool divides = operation >= OPERATION_DIVIDE && operation <= OPERATION_MODULO;
    if (divides && !value_is_true(b)) vm_fail(vm, "division by zero");
    struct value result = {.kind = VALUE_INT, .foreign = a.foreign || b.foreign, .digits = NULL};
    if (!value_is_integer(a) || !value_is_integer(b) || operation == OPERATION_DIVIDE ||
        (operation == OPERATION_POWER && b.integer < 0)) {
        result.kind = VALUE_FLOAT;
        result.real = apply_to_floats(vm, operation, value_as_float(vm, a), value_as_float(vm, b));
    } else if (integers_overflow(operation, a.integer, b.integer, &result.integer)) {
        vm_fail(vm, "integers of more than 64 bits are not supported");
    }
    return result;
}

static struct value add_strings(struct vm *vm, struct value a, struct value b) {
    if (a.markup && !b.markup) b.str = str_escape_html(vm, b.str);
    if (b.markup && !a.markup) a.str = str_escape_html(vm, a.str);
    return value_string_like(a.markup ? a : b, str_concat(vm, a.str, b.str));
}

static void extend(struct vm *vm, struct list *list, const struct list *more) {
    for (size_t i = 0; i < more->count; i++) list_push(vm, list, more->items[i]);
}

static bool is_sequence(struct value value) {
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static struct value add_sequences(struct vm *vm, struct value a, struct value b) {
    if (a.kind == VALUE_STRING) return add_strings(vm, a, b);
    struct list sum = {0};
    extend(vm, &sum, a.list);
    extend(vm, &sum, b.list);
    return value_list(vm, a.kind, sum);
}

static struct value repeat(struct vm *vm, struct value sequence, int64_t count) {
    if (sequence.kind == VALUE_STRING) {
        struct writer out = {0};
        writer_repeat(vm, &out, sequence.str, count);
        return value_string_like(sequence, writer_str(&out));
    }
    struct list items = {0};
    for (; count > 0 && sequence.list->count > 0; count--) extend(vm, &items, sequence.list);
    return value_list(vm, sequence.kind, items);
}

static struct value calculate(struct vm *vm, enum operation operation, struct value a,
                              struct value b) {
    if (value_is_number(a) && value_is_number(b)) return apply_to_numbers(vm, operation, a, b);
    if (operation == OPERATION_ADD && a.kind == b.kind && is_sequence(a))
        return add_sequences(vm, a, b);
    if (operation == OPERATION_MULTIPLY && is_sequence(a) && value_is_integer(b))
        return repeat(vm, a, b.integer);
    if (operation == OPERATION_MULTIPLY && is_sequence(b) && value_is_integer(a))
        return repeat(vm, b, a.integer);
    if (operation == OPERATION_MODULO && a.kind == VALUE_STRING) {
        if (a.markup) vm_fail(vm, "formatting a string marked safe is not supported");
        return value_string(format_percent(vm, a.str, b));
    }
    value_require_defined(vm, a);
    value_require_defined(vm, b);
    vm_fail(vm, "'%s' cannot be applied to %s and %s", operation_symbol(operation),
            value_type_name(a), value_type_name(b));
}

struct value operation_apply(struct vm *vm, enum operation operation, struct value a,
                             struct value b) {
    switch (operation) {
    case OPERATION_CONCAT: return value_string(str_concat(vm, print_str(vm, a), print_str(vm, b)));
    case OPERATION_EQUAL: return value_bool(value_equals(vm, a, b));
    case OPERATION_UNEQUAL: return value_bool(!value_equals(vm, a, b));
    case OPERATION_LESS: return value_bool(value_is_less(vm, a, b));
    case OPERATION_AT_MOST: return value_bool(value_is_less(vm, a, b) || value_equals(vm, a, b));
    case OPERATION_GREATER: return value_bool(value_is_less(vm, b, a));
    case OPERATION_AT_LEAST: return value_bool(value_is_less(vm, b, a) || value_equals(vm, a, b));
    case OPERATION_IN: return value_bool(value_contains(vm, b, a));
    case OPERATION_NOT_IN: return value_bool(!value_contains(vm, b, a));
    default: return calculate(vm, operation, a, b);
    }
}
