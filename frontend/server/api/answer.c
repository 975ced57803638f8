/* Runs a turn for each choice of a request, and has its API's writer report what they say. */
#include "frontend/server/api/answer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "shared/util.h"

enum { LARGE_LOGPROBS = 1024, LARGE_TOKENS = 1 << 16 }; /* either takes a millisecond to write */

/* A turn copies its prompt and its biases, which may take milliseconds. So a request's turns start
 * a slice at a time, and each event of theirs brings on the next slice. */
enum { START_SLICE_NS = 2000000 };

static const struct answer_writer *const writers[API_N_ROUTES] = {
    [API_CHAT] = &openai_writer,       [API_COMPLETIONS] = &openai_writer,
    [API_MESSAGES] = &messages_writer, [API_RESPONSES] = &responses_writer,
    [API_INFILL] = &infill_writer,
};

/* For the writers */

void answer_send_text(struct api_answer *answer, const char *name, struct span data) {
    answer->n_events++;
    answer->sink.on_event(answer->sink.context, name, data);
}

void answer_send(struct api_answer *answer, const char *name, json_t *event) {
    struct buffer data = {0};
    field_write(&data, event);
    answer_send_text(answer, name, buffer_span(&data));
    buffer_fini(&data);
}

struct answer_usage answer_usage(const struct api_answer *answer) {
    struct answer_usage usage = {0};
    for (uint32_t i = 0; i < answer->n_lanes; i++) {
        const struct turn_end *end = &answer->lanes[i].choice.end;
        if (i % answer->request->params.n == 0) {
            usage.n_prompt += end->generation.n_prompt;
            usage.n_cached += end->generation.n_cached;
        }
        usage.n_generated += end->generation.n_generated;
        usage.n_decoded += (json_int_t)sub_or_zero(end->generation.n_generated, 1);
        usage.n_reasoning += end->n_reasoning;
        usage.prefill_ns = max_u64(usage.prefill_ns, end->generation.prefill_ns);
        usage.decode_ns = max_u64(usage.decode_ns, end->generation.decode_ns);
    }
    return usage;
}

json_t *answer_id(const struct api_answer *answer, const char *prefix) {
    return json_sprintf("%s%016" PRIx64, prefix, answer->number);
}

json_t *answer_model(const struct api_answer *answer) {
    return field_of_bytes(span_of(answer->request->model->name));
}

static double ratio(double amount, double per) {
    return per > 0 ? amount / per : 0;
}

json_t *answer_timings(const struct api_answer *answer) {
    if (!answer->sink.has_timings) return NULL;
    struct answer_usage usage = answer_usage(answer);
    json_int_t n_read = usage.n_prompt - usage.n_cached;
    double prefill_ms = (double)usage.prefill_ns / 1e6, decode_ms = (double)usage.decode_ns / 1e6;
    /* clang-format off */
    return json_pack("{s:I,s:I,s:f,s:f,s:f,s:I,s:f,s:f,s:f}",
        "cache_n", usage.n_cached,
        "prompt_n", n_read,
        "prompt_ms", prefill_ms,
        "prompt_per_token_ms", ratio(prefill_ms, (double)n_read),
        "prompt_per_second", ratio((double)n_read, prefill_ms / 1e3),
        "predicted_n", usage.n_generated,
        "predicted_ms", decode_ms,
        "predicted_per_token_ms", ratio(decode_ms, (double)usage.n_decoded),
        "predicted_per_second", ratio((double)usage.n_decoded, decode_ms / 1e3));
    /* clang-format on */
}

/* Running */

static void stop_turns(struct api_answer *answer) {
    for (uint32_t i = 0; i < answer->n_lanes; i++) {
        turn_free(answer->lanes[i].turn);
        answer->lanes[i].turn = NULL;
    }
}

void api_answer_fail(struct api_answer *answer, const struct api_error *failure) {
    stop_turns(answer);
    if (answer->is_streamed && answer->writer->fail)
        answer->writer->fail(answer, failure);
    else if (answer->is_streamed)
        answer_send(answer, NULL, api_error_json(failure, API_OPENAI));
    answer->sink.on_end(answer->sink.context, failure);
}

static bool holds_too_much(const struct api_answer *answer) {
    return answer->n_logprobs > API_MAX_LOGPROBS;
}

static int check_outcome(const struct api_answer *answer, const struct generation_end *outcome,
                         struct api_error *error) {
    if (answer->start_failure.code) {
        error->err = answer->start_failure;
        return api_error_mark(error, API_BAD_REQUEST, "invalid_value", NULL);
    }
    if (outcome->reason == GENERATION_FAILED) {
        error->err = outcome->err;
        /* A schema may turn out to take too much work only once it is followed. */
        if (error->err.code == EINVAL && api_request_has_grammar(answer->request))
            return api_error_mark(error, API_BAD_REQUEST, "invalid_json_schema", NULL);
        return api_error_mark(error, API_SERVER_ERROR, NULL, NULL);
    }
    if (holds_too_much(answer))
        return api_refuse(error, "logprobs",
                          "the response would hold more than %d logprobs; ask for fewer, or for "
                          "a stream",
                          API_MAX_LOGPROBS);
    return 0;
}

static void end_lane(struct answer_lane *lane) {
    struct api_answer *answer = lane->answer;
    turn_free(lane->turn);
    lane->turn = NULL;
    struct api_error failure;
    if (check_outcome(answer, &lane->choice.end.generation, &failure) < 0) {
        api_answer_fail(answer, &failure);
        return;
    }
    answer->n_running--;
    if (answer->is_streamed) answer->writer->send_new(answer, &lane->choice);
    if (answer->n_running) return;
    if (answer->is_streamed && answer->writer->finish) answer->writer->finish(answer);
    answer->sink.on_end(answer->sink.context, NULL);
}

static bool take_token(struct answer_lane *lane, const struct turn_event *event) {
    struct api_answer *answer = lane->answer;
    if (answer->request->params.turn.want_logprobs && !answer->is_streamed)
        answer->n_logprobs += 1 + event->token->n_top;
    lane->is_stopped = answer->writer->should_stop && answer->writer->should_stop(&lane->choice);
    if (answer->is_streamed) answer->writer->send_new(answer, &lane->choice);
    if (!answer->has_token && answer->sink.on_first_token)
        answer->sink.on_first_token(answer->sink.context);
    answer->has_token = true;
    return !lane->is_stopped && !holds_too_much(answer);
}

static bool on_event(void *context, const struct turn_event *event);

static int start_lane(struct api_answer *answer, uint32_t index, struct err *err) {
    const struct api_request *request = answer->request;
    const struct params *params = &request->params;
    struct answer_lane *lane = &answer->lanes[index];
    struct turn_request turn = {
        .prompt = &request->prompts[index / params->n].turn,
        .form = &request->form,
        .params = params->turn,
        .seed_offset = index % params->n,
        .scores_prompt = params->echoes && params->turn.want_logprobs,
        .is_background = answer->sink.is_background,
        .on_event = on_event,
        .context = lane,
    };
    lane->turn = turn_start(request->model, &turn, err);
    if (!lane->turn) return -1;
    if (answer->is_paused) turn_set_paused(lane->turn, true);
    return 0;
}

static int start_lanes(struct api_answer *answer) {
    uint64_t until_ns = now_ns() + START_SLICE_NS;
    while (!answer->start_failure.code && answer->n_started < answer->n_lanes) {
        struct err err;
        if (start_lane(answer, answer->n_started++, &err) < 0) answer->start_failure = err;
        if (now_ns() >= until_ns) break;
    }
    return answer->start_failure.code ? -1 : 0;
}

static bool on_event(void *context, const struct turn_event *event) {
    struct answer_lane *lane = context;
    if (start_lanes(lane->answer) < 0 && event->kind != TURN_END) return false;
    if (lane->is_stopped && event->kind != TURN_END) return false; /* text that was held back */
    bool is_first = !lane->choice.has_begun;
    choice_add(&lane->choice, event);
    if (event->kind == TURN_TOKEN || event->kind == TURN_PROMPT_TOKEN)
        return take_token(lane, event);
    if (event->kind == TURN_END)
        end_lane(lane);
    else if (is_first && lane->answer->is_streamed)
        lane->answer->writer->send_new(lane->answer, &lane->choice);
    return true;
}

struct api_answer *api_answer_new(const struct api_request *request, const struct api_sink *sink) {
    uint32_t n_lanes = api_request_n_choices(request);
    struct api_answer *answer = xcalloc(1, sizeof *answer + n_lanes * sizeof *answer->lanes);
    answer->request = request;
    answer->writer = writers[request->route];
    answer->sink = *sink;
    answer->is_streamed = request->params.is_streamed && sink->on_event;
    answer->number = turn_random();
    answer->created = time(NULL);
    answer->n_lanes = n_lanes;
    for (uint32_t i = 0; i < n_lanes; i++)
        answer->lanes[i] = (struct answer_lane){answer, .choice = {request, .index = i}};
    return answer;
}

void api_answer_free(struct api_answer *answer) {
    if (!answer) return;
    stop_turns(answer);
    for (uint32_t i = 0; i < answer->n_lanes; i++) choice_fini(&answer->lanes[i].choice);
    free(answer);
}

int api_answer_start(struct api_answer *answer, struct api_error *error) {
    if (answer->request->refusal) {
        *error = *answer->request->refusal;
        return -1;
    }
    answer->n_running = answer->n_lanes;
    if (start_lanes(answer) == 0) return 0;
    stop_turns(answer);
    return check_outcome(answer, &(struct generation_end){0}, error);
}

void api_answer_set_paused(struct api_answer *answer, bool is_paused) {
    answer->is_paused = is_paused;
    for (uint32_t i = 0; i < answer->n_lanes; i++)
        if (answer->lanes[i].turn) turn_set_paused(answer->lanes[i].turn, is_paused);
}

bool api_answer_ping(struct api_answer *answer) {
    if (answer->writer->ping) answer->writer->ping(answer);
    return answer->writer->ping;
}

/* Afterwards */

bool api_answer_is_large(const struct api_answer *answer) {
    struct answer_usage usage = answer_usage(answer);
    json_int_t n_echoed = answer->request->params.echoes ? usage.n_prompt * answer->n_lanes : 0;
    return answer->n_logprobs > LARGE_LOGPROBS || usage.n_generated + n_echoed > LARGE_TOKENS;
}

void api_answer_write(struct api_answer *answer, struct buffer *out) {
    answer->writer->write(answer, out);
}

char *api_answer_summary(const struct api_answer *answer) {
    struct answer_usage usage = answer_usage(answer);
    if (usage.n_prompt == 0) return xstrdup("unfinished");
    return xasprintf(
        "prompt %lld tokens (%lld cached) at %.1f tok/s; generated %lld at %.2f tok/s",
        usage.n_prompt, usage.n_cached,
        ratio((double)(usage.n_prompt - usage.n_cached), (double)usage.prefill_ns / 1e9),
        usage.n_generated, ratio((double)usage.n_decoded, (double)usage.decode_ns / 1e9));
}
