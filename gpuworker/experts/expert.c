#include "gpuworker/experts/expert.h"

#include <math.h>

/* Nothing is written back, so an expert that RAM lacks would next come from storage, which is about
 * so many times slower than the link. */
#define ONLY_COPY_FACTOR 16

/* What a visitor displaces may still be needed in the same sweep, so it must be clearly hotter. */
#define VISITOR_FACTOR 0.5

struct kern_expert expert_matrices(const struct expert *expert, enum work_tier tier) {
    struct kern_expert found;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        found.matrices[i] = expert->seats[tier].slot->data + expert->matrix_at[i];
    return found;
}

double expert_worth(const struct expert *expert, enum work_tier tier) {
    const struct seat *seat = &expert->seats[tier];
    double worth = seat->is_visitor ? VISITOR_FACTOR * expert->heat : expert->heat;
    if (seat->is_held) return INFINITY;
    if (tier == WORK_TIER_VRAM)
        return expert_is_in(expert, WORK_TIER_RAM) ? worth : ONLY_COPY_FACTOR * worth;
    if (expert->is_being_read) return INFINITY;
    /* RAM gives up second copies first, and of those the one least likely to leave VRAM. So the
     * two tiers hold different experts just when memory is short. */
    return expert_is_in(expert, WORK_TIER_VRAM) ? -expert->heat : worth;
}

void expert_appraise(struct expert *expert) {
    for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++) {
        struct slot *slot = expert->seats[tier].slot;
        if (slot) heap_update(slot->peers, &slot->worth, expert_worth(expert, tier));
    }
}

void expert_hold(struct expert *expert, enum work_tier tier, bool is_held) {
    if (!expert_is_in(expert, tier) || expert->seats[tier].is_held == is_held) return;
    expert->seats[tier].is_held = is_held;
    expert_appraise(expert);
}

void expert_release(struct expert *expert) {
    for (int tier = 0; tier < LAYOUT_N_MEMORIES; tier++) expert_hold(expert, tier, false);
}

void expert_seat(struct expert *expert, struct slot *slot, bool is_visitor) {
    if (slot->expert) expert_unseat(slot->expert, slot->tier);
    slot->expert = expert;
    expert->seats[slot->tier] = (struct seat){.slot = slot, .is_visitor = is_visitor};
    expert_appraise(expert);
}

void expert_unseat(struct expert *expert, enum work_tier tier) {
    struct slot *slot = expert->seats[tier].slot;
    if (!slot) return;
    slot->expert = NULL;
    heap_update(slot->peers, &slot->worth, -INFINITY);
    expert->seats[tier] = (struct seat){0};
    expert_appraise(expert);
}
