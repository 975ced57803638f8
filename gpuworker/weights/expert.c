#include "gpuworker/weights/expert.h"

#include <math.h>

#define EXPECTED_LEAD 1e3 /* above any rate */

struct kern_expert expert_matrices(const struct expert *expert, enum work_tier tier) {
    struct kern_expert found;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        found.matrices[i] = residency_tensor(expert->where, tier, i);
    return found;
}

static double rank_in(const struct expert *expert, enum work_tier tier, enum slot_kind kind) {
    const struct occupancy *in = &expert->in[tier];
    if (in->is_held || (tier == WORK_TIER_RAM && expert->where->is_being_read)) return INFINITY;
    if (kind == SLOT_ONLY_COPY) return expert->rate + (expert->is_expected ? EXPECTED_LEAD : 0);
    /* Of its second copies, RAM can best spare the one that is least likely to leave VRAM. */
    if (tier == WORK_TIER_RAM) return -expert->heat;
    return in->is_transient ? EXPERT_TRANSIENT_FACTOR * expert->heat : expert->heat;
}

static void rank_slot(struct slot *slot, enum slot_kind kind, double key) {
    if (kind == slot->kind) {
        heap_update(&slot->peers[kind], &slot->rank, key);
        return;
    }
    heap_remove(&slot->peers[slot->kind], &slot->rank);
    heap_add(&slot->peers[kind], &slot->rank, key);
    slot->kind = kind;
}

/* A sweep's experts only pass through VRAM. If RAM gave up their slots for that, even the
 * favourites would be lost a layer later. */
static enum slot_kind kind_in(const struct expert *expert, enum work_tier tier) {
    if (tier == WORK_TIER_RAM && expert->in[WORK_TIER_VRAM].is_transient) return SLOT_ONLY_COPY;
    return expert_is_in(expert, !tier) ? SLOT_SECOND_COPY : SLOT_ONLY_COPY;
}

void expert_appraise(struct expert *expert) {
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        if (!expert->in[tier].slot) continue;
        enum slot_kind kind = kind_in(expert, tier);
        rank_slot(expert->in[tier].slot, kind, rank_in(expert, tier, kind));
    }

    const struct residency *where = expert->where;
    uint8_t *in_ram = where->is_being_read ? NULL : where->data[WORK_TIER_RAM];
    if (expert->entry)
        *expert->entry = (struct kern_entry){
            {where->data[WORK_TIER_VRAM], in_ram}, .heat = expert->heat, .rate = expert->rate};
}

void expert_hold(struct expert *expert, enum work_tier tier, bool is_held) {
    if (!expert_is_in(expert, tier) || expert->in[tier].is_held == is_held) return;
    expert->in[tier].is_held = is_held;
    expert_appraise(expert);
}

void expert_release(struct expert *expert) {
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) expert_hold(expert, tier, false);
}

void expert_place(struct expert *expert, struct slot *slot, bool is_transient) {
    if (slot->expert) expert_evict(slot->expert, slot->tier);
    slot->expert = expert;
    expert->where->data[slot->tier] = slot->data;
    expert->in[slot->tier] = (struct occupancy){.slot = slot, .is_transient = is_transient};
    expert_appraise(expert);
}

void expert_evict(struct expert *expert, enum work_tier tier) {
    struct slot *slot = expert->in[tier].slot;
    if (!slot) return;
    slot->expert = NULL;
    expert->where->data[tier] = NULL;
    rank_slot(slot, SLOT_ONLY_COPY, -INFINITY);
    expert->in[tier] = (struct occupancy){0};
    expert_appraise(expert);
}
