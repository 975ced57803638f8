/* `for`, and the variable `loop` inside it. */
#ifndef NTX_FRONTEND_TEXT_JINJA_LOOP_H
#define NTX_FRONTEND_TEXT_JINJA_LOOP_H

#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/eval.h"

/* The result is that of the `else` block, whose `break` belongs to an outer loop. */
enum flow loop_run(struct vm *vm, struct scope *scope, const struct node *node, struct value items,
                   struct writer *out);

struct value loop_attribute(struct vm *vm, struct loop *loop, struct str name);

/* loop(items), in a loop marked `recursive` */
struct value loop_recurse(struct vm *vm, const struct loop *loop,
                          const struct arguments *arguments);

#endif
