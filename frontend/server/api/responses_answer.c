/* Writes the answers of OpenAI's /v1/responses. Each part of the choice is an item. */
#include <inttypes.h>

#include "frontend/server/api/answer.h"
#include "frontend/server/api/custom.h"
#include "frontend/server/api/responses.h"

enum item_kind { ITEM_REASONING, ITEM_MESSAGE, ITEM_FUNCTION, ITEM_CUSTOM };

static const struct {
    const char *id_prefix, *delta_event, *done_event, *done_key;
} kinds[] = {
    [ITEM_REASONING] = {"rs", "response.reasoning_text.delta", "response.reasoning_text.done",
                        "text"},
    [ITEM_MESSAGE] = {"msg", "response.output_text.delta", "response.output_text.done", "text"},
    [ITEM_FUNCTION] = {"fc", "response.function_call_arguments.delta",
                       "response.function_call_arguments.done", "arguments"},
    [ITEM_CUSTOM] = {"ctc", "response.custom_tool_call_input.delta",
                     "response.custom_tool_call_input.done", "input"},
};

struct output_item {
    const struct api_answer *answer;
    const struct choice_part *part;
    uint32_t index;
    enum item_kind kind;
    json_t *alias; /* of a call, or NULL */
};

static struct output_item item_at(const struct api_answer *answer, uint32_t index) {
    const struct choice_part *part = &answer->lanes[0].choice.parts[index];
    struct output_item item = {answer, part, index, .kind = ITEM_REASONING};
    if (part->kind == PART_TEXT) item.kind = ITEM_MESSAGE;
    if (part->kind != PART_CALL) return item;
    item.alias = json_object_get(answer->request->aliases, part->name);
    item.kind =
        field_is(field_get(item.alias, "type"), "custom_tool_call") ? ITEM_CUSTOM : ITEM_FUNCTION;
    return item;
}

static json_t *id_of(const struct output_item *item) {
    return json_sprintf("%s_%016" PRIx64 "%04x", kinds[item->kind].id_prefix, item->answer->number,
                        item->index);
}

static json_t *text_of(const struct output_item *item) {
    return item->kind == ITEM_CUSTOM ? custom_input(buffer_span(&item->part->text))
                                     : part_string(item->part);
}

/* Takes over `text`. */
static json_t *content_part(const struct output_item *item, json_t *text) {
    if (item->kind == ITEM_REASONING)
        return json_pack("{s:s,s:o}", "type", "reasoning_text", "text", text);
    return json_pack("{s:s,s:o,s:[],s:[]}", "type", "output_text", "text", text, "annotations",
                     "logprobs");
}

static const char *status_of(const struct output_item *item) {
    const struct choice *choice = &item->answer->lanes[0].choice;
    bool is_cut = item->part->kind == PART_CALL
                      ? !item->part->is_whole
                      : choice_is_cut(choice) && item->index + 1 == choice->n_parts;
    return is_cut ? "incomplete" : "completed";
}

static json_t *item_json(const struct output_item *item, bool is_done) {
    const struct choice_part *part = item->part;
    json_t *object = json_pack("{s:o,s:s}", "id", id_of(item), "status",
                               is_done ? status_of(item) : "in_progress");
    json_t *members;
    if (part->kind == PART_CALL) {
        members = json_pack("{s:s,s:s,s:s,s:o}", "type", "function_call", "call_id", part->id,
                            "name", part->name, kinds[item->kind].done_key,
                            is_done ? text_of(item) : json_string(""));
        json_object_update(members, item->alias);
    } else {
        members = item->kind == ITEM_MESSAGE
                      ? json_pack("{s:s,s:s}", "type", "message", "role", "assistant")
                      : json_pack("{s:s,s:[]}", "type", "reasoning", "summary");
        json_object_set_new(members, "content",
                            json_pack("[o*]", is_done ? content_part(item, text_of(item)) : NULL));
    }
    if (item->kind == ITEM_REASONING && is_done && item->answer->request->wants_encrypted_reasoning)
        json_object_set_new(members, "encrypted_content",
                            json_pack("s+%", RESPONSES_REASONING_MARK,
                                      buffer_span(&part->text).data, part->text.size));
    json_object_update_new(object, members);
    return object;
}

/* The response */

static json_t *usage_json(const struct api_answer *answer) {
    struct answer_usage usage = answer_usage(answer);
    return json_pack("{s:I,s:{s:I,s:i},s:I,s:{s:I},s:I}", "input_tokens", usage.n_prompt,
                     "input_tokens_details", "cached_tokens", usage.n_cached, "cache_write_tokens",
                     0, "output_tokens", usage.n_generated, "output_tokens_details",
                     "reasoning_tokens", usage.n_reasoning, "total_tokens",
                     usage.n_prompt + usage.n_generated);
}

/* Takes over `members`, which replace those of a response that has just begun. */
static void write_response(const struct api_answer *answer, json_t *members, struct buffer *out) {
    json_t *response = json_pack(
        "{s:o,s:s,s:I,s:o,s:s,s:[],s:n,s:n,s:n}", "id", answer_id(answer, "resp_"), "object",
        "response", "created_at", (json_int_t)answer->created, "model", answer_model(answer),
        "status", "in_progress", "output", "error", "incomplete_details", "usage");
    json_object_update_new(response, members);
    field_write_open(out, response);
    struct span settings = buffer_span(&answer->request->result);
    buffer_push(out, ',');
    buffer_append(out, span_slice(settings, 1, settings.size));
}

static json_t *outcome(const struct api_answer *answer) {
    const struct choice *choice = &answer->lanes[0].choice;
    json_t *output = json_array();
    for (uint32_t i = 0; i < choice->n_parts; i++) {
        struct output_item item = item_at(answer, i);
        json_array_append_new(output, item_json(&item, true));
    }
    bool is_cut = choice_is_cut(choice);
    return json_pack("{s:s,s:o,s:o,s:o?,s:o*}", "status", is_cut ? "incomplete" : "completed",
                     "output", output, "usage", usage_json(answer), "incomplete_details",
                     is_cut ? json_pack("{s:s}", "reason", "max_output_tokens") : NULL, "timings",
                     answer_timings(answer));
}

static void write_whole(struct api_answer *answer, struct buffer *out) {
    write_response(answer, outcome(answer), out);
}

/* Streamed */

static json_t *new_event(const struct api_answer *answer, const char *type) {
    return json_pack("{s:s,s:I}", "type", type, "sequence_number", (json_int_t)answer->n_events);
}

static void send_response(struct api_answer *answer, const char *type, json_t *members) {
    struct buffer data = {0};
    field_write_open(&data, new_event(answer, type));
    buffer_append(&data, span_of(",\"response\":"));
    write_response(answer, members, &data);
    buffer_push(&data, '}');
    answer_send_text(answer, type, buffer_span(&data));
    buffer_fini(&data);
}

/* Codex gives up on a stream that has only comments for five minutes, as during a long prefill. */
static void ping(struct api_answer *answer) {
    if (answer->n_events == 0) send_response(answer, "response.created", json_object());
    send_response(answer, "response.in_progress", json_object());
}

/* Each takes over `value`. */

static void send_item(struct api_answer *answer, const char *type, const struct output_item *item,
                      json_t *value) {
    json_t *event = new_event(answer, type);
    json_object_update_new(event,
                           json_pack("{s:i,s:o}", "output_index", (int)item->index, "item", value));
    answer_send(answer, type, event);
}

static void send_within(struct api_answer *answer, const char *type, const struct output_item *item,
                        const char *key, json_t *value) {
    json_t *event = new_event(answer, type);
    json_object_update_new(event, json_pack("{s:o,s:i,s:o}", "item_id", id_of(item), "output_index",
                                            (int)item->index, key, value));
    if (item->part->kind != PART_CALL) json_object_set_new(event, "content_index", json_integer(0));
    if (item->kind == ITEM_MESSAGE && json_is_string(value))
        json_object_set_new(event, "logprobs", json_array());
    answer_send(answer, type, event);
}

/* A custom tool's input is known only once its arguments can be parsed. */
static void send_part_delta(struct api_answer *answer, const struct part_delta *delta) {
    struct output_item item = item_at(answer, delta->index);
    bool has_content = item.part->kind != PART_CALL;
    if (delta->opens)
        send_item(answer, "response.output_item.added", &item, item_json(&item, false));
    if (delta->opens && has_content)
        send_within(answer, "response.content_part.added", &item, "part",
                    content_part(&item, json_string("")));
    if (item.kind == ITEM_CUSTOM ? delta->closes : delta->text.size > 0)
        send_within(answer, kinds[item.kind].delta_event, &item, "delta",
                    item.kind == ITEM_CUSTOM ? text_of(&item) : field_of_bytes(delta->text));
    if (!delta->closes) return;
    send_within(answer, kinds[item.kind].done_event, &item, kinds[item.kind].done_key,
                text_of(&item));
    if (has_content)
        send_within(answer, "response.content_part.done", &item, "part",
                    content_part(&item, text_of(&item)));
    send_item(answer, "response.output_item.done", &item, item_json(&item, true));
}

static void send_new(struct api_answer *answer, struct choice *choice) {
    if (answer->n_events == 0) ping(answer);
    for (struct part_delta delta; choice_next_delta(choice, &delta);)
        send_part_delta(answer, &delta);
}

static void finish(struct api_answer *answer) {
    bool is_cut = choice_is_cut(&answer->lanes[0].choice);
    send_response(answer, is_cut ? "response.incomplete" : "response.completed", outcome(answer));
}

static void fail(struct api_answer *answer, const struct api_error *failure) {
    if (answer->n_events == 0) ping(answer);
    bool is_ours = failure->status >= API_SERVER_ERROR || !failure->code;
    send_response(answer, "response.failed",
                  json_pack("{s:s,s:{s:s,s:o}}", "status", "failed", "error", "code",
                            is_ours ? "server_error" : failure->code, "message",
                            field_of_bytes(span_of(failure->err.text))));
}

const struct answer_writer responses_writer = {send_new, finish, fail, ping, .write = write_whole};
