/* OpenAI's custom tools, which take free text. To the model each is a function with one string. */
#ifndef NTX_FRONTEND_SERVER_API_CUSTOM_H
#define NTX_FRONTEND_SERVER_API_CUSTOM_H

#include <jansson.h>

#include "frontend/engine/turn/form.h"
#include "frontend/server/api/error.h"

/* Holds that string to the tool's grammar, if it has one. The model calls the tool `name`. */
int custom_hold(struct turn_form *form, const char *name, const json_t *tool,
                struct api_error *error);

/* Each returns a new value. */

/* That function's schema. `tool` has the "format", as either API writes it. */
json_t *custom_parameters(const json_t *tool);

/* The function's arguments, as a string of JSON, for the "input" of an earlier call. */
json_t *custom_arguments(const json_t *call);

/* The reverse. If the model has not kept to the one parameter, the tool gets what it wrote. */
json_t *custom_input(struct span arguments);

#endif
