/* `ntx run`: continues a text. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/commands/setup.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/question.h"
#include "frontend/cli/result.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/text/stream.h"
#include "shared/util.h"

struct run {
    const struct options *options;
    struct session *session;
    struct client *client;

    char *prompt_text;
    size_t prompt_bytes;
    struct gguf *header;
    struct tokenizer *tokenizer;
    struct generator *generator;
    struct tokens prompt;

    const struct client_progress *bar;
    struct result result;  /* its text only with --json */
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
    unsigned flags = TOKENIZE_ADD_BOS | TOKENIZE_SINGLE_BOS | TOKENIZE_PARSE_SPECIAL;
    if (tokenizer_encode(run->tokenizer, run->prompt_text, run->prompt_bytes, flags, &run->prompt,
                         err) < 0)
        return err_wrap(err, "the prompt");
    if (run->prompt.count == 0) {
        int32_t bos = tokenizer_bos(run->tokenizer);
        if (bos == TOKEN_NONE)
            return err_set(err, EINVAL,
                           "the prompt is empty, and this model has no "
                           "beginning-of-text token to start from");
        tokens_push(&run->prompt, bos);
    }
    char need[96];
    snprintf(need, sizeof need, "the prompt has %zu tokens and needs room for one more",
             run->prompt.count);
    return setup_check_context(run->client, run->options, run->prompt.count + 1, need, err);
}

static bool emit(struct run *run, struct span text) {
    if (is_given(run->options->json))
        buffer_append(&run->result.text, text);
    else if (!run->output_err.code)
        output_text(text, &run->output_err);
    return !run->output_err.code;
}

static void on_prefill(void *context, uint64_t done, uint64_t total) {
    struct run *run = context;
    if (!run->bar)
        run->bar =
            session_begin_progress(run->session, "reading the prompt", PROGRESS_TOKENS, total);
    run->bar->report(run->bar->context, done, total);
}

static bool on_token(void *context, const struct generation_token *token) {
    struct run *run = context;
    if (run->result.output.count == 0) session_end_progress(run->session);
    result_add_token(&run->result, token);
    return emit(run, token->text);
}

static void on_end(void *context, const struct generation_end *end) {
    struct run *run = context;
    session_end_progress(run->session);
    emit(run, end->text);
}

/* None of this needs the weights, so it overlaps their loading and a refusal comes early. */
static int prepare(struct run *run, struct generation_request *request, struct err *err) {
    const struct options *options = run->options;
    if (read_input(run, err) < 0) return -1;
    run->client = session_connect(run->session, options, err);
    if (run->client) run->header = client_read_header(run->client, err);
    if (run->header) run->tokenizer = setup_tokenizer(run->client, run->header, err);
    if (!run->tokenizer || tokenize_prompt(run, err) < 0) return -1;
    run->generator = generator_new(run->client, run->tokenizer);
    generator_set_speculation(run->generator, spec_settings_of(options));
    if (is_given(options->logprobs)) run->result.logprobs = json_array();

    int64_t max_tokens = integer_or(options->n_tokens, DEFAULT_RUN_TOKENS);
    *request = (struct generation_request){
        .prompt = run->prompt.ids,
        .n_prompt = run->prompt.count,
        .max_tokens = max_tokens < 0 ? GENERATION_NO_LIMIT : (uint32_t)max_tokens,
        .stops = options->stops,
        .n_stops = options->n_stops,
        .want_logprobs = is_given(options->logprobs),
        .n_top_logprobs = (uint32_t)integer_or(options->logprobs, 0),
        .on_prefill = on_prefill,
        .on_token = on_token,
        .on_end = on_end,
        .context = run,
    };
    if (setup_sampling(options, run->header, &request->sampling, err) < 0) return -1;
    if (is_given(options->ignore_eos))
        request->sampling.banned = tokenizer_end_tokens(run->tokenizer);
    return 0;
}

static int report(const struct run *run, struct err *err) {
    if (is_given(run->options->json) &&
        output_json(result_json(&run->result, &run->prompt), err) < 0)
        return -1;
    if (run->result.end.reason == GENERATION_CONTEXT_FULL)
        log_note("stopped because the context of %u tokens is full; -c sets its size",
                 client_model(run->client)->ctx_size);
    else if (!is_given(run->options->n_tokens) && run->result.end.reason == GENERATION_LENGTH)
        log_note("stopped at the default of %d tokens; -n sets another limit, and -n -1 none",
                 DEFAULT_RUN_TOKENS);
    result_note_speed(&run->result);
    return 0;
}

static int generate_and_report(struct run *run, const struct generation_request *request,
                               struct err *err) {
    struct generation *generation = generation_start(run->generator, request, err);
    if (!generation) return -1;
    int status = generation_wait(generation, &run->result.end, err);
    output_end_text();
    if (run->output_err.code) {
        *err = run->output_err;
        status = -1;
    }
    return status < 0 && err->code != OUTCOME_INTERRUPTED ? -1 : report(run, err);
}

int command_run(struct session *session, const struct options *options, struct err *err) {
    struct run run = {.options = options, .session = session};
    struct generation_request request;
    int status = prepare(&run, &request, err);
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = generate_and_report(&run, &request, err);

    result_fini(&run.result);
    generator_free(run.generator);
    tokens_fini(&run.prompt);
    tokenizer_free(run.tokenizer);
    gguf_free(run.header);
    free(run.prompt_text);
    return status;
}
