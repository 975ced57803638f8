/* The inside of struct api_request, and what the readers of the APIs share. */
#ifndef NTX_FRONTEND_SERVER_API_REQUEST_H
#define NTX_FRONTEND_SERVER_API_REQUEST_H

#include "frontend/engine/turn/turn.h"
#include "frontend/server/api/api.h"
#include "frontend/server/api/fields.h"
#include "frontend/server/api/params.h"

struct request_prompt {
    struct turn_prompt turn;
    struct buffer text;  /* of a text completion, if it is to be echoed */
    size_t n_characters; /* in that text, echoed or not: where text_offset starts */
};

struct api_request {
    struct model *model;
    enum api_route route;
    struct api_caller caller;
    struct params params;
    struct request_prompt *prompts; /* each has params.n choices, which are numbered in a row */
    uint32_t n_prompts;
    struct turn_form form;
    const char *format_param; /* the field that asked for JSON */

    /* Of a route that generates nothing, the response. Of /v1/responses, the settings that each of
     * its response objects repeats: an object's text. */
    struct buffer result;

    /* For each tool that is no plain function, by the name that the model calls it, the "type" of
     * its calls; in /v1/responses, their "name" and "namespace" too. */
    json_t *aliases;
    bool wants_encrypted_reasoning;

    /* Set if the request is refused, but its API tells of that inside the stream. */
    struct api_error *refusal;
};

/* Valid until the next is added. */
struct request_prompt *request_add_prompt(struct api_request *request);

/* After a function of engine/turn/prompt.h, whose result is `status`: classifies its failure as the
 * fault of `param`, or checks that the prompt fits the context. */
int request_check_prompt(const struct api_request *request, int status, const char *param,
                         struct api_error *error);

/* Adds a chat's prompt, with what `body` says of thinking over what `chat` does. */
int request_add_chat(struct api_request *request, const json_t *body, struct turn_chat chat,
                     const char *param, struct api_error *error);

/* `format` may be NULL. It is OpenAI's response_format, or one with its schema beside its type. */
int request_read_format(struct api_request *request, const json_t *format, const char *param,
                        struct api_error *error);

/* The routes' readers. The fields have been screened, and the parameters read. */
int chat_read(struct api_request *request, const json_t *body, struct api_error *error);
int completions_read(struct api_request *request, const json_t *body, struct api_error *error);
int messages_read(struct api_request *request, const json_t *body, struct api_error *error);
int responses_read(struct api_request *request, const json_t *body, struct api_error *error);
int infill_read(struct api_request *request, const json_t *body, struct api_error *error);
int tokenize_read(struct api_request *request, const json_t *body, struct api_error *error);
int detokenize_read(struct api_request *request, const json_t *body, struct api_error *error);

#endif
