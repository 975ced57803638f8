/* The grammar of an answer, from its style.
 *
 * If a call is required or the content has a schema, all of the answer after its reasoning is held.
 * Otherwise the model writes freely until a call begins. The name must then be an allowed one, and
 * a strict tool's arguments must fit its schema. */
#ifndef NTX_FRONTEND_TEXT_REPLY_CONSTRAINT_H
#define NTX_FRONTEND_TEXT_REPLY_CONSTRAINT_H

#include <stdbool.h>

#include "frontend/text/grammar/graph.h"
#include "frontend/text/reply/form.h"
#include "frontend/text/reply/markup.h"

bool constraint_is_needed(const struct reply_spec *spec, const struct markup *markup);

/* The rule of a strict tool's arguments. */
struct strict_tool {
    const json_t *function;
    const struct rule *rule;
};

/* Adds to a list of those. Their rules belong to the graph. */
int constraint_build(struct graph *graph, struct buffer *strict_tools,
                     const struct reply_spec *spec, const struct markup *markup,
                     enum reply_fault *fault, struct err *err);

#endif
