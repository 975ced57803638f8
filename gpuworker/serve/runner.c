#include "gpuworker/serve/runner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/plan/capacity.h"
#include "gpuworker/serve/calibrate.h"
#include "gpuworker/serve/draft_choice.h"
#include "gpuworker/serve/layers.h"
#include "gpuworker/state/store.h"
#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/use_counts.h"
#include "shared/util.h"

/* The KV caches take room from the weights in steps of this part of the memory in use. On a device
 * that has run out, as much is left free for the driver. */
enum { STEP_DIVISOR = 100 };

#define PROBE_PERIOD_NS UINT64_C(2000000000)

#ifdef HAVE_CUDA
static const struct backend_ops *const gpu_ops = &backend_cuda_ops;
#else
static const struct backend_ops *const gpu_ops = &backend_cpu_ops;

static struct backend *backend_cuda_open(unsigned device, struct err *err) {
    (void)device;
    err_format(err, ENODEV, "this ntx was built without CUDA");
    return NULL;
}
#endif

static int open_backend(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    if (settings->backend != SETTINGS_CPU) {
        r->backend = backend_cuda_open(settings->device, err);
        if (r->backend) return 0;
        bool can_imagine = settings->plan_only && settings->budgets.vram_bytes != WORK_SIZE_AUTO;
        if (err->code != ENODEV || (settings->backend == SETTINGS_CUDA && !can_imagine)) return -1;
        if (!can_imagine) log_note("%s; running on the CPU", err->text);
    }
    r->backend = backend_cpu_open(settings->n_threads, err);
    return r->backend ? 0 : -1;
}

static int n_loaded_caches(const struct runner *r, const struct demand *demand) {
    return demand->is_draft_unloaded ? 1 : runner_n_caches(r);
}

static struct kv_cost kv_cost(const struct runner *r, const struct demand *demand) {
    struct kv_cost cost = {0};
    for (int role = 0; role < n_loaded_caches(r, demand); role++) {
        const struct state_layout *state = &r->programs[role].state;
        uint64_t n_in_window =
            state->window_size + max_u64(r->workspaces[role].n_tokens, WORK_ASSURED_NODES);
        cost.page_bytes += state_page_bytes(state, STATE_PAGED);
        cost.window_page_bytes += state_page_bytes(state, STATE_WINDOWED);
        cost.n_window_pages =
            max_u64(cost.n_window_pages, div_up(n_in_window, KERN_PAGE_SLOTS) + 1);
        for (int kind = 0; kind < STATE_GUESSES; kind++)
            cost.slack_bytes +=
                store_piece_bytes(state_page_bytes(state, kind), r->machine.device->page_bytes);
    }
    return cost;
}

static uint64_t held_kv_bytes(const struct runner *r) {
    return r->kv_bytes[WORK_TARGET] + r->kv_bytes[WORK_DRAFT];
}

/* The demand with just the KV that a short request needs, so that such a one moves nothing. */
static struct demand at_rest(const struct runner *r, struct demand demand) {
    demand.kv_bytes = kv_cost(r, &demand).slack_bytes;
    return demand;
}

static struct demand with_draft(const struct runner *r, bool is_wanted) {
    struct demand demand = r->demand;
    demand.is_draft_unloaded = !is_wanted || r->draft == WORK_DRAFT_NONE;
    demand.workspace_bytes = 0;
    for (int role = 0; role < n_loaded_caches(r, &demand); role++)
        demand.workspace_bytes +=
            round_up(r->workspaces[role].size_bytes, r->machine.device->page_bytes);
    return demand;
}

/* Programs */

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

/* Plans */

/* A --cache-ram that is given comes on top of --ram. */
static uint64_t host_bytes_left(const struct runner *r, const struct plan *plan) {
    bool is_on_top = r->settings->cache_ram_bytes != WORK_SIZE_AUTO;
    return sub_or_zero(is_on_top ? machine_most_ram_bytes(&r->machine, plan)
                                 : plan->ram_budget_bytes,
                       plan->ram_total_bytes);
}

static int apply(struct runner *r, const struct demand *demand, const struct plan *plan,
                 const struct progress *progress, struct err *err) {
    uint64_t start_ns = now_ns();
    r->vram.limit_bytes = demand->workspace_bytes + plan->device_bytes;
    r->spill.cap(r->spill.context, host_bytes_left(r, plan));
    if (weights_apply(r->weights, plan, progress, err) < 0) return -1;
    if (progress || !plan_has_same_vram(plan, r->plan))
        log_debug("placed the weights in %.2f s: %s on %s, %s streamed from RAM, %s from storage",
                  (double)(now_ns() - start_ns) * 1e-9,
                  format_size(plan_tier_bytes(plan, WORK_TIER_VRAM)).text, r->backend->device_name,
                  format_size(plan_tier_bytes(plan, WORK_TIER_RAM)).text,
                  format_size(plan_tier_bytes(plan, WORK_TIER_STORAGE)).text);
    return calibrate_on_weights(r, plan, err);
}

/* What of the demand comes and goes. */
static uint64_t guest_bytes(const struct runner *r, const struct demand *demand) {
    uint64_t total = demand->workspace_bytes + demand->kv_bytes;
    const struct model *draft = demand->is_draft_unloaded ? NULL : demand->draft_model;
    if (draft) total += round_up(model_device_bytes(draft), r->machine.device->page_bytes);
    return total;
}

static void adopt(struct runner *r, const struct demand *demand, struct plan *plan) {
    free(r->plan);
    r->plan = plan;
    r->n_plans++;
    r->demand = *demand;
    r->peak_bytes = guest_bytes(r, demand) + demand->growth_bytes;

    /* The target's own draft goes on without a layer that has left VRAM. */
    if (r->draft == WORK_DRAFT_SELF && r->passes[WORK_DRAFT])
        program_narrow(&r->programs[WORK_DRAFT], runner_resident_layers(r).has);
}

/* If the last failure was the device refusing memory, cuts the budget to a step below what it has
 * for us. So each cut is deeper than the last, until there is a plan that holds or none at all. */
static bool cut_budget(struct runner *r, struct budgets *budgets) {
    uint64_t refused_bytes = r->backend->refused_bytes;
    r->backend->refused_bytes = 0;
    if (!refused_bytes || machine_is_one_memory(&r->machine, *budgets)) return false;
    uint64_t unmapped_bytes = r->plan->vram_total_bytes - r->plan->device_bytes -
                              r->demand.workspace_bytes - r->demand.kv_bytes; /* the driver's */
    uint64_t limit_bytes = memory_find_limit(r->backend, refused_bytes);
    uint64_t most_bytes = min_u64(unmapped_bytes + limit_bytes, budgets->vram_bytes);
    uint64_t step_bytes = div_up(most_bytes, STEP_DIVISOR);
    if (r->probe_ns == UINT64_MAX)
        log_note("another program has taken VRAM, so ntx makes do with %s until it is free again",
                 format_size(most_bytes).text);
    budgets->vram_bytes = most_bytes - step_bytes;
    r->refused_bytes = limit_bytes + step_bytes;
    r->probe_ns = now_ns() + PROBE_PERIOD_NS;
    return true;
}

/* Sets `*has_moved` once the old plan no longer holds. */
static int settle(struct runner *r, struct demand demand, const struct progress *progress,
                  bool *has_moved, struct err *err) {
    demand.growth_bytes = sub_or_zero(r->peak_bytes, guest_bytes(r, &demand));
    for (struct plan *plan; (plan = machine_plan(&r->machine, &demand, err));) {
        *has_moved = true;
        if (calibrate_storage(r, plan, err) == 0 &&
            (!r->weights || apply(r, &demand, plan, progress, err) == 0)) {
            adopt(r, &demand, plan);
            return 0;
        }
        free(plan);
        if (!cut_budget(r, &demand.budgets)) return -1;
    }
    if (demand.budgets.vram_bytes == r->budgets.vram_bytes) return -1;
    return err_set(err, ENOMEM, "other programs leave only %s of VRAM, which is too little",
                   format_size(demand.budgets.vram_bytes).text);
}

static void measure_spare(struct runner *r) {
    r->spare_kv_bytes = capacity_spare_bytes(&r->machine, at_rest(r, r->demand));
}

/* Every change of placement comes through here. */
static int meet(struct runner *r, struct demand demand, const struct progress *progress,
                struct err *err) {
    if (r->is_broken) return err_set(err, EIO, "the weights could not be put back in place");
    uint64_t budget_bytes = r->demand.budgets.vram_bytes;
    bool has_moved = false;
    struct err again;
    int result = settle(r, demand, progress, &has_moved, err);
    if (result < 0 && has_moved && r->passes[WORK_TARGET]) /* else it is loading, and unloads */
        r->is_broken = settle(r, r->demand, progress, &has_moved, &again) < 0;
    if (r->plan && r->demand.budgets.vram_bytes != budget_bytes) measure_spare(r);
    return result;
}

/* For a change in anything but the size of the KV caches. */
static int rearrange(struct runner *r, struct demand demand, const struct progress *progress,
                     struct err *err) {
    demand.kv_bytes = max_u64(at_rest(r, demand).kv_bytes, held_kv_bytes(r));
    if (meet(r, demand, progress, err) < 0) return -1;
    measure_spare(r);
    return 0;
}

int runner_make_room(struct runner *r, struct err *err) {
    struct demand demand = r->demand;
    return cut_budget(r, &demand.budgets) ? rearrange(r, demand, NULL, err) : -1;
}

int runner_probe(struct runner *r, struct err *err) {
    struct demand demand = r->demand;
    demand.budgets = r->budgets;
    bool is_cut = r->demand.budgets.vram_bytes != r->budgets.vram_bytes;
    int result = 0;
    if (is_cut && memory_could_map(r->backend, r->refused_bytes))
        result = rearrange(r, demand, NULL, err);
    r->probe_ns = is_cut ? now_ns() + PROBE_PERIOD_NS : UINT64_MAX;
    return result;
}

int runner_rebalance(struct runner *r, struct err *err) {
    struct expert_cache *experts = weights_experts(r->weights);
    if (experts) use_counts_save_if_due(experts);
    return experts && cache_resize_rebalance(experts, err) < 0 ? runner_make_room(r, err) : 0;
}

/* What a recurrent model's turn takes besides its own state. */
static uint64_t usual_turn_bytes(const struct runner *r) {
    const uint64_t n_checkpoints = 2, n_guess_pages = 64 / KERN_DELTA_PAGE_GUESSES;
    const struct state_layout *state = &r->programs[WORK_TARGET].state;
    return n_checkpoints * state_page_bytes(state, STATE_RECURRENT) +
           n_guess_pages * state_page_bytes(state, STATE_GUESSES);
}

/* With the draft, with empty caches, and with copies in RAM of what a usual context displaces. */
static int start_afresh(struct runner *r, const struct progress *progress, struct err *err) {
    struct demand demand = with_draft(r, r->draft_ctx_size > 0 || !runner_is_draft_optional(r));
    demand.budgets = r->budgets;
    r->backend->refused_bytes = 0;
    demand.kv_bytes = capacity_kv_bytes(kv_cost(r, &demand),
                                        (uint32_t)min_u64(r->ctx_size, CAPACITY_USUAL_TOKENS));
    r->peak_bytes = guest_bytes(r, &demand) + usual_turn_bytes(r);
    return rearrange(r, demand, progress, err);
}

static struct capacity wanted_capacity(const struct runner *r) {
    return (struct capacity){r->settings->ctx_size, r->settings->kv_size};
}

static struct demand resting_demand(const struct runner *r, bool has_draft) {
    struct demand demand = at_rest(r, with_draft(r, has_draft));
    demand.budgets = r->budgets;
    return demand;
}

static int choose_capacity(const struct runner *r, struct capacity *capacity, struct err *err) {
    struct demand demand = resting_demand(r, !runner_is_draft_optional(r));
    return capacity_choose(wanted_capacity(r), &r->machine, demand, kv_cost(r, &demand), capacity,
                           err);
}

static void adopt_context(struct runner *r, uint32_t ctx_size) {
    struct demand needed = with_draft(r, !runner_is_draft_optional(r));
    r->ctx_size = ctx_size;
    r->context_kv_bytes = capacity_kv_bytes(kv_cost(r, &needed), ctx_size);
    r->draft_ctx_size = r->has_lost_draft ? 0 : ctx_size;
    r->fits_without_draft = false;
    if (!runner_is_draft_optional(r) || r->has_lost_draft) return;
    struct demand with = resting_demand(r, true), without = resting_demand(r, false);
    r->fits_without_draft = capacity_is_resident(&r->machine, &without);
    uint32_t n_tokens =
        capacity_longest_fitting(&r->machine, with, kv_cost(r, &with), r->fits_without_draft);
    if (n_tokens < ctx_size) r->draft_ctx_size = n_tokens < CAPACITY_LEAST_TOKENS ? 0 : n_tokens;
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
    uint32_t longest = capacity_longest(wanted_capacity(r), models->target);
    for (int role = 0; role < runner_n_caches(r); role++)
        r->workspaces[role] = workspace_lay_out(
            &r->programs[role], role == WORK_TARGET ? longest : 0, longest, r->planned_ops);

    struct capacity capacity;
    if (choose_capacity(r, &capacity, err) < 0) return -1;
    adopt_context(r, capacity.ctx_size);
    r->kv_tokens = capacity.kv_tokens;
    struct demand demand = with_draft(r, !runner_is_draft_optional(r));
    r->most_kv_tokens = (uint32_t)max_u64(
        capacity_most_tokens(wanted_capacity(r), &r->machine, models->target, kv_cost(r, &demand)),
        r->kv_tokens);
    return start_afresh(r, NULL, err);
}

static int plan_for(struct runner *r, const struct backend *device, const struct backend_ops *ops,
                    struct err *err) {
    r->machine.device = device;
    r->planned_ops = ops;
    return calibrate_machine(r, err) < 0 ? -1 : draft_choose_and_plan(r, err);
}

static int make_first_plan(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    r->machine = (struct machine){.device = r->backend,
                                  .ram_available_bytes = io_memory_available(r->transfers.io),
                                  .vram_reserve_bytes = settings->vram_reserve_bytes,
                                  .is_imagined = settings->plan_only};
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
    struct demand demand = with_draft(r, true);
    uint32_t n_tokens = capacity_needed_tokens(wanted_capacity(r), r->models->target);
    demand.kv_bytes = capacity_kv_bytes(kv_cost(r, &demand), n_tokens) + usual_turn_bytes(r);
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
                               .ws = &r->workspaces[role],
                               .n_vocab = r->n_vocab,
                               .vram = &r->vram,
                               .weights = r->weights};
    if (role == WORK_TARGET) {
        setup.mtp = r->draft == WORK_DRAFT_MTP ? &r->programs[WORK_DRAFT] : NULL;
        setup.share = r->share;
        setup.dispatch = r->dispatch;
    } else if (r->draft == WORK_DRAFT_SELF) {
        make_program(r, role, r->models->target, runner_resident_layers(r).has);
    }
    if (!r->passes[role]) r->passes[role] = pass_new(&setup, err);
    return r->passes[role] ? 0 : -1;
}

static int start_pass(struct runner *r, enum work_role role, struct err *err) {
    while (try_pass(r, role, err) < 0)
        if (runner_make_room(r, err) < 0) return -1;
    return 0;
}

/* Once in the worker's life, before any sequence, so that all of them see the same layers. */
static int judge_layers(struct runner *r, const struct progress *progress, struct err *err) {
    if (r->worth || !layers_need_judging(r->settings)) return 0;
    do {
        r->vram.limit_bytes += r->demand.kv_bytes; /* for the sample's keys and values */
        r->worth = layers_judge(r->settings, r->models, r->passes[WORK_TARGET], progress, err);
    } while (!r->worth && runner_make_room(r, err) == 0);
    if (!r->worth) return -1;
    r->demand.worth = r->worth;
    struct layer_set layers = {0};
    for (uint32_t i = 0; i < r->models->target->n_layers; i++) layers.has[i] = r->worth[i] > 0;
    make_program(r, WORK_TARGET, r->models->target, layers.has);
    return rearrange(r, r->demand, progress, err);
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
    if (settings->routing == WORK_ROUTING_MODEL && !experts->is_fixed) use_counts_load(experts);
    struct dispatch_options options = {
        .n_tokens = r->workspaces[WORK_TARGET].n_tokens,
        .cpu = r->share ? r->share->cpu : NULL,
        .split = {&r->machine.rates, .fraction = settings->cpu_share},
        .routing = settings->routing,
        .shift_position = settings->shift_position,
        .stats = &r->expert_stats};
    r->dispatch = dispatch_new(experts, &options, err);
    return r->dispatch ? 0 : -1;
}

int runner_load(struct runner *r, const struct progress *progress, struct err *err) {
    r->weights = weights_new(r->models->target, r->draft_file.model, &r->vram, &r->transfers, err);
    if (r->weights && make_share(r, err) == 0 && make_mixture(r, err) == 0 &&
        start_afresh(r, progress, err) == 0 && start_pass(r, WORK_TARGET, err) == 0 &&
        judge_layers(r, progress, err) == 0 &&
        (n_loaded_caches(r, &r->demand) == 1 || start_pass(r, WORK_DRAFT, err) == 0))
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
    if (choose_capacity(r, &capacity, err) < 0 || rearrange(r, demand, progress, err) < 0) {
        r->budgets = old;
        return -1;
    }
    adopt_context(r, capacity.ctx_size);
    r->kv_tokens = (uint32_t)min_u64(capacity.kv_tokens, r->most_kv_tokens);
    machine_explain(&r->machine, r->plan, r->budgets);
    return 0;
}

/* What to plan for when the caches hold `held_bytes`. They get a step more than they need, and keep
 * it until they need two steps less, so a cache that hovers about one size moves no weight. */
static uint64_t kv_allowance(const struct runner *r, uint64_t held_bytes) {
    const struct plan *plan = r->plan;
    bool is_one_memory = machine_is_one_memory(&r->machine, r->demand.budgets);
    uint64_t step_bytes =
        (is_one_memory ? plan->ram_total_bytes : plan->vram_total_bytes) / STEP_DIVISOR;
    uint64_t least_bytes = at_rest(r, r->demand).kv_bytes, present_bytes = r->demand.kv_bytes;
    if (held_bytes <= least_bytes) return least_bytes;
    if (held_bytes <= present_bytes && present_bytes <= held_bytes + 2 * step_bytes)
        return present_bytes;
    return min_u64(held_bytes + step_bytes,
                   held_bytes <= r->spare_kv_bytes ? r->spare_kv_bytes : UINT64_MAX);
}

static enum work_tier slowest_tier(const struct plan *plan) {
    if (plan_tier_bytes(plan, WORK_TIER_STORAGE)) return WORK_TIER_STORAGE;
    return plan_tier_bytes(plan, WORK_TIER_RAM) ? WORK_TIER_RAM : WORK_TIER_VRAM;
}

/* Passes get slower in the middle of an answer, and nothing else would tell why. */
static void explain_descent(struct runner *r, enum work_tier from) {
    enum work_tier to = slowest_tier(r->plan);
    if (to <= from || to <= r->explained_tier) return;
    r->explained_tier = to;
    log_note("the context is pushing weights out to %s, so passes get slower%s",
             to == WORK_TIER_RAM ? "RAM" : "storage",
             r->settings->kv_type == WORK_KV_F16 ? "; --kv-type q8_0 halves its size" : "");
}

static int allow_kv(struct runner *r, uint64_t size_bytes, struct err *err) {
    struct demand demand = r->demand;
    if (size_bytes == demand.kv_bytes) return 0;
    demand.kv_bytes = size_bytes;
    enum work_tier slowest = slowest_tier(r->plan);
    if (meet(r, demand, NULL, err) < 0) return -1;
    explain_descent(r, slowest);
    return 0;
}

int runner_resize_kv(struct runner *r, enum work_role role, uint64_t size_bytes, struct err *err) {
    uint64_t held_bytes = held_kv_bytes(r) - r->kv_bytes[role] + size_bytes;
    if (allow_kv(r, kv_allowance(r, held_bytes), err) < 0 &&
        (r->is_broken || allow_kv(r, max_u64(held_bytes, r->demand.kv_bytes), err) < 0)) {
        if (err->code == ENOMEM) err->code = ENOSPC;
        return err_wrap(err, "the KV cache cannot grow to %s", format_size(size_bytes).text);
    }
    r->kv_bytes[role] = size_bytes;
    return 0;
}

struct runner_kv_room runner_kv_room(const struct runner *r, enum work_role role) {
    uint64_t others_bytes = held_kv_bytes(r) - r->kv_bytes[role];
    return (struct runner_kv_room){sub_or_zero(r->spare_kv_bytes, others_bytes),
                                   host_bytes_left(r, r->plan),
                                   machine_is_one_memory(&r->machine, r->demand.budgets)};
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
    return n_loaded_caches(r, &r->demand) > 1 && plan_is_streamed(r->plan);
}

/* The demand if the draft had the same tokens in its cache as the target, or were gone. */
static struct demand with_like_caches(const struct runner *r, bool has_draft) {
    struct demand demand = with_draft(r, has_draft);
    struct kv_cost cost = kv_cost(r, &demand);
    uint64_t page_bytes = state_page_bytes(&r->programs[WORK_TARGET].state, STATE_PAGED);
    uint64_t held_bytes = r->kv_bytes[WORK_TARGET];
    uint64_t drafts_bytes = held_bytes / max_u64(page_bytes, 1) * (cost.page_bytes - page_bytes);
    demand.kv_bytes = max_u64(cost.slack_bytes, held_bytes + drafts_bytes);
    return demand;
}

bool runner_does_draft_cause_streaming(const struct runner *r) {
    if (!r->fits_without_draft) return false;
    struct demand with = with_like_caches(r, true), without = with_like_caches(r, false);
    return capacity_is_resident(&r->machine, &without) && !capacity_is_resident(&r->machine, &with);
}

int runner_place_draft(struct runner *r, bool is_wanted, struct err *err) {
    if (is_wanted && runner_does_draft_cause_streaming(r))
        return err_set(err, ENOSPC, "the model would no longer fit beside it");
    log_debug("the draft %s", is_wanted ? "is wanted again" : "is idle, and leaves VRAM");
    if (!is_wanted) free_pass(r, WORK_DRAFT);
    if (rearrange(r, with_draft(r, is_wanted), NULL, err) < 0) return -1;
    return is_wanted ? start_pass(r, WORK_DRAFT, err) : 0;
}

int runner_measure(struct runner *r, struct work_ceilings *ceilings, struct err *err) {
    return weights_measure(r->weights, r->plan, ceilings, err);
}
