#include "frontend/server/api/request.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/server/api/salt.h"
#include "frontend/server/api/screen.h"
#include "shared/util.h"

static const struct {
    const char *path;
    int (*read)(struct api_request *request, const json_t *body, struct api_error *error);
    enum api_route like; /* the route whose requests it takes */
} routes[API_N_ROUTES] = {
    [API_CHAT] = {"/v1/chat/completions", chat_read, API_CHAT},
    [API_COMPLETIONS] = {"/v1/completions", completions_read, API_COMPLETIONS},
    [API_MESSAGES] = {"/v1/messages", messages_read, API_MESSAGES},
    [API_RESPONSES] = {"/v1/responses", responses_read, API_RESPONSES},
    [API_INFILL] = {"/infill", infill_read, API_INFILL},
    [API_COUNT_TOKENS] = {"/v1/messages/count_tokens", messages_read, API_MESSAGES},
    [API_INPUT_TOKENS] = {"/v1/responses/input_tokens", responses_read, API_RESPONSES},
    [API_APPLY_TEMPLATE] = {"/apply-template", chat_read, API_CHAT},
    [API_TOKENIZE] = {"/tokenize", tokenize_read, API_TOKENIZE},
    [API_DETOKENIZE] = {"/detokenize", detokenize_read, API_DETOKENIZE},
};

static const char *without_version(const char *path) {
    return span_starts_with(span_of(path), span_of("/v1/")) ? path + strlen("/v1") : path;
}

bool api_find_route(const char *path, enum api_route *route) {
    for (*route = 0; *route < API_N_ROUTES; ++*route)
        if (strcmp(without_version(path), without_version(routes[*route].path)) == 0) return true;
    return false;
}

const char *api_path(enum api_route route) {
    return routes[route].path;
}

enum api_dialect api_dialect_of(const char *path) {
    bool is_anthropic = span_starts_with(span_of(without_version(path)), span_of("/messages"));
    return is_anthropic ? API_ANTHROPIC : API_OPENAI;
}

static bool generates(const struct api_request *request) {
    return request->route < API_COUNT_TOKENS;
}

/* Prompts */

struct request_prompt *request_add_prompt(struct api_request *request) {
    request->prompts = xrealloc(request->prompts, request->n_prompts + 1, sizeof *request->prompts);
    struct request_prompt *prompt = &request->prompts[request->n_prompts++];
    *prompt = (struct request_prompt){.turn = {request->caller.salt,
                                               generates(request) ? request->model->ctx_size : 0,
                                               .is_cancelled = request->caller.is_gone}};
    return prompt;
}

/* Clients that shorten a conversation by themselves look for their API's phrase and its numbers. */
static int refuse_length(const struct api_request *request, const char *bound, size_t n_tokens,
                         const char *param, struct api_error *error) {
    uint32_t ctx_size = request->model->ctx_size;
    if (request->route == API_MESSAGES)
        err_format(&error->err, E2BIG, "prompt is too long: %s%zu tokens > %u maximum", bound,
                   n_tokens, ctx_size - 1);
    else
        err_format(&error->err, E2BIG,
                   "the prompt has %s%zu tokens and needs room for one more, but this model's "
                   "maximum context length is %u tokens",
                   bound, n_tokens, ctx_size);
    return api_error_mark(error, API_BAD_REQUEST, "context_length_exceeded", param);
}

int request_check_prompt(const struct api_request *request, int status, const char *param,
                         struct api_error *error) {
    const struct turn_prompt *prompt = &request->prompts[request->n_prompts - 1].turn;
    if (prompt->n_least > prompt->limit)
        return refuse_length(request, "at least ", prompt->n_least, param, error);
    if (status < 0) {
        const char *code = error->err.code == E2BIG     ? "context_length_exceeded"
                           : error->err.code == ENOTSUP ? "unsupported_parameter"
                                                        : "invalid_value";
        return api_error_mark(error, API_BAD_REQUEST, code, param);
    }
    if (generates(request) && prompt->tokens.count >= request->model->ctx_size)
        return refuse_length(request, "", prompt->tokens.count, param, error);
    if (request->caller.is_gone && *request->caller.is_gone)
        return api_refuse(error, NULL, "the client has left");
    return 0;
}

int request_add_chat(struct api_request *request, const json_t *body, struct turn_chat chat,
                     const char *param, struct api_error *error) {
    json_t *variables = json_object();
    struct buffer text = {0};
    int status = params_read_thinking(body, &chat.effort, variables, error);
    if (status == 0) {
        struct turn_prompt *prompt = &request_add_prompt(request)->turn;
        bool shows_text = request->route == API_APPLY_TEMPLATE;
        chat.variables = variables;
        status =
            turn_prompt_chat(prompt, request->model, &chat, shows_text ? &text : NULL, &error->err);
        status = request_check_prompt(request, status, param, error);
        if (status == 0 && shows_text)
            field_write(&request->result,
                        json_pack("{s:o}", "prompt", field_of_bytes(buffer_span(&text))));
        else if (status == 0 && !generates(request))
            field_write(
                &request->result,
                json_pack("{s:s*,s:I}", "object",
                          request->route == API_INPUT_TOKENS ? "response.input_tokens" : NULL,
                          "input_tokens", (json_int_t)prompt->tokens.count));
    }
    buffer_fini(&text);
    json_decref(variables);
    return status;
}

/* The form */

static int ask_for_json(struct api_request *request, json_t *schema, const char *param,
                        struct api_error *error) {
    if (request->form.is_json)
        return api_refuse(error, param, "%s and %s both give a format: give one",
                          request->format_param, param);
    request->form.is_json = true;
    request->form.schema = json_incref(schema);
    request->format_param = param;
    return 0;
}

int request_read_format(struct api_request *request, const json_t *format, const char *param,
                        struct api_error *error) {
    const json_t *type = field_get(format, "type");
    if (!format || field_is(type, "text")) return 0;
    json_t *schema = field_get(format, "schema");
    if (field_is(type, "json_object")) /* llama.cpp's clients give it a schema, or {} for none */
        return ask_for_json(request,
                            json_is_object(schema) && !json_object_size(schema) ? NULL : schema,
                            param, error);
    if (!field_is(type, "json_schema"))
        return api_refuse(error, param,
                          "%s.type must be \"text\", \"json_object\" or \"json_schema\"", param);
    json_t *nested = field_get(field_get(format, "json_schema"), "schema");
    if (nested || schema) return ask_for_json(request, nested ? nested : schema, param, error);
    return api_refuse(error, param, "%s.%sschema is missing", param,
                      strcmp(param, "response_format") == 0 ? "json_schema." : "");
}

/* llama-server's and vLLM's names for a bare schema. */
static int read_formats(struct api_request *request, const json_t *body, struct api_error *error) {
    static const char *const names[] = {"json_schema", "guided_json"};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        json_t *schema = field_get(body, names[i]);
        if (schema && ask_for_json(request, schema, names[i], error) < 0) return -1;
    }
    return request_read_format(request, field_get(body, "response_format"), "response_format",
                               error);
}

int api_request_restore(struct api_request *request, struct api_error *error) {
    if (turn_form_compile(&request->form, request->model, &request->prompts[0].turn, &error->err) ==
        0)
        return 0;
    const char *param = request->form.are_tools_at_fault ? "tools" : request->format_param;
    const char *code = error->err.code == ENOTSUP ? "unsupported_parameter" : "invalid_json_schema";
    err_prefix(&error->err, "%s", param);
    return api_error_mark(error, API_BAD_REQUEST, code, param);
}

bool api_request_has_grammar(const struct api_request *request) {
    return request->form.compiled && reply_form_grammar(request->form.compiled);
}

void api_request_shed(struct api_request *request) {
    turn_form_shed(&request->form);
}

/* The whole */

static int read_salt(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *own = NULL;
    bool may_reuse = true;
    if (field_typed(body, "cache_salt", JSON_STRING, &own, error) < 0 ||
        field_bool(body, "cache_prompt", &may_reuse, error) < 0)
        return -1;
    if (own) request->caller.salt = salt_add(request->caller.salt, "cache_salt", field_span(own));
    if (!may_reuse) request->caller.salt = turn_random() | WORK_SALT_TRANSIENT;
    return 0;
}

static int read_request(struct api_request *request, json_t *body, struct api_error *error) {
    enum api_route like = routes[request->route].like;
    if (like < API_COUNT_TOKENS &&
        (screen_fields(like, body, error) < 0 ||
         params_read(&request->params, request->model, like, body, error) < 0 ||
         read_salt(request, body, error) < 0 || read_formats(request, body, error) < 0))
        return -1;
    if (routes[request->route].read(request, body, error) < 0) return -1;
    if (!generates(request) || request->refusal) return 0;
    if (request->params.turn.min_tokens && (request->form.is_json || request->form.must_call))
        return api_unsupported(error, "min_tokens",
                               "min_tokens cannot go with a format or a forced call, which decides "
                               "where the answer ends");
    return api_request_restore(request, error);
}

struct api_request *api_request_new(struct model *model, enum api_route route, json_t *body,
                                    const struct api_caller *caller, struct api_error *error) {
    struct api_request *request = xcalloc(1, sizeof *request);
    request->model = model;
    request->route = route;
    request->caller = *caller;
    request->aliases = json_object();
    if (read_request(request, body, error) == 0) return request;
    api_request_free(request);
    return NULL;
}

void api_request_free(struct api_request *request) {
    if (!request) return;
    for (uint32_t i = 0; i < request->n_prompts; i++) {
        turn_prompt_fini(&request->prompts[i].turn);
        buffer_fini(&request->prompts[i].text);
    }
    free(request->prompts);
    turn_form_fini(&request->form);
    params_fini(&request->params);
    buffer_fini(&request->result);
    json_decref(request->aliases);
    free(request->refusal);
    free(request);
}

bool api_request_is_streamed(const struct api_request *request) {
    return request->params.is_streamed && generates(request);
}

uint32_t api_request_n_choices(const struct api_request *request) {
    return generates(request) ? request->n_prompts * request->params.n : 0;
}

void api_request_take_result(struct api_request *request, struct buffer *out) {
    *out = request->result;
    request->result = (struct buffer){0};
}
