/* `ntx run`: continues a text. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/question.h"
#include "frontend/cli/result.h"
#include "frontend/cli/setup.h"
#include "frontend/engine/turn/turn.h"
#include "frontend/text/stream.h"
#include "shared/util.h"

struct run {
    const struct options *options;
    struct session *session;
    struct client *client;

    char *prompt_text;
    size_t prompt_bytes;
    struct model *model;
    struct turn_prompt prompt;

    const struct client_progress *bar;
    struct result result;
    struct err output_err; /* code 0 while the text can be written */
};

static int as_usage_error(const char *option, struct err *err) {
    err->code = OUTCOME_USAGE;
    return err_wrap(err, "%s", option);
}

static int read_input(struct run *run, struct err *err) {
    const struct options *options = run->options;
    if (stream_check_stops(options->stops, options->n_stops, err) < 0)
        return as_usage_error("--stop", err);
    run->prompt_text = question_read(options, &run->prompt_bytes, err);
    return run->prompt_text ? 0 : -1;
}

static int tokenize_prompt(struct run *run, struct err *err) {
    struct span text = {run->prompt_text, run->prompt_bytes};
    if (turn_prompt_text(&run->prompt, run->model, text, err) < 0) return -1;
    char need[96];
    snprintf(need, sizeof need, "the prompt has %zu tokens and needs room for one more",
             run->prompt.tokens.count);
    return setup_check_context(run->client, run->options, run->prompt.tokens.count + 1, need, err);
}

static void show_progress(struct run *run, uint64_t done, uint64_t total) {
    if (!run->bar)
        run->bar =
            session_begin_progress(run->session, "reading the prompt", PROGRESS_TOKENS, total);
    run->bar->report(run->bar->context, done, total);
}

static bool on_event(void *context, const struct turn_event *event) {
    struct run *run = context;
    if (event->kind == TURN_PROGRESS)
        show_progress(run, event->done, event->total);
    else if (run->result.output.count == 0)
        session_end_progress(run->session);
    result_add(&run->result, event);
    if (event->kind == TURN_TEXT && !is_given(run->options->json) && !run->output_err.code)
        output_text(event->text, &run->output_err);
    return !run->output_err.code;
}

/* None of this needs the weights, so it overlaps their loading and a refusal comes early. */
static int prepare(struct run *run, struct err *err) {
    if (read_input(run, err) < 0) return -1;
    run->client = session_connect(run->session, run->options, err);
    if (run->client) run->model = setup_model(run->client, run->options, err);
    if (is_given(run->options->logprobs)) run->result.logprobs = json_array();
    return run->model ? tokenize_prompt(run, err) : -1;
}

static int report(const struct run *run, struct err *err) {
    if (is_given(run->options->json) &&
        output_json(result_json(&run->result, &run->prompt.tokens), err) < 0)
        return -1;
    if (run->result.end.reason == GENERATION_CONTEXT_FULL)
        log_note("stopped because the context of %u tokens is full; -c sets its size",
                 client_model(run->client)->ctx_size);
    else if (!is_given(run->options->n_tokens) && run->result.end.reason == GENERATION_LENGTH)
        log_note("stopped at the default of %u tokens; -n sets another limit, and -n -1 none",
                 run->model->defaults.max_tokens);
    result_note_speed(&run->result);
    return 0;
}

static int generate_and_report(struct run *run, struct err *err) {
    struct turn_request request = {&run->prompt, .params = run->model->defaults,
                                   .on_event = on_event, .context = run};
    struct turn *turn = turn_start(run->model, &request, err);
    if (!turn) return -1;
    int status = turn_wait(turn, err);
    turn_free(turn);
    output_end_text();
    if (run->output_err.code) {
        *err = run->output_err;
        status = -1;
    }
    return status < 0 && err->code != OUTCOME_INTERRUPTED ? -1 : report(run, err);
}

int command_run(struct session *session, const struct options *options, struct err *err) {
    struct run run = {.options = options, .session = session};
    int status = prepare(&run, err);
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = generate_and_report(&run, err);

    result_fini(&run.result);
    turn_prompt_fini(&run.prompt);
    model_free(run.model);
    free(run.prompt_text);
    return status;
}
