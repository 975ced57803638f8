/* Python's values, as far as a sandboxed template can tell them apart. Only namespaces, loops and
 * iterators change, and lists where that is allowed, so the rest are shared freely. */
#ifndef NTX_FRONTEND_TEXT_JINJA_VALUE_H
#define NTX_FRONTEND_TEXT_JINJA_VALUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/jinja/str.h"
#include "frontend/text/jinja/vm.h"

enum value_kind {
    VALUE_ABSENT,    /* an argument that was not given; templates never see it */
    VALUE_UNDEFINED, /* `str` is the name that was looked for */
    VALUE_NONE,
    VALUE_BOOL, /* in `integer`, since Python counts with it */
    VALUE_INT,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST, /* this and the next four are in `list` */
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,     /* of a dict's keys, values or items */
    VALUE_ITERATOR, /* what `map` and `select` give: always true, and empty once read */
    VALUE_DICT,
    VALUE_NAMESPACE, /* in `dict` */
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
};

struct value {
    enum value_kind kind;
    bool foreign; /* a number or the like that came from the variables */
    bool markup;  /* a string marked `safe`, which escapes what is added to it */
    union {
        int64_t integer;
        struct {
            double real;
            const char *digits; /* of an integer that only a float can hold; otherwise NULL */
        };
        struct str str;
        struct list *list;
        struct dict *dict;
        struct loop *loop;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
        struct {
            const struct builtin *builtin;
            const struct value *self; /* of a method */
        } function;
    };
};

struct list {
    struct value *items;
    size_t count, capacity;
};

/* In order of insertion. */
struct dict {
    struct list keys, values;
};

static inline struct value value_none(void) {
    return (struct value){.kind = VALUE_NONE};
}

static inline struct value value_undefined(struct str name) {
    return (struct value){.kind = VALUE_UNDEFINED, .str = name};
}

static inline struct value value_bool(bool truth) {
    return (struct value){.kind = VALUE_BOOL, .integer = truth};
}

static inline struct value value_int(int64_t integer) {
    return (struct value){.kind = VALUE_INT, .integer = integer};
}

static inline struct value value_float(double real) {
    return (struct value){.kind = VALUE_FLOAT, .real = real, .digits = NULL};
}

static inline struct value value_string(struct str str) {
    return (struct value){.kind = VALUE_STRING, .str = str};
}

/* A string that is markup if `model` is. */
static inline struct value value_string_like(struct value model, struct str str) {
    return (struct value){.kind = VALUE_STRING, .markup = model.markup, .str = str};
}

static inline bool value_is_integer(struct value value) {
    return value.kind == VALUE_BOOL || value.kind == VALUE_INT;
}

static inline bool value_is_number(struct value value) {
    return value_is_integer(value) || value.kind == VALUE_FLOAT;
}

static inline bool value_has_list(struct value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_ITERATOR;
}

static inline bool value_is_indexed(struct value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_RANGE;
}

/* For an optional argument, to which Python's functions give the default None. */
static inline bool value_is_given(struct value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

struct value value_list(struct vm *vm, enum value_kind kind, struct list items);
struct value value_dict(struct vm *vm, enum value_kind kind, struct dict entries);
struct value value_pair(struct vm *vm, struct value first, struct value second);

const char *value_type_name(struct value value);

/* Fails because `value` is not what is `wanted`, such as "a string". */
_Noreturn void value_reject(struct vm *vm, struct value value, const char *wanted);
void value_require_defined(struct vm *vm, struct value value);
int64_t value_as_int(struct vm *vm, struct value value);
int64_t value_as_int_or(struct vm *vm, struct value value, int64_t otherwise);
double value_as_float(struct vm *vm, struct value value);
struct str value_as_str(struct vm *vm, struct value value);

bool value_is_true(struct value value);
bool value_equals(struct vm *vm, struct value a, struct value b);
bool value_is_less(struct vm *vm, struct value a, struct value b);
bool value_contains(struct vm *vm, struct value container, struct value item);
size_t value_length(struct vm *vm, struct value value);

/* What a loop over the value would see. Not to be changed. */
struct list value_iterate(struct vm *vm, struct value value);

void list_push(struct vm *vm, struct list *list, struct value item);
struct list list_reversed(struct vm *vm, struct list list);

/* A copy of `items` in the order of `keys`, which has one for each. Stable. */
struct list list_sorted(struct vm *vm, struct list items, struct list keys, bool descending);

/* Or NULL. */
struct value *dict_find(struct vm *vm, const struct dict *dict, struct value key);
void dict_set(struct vm *vm, struct dict *dict, struct value key, struct value value);
struct list dict_items(struct vm *vm, const struct dict *dict);

#endif
