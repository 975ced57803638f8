#include "frontend/engine/monitor/plan.h"

#include "frontend/engine/monitor/hits.h"
#include "frontend/text/field.h"
#include "shared/draft/speed.h"

uint64_t plan_token_bytes(const struct work_model *model) {
    return model->dense_bytes + model->expert_bytes / model->n_experts * model->n_choices;
}

double plan_decode_tok_s(const struct work_model *model) {
    return draft_model_tok_s(model, &model->load, &model->rates);
}

double plan_tok_s_with_faster_drive(const struct work_model *model) {
    struct rates rates = model->rates;
    rates.storage_gb_s *= 2;
    return draft_model_tok_s(model, &model->load, &rates);
}

static const char *draft_kind(const struct work_model *model) {
    switch (model->draft) {
    case WORK_DRAFT_MODEL: return "model";
    case WORK_DRAFT_SELF: return "self";
    case WORK_DRAFT_MTP: return "mtp";
    default: return "none";
    }
}

static json_t *draft_json(const struct work_model *model) {
    bool has_draft = model->draft != WORK_DRAFT_NONE;
    /* clang-format off */
    return json_pack("{s:s,s:o,s:o,s:I}",
        "kind", draft_kind(model),
        "path", *model->draft_name ? field_of_bytes(span_of(model->draft_name)) : json_null(),
        "acceptance", has_draft ? field_of_number(model->draft_acceptance) : json_null(),
        "ctx_size", (json_int_t)model->draft_ctx_size);
    /* clang-format on */
}

static json_t *experts_json(const struct work_model *model) {
    if (!model->n_experts) return json_null();
    /* clang-format off */
    return json_pack("{s:I,s:I,s:I,s:I,s:o}",
        "per_layer", (json_int_t)model->n_experts,
        "per_token", (json_int_t)model->n_choices,
        "bytes", (json_int_t)model->expert_bytes,
        "weight_bytes_per_token", (json_int_t)plan_token_bytes(model),
        "expected_hits", hits_json(hits_expected(model)));
    /* clang-format on */
}

static json_t *more_ram_json(const struct work_more_ram *more) {
    if (!more->ram_bytes) return json_null();
    return json_pack("{s:I,s:o}", "ram_bytes", (json_int_t)more->ram_bytes, "decode_tok_s",
                     field_of_number(more->decode_tok_s));
}

static json_t *storage_json(const struct work_model *model) {
    if (!plan_reads_storage(model)) return json_null();
    /* clang-format off */
    return json_pack("{s:o,s:b,s:{s:o},s:o,s:o}",
        "gb_s", field_of_number(model->rates.storage_gb_s),
        "measured", !model->is_storage_assumed,
        "twice_as_fast", "decode_tok_s", field_of_number(plan_tok_s_with_faster_drive(model)),
        "twice_the_ram", more_ram_json(&model->twice_the_ram),
        "enough_ram", more_ram_json(&model->enough_ram));
    /* clang-format on */
}

json_t *plan_json(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    json_t *skipped = json_array();
    for (uint32_t layer = 0; layer < model->n_layers && layer < WORK_MAX_LAYERS; layer++)
        if (work_is_skipped(model, layer)) json_array_append_new(skipped, json_integer(layer));
    /* clang-format off */
    return json_pack("{s:{s:I,s:I,s:I},s:I,s:I,s:I,s:I,s:I,s:I,s:o,s:o,s:o,s:o,s:o,s:o,s:o}",
        "weight_bytes",
            "vram", (json_int_t)weights[WORK_TIER_VRAM],
            "ram", (json_int_t)weights[WORK_TIER_RAM],
            "storage", (json_int_t)weights[WORK_TIER_STORAGE],
        "vram_total_bytes", (json_int_t)model->vram_total_bytes,
        "ram_total_bytes", (json_int_t)model->ram_total_bytes,
        "ctx_size", (json_int_t)model->ctx_size,
        "kv_tokens", (json_int_t)model->kv_tokens,
        "context_kv_bytes", (json_int_t)model->context_kv_bytes,
        "draft_bytes", (json_int_t)model->draft_bytes,
        "draft", draft_json(model),
        "skipped_layers", skipped,
        "experts", experts_json(model),
        "expected_decode_tok_s", field_of_number(plan_decode_tok_s(model)),
        "storage", storage_json(model),
        "model", field_of_bytes(span_of(model->source_name)),
        "backend", field_of_bytes(span_of(model->backend)));
    /* clang-format on */
}
