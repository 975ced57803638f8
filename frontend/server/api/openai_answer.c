/* Writes the answers of /v1/chat/completions and /v1/completions. */
#include "frontend/server/api/answer.h"
#include "frontend/server/api/custom.h"

static bool is_chat(const struct api_answer *answer) {
    return answer->request->route == API_CHAT;
}

/* Takes over `choices`. */
static json_t *wrap(const struct api_answer *answer, json_t *choices) {
    const char *chat_kind = answer->is_streamed ? "chat.completion.chunk" : "chat.completion";
    return json_pack(
        "{s:o,s:s,s:I,s:o,s:o}", "id", answer_id(answer, is_chat(answer) ? "chatcmpl-" : "cmpl-"),
        "object", is_chat(answer) ? chat_kind : "text_completion", "created",
        (json_int_t)answer->created, "model", answer_model(answer), "choices", choices);
}

static void add_timings(const struct api_answer *answer, json_t *object) {
    json_t *timings = answer_timings(answer);
    if (timings) json_object_set_new(object, "timings", timings);
}

static json_t *wrap_with_usage(const struct api_answer *answer, json_t *choices) {
    struct answer_usage usage = answer_usage(answer);
    json_t *object = wrap(answer, choices);
    json_object_set_new(object, "usage",
                        json_pack("{s:I,s:I,s:I,s:{s:I}}", "prompt_tokens", usage.n_prompt,
                                  "completion_tokens", usage.n_generated, "total_tokens",
                                  usage.n_prompt + usage.n_generated, "prompt_tokens_details",
                                  "cached_tokens", usage.n_cached));
    add_timings(answer, object);
    return object;
}

static const char *finish_reason(const struct choice *choice) {
    if (!choice->is_over) return NULL;
    return choice_is_cut(choice) ? "length" : choice->end.n_calls ? "tool_calls" : "stop";
}

/* Takes over `value`. */
static json_t *entry(struct choice *choice, const char *key, json_t *value) {
    const struct api_request *request = choice->request;
    json_t *logprobs = NULL;
    if (request->params.turn.want_logprobs)
        logprobs = logprobs_take(&choice->logprobs, request->route, request->model->tokenizer);
    return json_pack("{s:i,s:o,s:o?,s:s?}", "index", (int)choice->index, key, value, "logprobs",
                     logprobs, "finish_reason", finish_reason(choice));
}

static bool is_custom(const struct choice *choice, const struct choice_part *call) {
    return json_object_get(choice->request->aliases, call->name);
}

static json_t *call_object(const struct choice *choice, const struct choice_part *call,
                           struct span arguments) {
    if (is_custom(choice, call))
        return json_pack("{s:s,s:s,s:{s:s,s:o}}", "id", call->id, "type", "custom", "custom",
                         "name", call->name, "input", custom_input(arguments));
    return json_pack("{s:s,s:s,s:{s:s,s:o}}", "id", call->id, "type", "function", "function",
                     "name", call->name, "arguments", field_of_bytes(arguments));
}

/* Takes over `value`, and sets it only if there is something in it. */
static void set_unless_empty(json_t *object, const char *key, json_t *value) {
    if (json_string_length(value) || json_array_size(value)) json_object_set(object, key, value);
    json_decref(value);
}

/* Whole */

static json_t *message(const struct choice *choice) {
    json_t *calls = json_array();
    for (const struct choice_part *part = choice->parts;
         part && part < choice->parts + choice->n_parts; part++)
        if (part->kind == PART_CALL)
            json_array_append_new(calls, call_object(choice, part, buffer_span(&part->text)));
    json_t *object = json_pack("{s:s,s:s?,s:n}", "role", "assistant", "content",
                               choice->n_calls ? NULL : "", "refusal");
    set_unless_empty(object, "content", choice_join(choice, PART_TEXT));
    set_unless_empty(object, "reasoning_content", choice_join(choice, PART_REASONING));
    set_unless_empty(object, "tool_calls", calls);
    return object;
}

json_t *api_answer_json(struct api_answer *answer) {
    json_t *choices = json_array();
    for (uint32_t i = 0; i < answer->n_lanes; i++) {
        struct choice *choice = &answer->lanes[i].choice;
        json_array_append_new(choices, is_chat(answer)
                                           ? entry(choice, "message", message(choice))
                                           : entry(choice, "text", choice_join(choice, PART_TEXT)));
    }
    return wrap_with_usage(answer, choices);
}

static void write_whole(struct api_answer *answer, struct buffer *out) {
    field_write(out, api_answer_json(answer));
}

/* Streamed */

static json_t *call_delta(const struct choice *choice, const struct part_delta *delta) {
    json_t *call =
        delta->opens ? call_object(choice, delta->part, delta->text)
                     : json_pack("{s:{s:o}}", "function", "arguments", field_of_bytes(delta->text));
    json_object_set_new(call, "index", json_integer(delta->part->call_index));
    return call;
}

/* A custom tool's input is known only once its arguments can be parsed. */
static bool is_held_back(const struct choice *choice) {
    if (choice->n_sent_parts == choice->n_parts) return false;
    const struct choice_part *next = &choice->parts[choice->n_sent_parts];
    return next->kind == PART_CALL && !next->is_closed && is_custom(choice, next);
}

static json_t *take_delta(struct choice *choice) {
    struct buffer content = {0}, reasoning = {0};
    json_t *calls = json_array(), *object = json_object();
    for (struct part_delta delta; !is_held_back(choice) && choice_next_delta(choice, &delta);) {
        if (delta.part->kind != PART_CALL)
            buffer_append(delta.part->kind == PART_TEXT ? &content : &reasoning, delta.text);
        else if (delta.opens || delta.text.size)
            json_array_append_new(calls, call_delta(choice, &delta));
    }
    set_unless_empty(object, "content", field_of_bytes(buffer_span(&content)));
    set_unless_empty(object, "reasoning_content", field_of_bytes(buffer_span(&reasoning)));
    set_unless_empty(object, "tool_calls", calls);
    buffer_fini(&reasoning);
    buffer_fini(&content);
    return object;
}

/* The timings go with the last chunk. */
static void send_new(struct api_answer *answer, struct choice *choice) {
    json_t *delta = take_delta(choice);
    if (json_object_size(delta) || choice->logprobs.n_rows || choice->is_over) {
        if (!choice->is_role_sent) json_object_set_new(delta, "role", json_string("assistant"));
        choice->is_role_sent = true;
        json_t *value = is_chat(answer) ? json_incref(delta)
                                        : field_of_bytes(field_span(field_get(delta, "content")));
        json_t *chunk = wrap(
            answer, json_pack("[o]", entry(choice, is_chat(answer) ? "delta" : "text", value)));
        if (answer->request->params.include_usage)
            json_object_set_new(chunk, "usage", json_null());
        else if (answer->n_running == 0)
            add_timings(answer, chunk);
        answer_send(answer, NULL, chunk);
    }
    json_decref(delta);
}

static void finish(struct api_answer *answer) {
    if (answer->request->params.include_usage)
        answer_send(answer, NULL, wrap_with_usage(answer, json_array()));
    answer_send_text(answer, NULL, span_of("[DONE]"));
}

const struct answer_writer openai_writer = {
    .send_new = send_new, .finish = finish, .write = write_whole};
