#include "frontend/text/grammar/pattern.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/grammar/pool.h"
#include "frontend/text/grammar/regex.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { MAX_STATES = 16384, FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

const struct pattern PATTERN_ANY = {
    .states = (const struct pattern_state[]){{0, 2, 0}},
    .edges = (const struct pattern_edge[]){{1, FIRST_SURROGATE - 1, 0},
                                           {LAST_SURROGATE + 1, UTF8_LAST_CODE, 0}},
    .n_states = 1,
    .n_edges = 2,
};

/* The subset construction. A state is the set of steps that a text may have just led to. */
struct builder {
    struct regex regex;
    struct arena *arena;
    struct pool subsets;
    struct buffer states, edges;
    struct buffer reached, cuts, subset; /* scratch lists of uint32_t */
    uint32_t *visits, visit;             /* step i is in `reached` if visits[i] == visit */
};

static int compare_words(const void *a, const void *b) {
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

static void sort_words(struct buffer *list) {
    if (list->size) qsort(list->data, LIST_COUNT(list, uint32_t), sizeof(uint32_t), compare_words);
}

static void reach(struct builder *b, uint32_t step) {
    if (b->visits[step] == b->visit) return;
    b->visits[step] = b->visit;
    LIST_PUSH(&b->reached, step);
}

/* Lists the steps that a state leads to without taking a character. */
static void close_over(struct builder *b, uint32_t state, bool at_end) {
    b->visit++;
    b->reached.size = 0;
    struct span subset = pool_get(&b->subsets, state);
    for (size_t i = 0; i < subset.size / sizeof(uint32_t); i++)
        reach(b, LIST_ITEMS(&subset, const uint32_t)[i]);
    for (size_t i = 0; i < LIST_COUNT(&b->reached, uint32_t); i++) {
        uint32_t at = LIST_ITEMS(&b->reached, uint32_t)[i];
        if (at == b->regex.n_steps) continue;
        const struct regex_step *step = &b->regex.steps[at];
        if (step->op == REGEX_FORK || step->op == REGEX_JUMP) reach(b, at + step->offset);
        if (step->op == REGEX_FORK || (step->op == REGEX_BEGIN && state == 0) ||
            (step->op == REGEX_END && at_end))
            reach(b, at + 1);
    }
    b->arena->n_steps += b->reached.size;
}

/* Keeps only the reached steps that take a character, and lists where their ranges begin and end:
 * between two cuts, all characters lead to the same state. */
static int find_cuts(struct builder *b, struct err *err) {
    static const uint32_t always[] = {1, FIRST_SURROGATE, LAST_SURROGATE + 1, UTF8_LAST_CODE + 1};
    b->cuts.size = 0;
    LIST_PUSH(&b->cuts, always);
    uint32_t *reached = LIST_ITEMS(&b->reached, uint32_t), n_kept = 0;
    for (size_t i = 0; i < LIST_COUNT(&b->reached, uint32_t); i++) {
        if (reached[i] == b->regex.n_steps || b->regex.steps[reached[i]].op != REGEX_SET) continue;
        reached[n_kept++] = reached[i];
    }
    b->reached.size = n_kept * sizeof *reached;
    sort_words(&b->reached);

    uint32_t previous = UINT32_MAX; /* the copies of a repeated set share their ranges */
    for (uint32_t i = 0; i < n_kept; i++) {
        const struct regex_step *step = &b->regex.steps[reached[i]];
        if (step->first_range == previous || step->n_ranges == 0) continue;
        previous = step->first_range;
        if (arena_spend(b->arena, 16 * step->n_ranges, err) < 0) return -1;
        for (uint32_t r = 0; r < step->n_ranges; r++) {
            struct code_range range = b->regex.ranges[step->first_range + r];
            uint32_t ends[] = {range.first, range.last + 1};
            LIST_PUSH(&b->cuts, ends);
        }
    }
    sort_words(&b->cuts);
    return 0;
}

static uint32_t state_after(struct builder *b, int32_t code) {
    b->subset.size = 0;
    for (size_t i = 0; i < LIST_COUNT(&b->reached, uint32_t); i++) {
        uint32_t next = LIST_ITEMS(&b->reached, uint32_t)[i] + 1;
        const struct regex_step *step = &b->regex.steps[next - 1];
        const struct code_range *ranges = &b->regex.ranges[step->first_range];
        uint32_t r = 0;
        while (r < step->n_ranges && (code < ranges[r].first || code > ranges[r].last)) r++;
        if (r < step->n_ranges) LIST_PUSH(&b->subset, next);
        b->arena->n_steps += r + 1;
    }
    return pool_add(&b->subsets, b->subset.data, b->subset.size);
}

static int add_state(struct builder *b, uint32_t id, bool inverted, struct err *err) {
    close_over(b, id, true);
    bool matches = b->visits[b->regex.n_steps] == b->visit;
    struct pattern_state state = {LIST_COUNT(&b->edges, struct pattern_edge), 0,
                                  matches != inverted ? 0 : PATTERN_NEVER};
    close_over(b, id, false);
    if (find_cuts(b, err) < 0) return -1;
    const uint32_t *cuts = LIST_ITEMS(&b->cuts, uint32_t);
    for (size_t i = 0; i + 1 < LIST_COUNT(&b->cuts, uint32_t); i++) {
        bool surrogate = cuts[i] >= FIRST_SURROGATE && cuts[i] <= LAST_SURROGATE;
        if (cuts[i] == cuts[i + 1] || cuts[i] == 0 || surrogate) continue;
        struct pattern_edge edge = {cuts[i], cuts[i + 1] - 1, state_after(b, cuts[i])};
        if (arena_spend(b->arena, sizeof edge + b->subset.size, err) < 0) return -1;
        LIST_PUSH(&b->edges, edge);
        state.n_edges++;
    }
    LIST_PUSH(&b->states, state);
    if (b->subsets.count <= MAX_STATES) return 0;
    return err_set(err, EINVAL, "it takes more than %d states to follow", MAX_STATES);
}

/* States are numbered outwards from the start, so going backwards settles them in a few rounds. */
static int measure_distances(struct builder *b, struct err *err) {
    struct pattern_state *states = LIST_ITEMS(&b->states, struct pattern_state);
    const struct pattern_edge *edges = LIST_ITEMS(&b->edges, struct pattern_edge);
    for (bool changed = true; changed;) {
        if (arena_spend(b->arena, LIST_COUNT(&b->edges, struct pattern_edge), err) < 0) return -1;
        changed = false;
        for (size_t i = LIST_COUNT(&b->states, struct pattern_state); i-- > 0;) {
            for (uint32_t e = 0; e < states[i].n_edges; e++) {
                uint64_t distance =
                    states[edges[states[i].first_edge + e].to].distance + UINT64_C(1);
                if (distance >= states[i].distance) continue;
                states[i].distance = distance;
                changed = true;
            }
        }
    }
    return 0;
}

static int build(struct builder *b, bool inverted, struct err *err) {
    b->visits = arena_alloc(b->arena, b->regex.n_steps + 1, sizeof *b->visits);
    pool_add(&b->subsets, &(uint32_t){0}, sizeof(uint32_t));
    for (uint32_t id = 0; id < b->subsets.count; id++)
        if (add_state(b, id, inverted, err) < 0) return -1;
    return measure_distances(b, err);
}

const struct pattern *pattern_new(struct span source, bool inverted, struct arena *arena,
                                  struct err *err) {
    struct builder b = {.arena = arena};
    struct pattern *pattern = NULL;
    if (regex_parse(&b.regex, source, arena, err) == 0 && build(&b, inverted, err) == 0) {
        pattern = arena_alloc(arena, 1, sizeof *pattern);
        *pattern = (struct pattern){arena_copy(arena, buffer_span(&b.states)),
                                    arena_copy(arena, buffer_span(&b.edges)), b.subsets.count,
                                    LIST_COUNT(&b.edges, struct pattern_edge)};
    }
    pool_fini(&b.subsets);
    buffer_fini(&b.states);
    buffer_fini(&b.edges);
    buffer_fini(&b.reached);
    buffer_fini(&b.cuts);
    buffer_fini(&b.subset);
    return pattern;
}
