#include "frontend/engine/turn/prompt.h"

#include <errno.h>
#include <inttypes.h>

#include "frontend/text/field.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum {
    /* Prose has about 4 bytes a token. Past twice that, tokens are counted before they are kept. */
    LIKELY_TOKEN_BYTES = 8,
    SLICE_BYTES = 64 << 10,
    CUT_TOKENS = 64, /* more than a cut adds, even inside the name of a control token */
};

static bool may_be_too_long(const struct turn_prompt *prompt, size_t size) {
    return prompt->limit && size > LIKELY_TOKEN_BYTES * prompt->limit + 2 * (size_t)SLICE_BYTES;
}

/* Adds the text's tokens to n_least, a slice at a time, so that the time and memory spent on a
 * prompt that will be refused depend on the limit and not on the prompt. */
static int check_length(struct turn_prompt *prompt, const struct model *model, struct span text,
                        struct err *err) {
    struct tokens tokens = {0};
    int status = 0;
    for (size_t at = 0, end; at < text.size && status == 0; at = end) {
        end = min_u64(at + SLICE_BYTES, text.size);
        while (end < text.size && utf8_is_continuation(text.data[end])) end++;
        tokens.count = 0;
        status = tokenizer_encode(model->tokenizer, text.data + at, end - at,
                                  TOKENIZE_PARSE_SPECIAL, &tokens, err);
        prompt->n_least += sub_or_zero(tokens.count, CUT_TOKENS);
        if (prompt->n_least > prompt->limit)
            status = err_set(err, E2BIG, "the prompt has at least %zu tokens", prompt->n_least);
        else if (prompt->is_cancelled && *prompt->is_cancelled)
            status = err_set(err, ECANCELED, "nobody waits for the prompt any more");
    }
    tokens_fini(&tokens);
    return status;
}

int turn_prompt_text(struct turn_prompt *prompt, const struct model *model, struct span text,
                     struct err *err) {
    if (may_be_too_long(prompt, text.size) && check_length(prompt, model, text, err) < 0) return -1;
    unsigned flags = TOKENIZE_PARSE_SPECIAL;
    if (!prompt->omits_bos) flags |= TOKENIZE_ADD_BOS | TOKENIZE_SINGLE_BOS;
    if (tokenizer_encode(model->tokenizer, text.data, text.size, flags, &prompt->tokens, err) < 0)
        return err_wrap(err, "the prompt");
    if (prompt->tokens.count) return 0;
    int32_t bos = tokenizer_bos(model->tokenizer);
    if (bos == TOKEN_NONE)
        return err_set(err, EINVAL,
                       "the prompt is empty, and this model has no beginning-of-text token to "
                       "start from");
    tokens_push(&prompt->tokens, bos);
    return 0;
}

int turn_prompt_infill(struct turn_prompt *prompt, const struct model *model,
                       const struct infill *infill, struct err *err) {
    struct buffer all = {0};
    buffer_append(&all, infill->prefix);
    buffer_append(&all, infill->typed);
    buffer_append(&all, infill->suffix);
    for (size_t i = 0; i < infill->n_files; i++) {
        buffer_append(&all, infill->files[i].name);
        buffer_append(&all, infill->files[i].text);
    }
    int status =
        may_be_too_long(prompt, all.size) ? check_length(prompt, model, buffer_span(&all), err) : 0;
    buffer_fini(&all);
    if (status < 0) return -1;
    return infill_encode(infill, &model->infill, model->tokenizer, &prompt->tokens, err);
}

/* Chats */

static size_t count_text_bytes(json_t *value) {
    size_t size = json_string_length(value);
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) size += strlen(key) + count_text_bytes(member);
    for (size_t i = 0; i < json_array_size(value); i++)
        size += 1 + count_text_bytes(json_array_get(value, i));
    return size;
}

/* A template may leave much out, such as earlier reasoning, so what it writes is counted. */
static int check_chat_length(struct turn_prompt *prompt, const struct model *model, json_t *request,
                             struct err *err) {
    if (!prompt->limit || !may_be_too_long(prompt, count_text_bytes(request))) return 0;
    struct buffer text = {0};
    int status = template_render_text(model->template, request, &text, err);
    if (status == 0) status = check_length(prompt, model, buffer_span(&text), err);
    buffer_fini(&text);
    return status;
}

static bool is_start_of_answer(const json_t *message) {
    return field_is(field_get(message, "role"), "assistant") &&
           json_array_size(field_get(message, "tool_calls")) == 0;
}

static bool says_nothing(const json_t *message) {
    const json_t *content = field_get(message, "content");
    return json_string_length(content) + json_array_size(content) == 0 &&
           json_string_length(field_get(message, "reasoning_content")) == 0;
}

static int set_messages(json_t *request, struct turn_prompt *prompt, const struct turn_chat *chat,
                        struct err *err) {
    size_t count = json_array_size(chat->messages);
    const json_t *last = json_array_get(chat->messages, count - 1);
    if (chat->ending == CHAT_CONTINUED && !is_start_of_answer(last))
        return err_set(
            err, EINVAL,
            "the last message can be continued only if it is the assistant's, and has no "
            "tool calls");
    bool goes_on = chat->ending == CHAT_CONTINUED ||
                   (chat->ending == CHAT_AS_USUAL && is_start_of_answer(last));
    json_t *messages = json_copy(chat->messages);
    if (goes_on && count > 1 && says_nothing(last))
        json_array_remove(messages, count - 1);
    else
        prompt->is_continued = goes_on;
    json_object_set_new(request, "messages", messages);
    json_object_set_new(request, "continue_final_message", json_boolean(prompt->is_continued));
    json_object_set_new(request, "add_generation_prompt",
                        json_boolean(!prompt->is_continued && chat->ending != CHAT_BARE));
    return 0;
}

/* A Modelfile's system message stands in for a missing one, and its examples follow either. */
static void add_preamble(json_t *messages, const struct model *model) {
    const json_t *role = field_get(json_array_get(messages, 0), "role");
    size_t at = field_is(role, "system") || field_is(role, "developer");
    if (!at && model->system) json_array_insert_new(messages, at++, json_deep_copy(model->system));
    for (size_t i = 0; i < json_array_size(model->examples); i++)
        json_array_insert_new(messages, at++, json_deep_copy(json_array_get(model->examples, i)));
}

static json_t *new_variables(const struct model *model, const struct turn_chat *chat) {
    json_t *variables = json_deep_copy(model->variables); /* threads share the model's */
    if (chat->effort) {
        json_object_set_new(variables, "reasoning_effort", json_string(chat->effort));
        json_object_set_new(variables, "enable_thinking",
                            json_boolean(strcmp(chat->effort, "none") != 0));
    }
    if (chat->variables) json_object_update(variables, chat->variables);
    return variables;
}

int turn_prompt_chat(struct turn_prompt *prompt, const struct model *model,
                     const struct turn_chat *chat, struct buffer *text, struct err *err) {
    if (!model->template) return err_set(err, ENOTSUP, "%s", model->template_fault.text);
    json_t *request =
        json_pack("{s:O*,s:o,s:o}", "tools", chat->tools, "chat_template_kwargs",
                  new_variables(model, chat), "cache_salt", json_sprintf("%" PRIx64, prompt->salt));
    struct chat_prompt rendered = {0};
    int status = set_messages(request, prompt, chat, err);
    if (status == 0 && json_array_size(chat->messages))
        add_preamble(json_object_get(request, "messages"), model);
    if (status == 0) status = check_chat_length(prompt, model, request, err);
    if (status == 0) status = template_render(model->template, request, &rendered, err);
    if (status == 0 && rendered.tokens.count == 0)
        status = err_set(err, EINVAL, "the chat template wrote nothing");
    if (status == 0) {
        prompt->is_chat = true;
        prompt->start = rendered.start;
        prompt->tools = json_array_size(chat->tools) ? json_incref(chat->tools) : NULL;
        prompt->tokens = rendered.tokens;
        rendered.tokens = (struct tokens){0};
        prompt->n_marks =
            marks_find(&model->openers, &prompt->tokens, prompt->marks, WORK_MAX_MARKS);
        if (text) buffer_append(text, buffer_span(&rendered.text));
    }
    chat_prompt_fini(&rendered);
    json_decref(request);
    return status;
}

void turn_prompt_fini(struct turn_prompt *prompt) {
    tokens_fini(&prompt->tokens);
    json_decref(prompt->tools);
}
