#include "frontend/server/api/params.h"

#include <math.h>
#include <stdlib.h>

#include "frontend/server/api/fields.h"
#include "shared/util.h"

enum { MAX_BIAS = 100 };
enum { RANDOM_SEED = -1, NO_LIMIT = -1 }; /* as on the command line */

static int read_seed(struct params *params, const struct options *options, const json_t *body,
                     struct openai_error *error) {
    int64_t seed = integer_or(options->seed, RANDOM_SEED);
    if (field_integer(body, "seed", INT64_MIN, INT64_MAX, &seed, error) < 0) return -1;
    params->sampling.seed = seed == RANDOM_SEED ? openai_random() : (uint64_t)seed;
    return 0;
}

static int read_sampling(struct params *params, const struct openai *openai, const json_t *body,
                         struct openai_error *error) {
    struct sampler_params *sampling = &params->sampling;
    *sampling = openai->sampling;
    int64_t top_k = sampling->top_k;
    bool ignores_eos = is_given(openai->options->ignore_eos);
    if (field_real(body, "temperature", 0, 2, &sampling->temperature, error) < 0 ||
        field_real(body, "top_p", 0, 1, &sampling->top_p, error) < 0 ||
        field_real(body, "min_p", 0, 1, &sampling->min_p, error) < 0 ||
        field_real(body, "frequency_penalty", -2, 2, &sampling->frequency_penalty, error) < 0 ||
        field_real(body, "presence_penalty", -2, 2, &sampling->presence_penalty, error) < 0 ||
        field_real(body, "repeat_penalty", 0.001, 1000, &sampling->repeat_penalty, error) < 0 ||
        field_integer(body, "top_k", -1, INT32_MAX, &top_k, error) < 0 ||
        field_bool(body, "ignore_eos", &ignores_eos, error) < 0)
        return -1;
    sampling->top_k = top_k < 0 ? 0 : (uint32_t)top_k; /* clients turn it off with either */
    sampling->banned = ignores_eos ? tokenizer_end_tokens(openai->tokenizer) : NULL;
    return read_seed(params, openai->options, body, error);
}

static int read_biases(struct params *params, uint32_t n_vocab, const json_t *body,
                       struct openai_error *error) {
    json_t *biases = field_get(body, "logit_bias"), *value;
    if (!biases) return 0;
    if (!json_is_object(biases))
        return openai_refuse(error, "logit_bias", "logit_bias must map token ids to numbers");
    params->biases = xcalloc(json_object_size(biases) + 1, sizeof *params->biases);
    params->sampling.biases = params->biases;
    const char *key;
    json_object_foreach(biases, key, value) {
        int64_t token;
        if (parse_int(key, 0, n_vocab - 1, &token, &error->err) < 0)
            return openai_refuse(error, "logit_bias",
                                 "logit_bias: \"%.40s\" is not a token id from 0 to %u", key,
                                 n_vocab - 1);
        double bias = json_number_value(value);
        if (!json_is_number(value) || fabs(bias) > MAX_BIAS)
            return openai_refuse(error, "logit_bias",
                                 "logit_bias: the bias of %.40s must be a number from -%d to %d",
                                 key, MAX_BIAS, MAX_BIAS);
        params->biases[params->sampling.n_biases++] =
            (struct sampler_bias){(int32_t)token, (float)bias};
    }
    return 0;
}

static int read_lengths(struct params *params, const struct options *options, const json_t *body,
                        struct openai_error *error) {
    int64_t max_tokens = integer_or(options->n_tokens, NO_LIMIT), n = 1;
    if (field_integer(body, "n_predict", NO_LIMIT, INT64_MAX, &max_tokens, error) < 0 ||
        field_integer(body, "max_tokens", NO_LIMIT, INT64_MAX, &max_tokens, error) < 0 ||
        field_integer(body, "max_completion_tokens", NO_LIMIT, INT64_MAX, &max_tokens, error) < 0 ||
        field_integer(body, "n", 1, OPENAI_MAX_CHOICES, &n, error) < 0)
        return -1;
    params->max_tokens = max_tokens == NO_LIMIT || max_tokens > WORK_MAX_CTX ? GENERATION_NO_LIMIT
                                                                             : (uint32_t)max_tokens;
    params->n = (uint32_t)n;
    return 0;
}

static int add_stop(struct params *params, const json_t *stop, struct openai_error *error) {
    const char *text = field_text(stop);
    if (!text || !*text || strlen(text) > STREAM_MAX_STOP_BYTES)
        return openai_refuse(error, "stop", "a stop must be a string of 1 to %d bytes, without NUL",
                             STREAM_MAX_STOP_BYTES);
    if (params->n_stops == STREAM_MAX_STOPS)
        return openai_refuse(error, "stop", "stop may hold at most %d strings", STREAM_MAX_STOPS);
    params->stops[params->n_stops++] = xstrdup(text);
    return 0;
}

static int read_stops(struct params *params, const struct options *options, const json_t *body,
                      struct openai_error *error) {
    const json_t *stops = field_get(body, "stop");
    if (stops && !json_is_array(stops)) return add_stop(params, stops, error);
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (add_stop(params, json_array_get(stops, i), error) < 0) return -1;
    for (size_t i = 0; !stops && i < options->n_stops; i++)
        params->stops[params->n_stops++] = xstrdup(options->stops[i]);
    return 0;
}

/* In a text completion `logprobs` is the count; in a chat it is a switch. */
static int read_logprobs(struct params *params, enum openai_route route, const json_t *body,
                         struct openai_error *error) {
    const char *count_name = route == OPENAI_CHAT ? "top_logprobs" : "logprobs";
    int64_t count = 0;
    if (field_integer(body, count_name, 0, OPENAI_MAX_TOP_LOGPROBS, &count, error) < 0) return -1;
    params->n_top_logprobs = (uint32_t)count;
    if (route == OPENAI_COMPLETIONS)
        params->want_logprobs = field_get(body, "logprobs") != NULL;
    else if (field_bool(body, "logprobs", &params->want_logprobs, error) < 0)
        return -1;
    if (count > 0 && !params->want_logprobs)
        return openai_refuse(error, "top_logprobs", "top_logprobs needs logprobs to be true");
    return 0;
}

static int read_streaming(struct params *params, const json_t *body, struct openai_error *error) {
    const json_t *options = field_get(body, "stream_options");
    if (options && !json_is_object(options))
        return openai_refuse(error, "stream_options", "stream_options must be an object");
    if (field_bool(body, "stream", &params->is_streamed, error) < 0) return -1;
    return field_bool(options, "include_usage", &params->include_usage, error);
}

int params_read(struct params *params, const struct openai *openai, enum openai_route route,
                const json_t *body, struct openai_error *error) {
    if (read_sampling(params, openai, body, error) < 0 ||
        read_biases(params, openai->n_vocab, body, error) < 0 ||
        read_lengths(params, openai->options, body, error) < 0 ||
        read_stops(params, openai->options, body, error) < 0 ||
        read_logprobs(params, route, body, error) < 0)
        return -1;
    return read_streaming(params, body, error);
}

void params_fini(struct params *params) {
    for (size_t i = 0; i < params->n_stops; i++) free(params->stops[i]);
    free(params->biases);
}
