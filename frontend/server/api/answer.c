/* Runs a generation for each choice of a request, and wraps what they give in OpenAI's objects. */
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "frontend/server/api/choice.h"
#include "shared/util.h"

struct lane {
    struct openai_answer *answer;
    struct generation *generation; /* NULL once it has ended */
    struct choice choice;
};

struct openai_answer {
    struct openai_request *request;
    struct openai_sink sink;
    bool is_streamed;
    json_t *id;
    time_t created;

    uint32_t n_prompt, n_cached,
        n_generated;     /* a prompt counts once, however many choices it has */
    uint64_t n_logprobs; /* held for the response */
    uint32_t n_lanes, n_running;
    struct lane lanes[];
};

/* Takes over `choices`. */
static json_t *wrap(const struct openai_answer *answer, json_t *choices) {
    const struct openai_request *request = answer->request;
    const char *chat_kind = answer->is_streamed ? "chat.completion.chunk" : "chat.completion";
    return json_pack("{s:O,s:s,s:I,s:O,s:o}", "id", answer->id, "object",
                     request->route == OPENAI_CHAT ? chat_kind : "text_completion", "created",
                     (json_int_t)answer->created, "model", request->openai->name, "choices",
                     choices);
}

static json_t *usage(const struct openai_answer *answer) {
    return json_pack("{s:I,s:I,s:I,s:{s:I}}", "prompt_tokens", (json_int_t)answer->n_prompt,
                     "completion_tokens", (json_int_t)answer->n_generated, "total_tokens",
                     (json_int_t)answer->n_prompt + answer->n_generated, "prompt_tokens_details",
                     "cached_tokens", (json_int_t)answer->n_cached);
}

/* Takes over both. */
static void send_chunk(const struct openai_answer *answer, json_t *choices, json_t *counts) {
    json_t *chunk = wrap(answer, choices);
    if (answer->request->params.include_usage) json_object_set_new(chunk, "usage", counts);
    answer->sink.on_chunk(answer->sink.context, chunk);
    json_decref(chunk);
}

static void send_news(struct lane *lane) {
    json_t *entry = lane->answer->is_streamed ? choice_take_chunk(&lane->choice) : NULL;
    if (entry) send_chunk(lane->answer, json_pack("[o]", entry), json_null());
}

/* The answer is gone before its owner hears of the end, so the owner may do anything then. */
static void end(struct openai_answer *answer, json_t *response,
                const struct openai_error *failure) {
    struct openai_sink sink = answer->sink;
    openai_answer_abandon(answer);
    sink.on_end(sink.context, response, failure);
    json_decref(response);
}

static void succeed(struct openai_answer *answer) {
    json_t *response = NULL;
    if (!answer->is_streamed) {
        json_t *choices = json_array();
        for (uint32_t i = 0; i < answer->n_lanes; i++)
            json_array_append_new(choices, choice_take_whole(&answer->lanes[i].choice));
        response = wrap(answer, choices);
        json_object_set_new(response, "usage", usage(answer));
    } else if (answer->request->params.include_usage) {
        send_chunk(answer, json_array(), usage(answer));
    }
    end(answer, response, NULL);
}

static bool holds_too_much(const struct openai_answer *answer) {
    return answer->n_logprobs > OPENAI_MAX_LOGPROBS;
}

static bool on_token(void *context, const struct generation_token *token) {
    struct lane *lane = context;
    struct openai_answer *answer = lane->answer;
    answer->request->openai->totals.generated_tokens++;
    if (answer->request->params.want_logprobs && !answer->is_streamed)
        answer->n_logprobs += 1 + token->n_top;
    bool goes_on = choice_add(&lane->choice, token) && !holds_too_much(answer);
    send_news(lane);
    return goes_on;
}

static void count(struct lane *lane, const struct generation_end *outcome) {
    struct openai_answer *answer = lane->answer;
    answer->n_generated += outcome->n_generated;
    if (lane->choice.index % answer->request->params.n == 0) {
        answer->n_prompt += outcome->n_prompt;
        answer->n_cached += outcome->n_cached;
    }
    struct openai_totals *totals = &answer->request->openai->totals;
    totals->prompt_tokens += outcome->n_prompt;
    totals->cached_tokens += outcome->n_cached;
    totals->queue_ns += outcome->queue_ns;
    totals->prefill_ns += outcome->prefill_ns;
    totals->decode_ns += outcome->decode_ns;
    totals->decode_passes += outcome->n_passes;
}

static int judge(const struct openai_answer *answer, const struct generation_end *outcome,
                 struct openai_error *error) {
    if (outcome->reason == GENERATION_FAILED) {
        error->err = outcome->err;
        return openai_error_mark(error, OPENAI_SERVER_ERROR, NULL, NULL);
    }
    if (holds_too_much(answer))
        return openai_refuse(error, "logprobs",
                             "the response would hold more than %d logprobs; ask for fewer, or for "
                             "a stream",
                             OPENAI_MAX_LOGPROBS);
    return 0;
}

static void on_end(void *context, const struct generation_end *outcome) {
    struct lane *lane = context;
    struct openai_answer *answer = lane->answer;
    lane->generation = NULL;
    count(lane, outcome);
    struct openai_error failure;
    if (judge(answer, outcome, &failure) < 0) {
        end(answer, NULL, &failure);
        return;
    }
    choice_finish(&lane->choice, outcome);
    send_news(lane);
    if (--answer->n_running == 0) succeed(answer);
}

static int start_lane(struct openai_answer *answer, struct openai_error *error) {
    const struct openai_request *request = answer->request;
    const struct openai *openai = request->openai;
    const struct params *params = &request->params;
    uint32_t index = answer->n_lanes++;
    struct lane *lane = &answer->lanes[index];
    lane->answer = answer;
    choice_init(&lane->choice, request, index);

    const struct tokens *prompt = &request->prompts[index / params->n].tokens;
    struct generation_request job = {
        .prompt = prompt->ids,
        .n_prompt = prompt->count,
        .max_tokens = params->max_tokens,
        .sampling = params->sampling,
        .stops = (const char *const *)params->stops,
        .n_stops = params->n_stops,
        .want_logprobs = params->want_logprobs,
        .n_top_logprobs = params->n_top_logprobs,
        .grammar = reply_form_grammar(request->form.reply),
        .reply = lane->choice.reply,
        .is_background = answer->sink.is_background,
        .on_token = on_token,
        .on_end = on_end,
        .context = lane,
    };
    job.sampling.seed += index % params->n;
    if (job.grammar) job.sampling.banned = NULL; /* only an end token can follow a whole value */
    lane->generation = generation_start(openai->generator, &job, &error->err);
    if (!lane->generation)
        return openai_error_mark(error, OPENAI_BAD_REQUEST, "invalid_value", NULL);
    answer->n_running++;
    return 0;
}

struct openai_answer *openai_answer_start(struct openai_request *request,
                                          const struct openai_sink *sink,
                                          struct openai_error *error) {
    uint32_t n_choices = openai_request_n_choices(request);
    struct openai_answer *answer = xcalloc(1, sizeof *answer + n_choices * sizeof *answer->lanes);
    answer->request = request;
    answer->sink = *sink;
    answer->is_streamed = request->params.is_streamed && sink->on_chunk;
    answer->id = json_sprintf("%s-%016" PRIx64, request->route == OPENAI_CHAT ? "chatcmpl" : "cmpl",
                              openai_random());
    answer->created = time(NULL);
    while (answer->n_lanes < n_choices) {
        if (start_lane(answer, error) == 0) continue;
        openai_answer_abandon(answer);
        return NULL;
    }
    return answer;
}

void openai_answer_abandon(struct openai_answer *answer) {
    for (uint32_t i = 0; i < answer->n_lanes; i++) {
        if (answer->lanes[i].generation) generation_abandon(answer->lanes[i].generation);
        choice_fini(&answer->lanes[i].choice);
    }
    json_decref(answer->id);
    openai_request_free(answer->request);
    free(answer);
}

void openai_answer_set_paused(struct openai_answer *answer, bool is_paused) {
    for (uint32_t i = 0; i < answer->n_lanes; i++) {
        struct generation *generation = answer->lanes[i].generation;
        if (generation) (is_paused ? generation_pause : generation_resume)(generation);
    }
}
