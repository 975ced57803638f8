#include "frontend/engine/model.h"

#include <errno.h>
#include <stdlib.h>

#include "shared/util.h"

void model_totals_add(struct model_totals *sum, const struct model_totals *more) {
    sum->prompt_tokens += more->prompt_tokens;
    sum->cached_tokens += more->cached_tokens;
    sum->generated_tokens += more->generated_tokens;
    sum->queue_ns += more->queue_ns;
    sum->prefill_ns += more->prefill_ns;
    sum->decode_ns += more->decode_ns;
    sum->decode_passes += more->decode_passes;
}

struct tokenizer *model_new_tokenizer(const struct gguf *header, const struct work_model *facts,
                                      struct err *err) {
    struct tokenizer *tokenizer = tokenizer_new(header, err);
    /* The other way round is common: models pad their matrices with tokens that have no text. */
    if (tokenizer && tokenizer_n_tokens(tokenizer) > facts->n_vocab) {
        err_format(err, EINVAL, "its vocabulary has %u tokens, but its weights only %u",
                   tokenizer_n_tokens(tokenizer), facts->n_vocab);
        tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    if (!tokenizer) err_prefix(err, "%s", facts->source_name);
    return tokenizer;
}

static int load(struct model *model, const struct gguf *header, const struct work_model *facts,
                const char *template_path, struct err *err) {
    model->tokenizer = model_new_tokenizer(header, facts, err);
    if (!model->tokenizer || sampler_params_from_gguf(&model->defaults.sampling, header, err) < 0)
        return -1;
    model->infill = infill_find_tokens(header, model->tokenizer);
    model->template = template_new(header, model->tokenizer, template_path, &model->template_fault);
    if (!model->template) return template_path ? err_adopt(err, &model->template_fault) : 0;
    model->openers = marks_find_openers(model->template, model->tokenizer);
    return 0;
}

struct model *model_new(const struct gguf *header, const struct work_model *facts,
                        const char *template_path, struct err *err) {
    const char *slash = strrchr(facts->source_name, '/');
    struct model *model = xcalloc(1, sizeof *model);
    *model = (struct model){
        .name = xstrdup(slash ? slash + 1 : facts->source_name),
        .defaults = {sampler_defaults(), TURN_RANDOM_SEED, .max_tokens = GENERATION_NO_LIMIT},
        .variables = json_object(),
        .ctx_size = facts->ctx_size,
        .n_vocab = facts->n_vocab,
        .has_other_template = template_path != NULL,
    };
    if (load(model, header, facts, template_path, err) == 0) return model;
    model_free(model);
    return NULL;
}

static void follow_context(void *context, const struct work_model *facts) {
    ((struct model *)context)->ctx_size = facts->ctx_size;
}

struct model *model_open(struct client *client, const char *template_path, struct err *err) {
    struct gguf *header = client_read_header(client, err);
    if (!header) return NULL;
    struct model *model = model_new(header, client_model(client), template_path, err);
    gguf_free(header);
    if (!model) return NULL;
    model->client = client;
    client_watch_model(client, follow_context, model);
    model->generator = generator_new(client, model->tokenizer);
    return model;
}

void model_free(struct model *model) {
    if (!model) return;
    if (model->client) client_watch_model(model->client, NULL, NULL);
    if (model->generator) generator_store_acceptance(model->generator);
    generator_free(model->generator);
    template_free(model->template);
    tokenizer_free(model->tokenizer);
    json_decref(model->variables);
    json_decref(model->system);
    json_decref(model->examples);
    json_decref(model->own_stops.list);
    free(model->own_stops.texts);
    tokens_fini(&model->own_stops.tokens);
    free(model->name);
    free(model);
}
