/* What the server says of its model. */
#include <time.h>

#include "frontend/server/api/api.h"
#include "frontend/text/field.h"

/* max_model_len is vLLM's name, which clients know. */
json_t *api_describe_model(const struct api_listing *model, enum api_dialect dialect) {
    json_t *name = field_of_bytes(span_of(model->name));
    if (dialect == API_OPENAI)
        return json_pack("{s:o,s:s,s:I,s:s,s:I,s:b}", "id", name, "object", "model", "created",
                         (json_int_t)model->created, "owned_by", "ntx", "max_model_len",
                         (json_int_t)model->ctx_size, "loaded", model->is_loaded);
    char date[sizeof "2000-01-01T00:00:00Z"];
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&model->created, &(struct tm){0}));
    return json_pack("{s:O,s:s,s:o,s:s,s:I,s:b}", "id", name, "type", "model", "display_name", name,
                     "created_at", date, "max_input_tokens", (json_int_t)model->ctx_size, "loaded",
                     model->is_loaded);
}

json_t *api_describe_models(json_t *entries) {
    return json_pack("{s:s,s:o,s:b}", "object", "list", "data", entries, "has_more", false);
}

static json_t *describe_defaults(const struct turn_params *params) {
    const struct sampler_params *sampling = &params->sampling;
    json_int_t limit =
        params->max_tokens == GENERATION_NO_LIMIT ? -1 : (json_int_t)params->max_tokens;
    json_t *stops = json_array();
    for (size_t i = 0; i < params->n_stops; i++)
        json_array_append_new(stops, json_string(params->stops[i]));
    /* clang-format off */
    return json_pack("{s:I,s:I,s:I,s:f,s:I,s:f,s:f,s:I,s:f,s:f,s:f,s:o,s:b}",
        "n_predict", limit,
        "max_tokens", limit,
        "seed", (json_int_t)params->seed,
        "temperature", sampling->temperature,
        "top_k", (json_int_t)sampling->top_k,
        "top_p", sampling->top_p,
        "min_p", sampling->min_p,
        "repeat_last_n", (json_int_t)sampling->penalty_window,
        "repeat_penalty", sampling->repeat_penalty,
        "presence_penalty", sampling->presence_penalty,
        "frequency_penalty", sampling->frequency_penalty,
        "stop", stops,
        "ignore_eos", params->ignores_eos);
    /* clang-format on */
}

/* The path is left at the model's name: a client has no business with the server's folders. */
json_t *api_describe_server(const struct model *model) {
    const struct tokenizer *tokenizer = model->tokenizer;
    struct span source = model->template ? template_source(model->template) : span_of("");
    /* clang-format off */
    return json_pack("{s:{s:I,s:o},s:i,s:o,s:o,s:o,s:o,s:o,s:{s:b,s:b},s:s}",
        "default_generation_settings",
            "n_ctx", (json_int_t)model->ctx_size,
            "params", describe_defaults(&model->defaults),
        "total_slots", GENERATOR_MAX_RUNNING,
        "model_alias", field_of_bytes(span_of(model->name)),
        "model_path", field_of_bytes(span_of(model->name)),
        "chat_template", field_of_bytes(source),
        "bos_token", field_of_bytes(tokenizer_spelling(tokenizer, tokenizer_bos(tokenizer))),
        "eos_token", field_of_bytes(tokenizer_spelling(tokenizer, tokenizer_eos(tokenizer))),
        "modalities", "vision", false, "audio", false,
        "build_info", "ntx " PACKAGE_VERSION);
    /* clang-format on */
}
