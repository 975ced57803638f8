#include "gpuworker/plan/planner.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "gpuworker/io/client.h"
#include "shared/util.h"

#define RING_STEP_BYTES ((uint64_t)PLAN_RING_SLOTS * IO_ALIGN)

/* Keeps a 7 GB/s drive reading for the 35 ms that a run of layers from other tiers may take. */
#define RING_MAX_BYTES (256 * MIB)

struct totals {
    uint64_t resident_bytes, movable_bytes, largest_movable_bytes; /* in VRAM */
    uint64_t largest_resident_bytes;
    bool has_draft;
};

static struct totals add_up(const struct plan_input *in) {
    struct totals totals = {0};
    for (const struct plan_unit *unit = in->units; unit < in->units + in->n_units; unit++) {
        totals.has_draft |= unit->is_draft;
        if (unit->kind == PLAN_RESIDENT) {
            totals.resident_bytes += unit->vram_bytes;
            totals.largest_resident_bytes =
                max_u64(totals.largest_resident_bytes, unit->vram_bytes);
        }
        if (unit->kind != PLAN_MOVABLE) continue;
        totals.movable_bytes += unit->vram_bytes;
        totals.largest_movable_bytes = max_u64(totals.largest_movable_bytes, unit->vram_bytes);
    }
    return totals;
}

/* What must be in VRAM is there, and all else is on storage. */
static struct plan *first_draw(const struct plan_input *in) {
    struct plan *plan = xcalloc(1, sizeof *plan + in->n_units * sizeof *plan->places);
    plan->n_units = in->n_units;
    plan->vram_budget_bytes = in->vram_budget_bytes;
    plan->ram_budget_bytes = in->ram_budget_bytes;
    for (uint32_t i = 0; i < in->n_units; i++)
        plan->places[i] = (struct plan_place){
            .tier = in->units[i].kind == PLAN_RESIDENT ? WORK_TIER_VRAM : WORK_TIER_STORAGE,
            .is_unused = in->units[i].kind == PLAN_UNUSED};
    return plan;
}

/* Multiples of the golden ratio, modulo 1. Any interval of these keys picks layers that are spread
 * evenly through the model, so no path idles for long. And since the order does not depend on the
 * budgets, a small change of budget moves few units. */
static uint32_t spread_key(uint32_t layer) {
    return (layer + 1) * UINT32_C(0x9e3779b9);
}

static int compare_ram_claims(const void *left, const void *right) {
    const struct plan_unit *a = *(const struct plan_unit *const *)left;
    const struct plan_unit *b = *(const struct plan_unit *const *)right;
    if (a->layer != b->layer) return spread_key(a->layer) < spread_key(b->layer) ? -1 : 1;
    return a < b ? -1 : 1;
}

static int compare_vram_claims(const void *left, const void *right) {
    const struct plan_unit *a = *(const struct plan_unit *const *)left;
    const struct plan_unit *b = *(const struct plan_unit *const *)right;
    if (a->worth != b->worth) return a->worth > b->worth ? -1 : 1;
    return compare_ram_claims(left, right);
}

/* The units by their claim on `tier`, strongest first. The caller frees the list. */
static const struct plan_unit **claims(const struct plan_input *in, enum work_tier tier) {
    const struct plan_unit **order = xcalloc(in->n_units, sizeof(const struct plan_unit *));
    for (uint32_t i = 0; i < in->n_units; i++) order[i] = &in->units[i];
    qsort(order, in->n_units, sizeof(const struct plan_unit *),
          tier == WORK_TIER_VRAM ? compare_vram_claims : compare_ram_claims);
    return order;
}

/* Moves units from storage to `tier`, and returns the room that they take. */
static uint64_t fill_tier(struct plan *plan, const struct plan_input *in, enum work_tier tier,
                          uint64_t room_bytes) {
    const struct plan_unit **order = claims(in, tier);
    uint64_t used_bytes = 0;
    for (uint32_t i = 0; i < in->n_units; i++) {
        struct plan_place *place = &plan->places[order[i] - in->units];
        uint64_t size = tier == WORK_TIER_VRAM ? order[i]->vram_bytes : order[i]->ram_bytes;
        if (order[i]->kind != PLAN_MOVABLE || place->tier != WORK_TIER_STORAGE ||
            size > room_bytes - used_bytes)
            continue;
        *place = (struct plan_place){.tier = tier, .is_in_ram = tier == WORK_TIER_RAM};
        used_bytes += size;
    }
    free(order);
    return used_bytes;
}

/* A double buffer; or, where that costs little, enough to keep the link busy through a few of the
 * CPU's blocks in a row. Drafting calls for no more: a byte fetched ahead saves the link
 * one byte, and so does the weight that it would displace. */
static uint64_t staging_bytes(const struct plan_input *in, const struct totals *totals,
                              uint64_t room_bytes) {
    uint64_t unit_bytes = totals->largest_movable_bytes, depth = 2;
    while (in->cpu_share != 0 && depth < 4 && (depth + 1) * unit_bytes <= room_bytes / 16) depth++;
    return depth * unit_bytes;
}

static uint64_t least_device_bytes(const struct totals *totals) {
    return totals->resident_bytes +
           min_u64(totals->movable_bytes, 2 * totals->largest_movable_bytes);
}

/* A token reads every byte of a dense unit and few of an expert's, so the units come first. They
 * leave the experts `least_bytes`, or if they must be streamed anyway, room for one token's.
 * `room_bytes` is at least least_device_bytes, with that. */
static void fill_device(struct plan *plan, const struct plan_input *in, const struct totals *totals,
                        uint64_t room_bytes, uint64_t least_bytes) {
    if (totals->resident_bytes + totals->movable_bytes + least_bytes > room_bytes) {
        room_bytes -= min_u64(max_u64(least_bytes, in->mixture.token_slots_bytes),
                              room_bytes - least_device_bytes(totals));
        plan->staging_bytes = staging_bytes(in, totals, room_bytes);
    }
    plan->device_bytes = totals->resident_bytes + plan->staging_bytes;
    plan->device_bytes += fill_tier(plan, in, WORK_TIER_VRAM, room_bytes - plan->device_bytes);
}

static uint64_t unplaced_ram_bytes(const struct plan *plan, const struct plan_input *in) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < in->n_units; i++)
        if (in->units[i].kind == PLAN_MOVABLE && plan->places[i].tier == WORK_TIER_STORAGE)
            total += in->units[i].ram_bytes;
    return total;
}

static int refuse(const struct totals *totals, const char *memory, const char *option,
                  uint64_t budget_bytes, uint64_t least_bytes, struct err *err) {
    return err_set(
        err, ENOMEM,
        "%s of %s is too little for this model%s and context: the least that works is %s %" PRIu64
        "M",
        format_size(budget_bytes).text, memory, totals->has_draft ? ", draft" : "", option,
        div_up(least_bytes, MIB));
}

/* Enough RAM for experts to pass through at the drive's full rate. */
static uint64_t passage_bytes(const struct plan_mixture *mixture) {
    return min_u64(mixture->ram.all_bytes, max_u64(mixture->ram.least_bytes, RING_MAX_BYTES));
}

/* VRAM gives up an expert without writing it back, so RAM should have every one, unless none will
 * soon have to leave. */
static void cache_experts_twice(struct plan *plan, const struct plan_input *in) {
    const struct plan_mixture *mixture = &in->mixture;
    uint64_t *cache_bytes = plan->experts.cache_bytes;
    uint64_t room_bytes = in->vram_budget_bytes - plan->vram_total_bytes;
    cache_bytes[WORK_TIER_VRAM] = min_u64(mixture->vram.all_bytes, room_bytes);
    plan->experts.can_miss = mixture->vram.all_bytes > room_bytes;
    plan->device_bytes += cache_bytes[WORK_TIER_VRAM];
    plan->vram_total_bytes += cache_bytes[WORK_TIER_VRAM];

    bool may_leave = mixture->vram.all_bytes > sub_or_zero(room_bytes, in->growth_bytes);
    cache_bytes[WORK_TIER_RAM] = passage_bytes(mixture);
    if (in->ram_budget_bytes > 0)
        cache_bytes[WORK_TIER_RAM] =
            min_u64(may_leave ? mixture->ram.all_bytes : passage_bytes(mixture),
                    in->ram_budget_bytes - plan->ram_total_bytes);
    plan->ram_total_bytes += cache_bytes[WORK_TIER_RAM];
}

static int place_in_two_memories(struct plan *plan, const struct plan_input *in,
                                 const struct totals *totals, struct err *err) {
    uint64_t least_bytes =
        in->fixed_vram_bytes + least_device_bytes(totals) + in->mixture.vram.least_bytes;
    uint64_t ram_bytes = in->ram_budget_bytes,
             units_room_bytes = sub_or_zero(ram_bytes, in->mixture.ram.least_bytes);
    if (in->vram_budget_bytes < least_bytes)
        return refuse(totals, "VRAM", "--vram", in->vram_budget_bytes, least_bytes, err);
    if (ram_bytes > 0 && units_room_bytes < RING_STEP_BYTES)
        return refuse(totals, "RAM", "--ram", ram_bytes,
                      RING_STEP_BYTES + in->mixture.ram.least_bytes, err);
    if (ram_bytes > 0)
        plan->ring_bytes = min_u64(plan->ring_bytes, round_down(units_room_bytes, RING_STEP_BYTES));

    fill_device(plan, in, totals, in->vram_budget_bytes - in->fixed_vram_bytes,
                in->mixture.vram.least_bytes);
    plan->vram_total_bytes = in->fixed_vram_bytes + plan->device_bytes;
    /* VRAM is loaded first, so the ring needs room of its own only if it stays, or if a
     * draft may come back through it. */
    if (totals->has_draft || unplaced_ram_bytes(plan, in) > units_room_bytes)
        plan->ram_total_bytes = plan->ring_bytes;
    plan->ram_total_bytes +=
        fill_tier(plan, in, WORK_TIER_RAM, sub_or_zero(units_room_bytes, plan->ram_total_bytes));
    cache_experts_twice(plan, in);
    return 0;
}

static int place_in_one_memory(struct plan *plan, const struct plan_input *in,
                               const struct totals *totals, struct err *err) {
    const struct plan_mixture *mixture = &in->mixture;
    uint64_t least_bytes = least_device_bytes(totals) + mixture->ram.least_bytes;
    uint64_t room_bytes = least_device_bytes(totals) + passage_bytes(mixture);
    if (in->ram_budget_bytes > 0) {
        uint64_t spare_bytes = sub_or_zero(in->ram_budget_bytes, least_bytes);
        if (spare_bytes < RING_STEP_BYTES)
            return refuse(totals, "RAM", "--ram", in->ram_budget_bytes,
                          least_bytes + RING_STEP_BYTES, err);
        plan->ring_bytes = min_u64(plan->ring_bytes, round_down(spare_bytes, RING_STEP_BYTES));
        room_bytes = in->ram_budget_bytes - plan->ring_bytes;
    }
    fill_device(plan, in, totals, room_bytes, mixture->ram.least_bytes);
    uint64_t cache_bytes = min_u64(mixture->ram.all_bytes, room_bytes - plan->device_bytes);
    plan->experts.cache_bytes[WORK_TIER_RAM] = cache_bytes;
    plan->experts.can_miss = cache_bytes < mixture->ram.all_bytes;
    plan->ram_total_bytes = plan->ring_bytes + plan->device_bytes + cache_bytes;
    return 0;
}

static bool claim_ram(struct plan *plan, const struct plan_input *in, size_t unit) {
    if (plan->ram_total_bytes + in->units[unit].ram_bytes > in->ram_budget_bytes) return false;
    plan->ram_total_bytes += in->units[unit].ram_bytes;
    return plan->places[unit].is_in_ram = true;
}

/* A pass reads only a row of a table for each token, so tables come after the units. The draft's is
 * read more often, and is the later one in the list. */
static void place_tables(struct plan *plan, const struct plan_input *in) {
    for (uint32_t i = in->n_units; i-- > 0;)
        if (in->units[i].kind == PLAN_TABLE && claim_ram(plan, in, i))
            plan->places[i].tier = WORK_TIER_RAM;
}

/* With the RAM that is left, the units that growth would displace can leave VRAM at no cost. */
static void place_copies(struct plan *plan, const struct plan_input *in,
                         const struct totals *totals) {
    uint64_t room_bytes =
        sub_or_zero(in->vram_budget_bytes, in->fixed_vram_bytes + in->growth_bytes);
    uint64_t least_bytes = in->mixture.vram.least_bytes;
    struct plan *grown = first_draw(in);
    fill_device(grown, in, totals, max_u64(room_bytes, least_device_bytes(totals) + least_bytes),
                least_bytes);
    const struct plan_unit **order = claims(in, WORK_TIER_VRAM);
    for (uint32_t i = in->n_units; i-- > 0;) {
        size_t unit = (size_t)(order[i] - in->units);
        if (plan->places[unit].tier == WORK_TIER_VRAM && grown->places[unit].tier != WORK_TIER_VRAM)
            claim_ram(plan, in, unit);
    }
    free(order);
    free(grown);
}

static void add_up_units(struct plan *plan, const struct plan_input *in) {
    struct pass_load *load = &plan->load;
    *load = (struct pass_load){.staging_gb = 1e-9 * (double)plan->staging_bytes,
                               .cpu_share = in->cpu_share,
                               .n_layers = in->n_layers};
    for (uint32_t i = 0; i < in->n_units; i++) {
        const struct plan_unit *unit = &in->units[i];
        const struct plan_place *place = &plan->places[i];
        if (unit->is_draft || unit->kind == PLAN_TABLE || unit->kind == PLAN_UNUSED) continue;
        double gb = 1e-9 * (double)unit->weight_bytes;
        plan->weight_bytes[place->tier] += unit->weight_bytes;
        load->dense_gb += gb;
        if (place->tier != WORK_TIER_VRAM) load->streamed_gb += gb;
        if (place->tier == WORK_TIER_STORAGE) load->stored_gb += gb;
        if (unit->partner && place->tier == WORK_TIER_RAM &&
            place[unit->partner].tier == WORK_TIER_RAM) {
            load->shareable_gb += gb;
            load->job_gb = fmax(load->job_gb, gb);
        }
    }
}

/* A tier's share of the experts is the size of its cache over that of one for them all. */
static void add_up_experts(struct plan *plan, const struct plan_input *in) {
    const struct plan_mixture *mixture = &in->mixture;
    struct plan_experts *experts = &plan->experts;
    double in_vram = (double)experts->cache_bytes[WORK_TIER_VRAM] / (double)mixture->vram.all_bytes;
    double in_ram = (double)experts->cache_bytes[WORK_TIER_RAM] / (double)mixture->ram.all_bytes;
    double stored = fmax(1 - in_vram - in_ram, 0);

    uint64_t *bytes = experts->weight_bytes;
    bytes[WORK_TIER_VRAM] = (uint64_t)(in_vram * (double)mixture->weight_bytes);
    bytes[WORK_TIER_STORAGE] = (uint64_t)(stored * (double)mixture->weight_bytes);
    bytes[WORK_TIER_RAM] = mixture->weight_bytes - bytes[WORK_TIER_VRAM] - bytes[WORK_TIER_STORAGE];

    struct pass_load *load = &plan->load;
    load->chosen = mixture->chosen;
    load->n_experts = mixture->n_experts;
    load->experts_gb = 1e-9 * (double)mixture->weight_bytes;
    load->experts_streamed_gb = in->is_one_memory ? 0 : (1 - in_vram) * load->experts_gb;
    /* Some of RAM goes to second copies; see slot_pool_n_spare_copies. */
    double in_both = (double)mixture->token_slots_bytes / (double)mixture->vram.all_bytes;
    stored += fmin(fmin(in_both, in_vram), fmin(in_ram / 2, stored));
    load->experts_stored_gb = bytes[WORK_TIER_STORAGE] ? stored * load->experts_gb : 0;
    load->streamed_rarity = miss_curve_rarity(&mixture->misses, in_vram);
    load->stored_rarity = miss_curve_rarity(&mixture->misses, 1 - stored);
}

struct plan *plan_new(const struct plan_input *in, struct err *err) {
    struct totals totals = add_up(in);
    struct plan *plan = first_draw(in);
    /* Where all movable units are small, as beside experts, loading the head sets the size. */
    uint64_t unit_bytes = in->mixture.weight_bytes
                              ? max_u64(totals.largest_movable_bytes, totals.largest_resident_bytes)
                              : totals.largest_movable_bytes;
    plan->ring_bytes = min_u64(RING_MAX_BYTES, round_up(2 * unit_bytes, RING_STEP_BYTES));

    if ((in->is_one_memory ? place_in_one_memory : place_in_two_memories)(plan, in, &totals, err) <
        0) {
        free(plan);
        return NULL;
    }
    place_tables(plan, in);
    if (!in->is_one_memory) place_copies(plan, in, &totals);
    add_up_units(plan, in);
    if (in->mixture.weight_bytes) add_up_experts(plan, in);
    return plan;
}

bool plan_has_same_vram(const struct plan *a, const struct plan *b) {
    for (uint32_t i = 0; i < a->n_units; i++)
        if ((a->places[i].tier == WORK_TIER_VRAM) != (b->places[i].tier == WORK_TIER_VRAM))
            return false;
    enum work_tier near = a->experts.cache_bytes[WORK_TIER_VRAM] ? WORK_TIER_VRAM : WORK_TIER_RAM;
    return a->staging_bytes == b->staging_bytes &&
           a->experts.cache_bytes[near] == b->experts.cache_bytes[near];
}
