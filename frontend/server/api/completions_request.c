/* Reads a request to /v1/completions. */
#include <errno.h>

#include "frontend/server/api/logprobs.h"
#include "frontend/server/api/request.h"

static int read_ids(const struct api_request *request, const json_t *ids,
                    struct request_prompt *prompt, struct api_error *error) {
    const struct model *model = request->model;
    struct tokens *tokens = &prompt->turn.tokens;
    if (field_tokens(ids, "prompt", model->n_vocab, tokens, error) < 0) return -1;
    if (tokens->count == 0) return api_refuse(error, "prompt", "the prompt is empty");
    if (request_check_prompt(request, 0, "prompt", error) < 0) return -1;
    for (size_t i = 0; i < tokens->count; i++) {
        struct span piece = tokenizer_piece(model->tokenizer, tokens->ids[i]);
        prompt->n_characters += logprobs_count_characters(piece);
        if (request->params.echoes) buffer_append(&prompt->text, piece);
    }
    return 0;
}

static int read_prompt(struct api_request *request, const json_t *value, struct span suffix,
                       struct api_error *error) {
    if (!json_is_string(value) && !json_is_array(value))
        return api_refuse(error, "prompt",
                          "prompt must be a string, a list of token ids, or a list of either");
    if (suffix.size && (request->params.echoes || !json_is_string(value)))
        return api_unsupported(error, "suffix", "suffix needs a prompt of text, and no echo");
    struct request_prompt *prompt = request_add_prompt(request);
    if (json_is_array(value)) return read_ids(request, value, prompt, error);

    prompt->turn.omits_bos = !request->params.adds_bos;
    struct span text = field_span(value);
    struct infill infill = {.prefix = text, .typed = span_of(""), .suffix = suffix};
    int status = suffix.size
                     ? turn_prompt_infill(&prompt->turn, request->model, &infill, &error->err)
                     : turn_prompt_text(&prompt->turn, request->model, text, &error->err);
    bool is_suffix_at_fault = status < 0 && error->err.code == ENOTSUP;
    if (request_check_prompt(request, status, is_suffix_at_fault ? "suffix" : "prompt", error) < 0)
        return -1;
    prompt->n_characters = logprobs_count_characters(text);
    if (request->params.echoes) buffer_append(&prompt->text, text);
    return 0;
}

int completions_read(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *suffix = NULL;
    if (field_typed(body, "suffix", JSON_STRING, &suffix, error) < 0) return -1;
    const json_t *prompts = field_get(body, "prompt"), *first = json_array_get(prompts, 0);
    if (!first || json_is_number(first))
        return read_prompt(request, prompts, field_span(suffix), error);

    size_t count = json_array_size(prompts);
    if (count * request->params.n > API_MAX_CHOICES)
        return api_refuse(error, "prompt",
                          "%zu prompts with n of %u are more than the limit of %d choices", count,
                          request->params.n, API_MAX_CHOICES);
    for (size_t i = 0; i < count; i++)
        if (read_prompt(request, json_array_get(prompts, i), field_span(suffix), error) < 0)
            return -1;
    return 0;
}
