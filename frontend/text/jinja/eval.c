#include "frontend/text/jinja/eval.h"

#include "frontend/text/jinja/access.h"
#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/loop.h"
#include "frontend/text/jinja/print.h"

struct scope *eval_new_scope(struct vm *vm, struct scope *parent) {
    struct scope *scope = vm_alloc(vm, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static void define(struct vm *vm, struct scope *scope, struct str name, struct value value) {
    dict_set(vm, &scope->variables, value_string(name), value);
}

static struct value look_up(struct vm *vm, const struct scope *scope, struct str name) {
    for (; scope; scope = scope->parent) {
        const struct value *found = dict_find(vm, &scope->variables, value_string(name));
        if (found) return *found;
    }
    return builtin_bind(vm, &builtin_globals, name, value_none());
}

static void unpack(struct vm *vm, struct scope *scope, const struct node *targets,
                   struct list items) {
    size_t i = 0;
    for (; targets && i < items.count; targets = targets->next)
        eval_assign(vm, scope, targets, items.items[i++]);
    if (targets || i < items.count)
        vm_fail(vm, "there are too %s values to unpack", targets ? "few" : "many");
}

void eval_assign(struct vm *vm, struct scope *scope, const struct node *target,
                 struct value value) {
    vm_enter(vm);
    if (target->kind == NODE_NAME) {
        define(vm, scope, target->name, value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(vm, scope, target->items, value_iterate(vm, value));
    } else {
        struct value owner = eval_expression(vm, scope, target->subject);
        if (owner.kind != VALUE_NAMESPACE) value_reject(vm, owner, "a namespace to assign to");
        dict_set(vm, owner.dict, value_string(target->name), value);
    }
    vm_leave(vm);
}

static struct value capture(struct vm *vm, struct scope *scope, const struct node *statements) {
    struct writer out = {0};
    eval_statements(vm, scope, statements, &out);
    return value_string(writer_str(&out));
}

static struct list eval_list(struct vm *vm, struct scope *scope, const struct node *nodes) {
    struct list items = {0};
    for (; nodes; nodes = nodes->next) list_push(vm, &items, eval_expression(vm, scope, nodes));
    return items;
}

static struct value eval_dict(struct vm *vm, struct scope *scope, const struct node *nodes) {
    struct dict dict = {0};
    for (; nodes; nodes = nodes->next->next) {
        struct value key = eval_expression(vm, scope, nodes);
        dict_set(vm, &dict, key, eval_expression(vm, scope, nodes->next));
    }
    return value_dict(vm, VALUE_DICT, dict);
}

static void add_named(struct vm *vm, struct arguments *arguments, struct str name,
                      struct value value) {
    if (dict_find(vm, &arguments->named, value_string(name)))
        vm_fail(vm, "the argument '%.*s' is given twice", STR_QUOTED(name));
    dict_set(vm, &arguments->named, value_string(name), value);
}

static void spread(struct vm *vm, struct arguments *arguments, struct value value, bool by_name) {
    if (by_name && value.kind != VALUE_DICT) value_reject(vm, value, "a dict");
    struct list items = value_iterate(vm, value);
    for (size_t i = 0; i < items.count; i++) {
        if (by_name)
            add_named(vm, arguments, value_as_str(vm, items.items[i]), value.dict->values.items[i]);
        else
            list_push(vm, &arguments->listed, items.items[i]);
    }
}

static struct arguments eval_arguments(struct vm *vm, struct scope *scope,
                                       const struct node *call) {
    struct arguments arguments = {0};
    for (const struct node *node = call->items; node; node = node->next) {
        if (node->kind == NODE_KEYWORD)
            add_named(vm, &arguments, node->name, eval_expression(vm, scope, node->subject));
        else if (node->kind == NODE_SPREAD)
            spread(vm, &arguments, eval_expression(vm, scope, node->subject),
                   str_is(node->name, "**"));
        else
            list_push(vm, &arguments.listed, eval_expression(vm, scope, node));
    }
    if (call->body)
        add_named(vm, &arguments, str_of("caller"), eval_expression(vm, scope, call->body));
    return arguments;
}

/* Removes an argument from `named` by making it absent. */
static struct value take_named(struct vm *vm, struct dict *named, struct str name) {
    struct value taken = {0}, *found = dict_find(vm, named, value_string(name));
    if (!found) return taken;
    taken = *found;
    found->kind = VALUE_ABSENT;
    return taken;
}

/* Defines the parameters, and returns the arguments that are left over. */
static struct arguments bind_parameters(struct vm *vm, struct scope *scope,
                                        const struct node *macro, struct arguments arguments) {
    size_t i = 0;
    for (const struct node *parameter = macro->items; parameter; parameter = parameter->next) {
        struct value value = i < arguments.listed.count
                                 ? arguments.listed.items[i++]
                                 : take_named(vm, &arguments.named, parameter->name);
        if (value.kind == VALUE_ABSENT && parameter->subject)
            value = eval_expression(vm, scope, parameter->subject);
        define(vm, scope, parameter->name,
               value.kind == VALUE_ABSENT ? value_undefined(parameter->name) : value);
    }
    struct arguments rest = {0};
    while (i < arguments.listed.count) list_push(vm, &rest.listed, arguments.listed.items[i++]);
    for (size_t k = 0; k < arguments.named.keys.count; k++) {
        struct value key = arguments.named.keys.items[k], value = arguments.named.values.items[k];
        if (value.kind == VALUE_ABSENT) continue;
        bool is_caller = macro->takes_caller && str_is(key.str, "caller");
        dict_set(vm, is_caller ? &scope->variables : &rest.named, key, value);
    }
    return rest;
}

static struct value call_macro(struct vm *vm, struct value callee, struct arguments arguments) {
    const struct node *macro = callee.macro.definition;
    struct scope *scope = eval_new_scope(vm, callee.macro.scope);
    struct arguments rest = bind_parameters(vm, scope, macro, arguments);
    if (macro->takes_varargs)
        define(vm, scope, str_of("varargs"), value_list(vm, VALUE_TUPLE, rest.listed));
    else if (rest.listed.count > 0)
        vm_fail(vm, "'%.*s' has too many arguments", STR_QUOTED(macro->name));
    if (macro->takes_kwargs)
        define(vm, scope, str_of("kwargs"), value_dict(vm, VALUE_DICT, rest.named));
    else if (rest.named.keys.count > 0)
        vm_fail(vm, "'%.*s' cannot take '%.*s'", STR_QUOTED(macro->name),
                STR_QUOTED(rest.named.keys.items[0].str));
    return capture(vm, scope, macro->body);
}

static struct value eval_call(struct vm *vm, struct scope *scope, const struct node *node,
                              struct value subject) {
    struct arguments arguments = eval_arguments(vm, scope, node);
    if (node->kind != NODE_CALL) {
        const struct builtins *table = node->kind == NODE_TEST ? &builtin_tests : &builtin_filters;
        return builtin_call(vm, node->builtin ? node->builtin : builtin_get(vm, table, node->name),
                            subject, &arguments);
    }
    if (subject.kind == VALUE_UNDEFINED && node->subject->kind == NODE_ATTRIBUTE)
        vm_fail(vm, "there is no method '%.*s' here (and none may change a list or a dict)",
                STR_QUOTED(node->subject->name));
    if (subject.kind == VALUE_MACRO) return call_macro(vm, subject, arguments);
    if (subject.kind == VALUE_LOOP) return loop_recurse(vm, subject.loop, &arguments);
    if (subject.kind != VALUE_FUNCTION) value_reject(vm, subject, "something to call");
    return builtin_call(vm, subject.function.builtin, *subject.function.self, &arguments);
}

static struct value eval_comparison(struct vm *vm, struct scope *scope, const struct node *links,
                                    struct value left) {
    for (; links; links = links->next) {
        struct value right = eval_expression(vm, scope, links->items);
        if (!operation_apply(vm, links->operation, left, right).integer) return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

static struct value apply_sign(struct vm *vm, enum operation sign, struct value number) {
    if (!value_is_number(number)) value_reject(vm, number, "a number");
    return operation_apply(vm, OPERATION_MULTIPLY, number,
                           value_int(sign == OPERATION_ADD ? 1 : -1));
}

static struct value eval_with_subject(struct vm *vm, struct scope *scope, const struct node *node,
                                      struct value subject) {
    switch (node->kind) {
    case NODE_ATTRIBUTE: return access_attribute(vm, subject, node->name);
    case NODE_ITEM: return access_item(vm, subject, eval_expression(vm, scope, node->items));
    case NODE_SLICE: return access_slice(vm, subject, eval_list(vm, scope, node->items).items);
    case NODE_NOT: return value_bool(!value_is_true(subject));
    case NODE_SIGN: return apply_sign(vm, node->operation, subject);
    case NODE_BINARY:
        return operation_apply(vm, node->operation, subject,
                               eval_expression(vm, scope, node->items));
    case NODE_COMPARISON: return eval_comparison(vm, scope, node->items, subject);
    case NODE_AND:
        return value_is_true(subject) ? eval_expression(vm, scope, node->items) : subject;
    case NODE_OR: return value_is_true(subject) ? subject : eval_expression(vm, scope, node->items);
    case NODE_CONDITIONAL:
        if (value_is_true(subject)) return eval_expression(vm, scope, node->body);
        if (node->otherwise) return eval_expression(vm, scope, node->otherwise);
        return value_undefined(str_of("an `if` without `else`"));
    default: return eval_call(vm, scope, node, subject);
    }
}

static struct value eval_node(struct vm *vm, struct scope *scope, const struct node *node) {
    switch (node->kind) {
    case NODE_LITERAL: return node->literal;
    case NODE_NAME: return look_up(vm, scope, node->name);
    case NODE_LIST: return value_list(vm, VALUE_LIST, eval_list(vm, scope, node->items));
    case NODE_TUPLE: return value_list(vm, VALUE_TUPLE, eval_list(vm, scope, node->items));
    case NODE_DICT: return eval_dict(vm, scope, node->items);
    case NODE_CAPTURE: return capture(vm, eval_new_scope(vm, scope), node->body);
    case NODE_MACRO: return (struct value){VALUE_MACRO, .macro = {node, scope}};
    default: return eval_with_subject(vm, scope, node, eval_expression(vm, scope, node->subject));
    }
}

struct value eval_expression(struct vm *vm, struct scope *scope, const struct node *node) {
    int outer_line = vm->line;
    vm->line = node->line;
    vm_enter(vm);
    struct value value = eval_node(vm, scope, node);
    vm_leave(vm);
    vm->line = outer_line;
    return value;
}

static enum flow eval_with(struct vm *vm, struct scope *scope, const struct node *node,
                           struct writer *out) {
    struct scope *inner = eval_new_scope(vm, scope);
    for (const struct node *set = node->items; set; set = set->next)
        eval_assign(vm, inner, set->target, eval_expression(vm, scope, set->subject));
    return eval_statements(vm, inner, node->body, out);
}

static enum flow eval_statement(struct vm *vm, struct scope *scope, const struct node *node,
                                struct writer *out) {
    vm->line = node->line;
    if (node->kind == NODE_BREAK) return FLOW_BREAK;
    if (node->kind == NODE_CONTINUE) return FLOW_CONTINUE;
    if (node->kind == NODE_WITH) return eval_with(vm, scope, node, out);

    struct value subject = eval_expression(vm, scope, node->subject);
    if (node->kind == NODE_IF)
        return eval_statements(vm, scope, value_is_true(subject) ? node->body : node->otherwise,
                               out);
    if (node->kind == NODE_FOR) return loop_run(vm, scope, node, subject, out);
    if (node->kind == NODE_SET)
        eval_assign(vm, scope, node->target, subject);
    else
        writer_add(vm, out, print_str(vm, subject));
    return FLOW_NEXT;
}

enum flow eval_statements(struct vm *vm, struct scope *scope, const struct node *nodes,
                          struct writer *out) {
    enum flow flow = FLOW_NEXT;
    vm_enter(vm);
    for (; nodes && flow == FLOW_NEXT; nodes = nodes->next)
        flow = eval_statement(vm, scope, nodes, out);
    vm_leave(vm);
    return flow;
}
