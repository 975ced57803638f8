/* Writes the answers of Anthropic's /v1/messages. */
#include "frontend/server/api/answer.h"

/* Clients drop a block of thinking whose signature is empty. Nothing checks this one. */
#define SIGNATURE "ntx"

/* Anthropic's clients complete a call's JSON wherever it stops, and would run a broken call with a
 * part of its arguments. No JSON can go on like this, within a string or outside. */
#define BREAK_MARK ",\\ the call is malformed"

static const char *stop_reason(const struct choice *choice) {
    if (!choice->is_over) return NULL;
    if (choice->end.generation.reason == GENERATION_CONTEXT_FULL)
        return "model_context_window_exceeded";
    if (choice_is_cut(choice)) return "max_tokens";
    if (choice->end.n_calls) return "tool_use";
    return choice_stop_string(choice) ? "stop_sequence" : "end_turn";
}

static json_t *ending(const struct choice *choice) {
    return json_pack("{s:s?,s:s?}", "stop_reason", stop_reason(choice), "stop_sequence",
                     choice->end.n_calls ? NULL : choice_stop_string(choice));
}

/* Here input_tokens leaves out those that were cached. */
static json_t *usage(const struct choice *choice) {
    json_int_t n_prompt = (json_int_t)choice->request->prompts[0].turn.tokens.count;
    return json_pack("{s:I,s:i,s:I,s:I}", "input_tokens", n_prompt - choice->n_cached,
                     "cache_creation_input_tokens", 0, "cache_read_input_tokens",
                     (json_int_t)choice->n_cached, "output_tokens",
                     (json_int_t)choice->end.generation.n_generated);
}

/* Without its content. */
static json_t *message(const struct api_answer *answer, const struct choice *choice) {
    json_t *object =
        json_pack("{s:o,s:s,s:s,s:o,s:o}", "id", answer_id(answer, "msg_"), "type", "message",
                  "role", "assistant", "model", answer_model(answer), "usage", usage(choice));
    json_object_update_new(object, ending(choice));
    return object;
}

/* A call's is without its input. */
static json_t *block(const struct choice_part *part, bool is_empty) {
    if (part->kind == PART_CALL)
        return json_pack("{s:s,s:s,s:s}", "type", "tool_use", "id", part->id, "name", part->name);
    json_t *text = is_empty ? json_string("") : part_string(part);
    if (part->kind == PART_TEXT) return json_pack("{s:s,s:o}", "type", "text", "text", text);
    return json_pack("{s:s,s:o,s:s}", "type", "thinking", "thinking", text, "signature",
                     is_empty ? "" : SIGNATURE);
}

/* The arguments are copied as text, since parsing them would round their numbers. */
static void write_whole(struct api_answer *answer, struct buffer *out) {
    const struct choice *choice = &answer->lanes[0].choice;
    json_t *head = message(answer, choice);
    json_object_update_new(head, json_pack("{s:o*}", "timings", answer_timings(answer)));
    field_write_open(out, head);
    buffer_append(out, span_of(",\"content\":["));
    for (uint32_t i = 0; i < choice->n_parts; i++) {
        const struct choice_part *part = &choice->parts[i];
        if (i) buffer_push(out, ',');
        field_write_open(out, block(part, false));
        if (part->kind == PART_CALL) {
            buffer_append(out, span_of(",\"input\":"));
            buffer_append(out, buffer_span(&part->text));
        }
        buffer_push(out, '}');
    }
    buffer_append(out, span_of("]}"));
}

/* Streamed */

/* Takes over `members`. */
static void send_event(struct api_answer *answer, const char *type, json_t *members) {
    json_t *event = json_pack("{s:s}", "type", type);
    json_object_update_new(event, members);
    answer_send(answer, type, event);
}

static void send_delta(struct api_answer *answer, uint32_t index, const char *type, const char *key,
                       struct span text) {
    send_event(answer, "content_block_delta",
               json_pack("{s:i,s:{s:s,s:o}}", "index", (int)index, "delta", "type", type, key,
                         field_of_bytes(text)));
}

static void send_part_delta(struct api_answer *answer, const struct part_delta *delta,
                            bool is_cut) {
    static const struct {
        const char *type, *key;
    } deltas[] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                  [PART_TEXT] = {"text_delta", "text"},
                  [PART_CALL] = {"input_json_delta", "partial_json"}};
    enum part_kind kind = delta->part->kind;
    if (delta->opens) {
        json_t *empty = block(delta->part, true);
        if (kind == PART_CALL) json_object_set_new(empty, "input", json_object());
        send_event(answer, "content_block_start",
                   json_pack("{s:i,s:o}", "index", (int)delta->index, "content_block", empty));
    }
    if (delta->text.size)
        send_delta(answer, delta->index, deltas[kind].type, deltas[kind].key, delta->text);
    /* Of an answer that is cut, its stop_reason says so. */
    if (delta->closes && kind == PART_CALL && !delta->part->is_whole && !is_cut)
        send_delta(answer, delta->index, deltas[kind].type, deltas[kind].key, span_of(BREAK_MARK));
    if (delta->closes && kind == PART_REASONING)
        send_delta(answer, delta->index, "signature_delta", "signature", span_of(SIGNATURE));
    if (delta->closes)
        send_event(answer, "content_block_stop", json_pack("{s:i}", "index", (int)delta->index));
}

static void send_new(struct api_answer *answer, struct choice *choice) {
    if (!choice->is_role_sent) {
        json_t *start = message(answer, choice);
        json_object_set_new(start, "content", json_array());
        send_event(answer, "message_start", json_pack("{s:o}", "message", start));
    }
    choice->is_role_sent = true;
    for (struct part_delta delta; choice_next_delta(choice, &delta);)
        send_part_delta(answer, &delta, choice->is_over && choice_is_cut(choice));
}

static void finish(struct api_answer *answer) {
    const struct choice *choice = &answer->lanes[0].choice;
    send_event(answer, "message_delta",
               json_pack("{s:o,s:o,s:o*}", "delta", ending(choice), "usage", usage(choice),
                         "timings", answer_timings(answer)));
    send_event(answer, "message_stop", json_object());
}

static void fail(struct api_answer *answer, const struct api_error *failure) {
    answer_send(answer, "error", api_error_json(failure, API_ANTHROPIC));
}

static void ping(struct api_answer *answer) {
    send_event(answer, "ping", json_object());
}

const struct answer_writer messages_writer = {send_new, finish, fail, ping, .write = write_whole};
