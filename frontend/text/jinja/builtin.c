#include "frontend/text/jinja/builtin.h"

const struct builtin *builtin_find(const struct builtins *table, struct str name) {
    for (size_t i = 0; i < table->count; i++)
        if (str_is_among(name, table->items[i].names)) return &table->items[i];
    return NULL;
}

const struct builtin *builtin_get(struct vm *vm, const struct builtins *table, struct str name) {
    vm_step(vm, table->count);
    const struct builtin *builtin = builtin_find(table, name);
    if (builtin) return builtin;
    vm_fail(vm, "the %s '%.*s' %s", table->noun, STR_QUOTED(name),
            str_is_among(name, table->unsupported) ? "is not supported" : "does not exist");
}

static struct value refuse(struct vm *vm, const struct invocation *call) {
    vm_fail(vm, "calling '%.*s' is not supported", STR_QUOTED(call->self.str));
}

struct value builtin_bind(struct vm *vm, const struct builtins *table, struct str name,
                          struct value self) {
    static const struct builtin unsupported = {"", "*", refuse, 0};
    vm_step(vm, table->count);
    const struct builtin *builtin = builtin_find(table, name);
    if (!builtin && !str_is_among(name, table->unsupported)) return value_undefined(name);
    struct value *bound = vm_alloc(vm, sizeof *bound);
    *bound = builtin ? self : value_string(name);
    return (struct value){VALUE_FUNCTION, .function = {builtin ? builtin : &unsupported, bound}};
}

/* Returns how many of `names` there are, and their "?" marks as bits of *optional. */
static size_t read_parameters(const char *text, struct str *names, unsigned *optional) {
    size_t count = 0;
    for (*optional = 0; *text && *text != '*'; text += strspn(text, "? "), count++) {
        names[count] = (struct str){.data = text, .size = strcspn(text, "? ")};
        text += names[count].size;
        if (*text == '?') *optional |= 1U << count;
    }
    return count;
}

#define TITLE(builtin) (int)strcspn((builtin)->names, " "), (builtin)->names

struct value builtin_call(struct vm *vm, const struct builtin *builtin, struct value self,
                          const struct arguments *arguments) {
    struct invocation call = {.self = self, .variant = builtin->variant};
    struct str names[BUILTIN_MAX_PARAMETERS];
    unsigned optional;
    size_t n_names = read_parameters(builtin->parameters, names, &optional);
    bool takes_rest = strchr(builtin->parameters, '*');

    vm_enter(vm);
    for (size_t i = 0; i < arguments->listed.count; i++) {
        if (i < n_names)
            call.arg[i] = arguments->listed.items[i];
        else if (takes_rest)
            list_push(vm, &call.rest.listed, arguments->listed.items[i]);
        else
            vm_fail(vm, "'%.*s' has too many arguments", TITLE(builtin));
    }
    for (size_t k = 0; k < arguments->named.keys.count; k++) {
        struct value key = arguments->named.keys.items[k], value = arguments->named.values.items[k];
        size_t i = 0;
        while (i < n_names && !str_equals(names[i], key.str)) i++;
        if (i < n_names && call.arg[i].kind == VALUE_ABSENT)
            call.arg[i] = value;
        else if (i == n_names && takes_rest)
            dict_set(vm, &call.rest.named, key, value);
        else
            vm_fail(vm, "'%.*s' cannot take '%.*s'", TITLE(builtin), STR_QUOTED(key.str));
    }
    for (size_t i = 0; i < n_names; i++)
        if (call.arg[i].kind == VALUE_ABSENT && !(optional >> i & 1))
            vm_fail(vm, "'%.*s' needs '%.*s'", TITLE(builtin), STR_QUOTED(names[i]));
    struct value result = builtin->run(vm, &call);
    vm_leave(vm);
    return result;
}
