/* What Jinja2 settles about a template before it runs. */
#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/syntax.h"

/* What surrounds a node. */
struct place {
    struct node *macro; /* the innermost, or NULL */
    bool in_loop;
    bool in_branch; /* where an unknown filter is an error only if it is reached */
};

static void check_nodes(struct vm *vm, struct node *nodes, struct place place);

static void check_node(struct vm *vm, struct node *node, struct place place) {
    vm->line = node->line;
    if (node->kind == NODE_IF || node->kind == NODE_CONDITIONAL) place.in_branch = true;
    if (node->kind == NODE_MACRO) place = (struct place){.macro = node};
    if ((node->kind == NODE_BREAK || node->kind == NODE_CONTINUE) && !place.in_loop)
        vm_fail(vm, "'break' and 'continue' are supported only directly in a loop");
    if (node->kind == NODE_FILTER || node->kind == NODE_TEST) {
        const struct builtins *table =
            node->kind == NODE_FILTER ? &builtin_filters : &builtin_tests;
        node->builtin = builtin_find(table, node->name);
        if (!place.in_branch && !str_is_among(node->name, table->unsupported))
            builtin_get(vm, table, node->name);
    }
    if (node->kind == NODE_NAME && place.macro) {
        place.macro->takes_varargs |= str_is(node->name, "varargs");
        place.macro->takes_kwargs |= str_is(node->name, "kwargs");
        place.macro->takes_caller |= str_is(node->name, "caller");
    }

    check_nodes(vm, node->subject, place);
    if (node->kind == NODE_FOR || node->kind == NODE_WITH || node->kind == NODE_CAPTURE)
        place.in_branch = false;
    check_nodes(vm, node->items, place);
    if (node->kind == NODE_CAPTURE || node->recursive) place.in_loop = false;
    check_nodes(vm, node->otherwise, place);
    place.in_loop |= node->kind == NODE_FOR;
    check_nodes(vm, node->body, place);
}

static void check_nodes(struct vm *vm, struct node *nodes, struct place place) {
    vm_enter(vm);
    for (struct node *node = nodes; node; node = node->next) check_node(vm, node, place);
    vm_leave(vm);
}

void syntax_check(struct vm *vm, struct node *statements) {
    check_nodes(vm, statements, (struct place){0});
}

static bool any_mentions(struct vm *vm, const struct node *nodes, struct str name);

/* Leaves out inner scopes. The depth is bounded, because syntax_check has passed. */
static bool mentions(struct vm *vm, const struct node *node, struct str name) {
    vm_step(vm, 1);
    switch (node->kind) {
    case NODE_NAME: return str_equals(node->name, name);
    case NODE_MACRO:
    case NODE_CAPTURE: return false;
    case NODE_FOR: return mentions(vm, node->subject, name);
    case NODE_WITH: return any_mentions(vm, node->items, name);
    default:
        return any_mentions(vm, node->target, name) || any_mentions(vm, node->subject, name) ||
               any_mentions(vm, node->items, name) || any_mentions(vm, node->body, name) ||
               any_mentions(vm, node->otherwise, name);
    }
}

static bool any_mentions(struct vm *vm, const struct node *nodes, struct str name) {
    for (const struct node *node = nodes; node; node = node->next)
        if (mentions(vm, node, name)) return true;
    return false;
}

bool syntax_hides(struct vm *vm, const struct node *statements, struct str name) {
    for (const struct node *node = statements; node; node = node->next)
        if (mentions(vm, node, name))
            return node->kind == NODE_SET && node->target->kind != NODE_ATTRIBUTE &&
                   !mentions(vm, node->subject, name);
    return false;
}
