#include "frontend/text/jinja/loop.h"

#include "shared/util.h"

struct loop {
    const struct node *node;
    struct scope *outer;
    struct scope filter_scope;
    struct list source, kept; /* before and after the loop's `if` */
    size_t n_examined, index;
    int depth;
    struct value last_changed;
};

/* The body may change what the loop's `if` tests, so as in Jinja2 it is tested no earlier than
 * something needs the item. */
static bool has_item(struct vm *vm, struct loop *loop, size_t index) {
    while (loop->kept.count <= index && loop->n_examined < loop->source.count) {
        struct value item = loop->source.items[loop->n_examined++];
        eval_assign(vm, &loop->filter_scope, loop->node->target, item);
        if (value_is_true(eval_expression(vm, &loop->filter_scope, loop->node->items)))
            list_push(vm, &loop->kept, item);
    }
    return index < loop->kept.count;
}

static enum flow run_at_depth(struct vm *vm, struct scope *outer, const struct node *node,
                              struct value items, int depth, struct writer *out) {
    struct loop *loop = vm_alloc(vm, sizeof *loop);
    *loop =
        (struct loop){.node = node, .outer = outer, .filter_scope.parent = outer, .depth = depth};
    *(node->items ? &loop->source : &loop->kept) = value_iterate(vm, items);

    struct scope *scope = eval_new_scope(vm, outer);
    enum flow flow = FLOW_NEXT;
    bool finished_a_pass = false; /* in Jinja2, `else` runs unless one reaches its end */
    for (size_t i = 0; flow != FLOW_BREAK && has_item(vm, loop, i); i++) {
        loop->index = i;
        vm->line = node->line;
        scope->variables.keys.count = scope->variables.values.count = 0;
        dict_set(vm, &scope->variables, value_string(str_of("loop")),
                 (struct value){VALUE_LOOP, .loop = loop});
        eval_assign(vm, scope, node->target, loop->kept.items[i]);
        flow = eval_statements(vm, scope, node->body, out);
        finished_a_pass |= flow == FLOW_NEXT;
    }
    if (finished_a_pass || !node->otherwise) return FLOW_NEXT;
    return eval_statements(vm, eval_new_scope(vm, outer), node->otherwise, out);
}

enum flow loop_run(struct vm *vm, struct scope *scope, const struct node *node, struct value items,
                   struct writer *out) {
    return run_at_depth(vm, scope, node, items, 0, out);
}

struct value loop_recurse(struct vm *vm, const struct loop *loop,
                          const struct arguments *arguments) {
    if (!loop->node->recursive) vm_fail(vm, "only a loop marked 'recursive' can be called");
    if (arguments->listed.count != 1) vm_fail(vm, "'loop' takes one argument");
    struct writer out = {0};
    run_at_depth(vm, loop->outer, loop->node, arguments->listed.items[0], loop->depth + 1, &out);
    return value_string(writer_str(&out));
}

static struct value loop_cycle(struct vm *vm, const struct invocation *call) {
    struct list choices = call->rest.listed;
    if (choices.count == 0) vm_fail(vm, "'cycle' needs items");
    return choices.items[call->self.loop->index % choices.count];
}

static struct value loop_changed(struct vm *vm, const struct invocation *call) {
    struct value now = value_list(vm, VALUE_TUPLE, call->rest.listed);
    bool changed = !value_equals(vm, call->self.loop->last_changed, now);
    call->self.loop->last_changed = now;
    return value_bool(changed);
}

static const struct builtin methods[] = {{"cycle", "*", loop_cycle, 0},
                                         {"changed", "*", loop_changed, 0}};
static const struct builtins loop_methods = {"method", methods, ARRAY_SIZE(methods), ""};

static int64_t length_of(struct vm *vm, struct loop *loop) {
    has_item(vm, loop, SIZE_MAX);
    return (int64_t)loop->kept.count;
}

struct value loop_attribute(struct vm *vm, struct loop *loop, struct str name) {
    int64_t index = (int64_t)loop->index;
    if (str_is(name, "index0")) return value_int(index);
    if (str_is(name, "index")) return value_int(index + 1);
    if (str_is(name, "first")) return value_bool(index == 0);
    if (str_is(name, "last")) return value_bool(!has_item(vm, loop, loop->index + 1));
    if (str_is(name, "length")) return value_int(length_of(vm, loop));
    if (str_is(name, "revindex")) return value_int(length_of(vm, loop) - index);
    if (str_is(name, "revindex0")) return value_int(length_of(vm, loop) - index - 1);
    if (str_is(name, "depth0")) return value_int(loop->depth);
    if (str_is(name, "depth")) return value_int(loop->depth + 1);
    if (str_is(name, "previtem") && index > 0) return loop->kept.items[index - 1];
    if (str_is(name, "nextitem") && has_item(vm, loop, loop->index + 1))
        return loop->kept.items[index + 1];
    return builtin_bind(vm, &loop_methods, name, (struct value){VALUE_LOOP, .loop = loop});
}
