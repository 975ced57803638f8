#include "frontend/server/api/request.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/server/api/fields.h"
#include "frontend/server/api/logprobs.h"
#include "frontend/server/api/screen.h"
#include "shared/util.h"

static const char too_long[] = "context_length_exceeded";

static struct request_prompt *add_prompt(struct openai_request *request) {
    request->prompts = xrealloc(request->prompts, request->n_prompts + 1, sizeof *request->prompts);
    struct request_prompt *prompt = &request->prompts[request->n_prompts++];
    *prompt = (struct request_prompt){0};
    return prompt;
}

static int blame(const char *param, struct openai_error *error) {
    const char *code = error->err.code == E2BIG ? too_long : "invalid_value";
    return openai_error_mark(error, OPENAI_BAD_REQUEST, code, param);
}

/* Clients that shorten a conversation by themselves look for OpenAI's phrase and its number. */
static int check_room(const struct openai *openai, size_t n_tokens, const char *param,
                      struct openai_error *error) {
    if (n_tokens < openai->ctx_size) return 0;
    return openai_fail(error, OPENAI_BAD_REQUEST, too_long, param,
                       "the prompt has %zu tokens and needs room for one more, but this model's "
                       "maximum context length is %u tokens",
                       n_tokens, openai->ctx_size);
}

/* The template checks these too, but could not say which parameter was at fault. */
static int check_template_fields(const json_t *body, struct openai_error *error) {
    const json_t *variables = field_get(body, "chat_template_kwargs");
    if (variables && !json_is_object(variables))
        return openai_refuse(error, "chat_template_kwargs",
                             "chat_template_kwargs must be an object");
    const json_t *effort = field_get(body, "reasoning_effort");
    if (effort && !json_is_string(effort))
        return openai_refuse(error, "reasoning_effort", "reasoning_effort must be a string");
    bool unused;
    if (field_bool(body, "add_generation_prompt", &unused, error) < 0) return -1;
    return form_check_tools(body, error);
}

static int read_chat(struct openai_request *request, const json_t *body,
                     struct openai_error *error) {
    const struct openai *openai = request->openai;
    if (!openai->template)
        return openai_unsupported(error, "messages", "%s", openai->template_fault.text);
    if (check_template_fields(body, error) < 0) return -1;
    struct chat_prompt rendered = {0};
    if (template_render(openai->template, body, &rendered, &error->err) < 0)
        return blame("messages", error);

    size_t n_tokens = rendered.tokens.count;
    add_prompt(request)->tokens = rendered.tokens;
    rendered.tokens = (struct tokens){0};
    int status = form_read(&request->form, openai->tokenizer, rendered.start, body, error);
    chat_prompt_fini(&rendered);
    if (status < 0) return -1;
    if (n_tokens == 0) return openai_refuse(error, "messages", "the chat template wrote nothing");
    return check_room(openai, n_tokens, "messages", error);
}

/* As `ntx run` reads its prompt. */
static int encode_text(const struct openai *openai, struct span text, struct request_prompt *prompt,
                       struct openai_error *error) {
    unsigned flags = TOKENIZE_ADD_BOS | TOKENIZE_SINGLE_BOS | TOKENIZE_PARSE_SPECIAL;
    if (tokenizer_encode(openai->tokenizer, text.data, text.size, flags, &prompt->tokens,
                         &error->err) < 0)
        return blame("prompt", error);
    int32_t bos = tokenizer_bos(openai->tokenizer);
    if (prompt->tokens.count == 0 && bos != TOKEN_NONE) tokens_push(&prompt->tokens, bos);
    prompt->n_characters = logprobs_count_characters(text);
    return 0;
}

static int copy_ids(const struct openai *openai, const json_t *ids, struct request_prompt *prompt,
                    struct openai_error *error) {
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        json_int_t token = json_is_integer(id) ? json_integer_value(id) : TOKEN_NONE;
        if (token < 0 || token >= openai->n_vocab)
            return openai_refuse(error, "prompt",
                                 "item %zu of the prompt is not a token id from 0 to %u", i,
                                 openai->n_vocab - 1);
        tokens_push(&prompt->tokens, (int32_t)token);
        prompt->n_characters +=
            logprobs_count_characters(tokenizer_piece(openai->tokenizer, (int32_t)token));
    }
    return 0;
}

static int read_prompt(struct openai_request *request, const json_t *value,
                       struct openai_error *error) {
    if (!json_is_string(value) && !json_is_array(value))
        return openai_refuse(error, "prompt",
                             "prompt must be a string, a list of token ids, or a list of either");
    const struct openai *openai = request->openai;
    struct request_prompt *prompt = add_prompt(request);
    int status = json_is_string(value) ? encode_text(openai, field_span(value), prompt, error)
                                       : copy_ids(openai, value, prompt, error);
    if (status < 0) return -1;
    if (prompt->tokens.count == 0) return openai_refuse(error, "prompt", "the prompt is empty");
    return check_room(openai, prompt->tokens.count, "prompt", error);
}

static int read_completion(struct openai_request *request, const json_t *body,
                           struct openai_error *error) {
    if (form_read(&request->form, request->openai->tokenizer, (struct reply_start){0}, body,
                  error) < 0)
        return -1;
    const json_t *prompts = field_get(body, "prompt"), *first = json_array_get(prompts, 0);
    if (!first || json_is_number(first)) return read_prompt(request, prompts, error);

    size_t count = json_array_size(prompts);
    if (count * request->params.n > OPENAI_MAX_CHOICES)
        return openai_refuse(error, "prompt",
                             "%zu prompts with n of %u are more than the limit of %d choices",
                             count, request->params.n, OPENAI_MAX_CHOICES);
    for (size_t i = 0; i < count; i++)
        if (read_prompt(request, json_array_get(prompts, i), error) < 0) return -1;
    return 0;
}

struct openai_request *openai_request_new(struct openai *openai, enum openai_route route,
                                          json_t *body, struct openai_error *error) {
    struct openai_request *request = xcalloc(1, sizeof *request);
    request->openai = openai;
    request->route = route;
    if (screen_fields(route, body, error) == 0 &&
        params_read(&request->params, openai, route, body, error) == 0 &&
        (route == OPENAI_CHAT ? read_chat : read_completion)(request, body, error) == 0)
        return request;
    openai_request_free(request);
    return NULL;
}

void openai_request_free(struct openai_request *request) {
    if (!request) return;
    for (uint32_t i = 0; i < request->n_prompts; i++) tokens_fini(&request->prompts[i].tokens);
    free(request->prompts);
    form_fini(&request->form);
    params_fini(&request->params);
    free(request);
}

bool openai_request_is_streamed(const struct openai_request *request) {
    return request->params.is_streamed;
}

uint32_t openai_request_n_choices(const struct openai_request *request) {
    return request->n_prompts * request->params.n;
}
