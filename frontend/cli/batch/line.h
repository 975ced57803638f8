/* One line of a batch's input: a request in OpenAI's batch form, or a bare request body. */
#ifndef NTX_FRONTEND_CLI_BATCH_LINE_H
#define NTX_FRONTEND_CLI_BATCH_LINE_H

#include <jansson.h>

#include "frontend/cli/batch/input.h"
#include "frontend/server/api/api.h"

/* Even after a failure, `*custom_id` is the line's, which the caller releases, or NULL. */
struct api_request *line_to_request(struct model *model, const struct input_line *line,
                                    json_t **custom_id, struct api_error *error);

#endif
