/* Tools, in the one shape that chat templates take, and the choice among them:
 *
 *     {"type": "function", "function": {"name", "description", "parameters", "strict"}} */
#ifndef NTX_FRONTEND_SERVER_API_TOOLS_H
#define NTX_FRONTEND_SERVER_API_TOOLS_H

#include "frontend/engine/turn/form.h"
#include "frontend/server/api/error.h"

/* NULL unless `tool` has that shape, as far as its name. */
const char *tools_name_of(const json_t *tool);

/* Appends one, or fails and names tools[index]. All but the name may be NULL. */
int tools_add(json_t *tools, size_t index, json_t *name, json_t *description, json_t *parameters,
              bool is_strict, struct api_error *error);

/* Adds a name to those that may be called, which until then are all. `name` may be NULL. */
int tools_allow(struct turn_form *form, const char *name, struct api_error *error);

/* Once the choice is in `form`: checks it against the tools. */
int tools_check_choice(const struct turn_form *form, const json_t *tools, struct api_error *error);

/* OpenAI's tool_choice and parallel_tool_calls, in either of its APIs. `name_of` gives the model's
 * name for a tool that the choice points to, or NULL; the caller frees it. */
int tools_read_choice(struct turn_form *form, const json_t *body, const json_t *tools,
                      char *(*name_of)(const json_t *pointer), struct api_error *error);

#endif
