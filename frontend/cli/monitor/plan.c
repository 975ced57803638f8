#include "frontend/cli/monitor/plan.h"

#include <stdio.h>

#include "frontend/cli/output.h"
#include "frontend/engine/monitor/hits.h"
#include "frontend/engine/monitor/plan.h"
#include "shared/util.h"

static void print_experts(const struct work_model *model) {
    printf("experts    %u of %u a layer, %s in all; a token reads %s of weights\n",
           model->n_choices, model->n_experts, format_size(model->expert_bytes).text,
           format_size(plan_token_bytes(model)).text);
    bool is_even = model->load.streamed_rarity == 0 && model->load.stored_rarity == 0;
    printf("           projected %s: %s\n", is_even ? "for even routing" : "from earlier runs",
           hits_format(hits_expected(model)).text);
}

static void print_draft(const struct work_model *model) {
    if (model->draft == WORK_DRAFT_MTP) {
        printf("draft      its MTP layer, which reads %s\n", format_size(model->draft_bytes).text);
    } else {
        printf("draft      %u layers of ", model->n_draft_layers);
        output_name(model->draft == WORK_DRAFT_SELF ? "the model itself" : model->draft_name);
        printf(", %s\n", format_size(model->draft_bytes).text);
    }
    printf("           %.0f%% of its guesses should be right", 100 * model->draft_acceptance);
    if (model->draft_ctx_size == 0)
        printf(", but it is not in use");
    else if (model->draft_ctx_size < model->ctx_size)
        printf("; it gives way to a context of over %u tokens", model->draft_ctx_size);
    putchar('\n');
}

static void print_gains(const struct work_model *model) {
    const struct work_more_ram *twice = &model->twice_the_ram, *enough = &model->enough_ram;
    printf("drive      %s %.2f GB/s; one twice as fast would give %.2f tok/s\n",
           model->is_storage_assumed ? "not timed, so taken as" : "reads",
           model->rates.storage_gb_s, plan_tok_s_with_faster_drive(model));
    printf("more RAM   ");
    if (twice->ram_bytes)
        printf("%s would give %.2f tok/s; ", format_size(twice->ram_bytes).text,
               twice->decode_tok_s);
    printf("%s would spare the drive, and give %.2f tok/s\n", format_size(enough->ram_bytes).text,
           enough->decode_tok_s);
}

void plan_print(const struct work_model *model) {
    const uint64_t *weights = model->weight_bytes;
    printf("model      ");
    output_name(model->source_name);
    printf("\ndevice     %s, with --backend %s --io %s\n", model->device, model->backend,
           model->io_method);
    printf("context    %u tokens (trained for %u), and %u over all sequences\n", model->ctx_size,
           model->train_ctx_size, (unsigned)model->kv_tokens);
    printf("           a full context takes %s of KV cache\n",
           format_size(model->context_kv_bytes).text);
    printf("weights    %s in VRAM, %s in RAM, %s on storage\n",
           format_size(weights[WORK_TIER_VRAM]).text, format_size(weights[WORK_TIER_RAM]).text,
           format_size(weights[WORK_TIER_STORAGE]).text);
    if (model->n_experts) print_experts(model);
    if (model->n_skipped_layers)
        printf("skipped    %u of %u layers, which changes the output\n", model->n_skipped_layers,
               model->n_layers);
    if (model->draft != WORK_DRAFT_NONE) print_draft(model);
    printf("memory     %s of VRAM and %s of RAM, with %s for KV cache and %s for staging\n",
           format_size(model->vram_total_bytes).text, format_size(model->ram_total_bytes).text,
           format_size(model->kv_bytes).text, format_size(model->staging_bytes).text);
    printf("decode     about %.2f tok/s, projected from the machine's rates\n",
           plan_decode_tok_s(model));
    if (plan_reads_storage(model)) print_gains(model);
}
