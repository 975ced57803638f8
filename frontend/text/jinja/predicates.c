/* Jinja's tests: what may follow `is`. */
#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/operators.h"
#include "frontend/text/jinja/print.h"
#include "frontend/text/jinja/unicode.h"
#include "shared/util.h"

#define KIND(name) (1 << VALUE_##name)

/* Jinja2's undefined value has a length, items and a call, although using the last two fails. */
enum {
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(ITERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static struct value is_kind(struct vm *vm, const struct invocation *call) {
    (void)vm;
    return value_bool(call->variant & 1 << call->self.kind);
}

static struct value is_boolean(struct vm *vm, const struct invocation *call) {
    (void)vm;
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static struct value is_escaped(struct vm *vm, const struct invocation *call) {
    (void)vm;
    return value_bool(call->self.markup);
}

static struct value has_remainder(struct vm *vm, const struct invocation *call) {
    struct value divisor = call->arg[0].kind == VALUE_ABSENT ? value_int(2) : call->arg[0];
    struct value remainder = operation_apply(vm, OPERATION_MODULO, call->self, divisor);
    return value_bool(value_equals(vm, remainder, value_int(call->variant)));
}

static struct value compares(struct vm *vm, const struct invocation *call) {
    return operation_apply(vm, call->variant, call->self, call->arg[0]);
}

static struct value is_same(struct vm *vm, const struct invocation *call) {
    struct value a = call->self, b = call->arg[0];
    if (a.kind != b.kind || !value_equals(vm, a, b)) return value_bool(false);
    if (a.kind == VALUE_NONE || a.kind == VALUE_BOOL || a.kind == VALUE_NAMESPACE)
        return value_bool(true);
    vm_fail(vm, "'sameas' is not supported for %s", value_type_name(a));
}

static struct value is_case(struct vm *vm, const struct invocation *call) {
    return value_bool(unicode_has_only_case(vm, print_str(vm, call->self), call->variant));
}

static const struct builtin tests[] = {
    {"defined", "", is_kind, ~KIND(UNDEFINED)},
    {"undefined", "", is_kind, KIND(UNDEFINED)},
    {"none", "", is_kind, KIND(NONE)},
    {"boolean", "", is_kind, KIND(BOOL)},
    {"integer", "", is_kind, KIND(INT)},
    {"float", "", is_kind, KIND(FLOAT)},
    {"number", "", is_kind, KIND(BOOL) | KIND(INT) | KIND(FLOAT)},
    {"string", "", is_kind, KIND(STRING)},
    {"mapping", "", is_kind, KIND(DICT)},
    {"sequence", "", is_kind, SEQUENCES},
    {"iterable", "", is_kind, ITERABLES},
    {"callable", "", is_kind, CALLABLES},
    {"true", "", is_boolean, true},
    {"false", "", is_boolean, false},
    {"escaped", "", is_escaped, 0},
    {"even", "", has_remainder, 0},
    {"odd", "", has_remainder, 1},
    {"divisibleby", "num", has_remainder, 0},
    {"equalto eq ==", "other", compares, OPERATION_EQUAL},
    {"ne !=", "other", compares, OPERATION_UNEQUAL},
    {"lessthan lt <", "other", compares, OPERATION_LESS},
    {"le <=", "other", compares, OPERATION_AT_MOST},
    {"greaterthan gt >", "other", compares, OPERATION_GREATER},
    {"ge >=", "other", compares, OPERATION_AT_LEAST},
    {"in", "seq", compares, OPERATION_IN},
    {"sameas", "other", is_same, 0},
    {"lower", "", is_case, CASE_LOWER},
    {"upper", "", is_case, CASE_UPPER},
};

const struct builtins builtin_tests = {"test", tests, ARRAY_SIZE(tests), "filter test"};
