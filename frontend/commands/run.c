/* `ntx run`: continues a text. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/commands/commands.h"
#include "frontend/commands/setup.h"
#include "frontend/generate/generate.h"
#include "frontend/text/buffer.h"
#include "frontend/text/prompt.h"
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
    struct tokens prompt, output;

    const struct client_progress *bar;
    struct generation_end end;
    struct err output_err; /* code 0 while the text can be written */
    struct buffer text;    /* these two only with --json */
    json_t *logprobs;
};

static int as_usage_error(const char *option, struct err *err) {
    err->code = OUTCOME_USAGE;
    return err_wrap(err, "%s", option);
}

static int read_input(struct run *run, struct err *err) {
    const struct options *options = run->options;
    if (stream_check_stops(options->stops, options->n_stops, err) < 0)
        return as_usage_error("--stop", err);
    if (!is_given(options->prompt)) {
        run->prompt_text = prompt_read(options->file.text, &run->prompt_bytes, err);
        return run->prompt_text ? 0 : -1;
    }
    run->prompt_text = xstrdup(options->prompt.text);
    run->prompt_bytes = strlen(run->prompt_text);
    if (prompt_check_utf8(run->prompt_text, run->prompt_bytes, err) == 0) return 0;
    return as_usage_error("-p", err);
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
        buffer_append(&run->text, text);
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

static json_t *describe_logprobs(const struct generation_token *token) {
    json_t *list = json_array();
    for (const struct logprob *each = token->top; each < token->top + token->n_top; each++)
        json_array_append_new(list, json_pack("{s:i,s:o}", "id", each->token, "logprob",
                                              output_json_number(each->logprob)));
    return list;
}

static bool on_token(void *context, const struct generation_token *token) {
    struct run *run = context;
    if (run->output.count == 0) session_end_progress(run->session);
    tokens_push(&run->output, token->id);
    if (run->logprobs) json_array_append_new(run->logprobs, describe_logprobs(token));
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
    if (is_given(options->logprobs)) run->logprobs = json_array();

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

static const char *finish_reason(enum generation_reason reason) {
    if (reason == GENERATION_CANCELLED) return "interrupted";
    return reason == GENERATION_STOP ? "stop" : "length";
}

static double rate(size_t count, uint64_t time_ns) {
    return time_ns ? (double)count * 1e9 / (double)time_ns : NAN;
}

static int report(const struct run *run, struct err *err) {
    const struct generation_end *end = &run->end;
    /* The first token comes out of the prefill. */
    size_t n_passes = sub_or_zero(run->output.count, 1);
    double prefill_tok_s = rate(run->prompt.count - end->n_cached, end->prefill_ns);
    double decode_tok_s = rate(n_passes, end->decode_ns);
    if (is_given(run->options->json)) {
        json_t *result = json_pack(
            "{s:o,s:o,s:s%,s:s,s:O*,s:{s:o,s:o,s:I,s:I}}", "prompt_ids",
            output_json_tokens(&run->prompt), "output_ids", output_json_tokens(&run->output),
            "text", buffer_span(&run->text).data, run->text.size, "finish_reason",
            finish_reason(end->reason), "logprobs", run->logprobs, "stats", "prefill_tok_s",
            output_json_number(prefill_tok_s), "decode_tok_s", output_json_number(decode_tok_s),
            "decode_passes", (json_int_t)n_passes, "cached_tokens", (json_int_t)end->n_cached);
        if (output_json(result, err) < 0) return -1;
    }
    if (end->reason == GENERATION_CONTEXT_FULL)
        log_note("stopped because the context of %u tokens is full; -c sets its size",
                 client_model(run->client)->ctx_size);
    if (!end->prefill_ns) return 0;
    char cached[32] = "", speed[32] = "";
    if (end->n_cached) snprintf(cached, sizeof cached, " (%u cached)", end->n_cached);
    if (end->decode_ns) snprintf(speed, sizeof speed, " at %.2f tok/s", decode_tok_s);
    log_note("prompt %zu tokens%s at %.1f tok/s; generated %zu%s", run->prompt.count, cached,
             prefill_tok_s, run->output.count, speed);
    return 0;
}

static int generate_and_report(struct run *run, const struct generation_request *request,
                               struct err *err) {
    struct generation *generation = generation_start(run->generator, request, err);
    if (!generation) return -1;
    int status = generation_wait(generation, &run->end, err);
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

    json_decref(run.logprobs);
    buffer_fini(&run.text);
    tokens_fini(&run.output);
    generator_free(run.generator);
    tokens_fini(&run.prompt);
    tokenizer_free(run.tokenizer);
    gguf_free(run.header);
    free(run.prompt_text);
    return status;
}
