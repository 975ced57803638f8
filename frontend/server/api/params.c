#include "frontend/server/api/params.h"

#include <math.h>
#include <stdlib.h>

#include "frontend/server/api/fields.h"
#include "shared/util.h"

enum { MAX_BIAS = 100, MAX_STOP_TOKENS = 256 };
enum { NO_LIMIT = -1 }; /* as on the command line */

/* llama-server's list of the samplers that run, in their order. ntx has one order. Its list may
 * name others: their own parameters are refused unless they do nothing. */
static int read_samplers(struct sampler_params *sampling, const json_t *body,
                         struct api_error *error) {
    enum { PENALTIES, TOP_K, TOP_P, MIN_P, TEMPERATURE, N_SAMPLERS };
    static const char *const names[] = {"penalties", "top_k", "top_p", "min_p", "temperature"};
    json_t *list = NULL;
    if (field_typed(body, "samplers", JSON_ARRAY, &list, error) < 0) return -1;
    if (!list) return 0;
    unsigned listed = 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        for (unsigned kind = 0; kind < N_SAMPLERS; kind++) {
            if (!field_is(json_array_get(list, i), names[kind])) continue;
            if (listed >> kind)
                return api_unsupported(error, "samplers",
                                       "samplers run only in the order penalties, top_k, top_p, "
                                       "min_p, temperature");
            listed |= 1U << kind;
        }
    if (!(listed & 1U << PENALTIES)) sampling->penalty_window = 0;
    if (!(listed & 1U << TOP_K)) sampling->top_k = 0;
    if (!(listed & 1U << TOP_P)) sampling->top_p = 1;
    if (!(listed & 1U << MIN_P)) sampling->min_p = 0;
    if (!(listed & 1U << TEMPERATURE)) sampling->temperature = 1;
    return 0;
}

static int read_sampling(struct turn_params *turn, const json_t *body, struct api_error *error) {
    struct sampler_params *sampling = &turn->sampling;
    int64_t top_k = sampling->top_k, window = sampling->penalty_window;
    if (field_real(body, "temperature", 0, 2, &sampling->temperature, error) < 0 ||
        field_real(body, "top_p", 0, 1, &sampling->top_p, error) < 0 ||
        field_real(body, "min_p", 0, 1, &sampling->min_p, error) < 0 ||
        field_real(body, "frequency_penalty", -2, 2, &sampling->frequency_penalty, error) < 0 ||
        field_real(body, "presence_penalty", -2, 2, &sampling->presence_penalty, error) < 0 ||
        field_real(body, "repetition_penalty", 0.001, 1000, &sampling->repeat_penalty, error) < 0 ||
        field_real(body, "repeat_penalty", 0.001, 1000, &sampling->repeat_penalty, error) < 0 ||
        field_integer(body, "repeat_last_n", -1, INT32_MAX, &window, error) < 0 ||
        field_integer(body, "top_k", -1, INT32_MAX, &top_k, error) < 0 ||
        field_integer(body, "seed", INT64_MIN, INT64_MAX, &turn->seed, error) < 0 ||
        field_bool(body, "ignore_eos", &turn->ignores_eos, error) < 0)
        return -1;
    sampling->top_k = top_k < 0 ? 0 : (uint32_t)top_k; /* clients turn it off with either */
    sampling->penalty_window = window < 0 ? WORK_MAX_CTX : (uint32_t)window;
    return read_samplers(sampling, body, error);
}

/* llama-server bans a token with false. */
static int add_bias(struct params *params, uint32_t n_vocab, int64_t token, const json_t *value,
                    struct api_error *error) {
    if (token < 0 || token >= n_vocab)
        return api_refuse(error, "logit_bias", "logit_bias takes token ids from 0 to %u",
                          n_vocab - 1);
    double bias = json_is_false(value) ? -INFINITY : json_number_value(value);
    if (!json_is_false(value) && (!json_is_number(value) || fabs(bias) > MAX_BIAS))
        return api_refuse(error, "logit_bias",
                          "logit_bias: the bias of %d must be false, or a number from -%d to %d",
                          (int)token, MAX_BIAS, MAX_BIAS);
    params->biases[params->turn.sampling.n_biases++] =
        (struct sampler_bias){(int32_t)token, (float)bias};
    return 0;
}

/* OpenAI's are {"ID": BIAS}, and llama-server's [[ID, BIAS]]. */
static int read_biases(struct params *params, uint32_t n_vocab, const json_t *body,
                       struct api_error *error) {
    json_t *biases = field_get(body, "logit_bias"), *value;
    if (!biases) return 0;
    if (!json_is_object(biases) && !json_is_array(biases))
        return api_refuse(error, "logit_bias", "logit_bias must map token ids to numbers");
    size_t count = json_object_size(biases) + json_array_size(biases);
    if (count > n_vocab)
        return api_refuse(error, "logit_bias", "logit_bias has more entries than there are tokens");
    params->biases = xcalloc(count + 1, sizeof *params->biases);
    params->turn.sampling.biases = params->biases;
    const char *key;
    json_object_foreach(biases, key, value) {
        int64_t token;
        if (parse_int(key, 0, n_vocab - 1, &token, &error->err) < 0)
            return api_refuse(error, "logit_bias",
                              "logit_bias: \"%.40s\" is not a token id from 0 to %u", key,
                              n_vocab - 1);
        if (add_bias(params, n_vocab, token, value, error) < 0) return -1;
    }
    for (size_t i = 0; i < json_array_size(biases); i++) {
        json_int_t token;
        if (json_unpack(json_array_get(biases, i), "[Io!]", &token, &value) < 0)
            return api_refuse(error, "logit_bias", "logit_bias[%zu] must be [token id, bias]", i);
        if (add_bias(params, n_vocab, token, value, error) < 0) return -1;
    }
    sampler_sort_biases(params->biases, params->turn.sampling.n_biases);
    return 0;
}

static int read_lengths(struct params *params, const json_t *body, struct api_error *error) {
    static const char *const limits[] = {"max_new_tokens", "n_predict", "max_tokens",
                                         "max_output_tokens", "max_completion_tokens"};
    int64_t most = params->turn.max_tokens, least = 0, n = 1, n_indent = 0, max_predict_ms = 0;
    for (size_t i = 0; i < ARRAY_SIZE(limits); i++)
        if (field_integer(body, limits[i], NO_LIMIT, INT64_MAX, &most, error) < 0) return -1;
    if (field_integer(body, "min_tokens", 0, WORK_MAX_CTX, &least, error) < 0 ||
        field_integer(body, "n_cmpl", 1, API_MAX_CHOICES, &n, error) < 0 ||
        field_integer(body, "n", 1, API_MAX_CHOICES, &n, error) < 0 ||
        field_integer(body, "n_indent", 0, INT32_MAX, &n_indent, error) < 0 ||
        field_integer(body, "t_max_predict_ms", NO_LIMIT, INT32_MAX, &max_predict_ms, error) < 0)
        return -1;
    params->turn.max_tokens =
        most == NO_LIMIT || most > WORK_MAX_CTX ? GENERATION_NO_LIMIT : (uint32_t)most;
    params->turn.min_tokens = (uint32_t)least;
    params->n = (uint32_t)n;
    params->n_indent = (uint32_t)n_indent;
    params->max_predict_ns = max_predict_ms > 0 ? (uint64_t)max_predict_ms * 1000000 : 0;
    return 0;
}

/* Anthropic's name for it, OpenRouter's, and those of llama-server and of Qwen's API. */
static int read_budget(struct turn_params *turn, const json_t *body, struct api_error *error) {
    static const char *const names[] = {"reasoning_budget", "reasoning_budget_tokens",
                                        "thinking_budget", "thinking_budget_tokens"};
    const json_t *thinking = field_get(body, "thinking"), *reasoning = field_get(body, "reasoning");
    int64_t most = turn->limits_reasoning ? (int64_t)turn->max_reasoning : NO_LIMIT;
    if (field_integer(thinking, "budget_tokens", NO_LIMIT, INT32_MAX, &most, error) < 0 ||
        field_integer(reasoning, "max_tokens", NO_LIMIT, INT32_MAX, &most, error) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (field_integer(body, names[i], NO_LIMIT, INT32_MAX, &most, error) < 0) return -1;
    turn->limits_reasoning = most != NO_LIMIT;
    turn->max_reasoning = (uint32_t)most;
    return 0;
}

static int add_stop(struct params *params, const json_t *stop, const char *name,
                    struct api_error *error) {
    const char *text = field_text(stop);
    if (!text || !*text || strlen(text) > STREAM_MAX_STOP_BYTES)
        return api_refuse(error, name, "a stop must be a string of 1 to %d bytes, without NUL",
                          STREAM_MAX_STOP_BYTES);
    if (params->turn.n_stops == STREAM_MAX_STOPS)
        return api_refuse(error, name, "%s may hold at most %d strings", name, STREAM_MAX_STOPS);
    params->stops[params->turn.n_stops++] = xstrdup(text);
    return 0;
}

static int read_stops(struct params *params, const json_t *body, struct api_error *error) {
    const char *name = field_get(body, "stop_sequences") ? "stop_sequences" : "stop";
    const json_t *stops = field_get(body, name);
    if (!stops) return 0;
    params->turn.stops = (const char *const *)params->stops;
    params->turn.n_stops = 0;
    if (!json_is_array(stops)) return add_stop(params, stops, name, error);
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (add_stop(params, json_array_get(stops, i), name, error) < 0) return -1;
    return 0;
}

static int read_stop_tokens(struct params *params, uint32_t n_vocab, const json_t *body,
                            struct api_error *error) {
    static const char name[] = "stop_token_ids";
    json_t *ids = NULL;
    if (field_typed(body, name, JSON_ARRAY, &ids, error) < 0) return -1;
    if (json_array_size(ids) > MAX_STOP_TOKENS)
        return api_refuse(error, name, "%s may hold at most %d ids", name, MAX_STOP_TOKENS);
    if (ids) params->turn.stop_tokens = &params->stop_tokens;
    return field_tokens(ids, name, n_vocab, &params->stop_tokens, error);
}

/* In a text completion `logprobs` is the count; in a chat it is a switch. */
static int read_logprobs(struct turn_params *turn, enum api_route route, const json_t *body,
                         struct api_error *error) {
    if (route != API_CHAT && route != API_COMPLETIONS) return 0;
    const char *count_name = route == API_CHAT ? "top_logprobs" : "logprobs";
    int64_t count = 0;
    if (field_integer(body, count_name, 0, API_MAX_TOP_LOGPROBS, &count, error) < 0) return -1;
    turn->n_top_logprobs = (uint32_t)count;
    if (route == API_COMPLETIONS)
        turn->want_logprobs = field_get(body, "logprobs") != NULL;
    else if (field_bool(body, "logprobs", &turn->want_logprobs, error) < 0)
        return -1;
    if (count > 0 && !turn->want_logprobs)
        return api_refuse(error, "top_logprobs", "top_logprobs needs logprobs to be true");
    return 0;
}

static int read_switches(struct params *params, const json_t *body, struct api_error *error) {
    json_t *options = NULL;
    if (field_typed(body, "stream_options", JSON_OBJECT, &options, error) < 0 ||
        field_bool(body, "stream", &params->is_streamed, error) < 0 ||
        field_bool(body, "add_special_tokens", &params->adds_bos, error) < 0 ||
        field_bool(body, "echo", &params->echoes, error) < 0)
        return -1;
    return field_bool(options, "include_usage", &params->include_usage, error);
}

int params_read(struct params *params, const struct model *model, enum api_route route,
                const json_t *body, struct api_error *error) {
    params->turn = model->defaults;
    params->adds_bos = true;
    if (read_sampling(&params->turn, body, error) < 0 ||
        read_biases(params, model->n_vocab, body, error) < 0 ||
        read_lengths(params, body, error) < 0 || read_budget(&params->turn, body, error) < 0 ||
        read_stops(params, body, error) < 0 ||
        read_stop_tokens(params, model->n_vocab, body, error) < 0 ||
        read_logprobs(&params->turn, route, body, error) < 0)
        return -1;
    return read_switches(params, body, error);
}

void params_fini(struct params *params) {
    for (size_t i = 0; i < STREAM_MAX_STOPS; i++) free(params->stops[i]);
    tokens_fini(&params->stop_tokens);
    free(params->biases);
}

/* Thinking */

struct thinking {
    const char *effort;
    bool is_on, is_off;
};

/* A switch, an effort, or an object with either: {"effort": "low"} is OpenAI's, {"enabled": false}
 * OpenRouter's and {"type": "disabled"} Anthropic's. */
static int read_thinking_field(const json_t *body, const char *name, struct thinking *thinking,
                               struct api_error *error) {
    const json_t *field = field_get(body, name), *type = field_get(field, "type");
    const json_t *effort = json_is_object(field) ? field_get(field, "effort") : field;
    const json_t *enabled = json_is_object(field) ? field_get(field, "enabled") : field;
    if (field_text(effort))
        thinking->effort = field_text(effort);
    else if (effort && !json_is_boolean(field))
        return api_refuse(error, name,
                          "%s must be true, false, an effort such as \"low\", or an object", name);
    thinking->is_off |= json_is_false(enabled) || field_is(type, "disabled");
    thinking->is_on |= json_is_true(enabled) || type;
    return 0;
}

int params_read_thinking(const json_t *body, const char **effort, json_t *variables,
                         struct api_error *error) {
    static const char *const names[] = {"output_config", "thinking", "think", "reasoning",
                                        "reasoning_effort"};
    struct thinking thinking = {.effort = *effort};
    json_t *given = NULL, *unused;
    if (field_typed(body, "chat_template_kwargs", JSON_OBJECT, &given, error) < 0 ||
        field_typed(body, "reasoning_effort", JSON_STRING, &unused, error) < 0 ||
        field_bool(body, "enable_thinking", &thinking.is_on, error) < 0)
        return -1;
    thinking.is_off = json_is_false(field_get(body, "enable_thinking"));
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (read_thinking_field(body, names[i], &thinking, error) < 0) return -1;
    *effort = thinking.effort;
    if (thinking.is_off || (thinking.is_on && !thinking.effort))
        json_object_set_new(variables, "enable_thinking", json_boolean(!thinking.is_off));
    if (given) json_object_update(variables, given);
    return 0;
}
