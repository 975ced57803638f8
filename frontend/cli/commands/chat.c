/* `ntx chat`: a conversation at the terminal, or the answer to one message. */
#include <stdlib.h>

#include "frontend/cli/chat/answer.h"
#include "frontend/cli/chat/conversation.h"
#include "frontend/cli/chat/dialogue.h"
#include "frontend/cli/commands/commands.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/question.h"
#include "frontend/text/input.h"

static int check_argument(const char *option, const char *text, struct err *err) {
    if (prompt_check_utf8(text, strlen(text), err) == 0) return 0;
    err->code = OUTCOME_USAGE;
    return err_wrap(err, "%s", option);
}

static int add_question(json_t *messages, struct span text, struct err *err) {
    if (text.size == 0) return err_set(err, OUTCOME_USAGE, "the message is empty");
    conversation_add_question(messages, text);
    return 0;
}

static int read_question(const struct options *options, json_t *messages, struct err *err) {
    size_t size;
    char *text = question_read(options, &size, err);
    if (!text) return -1;
    /* A file's last newline ends the line, as Enter does. */
    if (!is_given(options->prompt) && size && text[size - 1] == '\n') size--;
    int status = add_question(messages, (struct span){text, size}, err);
    free(text);
    return status;
}

static int read_input(const struct options *options, json_t *messages, struct err *err) {
    if (is_given(options->system)) {
        if (check_argument("--system", options->system.text, err) < 0) return -1;
        conversation_set_system(messages, span_of(options->system.text));
    }
    return options->is_dialogue ? 0 : read_question(options, messages, err);
}

/* A refusal comes before the wait for the weights. */
static int answer_once(struct answerer *answerer, json_t *messages, struct err *err) {
    struct turn_prompt prompt = {0};
    int status = answerer_prepare(answerer, messages, &prompt, err);
    if (status == 0) status = session_await(answerer->session, err);
    if (status == 0) status = answerer_answer(answerer, &prompt, messages, err);
    turn_prompt_fini(&prompt);
    return status;
}

static int converse(struct answerer *answerer, json_t *messages, struct err *err) {
    if (answerer_check(answerer, messages, err) < 0 || session_await(answerer->session, err) < 0)
        return -1;
    return dialogue_run(answerer, messages, err);
}

int command_chat(struct session *session, const struct options *options, struct err *err) {
    json_t *messages = json_array();
    struct answerer answerer = {0};
    int status = read_input(options, messages, err);
    if (status == 0) status = answerer_init(&answerer, session, options, err);
    if (status == 0)
        status = (options->is_dialogue ? converse : answer_once)(&answerer, messages, err);
    answerer_fini(&answerer);
    json_decref(messages);
    return status;
}
