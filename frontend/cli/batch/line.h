/* One line of a batch's input: a request in OpenAI's batch form, or a bare request body. */
#ifndef NTX_FRONTEND_CLI_BATCH_LINE_H
#define NTX_FRONTEND_CLI_BATCH_LINE_H

#include <jansson.h>

#include "frontend/cli/batch/input.h"
#include "frontend/server/api/openai.h"

/* Even after a failure, `*custom_id` is the line's, which the caller releases, or NULL. */
struct openai_request *line_to_request(struct openai *openai, const struct input_line *line,
                                       json_t **custom_id, struct openai_error *error);

#endif
