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
#include "frontend/sequence.h"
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
    struct stream *stream;
    struct sequence *sequence;
    uint32_t n_logprobs;

    struct tokens prompt, output;
    uint32_t n_cached;
    const char *finish_reason; /* NULL until the end */
    bool is_context_full;
    uint64_t prefill_ns, decode_ns;
    struct buffer text; /* these two only with --json */
    json_t *logprobs;
};

static int as_usage_error(const char *option, struct err *err) {
    err->code = OUTCOME_USAGE;
    return err_wrap(err, "%s", option);
}

static int read_input(struct run *run, struct err *err) {
    const struct options *options = run->options;
    run->stream = stream_new(options->stops, options->n_stops, err);
    if (!run->stream) return as_usage_error("--stop", err);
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

/* None of this needs the weights, so it overlaps their loading and a refusal comes early. */
static int prepare(struct run *run, struct err *err) {
    const struct options *options = run->options;
    struct sampler_params params;
    if (read_input(run, err) < 0) return -1;
    run->client = session_connect(run->session, options, err);
    if (run->client) run->header = client_read_header(run->client, err);
    if (run->header) run->tokenizer = setup_tokenizer(run->client, run->header, err);
    if (!run->tokenizer || tokenize_prompt(run, err) < 0 ||
        setup_sampling(options, run->header, &params, err) < 0)
        return -1;
    if (is_given(options->ignore_eos)) params.banned = tokenizer_end_tokens(run->tokenizer);
    if (is_given(options->logprobs)) run->logprobs = json_array();
    run->n_logprobs = (uint32_t)min_u64((uint64_t)integer_or(options->logprobs, 0),
                                        client_model(run->client)->n_vocab);
    run->sequence = sequence_new(run->client, &params, run->n_logprobs, err);
    return run->sequence ? 0 : -1;
}

static int emit(struct run *run, struct span text, struct err *err) {
    if (!is_given(run->options->json)) return output_text(text, err);
    buffer_append(&run->text, text);
    return 0;
}

static void record_logprobs(struct run *run) {
    const struct logprob *best = sequence_logprobs(run->sequence);
    json_t *step = json_array();
    for (uint32_t i = 0; i < run->n_logprobs; i++)
        json_array_append_new(step, json_pack("{s:i,s:o}", "id", best[i].token, "logprob",
                                              output_json_number(best[i].logprob)));
    json_array_append_new(run->logprobs, step);
}

static void check_length(struct run *run) {
    if ((int64_t)run->output.count == integer_or(run->options->n_tokens, DEFAULT_RUN_TOKENS)) {
        run->finish_reason = "length";
    } else if (run->prompt.count + run->output.count == client_model(run->client)->ctx_size) {
        run->finish_reason = "length";
        run->is_context_full = true;
    }
}

/* Adds a token to the output, decides whether it is the last, and returns the text to show. */
static struct span take_token(struct run *run, int32_t token) {
    tokens_push(&run->output, token);
    if (run->logprobs) record_logprobs(run);
    bool is_end = tokenizer_is_end(run->tokenizer, token);
    struct span piece = is_end ? span_of("") : tokenizer_piece(run->tokenizer, token);
    struct span text = stream_push(run->stream, piece);
    if (is_end || stream_stopped(run->stream))
        run->finish_reason = "stop";
    else
        check_length(run);
    return text;
}

static int prefill(struct run *run, int32_t *first_token, struct err *err) {
    uint32_t n_tokens = (uint32_t)run->prompt.count;
    if (sequence_open(run->sequence, run->prompt.ids, n_tokens, &run->n_cached, err) < 0) return -1;
    n_tokens -= run->n_cached;
    const struct client_progress *bar =
        session_begin_progress(run->session, "reading the prompt", PROGRESS_TOKENS, n_tokens);
    uint64_t start_ns = now_ns();
    int status = sequence_feed(run->sequence, run->prompt.ids + run->n_cached, n_tokens, bar, err);
    if (status == 0) status = sequence_sample(run->sequence, first_token, err);
    if (status == 0) run->prefill_ns = now_ns() - start_ns;
    session_end_progress(run->session);
    return status;
}

static int generate(struct run *run, struct err *err) {
    int32_t token = TOKEN_NONE;
    if (prefill(run, &token, err) < 0) return -1;
    check_length(run);
    for (uint64_t start_ns = now_ns(); !run->finish_reason;) {
        struct span text = take_token(run, token);
        if (run->finish_reason) return emit(run, text, err);
        /* The worker starts on the next token while we write this one. */
        if (sequence_feed(run->sequence, &token, 1, NULL, err) < 0 || emit(run, text, err) < 0 ||
            sequence_sample(run->sequence, &token, err) < 0)
            return -1;
        run->decode_ns = now_ns() - start_ns;
    }
    return 0;
}

static double rate(size_t count, uint64_t time_ns) {
    return time_ns ? (double)count * 1e9 / (double)time_ns : NAN;
}

static int report(const struct run *run, struct err *err) {
    /* The first token comes out of the prefill. */
    size_t n_passes = sub_or_zero(run->output.count, 1);
    double prefill_tok_s = rate(run->prompt.count - run->n_cached, run->prefill_ns);
    double decode_tok_s = rate(n_passes, run->decode_ns);
    if (is_given(run->options->json)) {
        json_t *result = json_pack(
            "{s:o,s:o,s:s%,s:s,s:O*,s:{s:o,s:o,s:I,s:I}}", "prompt_ids",
            output_json_tokens(&run->prompt), "output_ids", output_json_tokens(&run->output),
            "text", buffer_span(&run->text).data, run->text.size, "finish_reason",
            run->finish_reason, "logprobs", run->logprobs, "stats", "prefill_tok_s",
            output_json_number(prefill_tok_s), "decode_tok_s", output_json_number(decode_tok_s),
            "decode_passes", (json_int_t)n_passes, "cached_tokens", (json_int_t)run->n_cached);
        if (output_json(result, err) < 0) return -1;
    }
    if (run->is_context_full)
        log_note("stopped because the context of %u tokens is full; -c sets its size",
                 client_model(run->client)->ctx_size);
    if (!run->prefill_ns) return 0;
    char cached[32] = "", speed[32] = "";
    if (run->n_cached) snprintf(cached, sizeof cached, " (%u cached)", run->n_cached);
    if (run->decode_ns) snprintf(speed, sizeof speed, " at %.2f tok/s", decode_tok_s);
    log_note("prompt %zu tokens%s at %.1f tok/s; generated %zu%s", run->prompt.count, cached,
             prefill_tok_s, run->output.count, speed);
    return 0;
}

static int generate_and_report(struct run *run, struct err *err) {
    int status = generate(run, err);
    if (status < 0 && err->code == OUTCOME_INTERRUPTED) {
        run->finish_reason = "interrupted";
        status = 0;
    }
    if (status == 0) status = emit(run, stream_finish(run->stream), err);
    output_end_text();
    return status < 0 ? -1 : report(run, err);
}

int command_run(struct session *session, const struct options *options, struct err *err) {
    struct run run = {.options = options, .session = session};
    int status = prepare(&run, err);
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = generate_and_report(&run, err);

    json_decref(run.logprobs);
    buffer_fini(&run.text);
    tokens_fini(&run.output);
    sequence_free(run.sequence);
    tokens_fini(&run.prompt);
    tokenizer_free(run.tokenizer);
    gguf_free(run.header);
    free(run.prompt_text);
    stream_free(run.stream);
    return status;
}
