#include "frontend/cli/chat/window.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/cli/chat/conversation.h"
#include "shared/util.h"

/* With less room than an eighth of the context, or than a short answer, turns are left out. */
enum { ROOM_DIVISOR = 8, SHORT_ANSWER_TOKENS = 256 };

static size_t n_system(const json_t *messages) {
    return conversation_system(messages) ? 1 : 0;
}

/* Of the system message and of those from `start` on. */
static int prepare_from(const struct answerer *answerer, json_t *messages, size_t start,
                        struct turn_prompt *prompt, struct err *err) {
    json_t *seen = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (i < n_system(messages) || i >= start)
            json_array_append(seen, json_array_get(messages, i));
    int status = answerer_prepare(answerer, seen, prompt, err);
    json_decref(seen);
    return status;
}

/* Other faults than size count as fitting, and are met again with the final prompt. */
static bool fits(const struct answerer *answerer, json_t *messages, size_t start, size_t n_tokens) {
    struct turn_prompt prompt = {0};
    struct err err;
    bool is_fit = prepare_from(answerer, messages, start, &prompt, &err) < 0
                      ? err.code != E2BIG
                      : prompt.tokens.count <= n_tokens;
    turn_prompt_fini(&prompt);
    return is_fit;
}

/* Moving the start has the model read all the rest again. So it moves seldom and far: until half of
 * the context is free. But the turn before the last stays if it can, as the last may refer to it.
 */
static size_t choose_start(const struct answerer *answerer, json_t *messages, size_t start,
                           bool needs_room) {
    size_t ctx_size = answerer->model->ctx_size;
    size_t most = ctx_size - min_u64(ctx_size / ROOM_DIVISOR, SHORT_ANSWER_TOKENS);
    if (!needs_room && fits(answerer, messages, start, most)) return start;

    size_t *turns = xcalloc(json_array_size(messages), sizeof *turns), n_turns = 0;
    for (size_t i = start + 1; i < json_array_size(messages); i++)
        if (conversation_is_question(messages, i)) turns[n_turns++] = i;
    size_t low = 0;
    for (size_t high = sub_or_zero(n_turns, 1); low < high;) {
        size_t middle = low + (high - low) / 2;
        if (fits(answerer, messages, turns[middle], middle + 2 == n_turns ? most : ctx_size / 2))
            high = middle;
        else
            low = middle + 1;
    }
    if (n_turns) start = turns[low];
    free(turns);
    return start;
}

int window_prepare(struct window *window, const struct answerer *answerer, json_t *messages,
                   bool needs_room, struct turn_prompt *prompt, struct err *err) {
    size_t old_start = n_system(messages) + window->n_left_out;
    size_t start = choose_start(answerer, messages, old_start, needs_room);
    if (prepare_from(answerer, messages, start, prompt, err) < 0) return -1;
    if (start == old_start) return 0;
    window->n_left_out = start - n_system(messages);
    /* Even with -q, since it changes the answers. */
    log_line(LOG_QUIET,
             "the context of %u tokens is full, so the model no longer sees the %zu message%s "
             "before \"%s\"; /save still writes them all",
             answerer->model->ctx_size, window->n_left_out, window->n_left_out == 1 ? "" : "s",
             conversation_excerpt(messages, start).text);
    return 0;
}

int window_check(const struct answerer *answerer, json_t *messages, struct err *err) {
    if (answerer_check(answerer, messages, err) == 0) return 0;
    if (err->code != E2BIG) return -1;
    json_t *system = json_copy(messages);
    conversation_clear(system);
    int status = answerer_check(answerer, system, err);
    json_decref(system);
    return status;
}
