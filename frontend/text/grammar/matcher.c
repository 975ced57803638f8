#include "frontend/text/grammar/matcher.h"

#include <stdlib.h>

#include "shared/util.h"

_Static_assert(STACKS_MAX *(RULE_MAX_DEPTH + 2) < MATCHER_MAX_FRAMES, "forgetting makes room");

static uint32_t add_place(struct matcher *matcher, const struct stacks *stacks) {
    uint32_t n_known = matcher->places.count;
    uint32_t place = interner_add(&matcher->places, stacks->at, stacks->count * sizeof *stacks->at);
    if (place < n_known) return place;
    if (place >= matcher->capacity) {
        matcher->capacity = place + place / 4 + 16;
        matcher->moves = xrealloc(matcher->moves, matcher->capacity, sizeof *matcher->moves);
        matcher->positions =
            xrealloc(matcher->positions, matcher->capacity, sizeof *matcher->positions);
    }
    matcher->positions[place] = (struct position){0};
    for (uint32_t i = 0;
         i < stacks->count && place > MATCHER_NOWHERE && matcher->graph->may_have_sets; i++) {
        struct position position = stack_position(&matcher->frames, stacks->at[i]);
        if (i == 0 || position.kind > matcher->positions[place].kind)
            matcher->positions[place] = position;
    }
    memset(matcher->moves[place], 0, sizeof *matcher->moves);
    return place;
}

static void get_place(const struct matcher *matcher, uint32_t place, struct stacks *stacks) {
    struct span bytes = interner_get(&matcher->places, place);
    stacks->count = bytes.size / sizeof *stacks->at;
    memcpy(stacks->at, bytes.data, bytes.size);
}

/* Takes the numbers MATCHER_UNKNOWN, with a stack that cannot exist, and MATCHER_NOWHERE. */
static void reserve_places(struct matcher *matcher) {
    add_place(matcher, &(struct stacks){1, .at = {UINT32_MAX}});
    add_place(matcher, &(struct stacks){0});
}

uint32_t matcher_init(struct matcher *matcher, const struct graph *graph) {
    *matcher = (struct matcher){.graph = graph};
    reserve_places(matcher);
    return add_place(matcher, &(struct stacks){1, .at = {stack_start(&matcher->frames)}});
}

void matcher_fini(struct matcher *matcher) {
    interner_fini(&matcher->frames);
    interner_fini(&matcher->places);
    free(matcher->moves);
    free(matcher->positions);
}

uint32_t matcher_learn(struct matcher *matcher, uint32_t place, uint8_t byte) {
    struct stacks now, next;
    get_place(matcher, place, &now);
    next.count = 0;
    next.has_committed = false;
    next.n_steps = 0;
    for (uint32_t i = 0; i < now.count; i++)
        stack_step(&matcher->frames, matcher->graph, now.at[i], byte, &next);
    uint32_t to = add_place(matcher, &next);
    matcher->moves[place][byte] = to;
    matcher->n_steps += next.n_steps;
    return to;
}

bool matcher_is_whole(const struct matcher *matcher, uint32_t place) {
    struct stacks stacks;
    get_place(matcher, place, &stacks);
    for (uint32_t i = 0; i < stacks.count; i++)
        if (stack_is_whole(&matcher->frames, matcher->graph, stacks.at[i])) return true;
    return false;
}

uint32_t matcher_forget(struct matcher *matcher, uint32_t place) {
    struct stacks stacks;
    get_place(matcher, place, &stacks);
    struct interner frames = {0};
    for (uint32_t i = 0; i < stacks.count; i++)
        stacks.at[i] = stack_copy(&frames, &matcher->frames, stacks.at[i]);
    interner_fini(&matcher->frames);
    interner_fini(&matcher->places);
    matcher->frames = frames;
    reserve_places(matcher);
    return add_place(matcher, &stacks);
}
