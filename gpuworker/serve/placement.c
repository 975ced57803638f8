#include "gpuworker/serve/placement.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/serve/calibrate.h"
#include "gpuworker/serve/demand.h"
#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/use_counts.h"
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

static void adopt(struct runner *r, const struct demand *demand, struct plan *plan) {
    free(r->plan);
    r->plan = plan;
    r->n_plans++;
    r->demand = *demand;
    r->peak_bytes = demand_guest_bytes(r, demand) + demand->growth_bytes;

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
    demand.growth_bytes = sub_or_zero(r->peak_bytes, demand_guest_bytes(r, &demand));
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
    r->spare_kv_bytes = capacity_spare_bytes(&r->machine, demand_at_rest(r, r->demand));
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
