#include "gpuworker/placement/machine.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/placement/home.h"
#include "shared/log.h"
#include "shared/util.h"

#define TYPICAL_STORAGE_GB_S 3.0 /* a PCIe 3 x4 drive */

const struct backend machine_typical_gpu = {
    .device_name = "a typical GPU",
    .page_bytes = 2 * MIB,
    .free_bytes = 24 * GIB - 640 * MIB,
    .overhead_bytes = 640 * MIB,
    .memory_gb_s = 850,
};

struct balance_rates machine_rates(const struct machine *machine) {
    return (struct balance_rates){.device = machine->device->memory_gb_s,
                                  .storage = TYPICAL_STORAGE_GB_S,
                                  .link = machine->link_gb_s,
                                  .cpu = 0.75 * machine->cpu_gb_s, /* each gives way to the other */
                                  .link_beside_cpu = 0.75 * machine->link_gb_s};
}

/* Pinned memory cannot be dropped as page cache can, so the system is left room. */
static uint64_t usable_ram_bytes(uint64_t available_bytes) {
    return available_bytes - min_u64(available_bytes / 2, GIB + available_bytes / 16);
}

/* The driver's page tables for pinned memory lie in VRAM: an entry for every host page. */
static uint64_t page_table_bytes(const struct model *model) {
    uint64_t total_bytes = model->embedding.extent.size_bytes;
    for (uint32_t i = 0; i < model->n_units; i++) total_bytes += model->units[i].device_bytes;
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

static void explain(const struct plan *plan, const struct plan_input *in, struct budgets wanted) {
    uint64_t stored_bytes = plan->weight_bytes[WORK_TIER_STORAGE];
    if (plan->staging_bytes && wanted.vram_bytes != WORK_SIZE_AUTO &&
        in->vram_budget_bytes < wanted.vram_bytes)
        log_note("--vram is %s, but only %s is free; using that",
                 format_size(wanted.vram_bytes).text, format_size(in->vram_budget_bytes).text);
    if (stored_bytes && in->ram_budget_bytes < wanted.ram_bytes)
        log_note(
            "only %s of RAM can be spared, so %s of weights is read from storage for each pass",
            format_size(in->ram_budget_bytes).text, format_size(stored_bytes).text);
}

struct plan *machine_plan(const struct machine *machine, const struct model *model,
                          uint64_t workspace_bytes, struct budgets budgets, struct err *err) {
    const struct backend *device = machine->device;
    struct plan_unit *units = xcalloc(model->n_units, sizeof *units);
    struct plan_input in = {
        .n_units = model->n_units,
        .units = units,
        .embedding_ram_bytes = io_extent_aligned(model->embedding.extent).size_bytes,
        .fixed_vram_bytes = device->overhead_bytes + round_up(workspace_bytes, device->page_bytes) +
                            (machine_has_gpu(machine) ? page_table_bytes(model) : 0),
        .vram_budget_bytes = vram_budget(machine, budgets.vram_bytes),
        .is_one_memory = machine_is_one_memory(machine, budgets),
        .rates = machine_rates(machine),
        .cpu_share = machine->cpu_share,
    };
    uint64_t whole_bytes = in.fixed_vram_bytes;
    for (uint32_t i = 0; i < model->n_units; i++) {
        const struct unit *unit = &model->units[i];
        units[i] = (struct plan_unit){
            .weight_bytes = unit_weight_bytes(unit),
            .vram_bytes = round_up(unit->device_bytes, device->page_bytes),
            .ram_bytes = unit_ram_bytes(unit),
            .layer = unit->layer,
            .uses = 1,
            .is_shareable = i % UNITS_PER_LAYER >= UNIT_GATE_UP,
            .is_resident = i == model_output_unit(model), /* logits are asked for between passes */
        };
        whole_bytes += units[i].vram_bytes;
    }
    uint64_t other_bytes = machine_has_gpu(machine) ? 0
                           : in.is_one_memory       ? workspace_bytes
                                                    : min_u64(whole_bytes, in.vram_budget_bytes);
    in.ram_budget_bytes = ram_budget(machine, budgets.ram_bytes, other_bytes);

    struct plan *plan = NULL;
    if (machine_has_gpu(machine) || workspace_bytes < machine->ram_available_bytes)
        plan = plan_new(&in, err);
    else
        err_format(
            err, ENOMEM,
            "the KV cache and activations need %s, but %s of RAM is available; lower --ctx-size",
            format_size(workspace_bytes).text, format_size(machine->ram_available_bytes).text);
    if (plan && !machine->is_imagined) explain(plan, &in, budgets);
    free(units);
    return plan;
}
