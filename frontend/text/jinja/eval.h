/* Runs a syntax tree. */
#ifndef NTX_FRONTEND_TEXT_JINJA_EVAL_H
#define NTX_FRONTEND_TEXT_JINJA_EVAL_H

#include "frontend/text/jinja/syntax.h"

/* The template, a pass of a loop, a macro's call or a block. `if` has none. Start from {0}. */
struct scope {
    struct dict variables;
    struct scope *parent;
};

enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE };

/* In the vm's memory, since a macro may outlive the scope that it sees. */
struct scope *eval_new_scope(struct vm *vm, struct scope *parent);
void eval_assign(struct vm *vm, struct scope *scope, const struct node *target, struct value value);
struct value eval_expression(struct vm *vm, struct scope *scope, const struct node *node);
enum flow eval_statements(struct vm *vm, struct scope *scope, const struct node *nodes,
                          struct writer *out);

#endif
