#include "frontend/cli/chat/answer.h"

#include <stdio.h>

#include "frontend/cli/chat/conversation.h"
#include "frontend/cli/commands/setup.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/result.h"
#include "frontend/text/reply/reply.h"
#include "shared/util.h"

struct answer {
    struct answerer *answerer;
    struct reply *reply;
    const struct client_progress *bar;

    struct result result;
    struct buffer reasoning;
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

static int read_model(struct answerer *answerer, const struct gguf *header, struct err *err) {
    const struct options *options = answerer->options;
    answerer->tokenizer = setup_tokenizer(answerer->client, header, err);
    if (!answerer->tokenizer) return -1;
    answerer->template =
        template_new(header, answerer->tokenizer, options->template_file.text, err);
    if (!answerer->template || setup_sampling(options, header, &answerer->sampling, err) < 0)
        return -1;
    if (is_given(options->ignore_eos))
        answerer->sampling.banned = tokenizer_end_tokens(answerer->tokenizer);
    client_set_waiter(answerer->client, wait_unless_interrupted, answerer);
    answerer->generator = generator_new(answerer->client, answerer->tokenizer);
    generator_set_speculation(answerer->generator, spec_settings_of(options));
    return 0;
}

int answerer_init(struct answerer *answerer, struct session *session, const struct options *options,
                  struct err *err) {
    *answerer = (struct answerer){.session = session, .options = options};
    answerer->client = session_connect(session, options, err);
    struct gguf *header = answerer->client ? client_read_header(answerer->client, err) : NULL;
    int status = header ? read_model(answerer, header, err) : -1;
    gguf_free(header);
    return status;
}

void answerer_fini(struct answerer *answerer) {
    if (answerer->generator) generator_free(answerer->generator);
    template_free(answerer->template);
    tokenizer_free(answerer->tokenizer);
}

int answerer_prepare(const struct answerer *answerer, json_t *messages, struct chat_prompt *prompt,
                     struct err *err) {
    json_t *request = json_pack("{s:O,s:s*}", "messages", messages, "reasoning_effort",
                                answerer->options->reasoning_effort.text);
    int status = template_render(answerer->template, request, prompt, err);
    json_decref(request);
    if (status < 0) return -1;
    size_t n_tokens = prompt->tokens.count;
    char need[96];
    snprintf(need, sizeof need, "the conversation has %zu tokens and needs room for one more",
             n_tokens);
    return setup_check_context(answerer->client, answerer->options, n_tokens + 1, need, err);
}

int answerer_check(const struct answerer *answerer, json_t *messages, struct err *err) {
    struct chat_prompt prompt = {0};
    conversation_add_question(messages, span_of("?"));
    int status = answerer_prepare(answerer, messages, &prompt, err);
    conversation_drop_last(messages);
    chat_prompt_fini(&prompt);
    return status;
}

/* While it answers */

static void show(struct answer *answer, struct reply_delta delta) {
    bool is_reasoning = delta.kind == REPLY_REASONING;
    struct answerer *answerer = answer->answerer;
    buffer_append(is_reasoning ? &answer->reasoning : &answer->result.text, delta.text);
    if (is_given(answerer->options->json) || answerer->has_lost_output) return;
    if (is_reasoning)
        output_reasoning(delta.text);
    else
        answerer->has_lost_output = output_text(delta.text, &answer->output_failure) < 0;
}

static void show_all(struct answer *answer) {
    for (struct reply_delta delta; reply_next(answer->reply, &delta);) show(answer, delta);
}

static void on_prefill(void *context, uint64_t done, uint64_t total) {
    const struct client_progress *bar = ((struct answer *)context)->bar;
    bar->report(bar->context, done, total);
}

static bool on_token(void *context, const struct generation_token *token) {
    struct answer *answer = context;
    if (answer->result.output.count == 0) session_end_progress(answer->answerer->session);
    result_add_token(&answer->result, token);
    show_all(answer);
    return !answer->answerer->has_lost_output;
}

static void on_end(void *context, const struct generation_end *end) {
    (void)end;
    struct answer *answer = context;
    session_end_progress(answer->answerer->session);
    show_all(answer);
    output_end_text();
}

static int generate(struct answer *answer, const struct tokens *prompt, struct err *err) {
    struct answerer *answerer = answer->answerer;
    const struct options *options = answerer->options;
    int64_t max_tokens = integer_or(options->n_tokens, -1);
    struct generation_request request = {
        .prompt = prompt->ids,
        .n_prompt = prompt->count,
        .max_tokens = max_tokens < 0 ? GENERATION_NO_LIMIT : (uint32_t)max_tokens,
        .sampling = answerer->sampling,
        .stops = options->stops,
        .n_stops = options->n_stops,
        .want_logprobs = is_given(options->logprobs),
        .n_top_logprobs = (uint32_t)integer_or(options->logprobs, 0),
        .reply = answer->reply,
        .on_prefill = on_prefill,
        .on_token = on_token,
        .on_end = on_end,
        .context = answer,
    };
    answerer->sampling.seed++; /* so that asking again may give another answer */
    answerer->is_interrupted = false;
    struct generation *generation = generation_start(answerer->generator, &request, err);
    if (!generation) return -1;
    answer->bar =
        session_begin_progress(answerer->session, "reading the conversation", PROGRESS_TOKENS, 0);
    int status = generation_wait(generation, &answer->result.end, err);
    if (answerer->has_lost_output) return err_adopt(err, &answer->output_failure);
    return status < 0 && err->code != OUTCOME_INTERRUPTED ? -1 : 0;
}

/* Afterwards */

static int report(const struct answer *answer, const struct tokens *prompt, struct err *err) {
    const struct options *options = answer->answerer->options;
    const struct generation_end *end = &answer->result.end;
    if (is_given(options->json)) {
        json_t *object = result_json(&answer->result, prompt);
        if (answer->reasoning.size)
            json_object_set_new(object, "reasoning_content",
                                json_stringn(answer->reasoning.data, answer->reasoning.size));
        if (output_json(object, err) < 0) return -1;
    }
    result_note_speed(&answer->result);
    /* Even with -q: a cut answer must not pass for a whole one, unless its object says so. */
    if (end->reason == GENERATION_CONTEXT_FULL)
        log_line(is_given(options->json) ? LOG_NORMAL : LOG_QUIET,
                 "the context of %u tokens is full, with %u of prompt and %u of answer; %s a "
                 "larger -c%s",
                 client_model(answer->answerer->client)->ctx_size, end->n_prompt, end->n_generated,
                 is_given(options->worker) ? "give" : "restart `ntx up` with",
                 options->is_dialogue ? ANSWERER_OTHER_CURES : "");
    return 0;
}

int answerer_answer(struct answerer *answerer, const struct chat_prompt *prompt, json_t *messages,
                    struct err *err) {
    struct reply_spec spec = {.tokenizer = answerer->tokenizer, .start = prompt->start};
    struct reply_form *form = reply_form_new(&spec, NULL, err);
    struct answer answer = {
        .answerer = answerer,
        .reply = reply_new(form),
        .result.logprobs = is_given(answerer->options->logprobs) ? json_array() : NULL,
    };
    int status = generate(&answer, &prompt->tokens, err);
    bool is_whole = status == 0 && answer.result.end.reason != GENERATION_CANCELLED;
    if (is_whole || answer.result.text.size || answer.reasoning.size)
        conversation_add_answer(messages, buffer_span(&answer.result.text),
                                buffer_span(&answer.reasoning));
    if (status == 0) status = report(&answer, &prompt->tokens, err);

    result_fini(&answer.result);
    buffer_fini(&answer.reasoning);
    reply_free(answer.reply);
    reply_form_free(form);
    return status;
}
