#include "gpuworker/weights/expert.h"

#include <math.h>

/* Nothing is written back, so an expert that RAM lacks would next come from storage, which is about
 * so many times slower than the link. */
#define ONLY_COPY_FACTOR 16

/* What a transient expert displaces may still be needed in the same sweep, so it must be clearly
 * hotter. */
#define TRANSIENT_FACTOR 0.5

struct kern_expert expert_matrices(const struct expert *expert, enum work_tier tier) {
    struct kern_expert found;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        found.matrices[i] = residency_tensor(expert->where, tier, i);
    return found;
}

double expert_worth(const struct expert *expert, enum work_tier tier) {
    const struct occupancy *held = &expert->in[tier];
    double worth = held->is_transient ? TRANSIENT_FACTOR * expert->heat : expert->heat;
    if (held->is_held) return INFINITY;
    if (tier == WORK_TIER_VRAM)
        return expert_is_in(expert, WORK_TIER_RAM) ? worth : ONLY_COPY_FACTOR * worth;
    if (expert->where->is_being_read) return INFINITY;
    /* RAM gives up second copies first, and of those the one least likely to leave VRAM. So the
     * two tiers hold different experts just when memory is short. */
    return expert_is_in(expert, WORK_TIER_VRAM) ? -expert->heat : worth;
}

void expert_appraise(struct expert *expert) {
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++) {
        struct slot *slot = expert->in[tier].slot;
        if (slot) heap_update(slot->peers, &slot->worth, expert_worth(expert, tier));
    }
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
    heap_update(slot->peers, &slot->worth, -INFINITY);
    expert->in[tier] = (struct occupancy){0};
    expert_appraise(expert);
}
