#include "frontend/text/prompt/history.h"

#include <ctype.h>

#include "frontend/text/prompt/members.h"
#include "shared/util.h"

enum { MISTRAL_ID_LENGTH = 9 };

#define FOR_EACH(item, list)                                                                       \
    for (size_t index_of_##item = 0; ((item) = json_array_get(list, index_of_##item));             \
         index_of_##item++)

static json_t *last_of(const json_t *list) {
    return json_array_get(list, json_array_size(list) - 1);
}

static const char *text_in(const json_t *object, const char *key) {
    return field_span(json_object_get(object, key)).data;
}

static bool is_data(const json_t *message) {
    return message_role(message) == ROLE_TOOL &&
           !json_is_string(json_object_get(message, "content"));
}

struct history_traits history_traits(const struct messages *messages) {
    struct history_traits traits = {0};
    for (size_t i = 0; i < json_array_size(messages->list); i++) {
        const json_t *message = json_array_get(messages->list, i);
        traits.n_leading_system += message_is_system(message) && traits.n_leading_system == i;
        traits.has_late_system |= message_is_system(message) && traits.n_leading_system <= i;
        traits.has_calls |= message_calls(message) != NULL;
        traits.has_several_calls |= json_array_size(message_calls(message)) > 1;
        traits.has_developer |= message_role(message) == ROLE_DEVELOPER;
        traits.has_user |= message_role(message) == ROLE_USER;
        traits.has_data |= is_data(message);
        traits.has_results |= message_role(message) == ROLE_TOOL;
    }
    return traits;
}

/* Calls and their results */

/* A message's calls, and the results that follow it. */
struct call_round {
    json_t *calls;
    json_t *places; /* of the calls, by id; null for one that several have */
    size_t n_results;
};

static void round_begin(struct call_round *round, const json_t *message) {
    json_decref(round->places);
    *round = (struct call_round){message_calls(message), json_object(), 0};
    for (size_t i = 0; i < json_array_size(round->calls); i++) {
        const char *id = text_in(json_array_get(round->calls, i), "id");
        bool is_repeated = json_object_get(round->places, id);
        json_object_set_new(round->places, id, is_repeated ? json_null() : json_integer(i));
    }
}

/* Results may come in any order. One whose id names no call belongs to the call in its place. */
static size_t round_take_result(struct call_round *round, const json_t *result) {
    const json_t *place = json_object_get(round->places, text_in(result, "tool_call_id"));
    size_t own = min_u64(round->n_results++, json_array_size(round->calls) - 1);
    return json_is_integer(place) ? (size_t)json_integer_value(place) : own;
}

/* Follows the messages in order. Returns the call that this one is the result of, or NULL. */
static json_t *round_follow(struct call_round *round, const json_t *message) {
    if (message_role(message) != ROLE_TOOL) {
        round_begin(round, message);
        return NULL;
    }
    return round->calls ? json_array_get(round->calls, round_take_result(round, message)) : NULL;
}

static json_t *new_id(json_t *call, enum call_ids ids, size_t number) {
    json_t *id = json_object_get(call, "id");
    struct span text = field_span(id);
    if (ids == IDS_NUMBERED)
        return json_sprintf("functions.%s:%zu", text_in(call_function(call), "name"), number);
    bool is_fit = ids == IDS_NINE_CHARACTERS ? text.size == MISTRAL_ID_LENGTH : text.size > 0;
    for (size_t i = 0; i < text.size && ids == IDS_NINE_CHARACTERS; i++)
        is_fit = is_fit && isalnum((uint8_t)text.data[i]);
    return is_fit ? json_incref(id) : json_sprintf("call%05zu", number % 100000);
}

void history_name_calls(struct messages *messages, enum call_ids ids) {
    struct call_round round = {0};
    size_t n_calls = 0;
    json_t *message, *call;
    FOR_EACH(message, messages->list) {
        call = round_follow(&round, message);
        if (call) json_object_set(message, "tool_call_id", json_object_get(call, "id"));
        FOR_EACH(call, message_calls(message)) {
            json_object_set_new(call, "id", new_id(call, ids, n_calls++));
            if (!field_get(call, "type"))
                json_object_set_new(call, "type", json_string("function"));
        }
    }
    json_decref(round.places);
}

void history_name_results(struct messages *messages) {
    struct call_round round = {0};
    json_t *message;
    FOR_EACH(message, messages->list) {
        json_t *call = round_follow(&round, message);
        if (call && !field_get(message, "name"))
            json_object_set(message, "name", json_object_get(call_function(call), "name"));
    }
    json_decref(round.places);
}

/* Adds the calls of the message at `index` and their results, and returns how many results. The
 * first call keeps what the message said. */
static size_t add_split_calls(json_t *out, const json_t *list, size_t index) {
    json_t *message = json_array_get(list, index), *groups = json_array(), *item;
    struct call_round round = {0};
    round_begin(&round, message);
    FOR_EACH(item, round.calls) {
        json_t *own = json_array_size(groups) == 0
                          ? json_copy(message)
                          : json_pack("{sO}", "role", json_object_get(message, "role"));
        json_object_set_new(own, "tool_calls", json_pack("[O]", item));
        json_array_append_new(groups, json_pack("[o]", own));
    }
    while (message_role(item = json_array_get(list, index + 1 + round.n_results)) == ROLE_TOOL)
        json_array_append(json_array_get(groups, round_take_result(&round, item)), item);
    FOR_EACH(item, groups) json_array_extend(out, item);
    json_decref(groups);
    json_decref(round.places);
    return round.n_results;
}

void history_split_calls(struct messages *messages) {
    json_t *out = json_array();
    for (size_t i = 0; i < json_array_size(messages->list); i++) {
        json_t *message = json_array_get(messages->list, i);
        if (json_array_size(message_calls(message)) > 1)
            i += add_split_calls(out, messages->list, i);
        else
            json_array_append(out, message);
    }
    messages_replace(messages, out);
}

void history_make_results_user(struct messages *messages, bool is_all) {
    json_t *out = json_array(), *message, *results = NULL;
    bool follows_call = false;
    FOR_EACH(message, messages->list) {
        if (message_role(message) != ROLE_TOOL || (follows_call && !is_all)) {
            if (message_role(message) != ROLE_TOOL) follows_call = message_calls(message);
            json_array_append(out, message);
            results = NULL;
            continue;
        }
        if (results) content_add_tag(messages, results, "\n");
        if (!results) json_array_append_new(out, results = message_new(messages, ROLE_USER));
        content_add_tag(messages, results, "<tool_response>\n");
        content_add(messages, results, json_object_get(message, "content"));
        content_add_tag(messages, results, "\n</tool_response>");
    }
    messages_replace(messages, out);
}

void history_make_results_text(struct messages *messages) {
    json_t *message;
    FOR_EACH(message, messages->list) {
        if (is_data(message)) content_add_text(messages, message, span_of(""));
    }
}

/* System messages */

void history_make_developer_system(struct messages *messages) {
    json_t *message;
    FOR_EACH(message, messages->list) {
        if (message_is_system(message))
            json_object_set(message, "role", json_array_get(messages->trusted, ROLE_SYSTEM));
    }
}

static void append_message(const struct messages *messages, json_t *to, const json_t *from) {
    if (content_is_empty(from)) return;
    content_add_break(messages, to);
    content_add(messages, to, json_object_get(from, "content"));
}

void history_join_leading_system(struct messages *messages) {
    size_t n_leading = history_traits(messages).n_leading_system;
    json_t *out = json_array();
    for (size_t i = 0; i < json_array_size(messages->list); i++) {
        json_t *message = json_array_get(messages->list, i);
        if (i > 0 && i < n_leading)
            append_message(messages, json_array_get(out, 0), message);
        else
            json_array_append(out, message);
    }
    messages_replace(messages, out);
}

void history_make_late_system_user(struct messages *messages) {
    for (size_t i = history_traits(messages).n_leading_system; i < json_array_size(messages->list);
         i++) {
        json_t *message = json_array_get(messages->list, i);
        if (message_is_system(message))
            json_object_set(message, "role", json_array_get(messages->trusted, ROLE_USER));
    }
}

void history_join_system_to_results(struct messages *messages) {
    json_t *out = json_array(), *message;
    bool has_reasoned = false;
    FOR_EACH(message, messages->list) {
        if (message_role(message) == ROLE_USER) has_reasoned = false;
        has_reasoned |= json_string_length(json_object_get(message, "reasoning_content")) > 0;
        if (has_reasoned && message_is_system(message) && message_role(last_of(out)) == ROLE_TOOL)
            append_message(messages, last_of(out), message);
        else
            json_array_append(out, message);
    }
    messages_replace(messages, out);
}

void history_fold_system(struct messages *messages) {
    json_t *system = json_array_get(messages->list, 0), *next = json_array_get(messages->list, 1);
    json_object_set(system, "role", json_array_get(messages->trusted, ROLE_USER));
    if (message_role(next) != ROLE_USER) return;
    append_message(messages, system, next);
    json_array_remove(messages->list, 1);
}

/* Turns */

#define NO_MESSAGE "(no message)"

static json_t *new_filler(const struct messages *messages, enum role role, const char *text) {
    json_t *filler = message_new(messages, role);
    json_object_set_new(filler, "content", json_string(text));
    return filler;
}

static void add_filler(const struct messages *messages, json_t *out, enum role role,
                       const char *text) {
    json_array_append_new(out, new_filler(messages, role, text));
}

void history_begin_with_user(struct messages *messages) {
    json_array_insert_new(messages->list, history_traits(messages).n_leading_system,
                          new_filler(messages, ROLE_USER, NO_MESSAGE));
}

/* For a call that the conversation has gone on without. */
static void add_missing_results(const struct messages *messages, json_t *out,
                                const struct call_round *round, const json_t *answered) {
    json_t *call;
    FOR_EACH(call, round->calls) {
        if (json_object_get(answered, text_in(call, "id"))) continue;
        add_filler(messages, out, ROLE_TOOL, "(no result)");
        json_object_set(last_of(out), "tool_call_id", json_object_get(call, "id"));
    }
}

static void add_turn(const struct messages *messages, json_t *out, json_t *message) {
    enum role role = message_role(message), before = message_role(last_of(out));
    bool is_first = json_array_size(out) == 0 || before <= ROLE_DEVELOPER;
    if (role == ROLE_ASSISTANT && is_first) add_filler(messages, out, ROLE_USER, NO_MESSAGE);
    if (role == ROLE_USER && before == ROLE_TOOL)
        add_filler(messages, out, ROLE_ASSISTANT, "(no answer)");
    if (role == ROLE_ASSISTANT && content_is_empty(message) && !message_calls(message))
        json_object_set_new(message, "content", json_string("(no answer)"));
    if (role != before || (role != ROLE_USER && role != ROLE_ASSISTANT)) {
        json_array_append(out, message);
        return;
    }
    append_message(messages, last_of(out), message);
    if (message_calls(message)) json_object_set(last_of(out), "tool_calls", message_calls(message));
}

void history_alternate(struct messages *messages) {
    json_t *out = json_array(), *answered = json_object(), *message;
    struct call_round round = {0};
    FOR_EACH(message, messages->list) {
        if (message_role(message) == ROLE_TOOL) {
            json_object_set_new(answered, text_in(message, "tool_call_id"), json_true());
        } else {
            add_missing_results(messages, out, &round, answered);
            json_object_clear(answered);
            round.calls = message_calls(message);
        }
        add_turn(messages, out, message);
    }
    if (message_is_system(last_of(out))) add_filler(messages, out, ROLE_USER, NO_MESSAGE);
    json_decref(answered);
    messages_replace(messages, out);
}
