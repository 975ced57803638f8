#include "frontend/cli/monitor/plan.h"

#include <stdio.h>

#include "frontend/cli/monitor/hits.h"
#include "frontend/cli/output.h"
#include "shared/ipc/cost.h"
#include "shared/util.h"

/* The weights that one token of a mixture reads. */
static uint64_t token_bytes(const struct work_model *model) {
    return model->dense_bytes + model->expert_bytes / model->n_experts * model->n_choices;
}

static double decode_tok_s(const struct work_model *model) {
    return 1 / cost_pass_s(&model->load, &model->rates, 1);
}

static json_t *experts_json(const struct work_model *model) {
    if (!model->n_experts) return json_null();
    /* clang-format off */
    return json_pack("{s:I,s:I,s:I,s:I,s:o}",
        "per_layer", (json_int_t)model->n_experts,
        "per_token", (json_int_t)model->n_choices,
        "bytes", (json_int_t)model->expert_bytes,
        "weight_bytes_per_token", (json_int_t)token_bytes(model),
        "expected_hits", hits_json(hits_expected(model)));
    /* clang-format on */
}

static void print_experts(const struct work_model *model) {
    printf("experts    %u of %u a layer, %s in all; a token reads %s of weights\n",
           model->n_choices, model->n_experts, format_size(model->expert_bytes).text,
           format_size(token_bytes(model)).text);
    printf("           projected for even routing: %s\n", hits_format(hits_expected(model)).text);
}

json_t *plan_json(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    json_t *skipped = json_array();
    for (uint32_t layer = 0; layer < model->n_layers && layer < WORK_MAX_LAYERS; layer++)
        if (work_is_skipped(model, layer)) json_array_append_new(skipped, json_integer(layer));
    /* clang-format off */
    return json_pack("{s:{s:I,s:I,s:I},s:I,s:I,s:I,s:I,s:I,s:o,s:o,s:o,s:o,s:o}",
        "weight_bytes",
            "vram", (json_int_t)weights[WORK_TIER_VRAM],
            "ram", (json_int_t)weights[WORK_TIER_RAM],
            "storage", (json_int_t)weights[WORK_TIER_STORAGE],
        "vram_total_bytes", (json_int_t)model->vram_total_bytes,
        "ram_total_bytes", (json_int_t)model->ram_total_bytes,
        "ctx_size", (json_int_t)model->ctx_size,
        "kv_tokens", (json_int_t)model->kv_tokens,
        "draft_bytes", (json_int_t)model->draft_bytes,
        "skipped_layers", skipped,
        "experts", experts_json(model),
        "expected_decode_tok_s", output_json_number(decode_tok_s(model)),
        "model", output_json_text(model->source_name),
        "backend", output_json_text(model->backend));
    /* clang-format on */
}

void plan_print(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    printf("model      ");
    output_name(model->source_name);
    printf("\ndevice     %s, with --backend %s --io %s\n", model->device, model->backend,
           model->io_method);
    printf("context    %u tokens (trained for %u), and %u over all sequences\n", model->ctx_size,
           model->train_ctx_size, (unsigned)model->kv_tokens);
    printf("weights    %s in VRAM, %s in RAM, %s on storage\n",
           format_size(weights[WORK_TIER_VRAM]).text, format_size(weights[WORK_TIER_RAM]).text,
           format_size(weights[WORK_TIER_STORAGE]).text);
    if (model->n_experts) print_experts(model);
    if (model->n_skipped_layers)
        printf("skipped    %u of %u layers, which changes the output\n", model->n_skipped_layers,
               model->n_layers);
    if (model->draft == WORK_DRAFT_MTP)
        printf("draft      its MTP layer, which reads %s\n", format_size(model->draft_bytes).text);
    else if (model->draft != WORK_DRAFT_NONE)
        printf("draft      %u layers of %s, %s\n", model->n_draft_layers,
               model->draft == WORK_DRAFT_SELF ? "the model itself" : "a second model",
               format_size(model->draft_bytes).text);
    printf("memory     %s of VRAM and %s of RAM, with %s for KV cache and %s for staging\n",
           format_size(model->vram_total_bytes).text, format_size(model->ram_total_bytes).text,
           format_size(model->kv_bytes).text, format_size(model->staging_bytes).text);
    printf("decode     about %.2f tok/s, projected from the machine's rates\n",
           decode_tok_s(model));
}
