/* Filters, tests, methods and global functions: tables of C functions with Python's way of passing
 * arguments. */
#ifndef NTX_FRONTEND_TEXT_JINJA_BUILTIN_H
#define NTX_FRONTEND_TEXT_JINJA_BUILTIN_H

#include "frontend/text/jinja/value.h"

enum { BUILTIN_MAX_PARAMETERS = 4 };

struct arguments {
    struct list listed;
    struct dict named;
};

struct invocation {
    struct value self;                        /* before the bar, the `is` or the dot */
    struct value arg[BUILTIN_MAX_PARAMETERS]; /* VALUE_ABSENT if not given */
    struct arguments rest;
    int variant;
};

struct builtin {
    const char *names;      /* parted by spaces, as are the parameters */
    const char *parameters; /* "name?" is optional, and a last "*" takes the rest */
    struct value (*run)(struct vm *vm, const struct invocation *call);
    int variant; /* lets several share a function */
};

struct builtins {
    const char *noun;
    const struct builtin *items;
    size_t count;
    const char *unsupported; /* the names that Jinja2 or Python has besides */
};

extern const struct builtins builtin_filters, builtin_tests, builtin_globals;
extern const struct builtins builtin_string_methods, builtin_list_methods, builtin_dict_methods;
extern const struct builtins builtin_list_changes;

const struct builtin *builtin_find(const struct builtins *table, struct str name); /* or NULL */
const struct builtin *builtin_get(struct vm *vm, const struct builtins *table, struct str name);

/* A function bound to `self`, or undefined. One that is not supported fails only when called. */
struct value builtin_bind(struct vm *vm, const struct builtins *table, struct str name,
                          struct value self);

struct value builtin_call(struct vm *vm, const struct builtin *builtin, struct value self,
                          const struct arguments *arguments);

#endif
