#include "gpuworker/serve/describe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "shared/draft/speed.h"
#include "shared/util.h"

static void describe_skipped(const struct runner *r, struct work_model *out) {
    struct layer_set layers = {0};
    program_mark_layers(&r->programs[WORK_TARGET], layers.has);
    for (uint32_t layer = 0; layer < out->n_layers; layer++) {
        if (layers.has[layer]) continue;
        out->skipped_layers[layer / 8] |= (uint8_t)(1 << layer % 8);
        out->n_skipped_layers++;
    }
}

/* A self-draft is described as it would be if it were loaded now. */
static void describe_draft(const struct runner *r, struct work_model *out) {
    const struct program *draft = &r->programs[WORK_DRAFT];
    struct program self = {0};
    if (r->draft == WORK_DRAFT_SELF) {
        program_of_layers(&self, draft->model,
                          (struct program_choice){.runs = runner_resident_layers(r).has});
        draft = &self;
    }
    out->n_draft_layers = program_mark_layers(draft, (struct layer_set){0}.has);
    out->draft_bytes = program_weight_bytes(draft);
    program_fini(&self);
    out->draft_pair_id = r->draft_file.pair_id;
    out->draft_acceptance = (float)r->draft_acceptance;
    out->draft_ctx_size = r->draft_ctx_size;
    if (r->draft_file.name)
        snprintf(out->draft_name, sizeof out->draft_name, "%s", r->draft_file.name);
}

static void describe_experts(const struct runner *r, struct work_model *out) {
    const struct model *m = r->models->target;
    const uint64_t *bytes = r->plan->experts.weight_bytes;
    out->n_experts = m->n_experts;
    out->n_choices = m->n_choices;
    out->routing = r->settings->routing;
    out->are_experts_fixed = r->settings->are_experts_fixed;
    out->dense_bytes = program_weight_bytes(&r->programs[WORK_TARGET]) + model_vector_bytes(m);
    for (int tier = 0; tier < WORK_N_TIERS; tier++) out->expert_bytes += bytes[tier];
    for (int tier = 0; tier < WORK_N_TIERS; tier++) out->weight_bytes[tier] += bytes[tier];

    const struct pass_load *load = &r->plan->load;
    double all_bytes = (double)out->expert_bytes;
    double missed = (1 - load->streamed_rarity) * (1 - (double)bytes[WORK_TIER_VRAM] / all_bytes);
    double stored = (1 - load->stored_rarity) * 1e9 * load->experts_stored_gb / all_bytes;
    out->expected_hits[WORK_TIER_VRAM] = (float)(1 - missed);
    out->expected_hits[WORK_TIER_RAM] = (float)fmax(missed - stored, 0);
    out->expected_hits[WORK_TIER_STORAGE] = (float)fmin(stored, missed);
}

/* Returns the weights that would still be on storage. */
static uint64_t imagine_ram(struct plan_input input, const struct work_model *model,
                            uint64_t ram_bytes, struct work_more_ram *out) {
    input.ram_budget_bytes = ram_bytes;
    struct err ignored; /* more RAM is never refused */
    struct plan *plan = plan_new(&input, &ignored);
    if (!plan) return 0;
    *out = (struct work_more_ram){ram_bytes, draft_model_tok_s(model, &plan->load, &model->rates)};
    uint64_t stored_bytes = plan_tier_bytes(plan, WORK_TIER_STORAGE);
    free(plan);
    return stored_bytes;
}

void describe_more_ram(const struct plan_input *input, struct work_model *model) {
    uint64_t present_bytes = max_u64(input->ram_budget_bytes, model->ram_total_bytes);
    /* Weights take a little more of RAM than of the file, so this needs a few rounds. */
    uint64_t ram_bytes = present_bytes;
    uint64_t stored_bytes =
        (uint64_t)(1e9 * (model->load.stored_gb + model->load.experts_stored_gb));
    while (stored_bytes) {
        ram_bytes = round_up(ram_bytes + stored_bytes, MIB);
        stored_bytes = imagine_ram(*input, model, ram_bytes, &model->enough_ram);
    }
    if (input->ram_budget_bytes && 2 * present_bytes < ram_bytes)
        imagine_ram(*input, model, 2 * present_bytes, &model->twice_the_ram);
}

struct plan_input *describe_runner(const struct runner *r, struct work_model *out) {
    const struct model *m = r->models->target;
    const struct plan *plan = r->plan;
    *out = (struct work_model){
        .n_vocab = m->n_vocab,
        .n_layers = m->n_layers,
        .ctx_size = r->ctx_size,
        .train_ctx_size = m->train_ctx_size,
        .vram_total_bytes = plan->vram_total_bytes,
        .ram_total_bytes = plan->ram_total_bytes,
        .kv_bytes = r->demand.kv_bytes,
        .staging_bytes = plan->staging_bytes,
        .budgets = {r->need.vram_bytes ? plan->vram_budget_bytes : 0, plan->ram_budget_bytes},
        .need = r->need,
        .load = plan->load,
        .rates = r->machine.rates,
        .kv_tokens = r->kv_tokens,
        .context_kv_bytes = r->context_kv_bytes,
        .kv_type = r->settings->kv_type,
        .draft = r->draft};
    snprintf(out->backend, sizeof out->backend, "%s",
             machine_has_gpu(&r->machine) ? "cuda" : "cpu");
    snprintf(out->device, sizeof out->device, "%s", r->machine.device->device_name);
    describe_skipped(r, out);
    if (r->draft != WORK_DRAFT_NONE) describe_draft(r, out);

    uint64_t on_device_bytes = plan->weight_bytes[WORK_TIER_VRAM] + model_vector_bytes(m);
    out->weight_bytes[WORK_TIER_RAM] = plan->weight_bytes[WORK_TIER_RAM];
    out->weight_bytes[WORK_TIER_STORAGE] = plan->weight_bytes[WORK_TIER_STORAGE];
    out->weight_bytes[machine_is_one_memory(&r->machine, r->demand.budgets) ? WORK_TIER_RAM
                                                                            : WORK_TIER_VRAM] +=
        on_device_bytes;
    if (!m->is_tied)
        out->weight_bytes[plan->places[m->layers.embedding].tier] +=
            unit_weight_bytes(&m->units[m->layers.embedding]);
    if (m->n_experts) describe_experts(r, out);
    if (plan_tier_bytes(plan, WORK_TIER_STORAGE) == 0) return NULL;
    out->is_storage_assumed = r->is_storage_assumed;
    return machine_plan_input(&r->machine, &r->demand);
}
