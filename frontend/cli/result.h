/* What one generation came to, as a command tells it: the object of --json, and the speed line. */
#ifndef NTX_FRONTEND_CLI_RESULT_H
#define NTX_FRONTEND_CLI_RESULT_H

#include <jansson.h>

#include "frontend/engine/turn/turn.h"
#include "frontend/text/buffer.h"
#include "frontend/text/tokens.h"

/* Start from {0}. */
struct result {
    struct tokens output;
    json_t *logprobs; /* an empty array at the start, if they are wanted */
    struct buffer text, reasoning;
    struct generation_end end;
};

void result_add(struct result *result, const struct turn_event *event);
void result_fini(struct result *result);

/* The caller releases it. */
json_t *result_json(const struct result *result, const struct tokens *prompt);

void result_note_speed(const struct result *result);

#endif
