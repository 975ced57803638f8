#include "gpuworker/plan/machine.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/plan/expert_layout.h"
#include "shared/log.h"
#include "shared/util.h"

const struct backend machine_typical_gpu = {
    .device_name = "a typical GPU",
    .page_bytes = 2 * MIB,
    .free_bytes = 24 * GIB - 640 * MIB,
    .overhead_bytes = 640 * MIB,
};

const struct rates machine_typical_rates = {
    .device_gb_s = 850, .launch_s = 2.5e-6, .round_trip_s = 10e-6, .link_gb_s = 24};

/* Pinned memory cannot be dropped as page cache can, so the system is left room. */
static uint64_t usable_ram_bytes(uint64_t available_bytes) {
    return available_bytes - min_u64(available_bytes / 2, GIB + available_bytes / 16);
}

/* The driver's page tables for pinned memory lie in VRAM: an entry for every host page. */
static uint64_t page_table_bytes(const struct model *model) {
    if (!model) return 0;
    uint64_t total_bytes = 0;
    for (uint32_t i = 0; i < model->n_units; i++)
        total_bytes += unit_weight_bytes(&model->units[i]);
    for (uint32_t layer = 0; layer < model->n_expert_rows; layer++)
        total_bytes += model->n_experts * layout_expert_bytes(model, layer);
    return total_bytes / IO_ALIGN * sizeof(uint64_t);
}

static uint64_t vram_budget(const struct machine *machine, uint64_t wanted_bytes) {
    uint64_t most_bytes = machine->device->free_bytes + machine->device->overhead_bytes;
    if (!machine_has_gpu(machine)) return wanted_bytes;
    if (wanted_bytes == WORK_SIZE_AUTO) return sub_or_zero(most_bytes, machine->vram_reserve_bytes);
    /* The driver refuses to hand out its last few pages. */
    most_bytes = sub_or_zero(most_bytes, 64 * MIB);
    return machine->is_imagined ? wanted_bytes : min_u64(wanted_bytes, most_bytes);
}

/* `other_bytes` of host memory go to what the budget does not cover. */
static uint64_t ram_budget(const struct machine *machine, uint64_t wanted_bytes,
                           uint64_t other_bytes) {
    uint64_t most_bytes = usable_ram_bytes(sub_or_zero(machine->ram_available_bytes, other_bytes));
    if (wanted_bytes == WORK_SIZE_AUTO) return most_bytes;
    /* A user who names a size may squeeze the system harder than we would. */
    most_bytes += sub_or_zero(machine->ram_available_bytes, other_bytes + most_bytes) / 2;
    return machine->is_imagined ? wanted_bytes : min_u64(wanted_bytes, most_bytes);
}

uint64_t machine_most_ram_bytes(const struct machine *machine, const struct plan *plan) {
    return ram_budget(machine, machine->ram_available_bytes,
                      machine_has_gpu(machine) ? 0 : plan->vram_total_bytes);
}

/* Half of what even the largest RAM budget leaves to the system. */
uint64_t machine_buffer_bytes(const struct machine *machine) {
    return (machine->ram_available_bytes - usable_ram_bytes(machine->ram_available_bytes)) / 4;
}

void machine_explain(const struct machine *machine, const struct plan *plan,
                     struct budgets wanted) {
    if (machine->is_imagined) return;
    uint64_t stored_bytes = plan_tier_bytes(plan, WORK_TIER_STORAGE);
    if (plan_is_streamed(plan) && wanted.vram_bytes != WORK_SIZE_AUTO &&
        plan->vram_budget_bytes < wanted.vram_bytes)
        log_note("--vram is %s, but only %s is free; using that",
                 format_size(wanted.vram_bytes).text, format_size(plan->vram_budget_bytes).text);
    if (stored_bytes && plan->ram_budget_bytes < wanted.ram_bytes)
        log_note("only %s of RAM can be spared, so %s of weights is read from storage %s",
                 format_size(plan->ram_budget_bytes).text, format_size(stored_bytes).text,
                 plan->experts.can_miss ? "as tokens need it" : "for each pass");
}

static enum plan_kind kind_of(const struct unit *unit, bool is_for_target, bool is_for_draft) {
    if (unit->kind == UNIT_TABLE && (is_for_target || is_for_draft)) return PLAN_TABLE;
    if (is_for_target) return unit->kind == UNIT_MOVABLE ? PLAN_MOVABLE : PLAN_RESIDENT;
    return is_for_draft ? PLAN_RESIDENT : PLAN_UNUSED;
}

/* A draft model's units share one block of VRAM, so only their sum is rounded up to pages. */
static void pack_draft(struct plan_unit *out, const struct model *draft, size_t page_bytes) {
    uint64_t rest_bytes = round_up(model_device_bytes(draft), page_bytes);
    struct plan_unit *last = NULL;
    for (uint32_t i = 0; i < draft->n_units; i++) {
        out[i].vram_bytes = out[i].kind == PLAN_RESIDENT ? draft->units[i].device_bytes : 0;
        rest_bytes -= out[i].vram_bytes;
        if (out[i].kind == PLAN_RESIDENT) last = &out[i];
    }
    if (last) last->vram_bytes += rest_bytes;
}

/* Returns how many there are. */
static uint32_t list_units(struct plan_unit *out, const struct model *model,
                           const struct demand *demand, size_t page_bytes) {
    bool *uses[WORK_N_ROLES], is_target = model == demand->programs[WORK_TARGET]->model;
    for (int role = 0; role < WORK_N_ROLES; role++) {
        const struct program *program = demand->programs[role];
        uses[role] = xcalloc(model->n_units, sizeof(bool));
        if (role == WORK_DRAFT && demand->is_draft_unloaded) continue;
        if (program && program->model == model) program_mark_units(program, uses[role]);
    }
    for (uint32_t i = 0; i < model->n_units; i++) {
        const struct unit *unit = &model->units[i];
        bool has_worth = is_target && demand->worth && unit->layer < model->n_layers;
        out[i] = (struct plan_unit){
            .weight_bytes = unit_weight_bytes(unit),
            .vram_bytes = round_up(unit->device_bytes, page_bytes),
            .ram_bytes = unit_ram_bytes(unit),
            .layer = unit->layer,
            .kind = kind_of(unit, uses[WORK_TARGET][i], uses[WORK_DRAFT][i]),
            .worth = has_worth ? demand->worth[unit->layer] : 0,
            .partner = (unit->share == UNIT_SHARED_FIRST) - (unit->share == UNIT_SHARED_SECOND),
            .is_draft = !is_target || (uses[WORK_DRAFT][i] && !uses[WORK_TARGET][i])};
    }
    /* A draft model's table stays in RAM while the draft is unloaded. */
    if (!is_target) out[model->layers.embedding].kind = PLAN_TABLE;
    if (!is_target) pack_draft(out, model, page_bytes);
    for (int role = 0; role < WORK_N_ROLES; role++) free(uses[role]);
    return model->n_units;
}

static struct plan_mixture describe_mixture(const struct demand *demand, size_t page_bytes,
                                            const bool *runs) {
    const struct model *model = demand->programs[WORK_TARGET]->model;
    if (model->n_experts == 0) return (struct plan_mixture){0};
    struct expert_layout layout;
    layout_init(&layout, model, runs, page_bytes);
    return layout_mixture(&layout);
}

struct plan_input *machine_plan_input(const struct machine *machine, const struct demand *demand) {
    const struct backend *device = machine->device;
    bool has_gpu = machine_has_gpu(machine);
    uint64_t work_bytes = demand->workspace_bytes + demand->kv_bytes;
    const struct model *target = demand->programs[WORK_TARGET]->model, *draft = demand->draft_model;
    size_t n_all_units = target->n_units + (draft ? draft->n_units : 0);
    struct plan_input *in = xcalloc(1, sizeof *in + n_all_units * sizeof *in->units);
    struct plan_unit *units = (struct plan_unit *)(in + 1);
    uint32_t n_units = list_units(units, target, demand, device->page_bytes);
    if (draft) n_units += list_units(units + n_units, draft, demand, device->page_bytes);
    bool runs[WORK_MAX_LAYERS + 1] = {0};
    uint32_t n_layers = program_mark_layers(demand->programs[WORK_TARGET], runs);
    *in = (struct plan_input){
        .n_layers = n_layers,
        .n_units = n_units,
        .units = units,
        .mixture = describe_mixture(demand, device->page_bytes, runs),
        .fixed_vram_bytes = device->overhead_bytes + work_bytes +
                            (has_gpu ? page_table_bytes(target) + page_table_bytes(draft) : 0),
        .growth_bytes = demand->growth_bytes,
        .vram_budget_bytes = vram_budget(machine, demand->budgets.vram_bytes),
        .is_one_memory = machine_is_one_memory(machine, demand->budgets),
        .cpu_share = machine->cpu_share,
    };
    in->mixture.misses = machine->misses;
    uint64_t whole_bytes = in->fixed_vram_bytes + in->mixture.vram.all_bytes;
    for (uint32_t i = 0; i < n_units; i++) whole_bytes += units[i].vram_bytes;
    uint64_t other_bytes = has_gpu             ? 0
                           : in->is_one_memory ? work_bytes
                                               : min_u64(whole_bytes, in->vram_budget_bytes);
    in->ram_budget_bytes = ram_budget(machine, demand->budgets.ram_bytes, other_bytes);
    return in;
}

struct plan *machine_plan(const struct machine *machine, const struct demand *demand,
                          struct err *err) {
    uint64_t work_bytes = demand->workspace_bytes + demand->kv_bytes;
    if (!machine_has_gpu(machine) && work_bytes > usable_ram_bytes(machine->ram_available_bytes)) {
        err_format(
            err, ENOMEM,
            "the KV cache and activations need %s, but %s of RAM can be spared; lower --ctx-size",
            format_size(work_bytes).text,
            format_size(usable_ram_bytes(machine->ram_available_bytes)).text);
        return NULL;
    }

    struct plan_input *in = machine_plan_input(machine, demand);
    struct plan *plan = plan_new(in, err);
    if (plan) program_mark_layers(demand->programs[WORK_TARGET], plan->experts.runs);
    free(in);
    return plan;
}
