#include "gpuworker/serve/pace.h"

#include "shared/util.h"

/* Between two of its steps a foreground sequence is away for a round trip, or for a busy moment of
 * its frontend. A background pass that slipped in then could hold it up for seconds. */
#define FOREGROUND_GRACE_NS UINT64_C(50000000)
#define ROUND_TRIP_NS UINT64_C(1000000)

static void extend(struct pace_lane *lane, uint64_t time_ns) {
    lane->gather_until_ns = min_u64(time_ns + lane->window_ns, lane->patience_ns);
}

/* What happens on the draft is a sign of life for the target too. */
void pace_note_life(struct pace *pace, enum work_role role, uint64_t time_ns) {
    extend(&pace->lanes[role], time_ns);
    extend(&pace->lanes[WORK_TARGET], time_ns);
}

/* A step that came before a pass had ended is not from one of its sequences, so it is one more to
 * expect. One that drafts will come to the target too. */
void pace_note_step(struct pace *pace, enum work_role role, bool is_background,
                    uint64_t arrived_ns) {
    for (struct pace_lane *lane = pace->lanes; lane <= &pace->lanes[role]; lane++)
        if (arrived_ns < lane->ended_ns)
            ++*(is_background ? &lane->expected.n_background : &lane->expected.n_foreground);
}

static void expect_at_least(uint32_t *n_expected, uint32_t count) {
    if (*n_expected < count) *n_expected = count;
}

void pace_note_pass(struct pace *pace, enum work_role role, struct pace_pass pass,
                    struct step_count for_target) {
    struct pace_lane *lane = &pace->lanes[role];
    struct step_count steps = lane->expected = pass.steps;
    uint64_t end_ns = lane->ended_ns = pass.end_ns;
    uint64_t pass_ns = lane->pass_ns = end_ns - pass.start_ns;
    lane->window_ns = max_u64(pass_ns / 16, min_u64(pass_ns / 2, ROUND_TRIP_NS));
    /* Nobody is worth a longer wait than sharing a pass saves. */
    lane->patience_ns = end_ns + (uint64_t)(pass.saving * (double)pass_ns);
    struct pace_lane *target = &pace->lanes[WORK_TARGET];
    if (steps.n_foreground)
        lane->foreground_until_ns = target->foreground_until_ns = end_ns + FOREGROUND_GRACE_NS;
    if (role == WORK_DRAFT) { /* each will bring a tree, even if it missed the target's last pass */
        expect_at_least(&target->expected.n_foreground,
                        steps.n_foreground + for_target.n_foreground);
        expect_at_least(&target->expected.n_background,
                        steps.n_background + for_target.n_background);
    }
    pace_note_life(pace, role, end_ns);
}

static uint64_t gathered_ns(const struct pace_lane *lane, struct step_count waiting) {
    if (waiting.n_foreground)
        return waiting.n_foreground < lane->expected.n_foreground ? lane->gather_until_ns : 0;
    if (!waiting.n_background) return UINT64_MAX;
    return max_u64(waiting.n_background < lane->expected.n_background ? lane->gather_until_ns : 0,
                   lane->foreground_until_ns);
}

/* A draft's pass is short, so it goes first, for as long as the target has patience. */
uint64_t pace_due_ns(const struct pace *pace, enum work_role role,
                     const struct step_count waiting[WORK_N_ROLES]) {
    const struct pace_lane *target = &pace->lanes[WORK_TARGET];
    uint64_t draft_ns = gathered_ns(&pace->lanes[WORK_DRAFT], waiting[WORK_DRAFT]);
    if (role == WORK_DRAFT) return draft_ns;
    return max_u64(gathered_ns(target, waiting[WORK_TARGET]),
                   draft_ns < target->patience_ns ? target->patience_ns : 0);
}
