#include "frontend/cli/setup.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/outcome.h"
#include "frontend/engine/modelfile.h"
#include "frontend/engine/turn/turn.h"
#include "frontend/hub/ollama.h"
#include "frontend/text/json.h"
#include "shared/util.h"

static void override(float *value, struct setting setting) {
    if (is_given(setting)) *value = (float)setting.real;
}

static void apply_sampling(const struct options *options, int64_t seed,
                           struct sampler_params *params) {
    override(&params->temperature, options->temperature);
    override(&params->top_p, options->top_p);
    override(&params->min_p, options->min_p);
    override(&params->repeat_penalty, options->repeat_penalty);
    override(&params->presence_penalty, options->presence_penalty);
    override(&params->frequency_penalty, options->frequency_penalty);
    params->top_k = (uint32_t)integer_or(options->top_k, params->top_k);
    int64_t window = integer_or(options->repeat_last_n, params->penalty_window);
    params->penalty_window = window < 0 ? WORK_MAX_CTX : (uint32_t)window;
    params->seed = seed < 0 ? (uint32_t)turn_random() : (uint64_t)seed; /* short enough to type */
    log_debug("sampling with --temp %g --top-k %u --top-p %g --min-p %g --repeat-penalty %g "
              "--seed %" PRIu64,
              params->temperature, params->top_k, params->top_p, params->min_p,
              params->repeat_penalty, params->seed);
}

int setup_sampling(const struct options *options, const struct gguf *header,
                   struct sampler_params *params, struct err *err) {
    *params = sampler_defaults();
    if (sampler_params_from_gguf(params, header, err) < 0) return -1;
    apply_sampling(options, integer_or(options->seed, TURN_RANDOM_SEED), params);
    return 0;
}

struct spec_settings setup_speculation(const struct options *options) {
    return (struct spec_settings){
        .is_off = is_given(options->no_spec),
        .lookup = is_given(options->lookup) ? SPEC_LOOKUP_ON : SPEC_LOOKUP_IF_STREAMED,
        .max_depth = (uint32_t)integer_or(options->draft_k, 0),
        .n_nodes = (uint32_t)integer_or(options->draft_nodes, 0),
    };
}

static int add_reasoning(json_t *variables, const struct options *options, struct err *err) {
    const char *effort = options->reasoning_effort.text, *reasoning = options->reasoning.text;
    if (effort) {
        if (json_object_set_new(variables, "reasoning_effort", json_string(effort)) < 0)
            return err_set(err, OUTCOME_USAGE, "--reasoning-effort: it is not valid UTF-8");
        json_object_set_new(variables, "enable_thinking", json_boolean(strcmp(effort, "none")));
    }
    if (reasoning && strcmp(reasoning, "auto") != 0)
        json_object_set_new(variables, "enable_thinking", json_boolean(strcmp(reasoning, "off")));
    return 0;
}

json_t *setup_variables(const struct options *options, struct err *err) {
    const char *text = options->template_variables.text;
    json_t *variables = text ? json_read(span_of(text), 0, NULL) : json_object();
    if (!json_is_object(variables))
        err_format(
            err, OUTCOME_USAGE,
            "--chat-template-kwargs must be a JSON object, such as '{\"enable_thinking\": false}'");
    else if (add_reasoning(variables, options, err) == 0)
        return variables;
    json_decref(variables);
    return NULL;
}

static bool answers_requests(const struct options *options) {
    return options->command == COMMAND_SERVE || options->command == COMMAND_BATCH;
}

/* A command that answers requests draws a seed for each. The others keep the one that -v shows. */
static void apply_defaults(const struct options *options, struct turn_params *params) {
    params->seed = integer_or(options->seed, params->seed);
    apply_sampling(options, params->seed, &params->sampling);
    if (!answers_requests(options)) params->seed = (int64_t)params->sampling.seed;
    if (options->command == COMMAND_RUN && params->max_tokens == GENERATION_NO_LIMIT)
        params->max_tokens = DEFAULT_RUN_TOKENS;
    int64_t limit = integer_or(options->n_tokens, params->max_tokens);
    params->max_tokens = limit < 0 ? GENERATION_NO_LIMIT : (uint32_t)limit;
    if (is_given(options->reasoning_budget)) {
        params->limits_reasoning = options->reasoning_budget.integer >= 0;
        params->max_reasoning = (uint32_t)options->reasoning_budget.integer;
    }
    params->ignores_eos |= is_given(options->ignore_eos);
    if (params->ignores_eos) params->stop_tokens = NULL;
    if (options->n_stops) {
        params->stops = options->stops;
        params->n_stops = options->n_stops;
    }
    params->want_logprobs = is_given(options->logprobs);
    params->n_top_logprobs = (uint32_t)integer_or(options->logprobs, 0);
}

int setup_change(struct model *model, const struct options *options, struct err *err) {
    json_t *variables = setup_variables(options, err);
    if (!variables) return -1;
    json_object_update(model->variables, variables);
    json_decref(variables);
    apply_defaults(options, &model->defaults);
    return 0;
}

/* Frees the model if it fails, and accepts NULL. `manifest` may be NULL. */
static struct model *configure(struct model *model, const struct options *options,
                               const char *manifest, struct err *err) {
    if (!model || (manifest && model_apply_modelfile(model, manifest, err) < 0) ||
        setup_change(model, options, err) < 0) {
        model_free(model);
        return NULL;
    }
    if (!model->generator) return model;
    generator_set_speculation(model->generator, setup_speculation(options));
    if (!model->template && answers_requests(options))
        log_line(model->template_fault.code == ENOENT ? LOG_VERBOSE : LOG_NORMAL,
                 "chat requests will be refused: %s", model->template_fault.text);
    return model;
}

static void rename_model(struct model *model, const char *name) {
    if (!model || !name) return;
    free(model->name);
    model->name = xstrdup(name);
}

/* The Modelfile is that of -m, or without -m that of `ntx up`. */
struct model *setup_model(struct client *client, const struct options *options, struct err *err) {
    bool is_up = !options->model && !is_given(options->worker) && !is_given(options->manifest);
    char *link = is_up ? xasprintf("%s/" OLLAMA_MANIFEST_LINK, options->run_dir) : NULL;
    struct model *model = configure(model_open(client, options->template_file.text, err), options,
                                    link ? link : options->manifest.text, err);
    rename_model(model, options->alias.text);
    free(link);
    return model;
}

static struct model *read_model(const struct launch_model *listed, const char *template_path,
                                struct err *err) {
    struct work_model facts = {.n_vocab = WORK_MAX_VOCAB, .ctx_size = listed->ctx_size};
    snprintf(facts.source_name, sizeof facts.source_name, "%.255s", listed->name);
    struct gguf *header = gguf_read_file(listed->path, err);
    struct model *model = header ? model_new(header, &facts, template_path, err) : NULL;
    gguf_free(header);
    return model;
}

struct model *setup_listed_model(const void *context, const struct launch_model *listed,
                                 struct client *client, struct err *err) {
    const struct options *options = context;
    const char *template_path = options->template_file.text;
    struct model *model =
        client ? model_open(client, template_path, err) : read_model(listed, template_path, err);
    model = configure(model, options, listed->manifest[0] ? listed->manifest : NULL, err);
    rename_model(model, listed->name);
    return model;
}

int setup_check_context(const struct client *client, const struct options *options,
                        uint64_t n_tokens, const char *need, struct err *err) {
    uint32_t ctx_size = client_model(client)->ctx_size;
    if (n_tokens <= ctx_size) return 0;
    if (n_tokens > WORK_MAX_CTX)
        return err_set(err, E2BIG, "%s, but the context holds %u, and can hold at most %d", need,
                       ctx_size, WORK_MAX_CTX);
    return err_set(err, E2BIG, "%s, but the context holds %u; %s -c %" PRIu64 " or more", need,
                   ctx_size, is_given(options->worker) ? "give" : "restart `ntx up` with",
                   n_tokens);
}
