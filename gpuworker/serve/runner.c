#include "gpuworker/serve/runner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/serve/calibrate.h"
#include "gpuworker/serve/demand.h"
#include "gpuworker/serve/draft_choice.h"
#include "gpuworker/serve/layers.h"
#include "gpuworker/serve/placement.h"
#include "gpuworker/weights/use_counts.h"
#include "shared/util.h"

#ifdef HAVE_CUDA
static const struct backend_ops *const gpu_ops = &backend_cuda_ops;
#else
static const struct backend_ops *const gpu_ops = &backend_cpu_ops;

static struct backend *backend_cuda_open(unsigned device, enum kern_matmul_mode matmul,
                                         struct err *err) {
    (void)device, (void)matmul;
    err_format(err, ENODEV, "this ntx was built without CUDA");
    return NULL;
}
#endif

static int open_backend(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    if (settings->backend != SETTINGS_CPU) {
        r->backend = backend_cuda_open(settings->device, settings->matmul, err);
        if (r->backend) return 0;
        bool can_imagine = settings->plan_only && settings->budgets.vram_bytes != WORK_SIZE_AUTO;
        if (err->code != ENODEV || (settings->backend == SETTINGS_CUDA && !can_imagine)) return -1;
        if (!can_imagine) log_note("%s; running on the CPU", err->text);
    }
    r->backend = backend_cpu_open(settings->n_threads, err);
    return r->backend ? 0 : -1;
}

struct layer_set runner_resident_layers(const struct runner *r) {
    const struct model *model = r->models->target;
    struct layer_set layers = {0};
    program_mark_layers(&r->programs[WORK_TARGET], layers.has);
    for (const struct unit *unit = model->units; unit < model->units + model->n_units; unit++)
        if (r->plan->places[unit->index].tier != WORK_TIER_VRAM) layers.has[unit->layer] = false;
    return layers;
}

static void make_program(struct runner *r, enum work_role role, const struct model *model,
                         const bool *runs) {
    enum quant_type kv_type = r->settings->kv_type == WORK_KV_Q8_0 ? QUANT_Q8_0 : QUANT_F16;
    program_of_layers(&r->programs[role], model,
                      (struct program_choice){kv_type, runs, r->draft == WORK_DRAFT_MTP});
    if (r->draft == WORK_DRAFT_MTP) program_of_mtp(&r->programs[WORK_DRAFT], &r->programs[role]);
}

/* With the draft, with empty caches, and with copies in RAM of what a usual context displaces. */
static int start_afresh(struct runner *r, const struct progress *progress, struct err *err) {
    struct demand demand =
        demand_with_draft(r, r->draft_ctx_size > 0 || !runner_is_draft_optional(r));
    demand.budgets = r->budgets;
    r->backend->refused_bytes = 0;
    demand.kv_bytes = capacity_kv_bytes(demand_kv_cost(r, &demand),
                                        (uint32_t)min_u64(r->ctx_size, CAPACITY_USUAL_TOKENS));
    r->peak_bytes = demand_guest_bytes(r, &demand) + demand_turn_bytes(r);
    return placement_rearrange(r, demand, progress, err);
}

static struct capacity wanted_capacity(const struct runner *r) {
    return (struct capacity){r->settings->ctx_size, r->settings->kv_size};
}

static int choose_capacity(const struct runner *r, struct capacity *capacity, struct err *err) {
    struct demand demand = demand_afresh(r, !runner_is_draft_optional(r));
    return capacity_choose(wanted_capacity(r), &r->machine, demand, demand_kv_cost(r, &demand),
                           capacity, err);
}

static void adopt_context(struct runner *r, uint32_t ctx_size) {
    struct demand needed = demand_with_draft(r, !runner_is_draft_optional(r));
    r->ctx_size = ctx_size;
    r->context_kv_bytes = capacity_kv_bytes(demand_kv_cost(r, &needed), ctx_size);
    r->draft_ctx_size = r->has_lost_draft ? 0 : ctx_size;
    r->fits_without_draft = false;
    if (!runner_is_draft_optional(r) || r->has_lost_draft) return;
    struct demand with = demand_afresh(r, true), without = demand_afresh(r, false);
    r->fits_without_draft = capacity_is_resident(&r->machine, &without);
    uint32_t n_tokens = capacity_longest_fitting(&r->machine, with, demand_kv_cost(r, &with),
                                                 r->fits_without_draft);
    if (n_tokens < ctx_size) r->draft_ctx_size = n_tokens < CAPACITY_LEAST_TOKENS ? 0 : n_tokens;
}

static void lay_out_workspaces(struct runner *r) {
    uint32_t longest = capacity_longest(wanted_capacity(r), r->models->target);
    for (int role = 0; role < runner_n_caches(r); role++)
        r->workspaces[role] = workspaces_lay_out(&r->programs[role],
                                                 role == WORK_TARGET ? r->settings->pass_tokens
                                                                     : WORKSPACE_LEAST_TOKENS,
                                                 longest, r->planned_ops);

    /* The target's own draft would lose the layers that each prompt pushed out of VRAM. */
    struct workspaces *sizes = &r->workspaces[WORK_TARGET];
    if (r->draft == WORK_DRAFT_SELF) sizes->least = sizes->most = sizes->usual;
}

int runner_plan_with(struct runner *r, enum work_draft draft, const struct draft_file *file,
                     struct err *err) {
    const struct models *models = r->models;
    r->draft = draft;
    r->draft_file = file ? *file : (struct draft_file){0};
    r->demand = (struct demand){r->budgets, r->draft_file.model, .programs = {r->programs}};
    make_program(r, WORK_TARGET, models->target, NULL);
    if (draft == WORK_DRAFT_SELF) make_program(r, WORK_DRAFT, models->target, NULL);
    if (draft == WORK_DRAFT_MODEL) make_program(r, WORK_DRAFT, r->draft_file.model, NULL);
    if (draft == WORK_DRAFT_MODEL || draft == WORK_DRAFT_MTP)
        r->demand.programs[WORK_DRAFT] = &r->programs[WORK_DRAFT];
    lay_out_workspaces(r);

    struct capacity capacity;
    if (choose_capacity(r, &capacity, err) < 0) return -1;
    adopt_context(r, capacity.ctx_size);
    r->kv_tokens = capacity.kv_tokens;
    struct demand demand = demand_with_draft(r, !runner_is_draft_optional(r));
    r->most_kv_tokens =
        (uint32_t)max_u64(capacity_most_tokens(wanted_capacity(r), &r->machine, models->target,
                                               demand_kv_cost(r, &demand)),
                          r->kv_tokens);
    return start_afresh(r, NULL, err);
}

static int plan_for(struct runner *r, const struct backend *device, const struct backend_ops *ops,
                    struct err *err) {
    r->machine.device = device;
    r->planned_ops = ops;
    return calibrate_machine(r, err) < 0 ? -1 : draft_choose_and_plan(r, err);
}

static bool has_use_counts(const struct runner *r) {
    return r->models->target->n_experts && r->settings->routing == WORK_ROUTING_MODEL &&
           !r->settings->are_experts_fixed;
}

static int make_first_plan(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    r->machine = (struct machine){.device = r->backend,
                                  .ram_available_bytes = io_memory_available(r->transfers.io),
                                  .vram_reserve_bytes = settings->vram_reserve_bytes,
                                  .is_imagined = settings->plan_only};
    if (has_use_counts(r))
        r->machine.misses = use_counts_misses(r->models->target, r->transfers.io);
    if (!machine_has_gpu(&r->machine) && settings->plan_only && settings->backend != SETTINGS_CPU &&
        settings->budgets.vram_bytes != WORK_SIZE_AUTO) {
        /* The question is about a GPU elsewhere, unless the budget is too small for any. */
        if (plan_for(r, &machine_typical_gpu, gpu_ops, err) == 0) return 0;
        /* A least budget would be taken as a GPU's, so that is the one to name. */
        struct err ignored;
        if (settings->backend == SETTINGS_CUDA ||
            settings->budgets.vram_bytes >= machine_typical_gpu.overhead_bytes)
            return -1;
        return plan_for(r, r->backend, r->backend->ops, &ignored);
    }
    return plan_for(r, r->backend, r->backend->ops, err);
}

static int measure_need(struct runner *r, struct err *err) {
    struct demand demand = demand_with_draft(r, true);
    uint32_t n_tokens = capacity_needed_tokens(wanted_capacity(r), r->models->target);
    demand.kv_bytes =
        capacity_kv_bytes(demand_kv_cost(r, &demand), n_tokens) + demand_turn_bytes(r);
    return capacity_need(&r->machine, demand, &r->need, err);
}

struct runner *runner_open(const struct settings *settings, struct io_client *io,
                           const struct models *models, struct err *err) {
    struct runner *r = xcalloc(1, sizeof *r);
    r->settings = settings;
    r->models = models;
    r->budgets = settings->budgets;
    r->probe_ns = UINT64_MAX;
    r->n_vocab = models->target->n_vocab;
    if (settings->ctx_size > models->target->train_ctx_size)
        log_note("the model was trained on a context of %u; beyond that its output gets worse",
                 models->target->train_ctx_size);
    if (settings->plan_only && settings->skip_threshold > 0)
        log_note("the plan is for all layers: which are skipped is known only after loading");
    if (settings->draft == WORK_DRAFT_SELF && models->target->n_experts) {
        err_format(err, ENOTSUP,
                   "--self-spec drafts with the layers that are wholly in VRAM, and a mixture of "
                   "experts is not placed by layer; use -md with a small dense model");
        goto fail;
    }
    if (open_backend(r, err) < 0) goto fail;
    r->vram.backend = r->backend;
    r->backend->pins.limit_bytes = settings->pin_limit_bytes;
    if (transfers_init(&r->transfers, r->backend, io, err) < 0 || make_first_plan(r, err) < 0 ||
        measure_need(r, err) < 0)
        goto fail;
    machine_explain(&r->machine, r->plan, settings->budgets);
    if (r->ctx_size <
        min_u64(capacity_longest(wanted_capacity(r), models->target), CAPACITY_USUAL_TOKENS))
        log_note("memory holds a context of only %u tokens", r->ctx_size);
    return r;
fail:
    runner_close(r);
    return NULL;
}

static void free_pass(struct runner *r, enum work_role role) {
    pass_free(r->passes[role]);
    r->passes[role] = NULL;
}

void runner_unload(struct runner *r) {
    if (r->weights) weights_rewind(r->weights);
    free_pass(r, WORK_DRAFT);
    free_pass(r, WORK_TARGET);
    dispatch_free(r->dispatch);
    share_free(r->share);
    weights_free(r->weights);
    r->dispatch = NULL;
    r->share = NULL;
    r->weights = NULL;
    r->is_share_calibrated = r->is_broken = false;
    r->n_borrowing_tokens = 0;
    memset(r->kv_bytes, 0, sizeof r->kv_bytes);
}

void runner_close(struct runner *r) {
    if (!r) return;
    runner_unload(r);
    transfers_fini(&r->transfers);
    if (r->backend) r->backend->ops->close(r->backend);
    for (int role = 0; role < WORK_N_ROLES; role++) program_fini(&r->programs[role]);
    free(r->worth);
    free(r->plan);
    free(r);
}

static int try_pass(struct runner *r, enum work_role role, struct err *err) {
    struct pass_setup setup = {.program = &r->programs[role],
                               .sizes = &r->workspaces[role],
                               .n_vocab = r->n_vocab,
                               .vram = &r->vram,
                               .weights = r->weights,
                               .transfers = &r->transfers};
    if (role == WORK_TARGET) {
        setup.mtp = r->draft == WORK_DRAFT_MTP ? &r->programs[WORK_DRAFT] : NULL;
        setup.share = r->share;
        setup.dispatch = r->dispatch;
    } else if (r->draft == WORK_DRAFT_SELF) {
        make_program(r, role, r->models->target, runner_resident_layers(r).has);
    }
    if (!r->passes[role]) r->passes[role] = pass_new(&setup, err);
    if (!r->passes[role]) return -1;
    if (role == WORK_DRAFT) return 0;
    struct workspace ws = workspaces_for(setup.sizes, r->n_workspace_tokens);
    return pass_grow(r->passes[role], &ws, err);
}

static int start_pass(struct runner *r, enum work_role role, struct err *err) {
    while (try_pass(r, role, err) < 0)
        if (placement_make_room(r, err) < 0) return -1;
    return 0;
}

/* Once in the worker's life, before any sequence, so that all of them see the same layers. */
static int judge_layers(struct runner *r, const struct progress *progress, struct err *err) {
    if (r->worth || !layers_need_judging(r->settings)) return 0;
    do {
        r->vram.limit_bytes += r->demand.kv_bytes; /* for the sample's keys and values */
        r->worth = layers_judge(r->settings, r->models, r->passes[WORK_TARGET], progress, err);
    } while (!r->worth && placement_make_room(r, err) == 0);
    if (!r->worth) return -1;
    r->demand.worth = r->worth;
    struct layer_set layers = {0};
    for (uint32_t i = 0; i < r->models->target->n_layers; i++) layers.has[i] = r->worth[i] > 0;
    make_program(r, WORK_TARGET, r->models->target, layers.has);
    return placement_rearrange(r, r->demand, progress, err);
}

static int make_share(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    /* Where the CPU stands for the device too, a share gains nothing and has to be asked for. */
    if (r->machine.cpu_share == 0 && settings->cpu_share <= 0) return 0;
    /* In a mixture this thread launches while the CPU computes. */
    unsigned n_threads = settings->n_threads;
    if (n_threads == 0 && r->models->target->n_experts) n_threads = backend_cpu_spare_threads();
    r->share = share_new(&r->programs[WORK_TARGET], r->backend, settings->cpu_share, n_threads,
                         &r->machine.rates, err);
    return r->share ? 0 : -1;
}

static int make_mixture(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    struct expert_cache *experts = weights_experts(r->weights);
    if (!experts) return 0;
    experts->is_fixed = settings->are_experts_fixed;
    if (has_use_counts(r)) use_counts_load(experts);
    struct dispatch_options options = {
        .n_tokens = r->workspaces[WORK_TARGET].most.n_tokens,
        .cpu = r->share ? r->share->cpu : NULL,
        .split = {&r->machine.rates, .fraction = settings->cpu_share},
        .routing = settings->routing,
        .shift_position = settings->shift_position,
        .reads = settings->reads,
        .stats = &r->expert_stats};
    r->dispatch = dispatch_new(experts, &options, err);
    return r->dispatch ? 0 : -1;
}

int runner_load(struct runner *r, const struct progress *progress, struct err *err) {
    r->weights = weights_new(r->models->target, r->draft_file.model, &r->vram, &r->transfers, err);
    if (r->weights && make_share(r, err) == 0 && make_mixture(r, err) == 0 &&
        start_afresh(r, progress, err) == 0 && start_pass(r, WORK_TARGET, err) == 0 &&
        judge_layers(r, progress, err) == 0 &&
        (demand_n_caches(r, &r->demand) == 1 || start_pass(r, WORK_DRAFT, err) == 0))
        return 0;
    runner_unload(r);
    return -1;
}

int runner_replan(struct runner *r, struct budgets budgets, const struct progress *progress,
                  struct err *err) {
    struct budgets old = r->budgets;
    if (budgets.vram_bytes != WORK_SIZE_AUTO) r->budgets.vram_bytes = budgets.vram_bytes;
    if (budgets.ram_bytes != WORK_SIZE_AUTO) r->budgets.ram_bytes = budgets.ram_bytes;
    struct demand demand = r->demand;
    demand.budgets = r->budgets;
    struct capacity capacity;
    r->is_share_calibrated = false;
    if (choose_capacity(r, &capacity, err) < 0 ||
        placement_rearrange(r, demand, progress, err) < 0) {
        r->budgets = old;
        return -1;
    }
    adopt_context(r, capacity.ctx_size);
    r->kv_tokens = (uint32_t)min_u64(capacity.kv_tokens, r->most_kv_tokens);
    machine_explain(&r->machine, r->plan, r->budgets);
    return 0;
}

bool runner_is_draft_ready(const struct runner *r) {
    if (!r->passes[WORK_DRAFT] || r->draft != WORK_DRAFT_SELF) return r->passes[WORK_DRAFT] != NULL;
    struct layer_set possible = runner_resident_layers(r), present = {0};
    program_mark_layers(&r->programs[WORK_DRAFT], present.has);
    return memcmp(possible.has, present.has, r->models->target->n_layers) == 0;
}

int runner_check_draft(const struct runner *r, struct err *err) {
    if (!r->draft_file.name) return 0;
    const struct model *draft = r->draft_file.model;
    uint32_t source = draft ? draft->units->tensors->extent.source : r->settings->sources.companion;
    return io_check_source(r->transfers.io, source, err);
}

void runner_give_up_draft(struct runner *r) {
    r->has_lost_draft = true;
    r->draft_ctx_size = 0;
    r->n_plans++;
}

bool runner_has_optional_draft(const struct runner *r) {
    return runner_is_draft_optional(r) && !r->demand.is_draft_unloaded;
}

bool runner_is_draft_in_the_way(const struct runner *r) {
    return demand_n_caches(r, &r->demand) > 1 && plan_is_streamed(r->plan);
}

bool runner_does_draft_cause_streaming(const struct runner *r) {
    if (!r->fits_without_draft) return false;
    struct demand with = demand_with_like_caches(r, true),
                  without = demand_with_like_caches(r, false);
    return capacity_is_resident(&r->machine, &without) && !capacity_is_resident(&r->machine, &with);
}

int runner_place_draft(struct runner *r, bool is_wanted, struct err *err) {
    if (is_wanted && runner_does_draft_cause_streaming(r))
        return err_set(err, ENOSPC, "the model would no longer fit beside it");
    log_debug("the draft %s", is_wanted ? "is wanted again" : "is idle, and leaves VRAM");
    if (!is_wanted) free_pass(r, WORK_DRAFT);
    if (placement_rearrange(r, demand_with_draft(r, is_wanted), NULL, err) < 0) return -1;
    return is_wanted ? start_pass(r, WORK_DRAFT, err) : 0;
}

int runner_measure(struct runner *r, struct work_ceilings *ceilings, struct err *err) {
    return weights_measure(r->weights, r->plan, ceilings, err);
}
