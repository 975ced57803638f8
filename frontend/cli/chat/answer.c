#include "frontend/cli/chat/answer.h"

#include <stdio.h>

#include "frontend/cli/chat/conversation.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/result.h"
#include "frontend/cli/setup.h"
#include "shared/util.h"

struct answer {
    struct answerer *answerer;
    const struct client_progress *bar;

    struct result result;
    struct err output_failure;
};

/* The model */

/* Ending the wait, unlike cancelling, gives the prompt back before the worker's pass is over. */
static int wait_unless_interrupted(void *context, struct err *err) {
    struct answerer *answerer = context;
    if (answerer->is_interrupted || session_signal(answerer->session))
        return outcome_interrupted(err);
    uv_run(session_loop(answerer->session), UV_RUN_ONCE);
    return 0;
}

int answerer_init(struct answerer *answerer, struct session *session, const struct options *options,
                  struct err *err) {
    *answerer = (struct answerer){.session = session, .options = options};
    struct client *client = session_connect(session, options, err);
    if (client) answerer->model = setup_model(client, options, err);
    if (!answerer->model) return -1;
    if (!answerer->model->template) return err_adopt(err, &answerer->model->template_fault);
    client_set_waiter(client, wait_unless_interrupted, answerer);
    return 0;
}

void answerer_fini(struct answerer *answerer) {
    model_free(answerer->model);
}

int answerer_prepare(const struct answerer *answerer, json_t *messages, struct turn_prompt *prompt,
                     struct err *err) {
    struct turn_chat chat = {.messages = messages};
    if (turn_prompt_chat(prompt, answerer->model, &chat, NULL, err) < 0) return -1;
    size_t n_tokens = prompt->tokens.count;
    char need[96];
    snprintf(need, sizeof need, "the conversation has %zu tokens and needs room for one more",
             n_tokens);
    return setup_check_context(answerer->model->client, answerer->options, n_tokens + 1, need, err);
}

int answerer_check(const struct answerer *answerer, json_t *messages, struct err *err) {
    struct turn_prompt prompt = {0};
    conversation_add_question(messages, span_of("?"));
    int status = answerer_prepare(answerer, messages, &prompt, err);
    conversation_drop_last(messages);
    turn_prompt_fini(&prompt);
    return status;
}

/* While it answers */

static void show(struct answer *answer, const struct turn_event *event) {
    struct answerer *answerer = answer->answerer;
    if (is_given(answerer->options->json) || answerer->has_lost_output) return;
    if (event->kind == TURN_REASONING) output_reasoning(event->text);
    if (event->kind == TURN_TEXT)
        answerer->has_lost_output = output_text(event->text, &answer->output_failure) < 0;
}

static bool on_event(void *context, const struct turn_event *event) {
    struct answer *answer = context;
    if (event->kind == TURN_PROGRESS)
        answer->bar->report(answer->bar->context, event->done, event->total);
    else if (answer->result.output.count == 0)
        session_end_progress(answer->answerer->session);
    result_add(&answer->result, event);
    show(answer, event);
    if (event->kind == TURN_END) output_end_text();
    return !answer->answerer->has_lost_output;
}

static int generate(struct answer *answer, const struct turn_prompt *prompt, struct err *err) {
    struct answerer *answerer = answer->answerer;
    struct turn_request request = {
        .prompt = prompt,
        .params = answerer->model->defaults,
        .seed_offset = answerer->n_answers++, /* so that asking again may give another answer */
        .on_event = on_event,
        .context = answer,
    };
    answerer->is_interrupted = false;
    struct turn *turn = turn_start(answerer->model, &request, err);
    if (!turn) return -1;
    answer->bar =
        session_begin_progress(answerer->session, "reading the conversation", PROGRESS_TOKENS, 0);
    int status = turn_wait(turn, err);
    turn_free(turn);
    if (answerer->has_lost_output) return err_adopt(err, &answer->output_failure);
    return status < 0 && err->code != OUTCOME_INTERRUPTED ? -1 : 0;
}

/* Afterwards */

static int report(const struct answer *answer, const struct tokens *prompt, struct err *err) {
    const struct options *options = answer->answerer->options;
    const struct generation_end *end = &answer->result.end;
    if (is_given(options->json)) {
        json_t *object = result_json(&answer->result, prompt);
        if (answer->result.reasoning.size)
            json_object_set_new(
                object, "reasoning_content",
                json_stringn(answer->result.reasoning.data, answer->result.reasoning.size));
        if (output_json(object, err) < 0) return -1;
    }
    result_note_speed(&answer->result);
    /* Even with -q: a cut answer must not pass for a whole one, unless its object says so. */
    if (end->reason == GENERATION_CONTEXT_FULL)
        log_line(is_given(options->json) ? LOG_NORMAL : LOG_QUIET,
                 "the context of %u tokens is full, with %u of prompt and %u of answer; %s a "
                 "larger -c%s",
                 client_model(answer->answerer->model->client)->ctx_size, end->n_prompt,
                 end->n_generated, is_given(options->worker) ? "give" : "restart `ntx up` with",
                 options->is_dialogue ? ", or go on or /retry, and the oldest messages make room"
                                      : "");
    return 0;
}

int answerer_answer(struct answerer *answerer, const struct turn_prompt *prompt, json_t *messages,
                    struct err *err) {
    struct answer answer = {
        .answerer = answerer,
        .result.logprobs = is_given(answerer->options->logprobs) ? json_array() : NULL,
    };
    int status = generate(&answer, prompt, err);
    answerer->is_context_full = status == 0 && answer.result.end.reason == GENERATION_CONTEXT_FULL;
    bool is_whole = status == 0 && answer.result.end.reason != GENERATION_CANCELLED;
    if (is_whole || answer.result.text.size || answer.result.reasoning.size)
        conversation_add_answer(messages, buffer_span(&answer.result.text),
                                buffer_span(&answer.result.reasoning));
    if (status == 0) status = report(&answer, &prompt->tokens, err);

    result_fini(&answer.result);
    return status;
}
