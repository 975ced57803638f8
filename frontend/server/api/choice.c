#include "frontend/server/api/choice.h"

/* Mistral's templates refuse a conversation whose ids are not 9 letters and digits. */
enum { CALL_ID_LENGTH = 9 };

void choice_init(struct choice *choice, const struct openai_request *request, uint32_t index) {
    *choice = (struct choice){
        .request = request,
        .index = index,
        .reply = request->route == OPENAI_CHAT ? reply_new(request->form.reply) : NULL,
        .logprobs.text_offset = request->prompts[index / request->params.n].n_characters,
    };
}

void choice_fini(struct choice *choice) {
    logprobs_fini(&choice->logprobs);
    json_decref(choice->calls);
    buffer_fini(&choice->reasoning);
    buffer_fini(&choice->content);
    reply_free(choice->reply);
}

static json_t *new_call_id(void) {
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const uint64_t base = sizeof digits - 1;
    char id[CALL_ID_LENGTH];
    uint64_t number = openai_random();
    for (size_t i = 0; i < sizeof id; i++, number /= base) id[i] = digits[number % base];
    return json_stringn(id, sizeof id);
}

static void add_call(struct choice *choice, const struct reply_delta *call) {
    if (!choice->calls) choice->calls = json_array();
    json_array_append_new(choice->calls,
                          json_pack("{s:o,s:s,s:{s:s,s:s%}}", "id", new_call_id(), "type",
                                    "function", "function", "name", call->name, "arguments",
                                    call->text.data, call->text.size));
    choice->n_calls++;
}

static void add_text(struct choice *choice, struct span text) {
    if (!choice->reply) {
        buffer_append(&choice->content, text);
        return;
    }
    for (struct reply_delta delta; reply_next(choice->reply, &delta);) {
        switch (delta.kind) {
        case REPLY_REASONING: buffer_append(&choice->reasoning, delta.text); break;
        case REPLY_CONTENT:
        case REPLY_CALL_BROKEN: buffer_append(&choice->content, delta.text); break;
        case REPLY_CALL_END: add_call(choice, &delta); break;
        default: break;
        }
    }
}

bool choice_add(struct choice *choice, const struct generation_token *token) {
    const struct openai_request *request = choice->request;
    if (request->params.want_logprobs && !tokenizer_is_end(request->openai->tokenizer, token->id))
        logprobs_add(&choice->logprobs, token);
    add_text(choice, token->text);
    return true;
}

void choice_finish(struct choice *choice, const struct generation_end *end) {
    add_text(choice, end->text);
    bool was_cut = end->reason == GENERATION_LENGTH || end->reason == GENERATION_CONTEXT_FULL;
    if (was_cut)
        choice->finish_reason = "length";
    else
        choice->finish_reason = choice->n_calls ? "tool_calls" : "stop";
}

static json_t *take_text(struct buffer *buffer) {
    json_t *string = json_stringn(buffer_span(buffer).data, buffer->size);
    buffer->size = 0;
    return string;
}

/* The fields that a message and a delta have in common, each only if there is something in it. */
static json_t *take_message(struct choice *choice, json_t *message) {
    if (choice->content.size) json_object_set_new(message, "content", take_text(&choice->content));
    if (choice->reasoning.size)
        json_object_set_new(message, "reasoning_content", take_text(&choice->reasoning));
    if (choice->calls) json_object_set_new(message, "tool_calls", choice->calls);
    choice->calls = NULL;
    return message;
}

static json_t *take_entry(struct choice *choice, const char *key, json_t *value) {
    const struct openai_request *request = choice->request;
    json_t *logprobs = NULL;
    if (request->params.want_logprobs)
        logprobs = logprobs_take(&choice->logprobs, request->route, request->openai->tokenizer);
    return json_pack("{s:i,s:o,s:o?,s:s?}", "index", (int)choice->index, key, value, "logprobs",
                     logprobs, "finish_reason", choice->finish_reason);
}

json_t *choice_take_chunk(struct choice *choice) {
    if (!choice->content.size && !choice->reasoning.size && !choice->calls &&
        !choice->logprobs.n_rows && !choice->finish_reason)
        return NULL;
    if (!choice->reply) return take_entry(choice, "text", take_text(&choice->content));

    json_int_t n_new = (json_int_t)json_array_size(choice->calls);
    for (json_int_t i = 0; i < n_new; i++)
        json_object_set_new(json_array_get(choice->calls, (size_t)i), "index",
                            json_integer(choice->n_calls - n_new + i));
    json_t *delta = choice->was_announced ? json_object() : json_pack("{s:s}", "role", "assistant");
    choice->was_announced = true;
    return take_entry(choice, "delta", take_message(choice, delta));
}

json_t *choice_take_whole(struct choice *choice) {
    if (!choice->reply) return take_entry(choice, "text", take_text(&choice->content));
    json_t *message = json_pack("{s:s,s:s?,s:n}", "role", "assistant", "content",
                                choice->calls ? NULL : "", "refusal");
    return take_entry(choice, "message", take_message(choice, message));
}
