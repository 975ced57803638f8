#include "gpuworker/serve/placement.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/serve/calibrate.h"
#include "gpuworker/serve/demand.h"
#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/use_counts.h"
#include "shared/trace/trace.h"
#include "shared/util.h"

/* The KV caches take room from the weights in steps of this part of the memory in use. On a device
 * that has run out, as much is left free for the driver. */
enum { STEP_DIVISOR = 100 };

#define PROBE_PERIOD_NS UINT64_C(2000000000)

static uint64_t held_kv_bytes(const struct runner *r) {
    return r->kv_bytes[WORK_TARGET] + r->kv_bytes[WORK_DRAFT];
}

/* A --cache-ram that is given comes on top of --ram. */
static uint64_t host_bytes_left(const struct runner *r, const struct plan *plan) {
    bool is_on_top = r->settings->cache_ram_bytes != WORK_SIZE_AUTO;
    return sub_or_zero(is_on_top ? machine_most_ram_bytes(&r->machine, plan)
                                 : plan->ram_budget_bytes,
                       plan->ram_total_bytes);
}

struct proposal {
    struct demand demand;
    struct workspace ws; /* the target's */
    struct plan *plan;   /* NULL if there is none */
};

static struct proposal propose_for(const struct runner *r, struct demand demand, uint32_t n_tokens,
                                   struct err *err) {
    struct proposal p = {.ws = workspaces_for(&r->workspaces[WORK_TARGET], n_tokens)};
    p.demand = demand_with_workspace(r, demand, &p.ws);
    p.demand.growth_bytes = sub_or_zero(r->peak_bytes, demand_guest_bytes(r, &p.demand));
    p.plan = machine_plan(&r->machine, &p.demand, err);
    return p;
}

/* There must be room for the usual workspace. It stays if that costs no weight its place, and a
 * larger one gives way to the demand. */
static struct proposal propose(const struct runner *r, struct demand demand, struct err *err) {
    uint32_t n_usual = r->workspaces[WORK_TARGET].usual.n_tokens;
    struct proposal usual = propose_for(r, demand, n_usual, err);
    if (!usual.plan || (r->n_borrowing_tokens <= n_usual && !plan_is_streamed(usual.plan)))
        return usual;
    struct proposal other = propose_for(r, demand, r->n_borrowing_tokens, &(struct err){0});
    free(other.plan ? usual.plan : NULL);
    return other.plan ? other : usual;
}

static int apply(struct runner *r, const struct proposal *p, const struct progress *progress,
                 struct err *err) {
    uint64_t start_ns = now_ns();
    const struct plan *plan = p->plan;
    struct pass *pass = r->passes[WORK_TARGET];
    if (pass) pass_shrink(pass, &p->ws);
    r->vram.limit_bytes = p->demand.workspace_bytes + plan->device_bytes;
    r->spill.cap(r->spill.context, host_bytes_left(r, plan));
    if (weights_apply(r->weights, plan, progress, err) < 0 ||
        (pass && pass_grow(pass, &p->ws, err) < 0))
        return -1;
    if (progress || !plan_has_same_vram(plan, r->plan))
        log_debug("placed the weights in %.2f s: %s on %s, %s streamed from RAM, %s from storage",
                  (double)(now_ns() - start_ns) * 1e-9,
                  format_size(plan_tier_bytes(plan, WORK_TIER_VRAM)).text, r->backend->device_name,
                  format_size(plan_tier_bytes(plan, WORK_TIER_RAM)).text,
                  format_size(plan_tier_bytes(plan, WORK_TIER_STORAGE)).text);
    return calibrate_on_weights(r, plan, err);
}

static void adopt(struct runner *r, const struct proposal *p) {
    free(r->plan);
    r->plan = p->plan;
    r->n_plans++;
    r->demand = p->demand;
    r->n_workspace_tokens = p->ws.n_tokens;
    r->peak_bytes = demand_guest_bytes(r, &p->demand) + p->demand.growth_bytes;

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
    for (struct proposal p; (p = propose(r, demand, err)).plan;) {
        *has_moved = true;
        if (calibrate_storage(r, p.plan, err) == 0 &&
            (!r->weights || apply(r, &p, progress, err) == 0)) {
            adopt(r, &p);
            return 0;
        }
        free(p.plan);
        if (!cut_budget(r, &demand.budgets)) return -1;
    }
    if (demand.budgets.vram_bytes == r->budgets.vram_bytes) return -1;
    return err_set(err, ENOMEM, "other programs leave only %s of VRAM, which is too little",
                   format_size(demand.budgets.vram_bytes).text);
}

static void measure_spare(struct runner *r) {
    struct demand usual = demand_with_workspace(r, r->demand, &r->workspaces[WORK_TARGET].usual);
    r->spare_kv_bytes = capacity_spare_bytes(&r->machine, demand_at_rest(r, usual));
}

/* Every change of placement comes through here. */
static int meet(struct runner *r, struct demand demand, const struct progress *progress,
                struct err *err) {
    if (r->is_broken) return err_set(err, EIO, "the weights could not be put back in place");
    uint64_t budget_bytes = r->demand.budgets.vram_bytes;
    bool has_moved = false;
    struct err again;
    int result = settle(r, demand, progress, &has_moved, err);
    if (result < 0 && has_moved && r->passes[WORK_TARGET]) { /* else it is loading, and unloads */
        r->n_borrowing_tokens = 0;
        r->is_broken = settle(r, r->demand, progress, &has_moved, &again) < 0;
    }
    if (r->plan && r->demand.budgets.vram_bytes != budget_bytes) measure_spare(r);
    return result;
}

int placement_rearrange(struct runner *r, struct demand demand, const struct progress *progress,
                        struct err *err) {
    demand.kv_bytes = max_u64(demand_at_rest(r, demand).kv_bytes, held_kv_bytes(r));
    if (meet(r, demand, progress, err) < 0) return -1;
    measure_spare(r);
    return 0;
}

int placement_make_room(struct runner *r, struct err *err) {
    struct demand demand = r->demand;
    return cut_budget(r, &demand.budgets) ? placement_rearrange(r, demand, NULL, err) : -1;
}

int placement_probe(struct runner *r, struct err *err) {
    struct demand demand = r->demand;
    demand.budgets = r->budgets;
    bool is_cut = r->demand.budgets.vram_bytes != r->budgets.vram_bytes;
    int result = 0;
    if (is_cut && memory_could_map(r->backend, r->refused_bytes))
        result = placement_rearrange(r, demand, NULL, err);
    r->probe_ns = is_cut ? now_ns() + PROBE_PERIOD_NS : UINT64_MAX;
    return result;
}

int placement_rebalance(struct runner *r, struct err *err) {
    struct expert_cache *experts = weights_experts(r->weights);
    if (experts) use_counts_save_if_due(experts);
    return experts && cache_resize_rebalance(experts, err) < 0 ? placement_make_room(r, err) : 0;
}

/* The workspace */

/* The host's side of the input is pinned, and must leave most of the limit to others. */
static uint64_t most_input_bytes(const struct runner *r) {
    return min_u64(machine_buffer_bytes(&r->machine), r->settings->pin_limit_bytes / 4);
}

/* Returns whether there is a plan with passes of `n_tokens`, whose windows keep them all. */
static bool imagine_load(const struct runner *r, uint32_t n_tokens, struct pass_load *load) {
    const struct workspaces *sizes = &r->workspaces[WORK_TARGET];
    struct demand demand = r->demand;
    demand.kv_bytes += state_pages_for(n_tokens - sizes->usual.n_tokens) *
                       state_page_bytes(&sizes->program->state, STATE_WINDOWED);
    struct proposal p = propose_for(r, demand, n_tokens, &(struct err){0});
    if (!p.plan) return false;
    *load = p.plan->load;
    free(p.plan);
    return n_tokens == sizes->usual.n_tokens || p.ws.input_bytes <= most_input_bytes(r);
}

uint32_t placement_pass_tokens(const struct runner *r, struct prompt_left prompt) {
    const struct workspaces *sizes = &r->workspaces[WORK_TARGET];
    uint32_t n_usual = sizes->usual.n_tokens;
    uint64_t n_sizes = div_up(min_u64(prompt.n_tokens, sizes->most.n_tokens), n_usual);
    if (n_sizes <= 1 || !plan_is_streamed(r->plan)) return n_usual;

    struct pass_load loads[WORKSPACE_MOST_PASSES];
    struct prompt_machine machine = {&r->machine.rates, machine_has_gpu(&r->machine),
                                     sizes->slot_flop, n_usual, .loads = loads};
    while (machine.n_loads < n_sizes &&
           imagine_load(r, (machine.n_loads + 1) * n_usual, &loads[machine.n_loads]))
        machine.n_loads++;
    return prompt_cost_pass_tokens(&machine, prompt);
}

int placement_fit_workspace(struct runner *r, uint32_t n_tokens, struct err *err) {
    const struct workspaces *sizes = &r->workspaces[WORK_TARGET];
    uint32_t n_least = sizes->least.n_tokens;
    if (n_tokens <= n_least ? r->n_borrowing_tokens == 0 : n_tokens <= r->n_workspace_tokens)
        return 0;
    r->n_borrowing_tokens =
        n_tokens <= n_least ? 0
                            : (uint32_t)min_u64(round_up(n_tokens, n_least), sizes->most.n_tokens);
    uint64_t traced_ns = trace_begin(TRACE_LOAD), start_ns = now_ns();
    int result = meet(r, r->demand, NULL, err);
    trace_end(TRACE_LOAD, traced_ns, 0);
    if (r->is_broken) return -1;
    if (result < 0) log_debug("no room for a pass of %u tokens: %s", n_tokens, err->text);
    log_debug("the workspace is for %u tokens now, which took %.1f ms", r->n_workspace_tokens,
              (double)(now_ns() - start_ns) * 1e-6);
    return 0;
}

/* The KV caches */

/* What to plan for when the caches hold `held_bytes`. They get a step more than they need, and keep
 * it until they need two steps less, so a cache that hovers about one size moves no weight. */
static uint64_t kv_allowance(const struct runner *r, uint64_t held_bytes) {
    const struct plan *plan = r->plan;
    bool is_one_memory = machine_is_one_memory(&r->machine, r->demand.budgets);
    uint64_t step_bytes =
        (is_one_memory ? plan->ram_total_bytes : plan->vram_total_bytes) / STEP_DIVISOR;
    uint64_t least_bytes = demand_at_rest(r, r->demand).kv_bytes,
             present_bytes = r->demand.kv_bytes;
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

int placement_resize_kv(struct runner *r, enum work_role role, uint64_t size_bytes,
                        struct err *err) {
    uint64_t held_bytes = held_kv_bytes(r) - r->kv_bytes[role] + size_bytes;
    if (allow_kv(r, kv_allowance(r, held_bytes), err) < 0 &&
        (r->is_broken || allow_kv(r, max_u64(held_bytes, r->demand.kv_bytes), err) < 0)) {
        if (err->code == ENOMEM) err->code = ENOSPC;
        return err_wrap(err, "the KV cache cannot grow to %s", format_size(size_bytes).text);
    }
    r->kv_bytes[role] = size_bytes;
    return 0;
}

struct kv_room placement_kv_room(const struct runner *r, enum work_role role) {
    uint64_t others_bytes = held_kv_bytes(r) - r->kv_bytes[role];
    return (struct kv_room){sub_or_zero(r->spare_kv_bytes, others_bytes),
                            host_bytes_left(r, r->plan),
                            machine_is_one_memory(&r->machine, r->demand.budgets)};
}
