#include "gpuworker/serve/pace.h"

#include "shared/util.h"

/* Between two of its steps a foreground sequence is away for a round trip, or for a busy moment of
 * its frontend. A background pass that slipped in then could hold it up for seconds. */
#define FOREGROUND_GRACE_NS UINT64_C(50000000)
#define ROUND_TRIP_NS UINT64_C(1000000)

/* Those whom a pass is for: the background only if there is nobody else. */
static uint32_t n_foremost(struct headcount count) {
    return count.n_foreground ? count.n_foreground : count.n_background;
}

static void extend(struct pace_lane *lane, uint64_t time_ns) {
    lane->gather_until_ns = min_u64(time_ns + lane->window_ns, lane->patience_ns);
}

/* What happens on the draft is a sign of life for the target too. */
void pace_note_life(struct pace *pace, enum work_role role, uint64_t time_ns) {
    extend(&pace->lanes[role], time_ns);
    extend(&pace->lanes[WORK_TARGET], time_ns);
}

/* Each that drafts will bring the target a tree, even if it missed the last pass. */
static void expect_trees(struct pace_lane *target, struct headcount drafting,
                         struct headcount waiting, uint64_t time_ns) {
    if (drafting.n_foreground) target->foreground_until_ns = time_ns + FOREGROUND_GRACE_NS;
    if (!drafting.n_foreground && time_ns < target->foreground_until_ns) return;
    struct headcount all = {drafting.n_foreground + waiting.n_foreground,
                            drafting.n_background + waiting.n_background};
    target->n_expected = (uint32_t)max_u64(target->n_expected, n_foremost(all));
}

void pace_note_pass(struct pace *pace, enum work_role role, struct headcount company,
                    struct headcount for_target, uint64_t start_ns, uint64_t end_ns) {
    struct pace_lane *lane = &pace->lanes[role];
    uint64_t pass_ns = end_ns - start_ns;
    lane->n_expected = n_foremost(company);
    lane->window_ns = max_u64(pass_ns / 16, min_u64(pass_ns / 2, ROUND_TRIP_NS));
    lane->patience_ns = end_ns + pass_ns;
    if (company.n_foreground) lane->foreground_until_ns = end_ns + FOREGROUND_GRACE_NS;
    if (role == WORK_DRAFT) expect_trees(&pace->lanes[WORK_TARGET], company, for_target, end_ns);
    pace_note_life(pace, role, end_ns);
}

static uint64_t gathered_ns(const struct pace_lane *lane, struct headcount waiting) {
    if (n_foremost(waiting) == 0) return UINT64_MAX;
    return max_u64(n_foremost(waiting) < lane->n_expected ? lane->gather_until_ns : 0,
                   waiting.n_foreground ? 0 : lane->foreground_until_ns);
}

/* A draft's pass is short, so it goes first, for as long as the target has patience. */
uint64_t pace_due_ns(const struct pace *pace, enum work_role role,
                     const struct headcount waiting[WORK_N_ROLES]) {
    const struct pace_lane *target = &pace->lanes[WORK_TARGET];
    uint64_t draft_ns = gathered_ns(&pace->lanes[WORK_DRAFT], waiting[WORK_DRAFT]);
    if (role == WORK_DRAFT) return draft_ns;
    return max_u64(gathered_ns(target, waiting[WORK_TARGET]),
                   draft_ns < target->patience_ns ? target->patience_ns : 0);
}
