#include "frontend/text/grammar/pattern.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/grammar/interner.h"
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

/* A lookahead becomes an automaton of its own. A thread that has passed one carries a duty from
 * there on: that automaton must accept the rest of the text. */
struct duty {
    uint32_t look, state;
};

struct look {
    uint32_t step;
    bool at_start; /* of the text, which is where ^ can match */
    const struct pattern *pattern;
};

struct thread {
    uint32_t step;
    uint32_t duties; /* a list in the builder's interner */
};

enum { NO_DUTIES = 0, FAILED = INT32_MAX, NO_STEP = INT32_MAX };

/* The subset construction. A state is the set of threads that a text may have just led to. */
struct builder {
    const struct regex *regex;
    uint32_t first_step, end_step;
    bool at_start, is_inverted, is_lookahead;
    struct arena *arena;
    struct err *err;

    struct interner subsets, duty_lists;
    struct buffer looks, states, edges;
    struct buffer reached, subset; /* scratch lists of threads */
    struct buffer cuts, duties;    /* and of code points, and of duties */
    uint32_t *visits, visit;       /* step i is in `reached` with no duties if visits[i] == visit */
};

static const struct pattern *build(struct builder b, const struct pattern *also);

static int compare_words(const void *a, const void *b) {
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

/* For threads and for duties. */
static int compare_pairs(const void *a, const void *b) {
    int order = compare_words(a, b);
    return order ? order : compare_words((const uint32_t *)a + 1, (const uint32_t *)b + 1);
}

/* Sorts a list, and drops what is in it twice. */
static void make_set(struct builder *b, struct buffer *list, size_t item_size) {
    size_t count = list->size / item_size, n_kept = count > 0;
    if (count > 1)
        qsort(list->data, count, item_size,
              item_size == sizeof(uint32_t) ? compare_words : compare_pairs);
    for (size_t i = 1; i < count; i++) {
        const char *item = list->data + i * item_size;
        if (memcmp(item, list->data + (n_kept - 1) * item_size, item_size) != 0)
            memmove(list->data + n_kept++ * item_size, item, item_size);
    }
    list->size = n_kept * item_size;
    b->arena->n_steps += 16 * count;
}

/* Duties */

static const struct pattern *pattern_of(const struct builder *b, struct duty duty) {
    return LIST_ITEMS(&b->looks, struct look)[duty.look].pattern;
}

static bool takes_everything(const struct pattern *pattern, uint32_t index) {
    const struct pattern_state *state = &pattern->states[index];
    const struct pattern_edge *edges = &pattern->edges[state->first_edge];
    return state->distance == 0 && state->n_edges == 2 && edges[0].to == index &&
           edges[1].to == index && edges[0].first == 1 && edges[0].last == FIRST_SURROGATE - 1 &&
           edges[1].first == LAST_SURROGATE + 1 && edges[1].last == UTF8_LAST_CODE;
}

/* The number of the list in `b->duties`. */
static uint32_t keep_duties(struct builder *b) {
    make_set(b, &b->duties, sizeof(struct duty));
    return interner_add(&b->duty_lists, b->duties.data, b->duties.size);
}

static uint32_t duties_after(struct builder *b, uint32_t duties, int32_t code) {
    if (duties == NO_DUTIES) return NO_DUTIES;
    struct span list = interner_get(&b->duty_lists, duties);
    b->duties.size = 0;
    for (size_t i = 0; i < LIST_COUNT(&list, struct duty); i++) {
        struct duty duty = LIST_ITEMS(&list, const struct duty)[i];
        const struct pattern *pattern = pattern_of(b, duty);
        const struct pattern_state *state = &pattern->states[duty.state];
        const struct pattern_edge *edge = &pattern->edges[state->first_edge];
        const struct pattern_edge *end = edge + state->n_edges;
        while (edge < end && edge->last < code) edge++;
        b->arena->n_steps += state->n_edges;
        if (edge == end || edge->first > code) return FAILED;
        duty.state = edge->to;
        if (!takes_everything(pattern, duty.state)) LIST_PUSH(&b->duties, duty);
    }
    return keep_duties(b);
}

static bool duties_are_met(const struct builder *b, uint32_t duties) {
    struct span list = interner_get(&b->duty_lists, duties);
    for (size_t i = 0; i < LIST_COUNT(&list, struct duty); i++) {
        struct duty duty = LIST_ITEMS(&list, const struct duty)[i];
        if (pattern_of(b, duty)->states[duty.state].distance != 0) return false;
    }
    return true;
}

static int find_look(struct builder *b, uint32_t step, bool at_start, uint32_t *index) {
    for (*index = 0; *index < LIST_COUNT(&b->looks, struct look); ++*index, b->arena->n_steps++) {
        const struct look *look = &LIST_ITEMS(&b->looks, struct look)[*index];
        if (look->step == step && look->at_start == at_start) return 0;
    }
    const struct regex_step *ahead = &b->regex->steps[step];
    struct builder own = {
        b->regex, step + 1, step + ahead->offset, at_start, ahead->op == REGEX_NOT_AHEAD,
        true,     b->arena, .err = b->err};
    struct look look = {step, at_start, build(own, NULL)};
    LIST_PUSH(&b->looks, look);
    return look.pattern ? 0 : -1;
}

/* States */

static void reach(struct builder *b, struct thread thread) {
    if (thread.duties == NO_DUTIES) {
        if (b->visits[thread.step - b->first_step] == b->visit) return;
        b->visits[thread.step - b->first_step] = b->visit;
    } else {
        b->arena->n_steps += LIST_COUNT(&b->reached, struct thread);
        for (size_t i = 0; i < LIST_COUNT(&b->reached, struct thread); i++)
            if (compare_pairs(&LIST_ITEMS(&b->reached, struct thread)[i], &thread) == 0) return;
    }
    LIST_PUSH(&b->reached, thread);
}

static int pass_lookahead(struct builder *b, struct thread thread, bool at_start) {
    struct duty duty = {0};
    if (find_look(b, thread.step, at_start, &duty.look) < 0) return -1;
    b->duties.size = 0;
    buffer_append(&b->duties, interner_get(&b->duty_lists, thread.duties));
    LIST_PUSH(&b->duties, duty);
    reach(b, (struct thread){thread.step + b->regex->steps[thread.step].offset, keep_duties(b)});
    return 0;
}

/* Lists the threads that a state leads to without taking a character. */
static int close_over(struct builder *b, uint32_t state, bool at_end) {
    bool at_start = state == 0 && b->at_start;
    b->visit++;
    b->reached.size = 0;
    struct span subset = interner_get(&b->subsets, state);
    for (size_t i = 0; i < LIST_COUNT(&subset, struct thread); i++)
        reach(b, LIST_ITEMS(&subset, const struct thread)[i]);
    for (size_t i = 0; i < LIST_COUNT(&b->reached, struct thread); i++) {
        struct thread thread = LIST_ITEMS(&b->reached, struct thread)[i];
        if (arena_spend(b->arena, 4, b->err) < 0) return -1;
        if (thread.step == b->end_step) continue;
        const struct regex_step *step = &b->regex->steps[thread.step];
        if (step->op >= REGEX_AHEAD && pass_lookahead(b, thread, at_start) < 0) return -1;
        if (step->op == REGEX_FORK || step->op == REGEX_JUMP)
            reach(b, (struct thread){thread.step + step->offset, thread.duties});
        if (step->op == REGEX_FORK || (step->op == REGEX_BEGIN && at_start) ||
            (step->op == REGEX_END && at_end))
            reach(b, (struct thread){thread.step + 1, thread.duties});
    }
    return 0;
}

static void add_cuts(struct builder *b, int32_t first, int32_t last) {
    uint32_t ends[] = {first, last + 1};
    LIST_PUSH(&b->cuts, ends);
}

static void add_cuts_of_duties(struct builder *b, uint32_t duties) {
    struct span list = interner_get(&b->duty_lists, duties);
    for (size_t i = 0; i < LIST_COUNT(&list, struct duty); i++) {
        struct duty duty = LIST_ITEMS(&list, const struct duty)[i];
        const struct pattern *pattern = pattern_of(b, duty);
        const struct pattern_state *state = &pattern->states[duty.state];
        for (uint32_t e = state->first_edge; e < state->first_edge + state->n_edges; e++)
            add_cuts(b, pattern->edges[e].first, pattern->edges[e].last);
    }
}

/* Keeps only the reached threads that take a character, and lists where their ranges begin and end:
 * between two cuts, all characters lead to the same state. */
static int find_cuts(struct builder *b) {
    struct thread *reached = LIST_ITEMS(&b->reached, struct thread);
    size_t n_kept = 0;
    for (size_t i = 0; i < LIST_COUNT(&b->reached, struct thread); i++)
        if (reached[i].step != b->end_step && b->regex->steps[reached[i].step].op == REGEX_SET)
            reached[n_kept++] = reached[i];
    b->reached.size = n_kept * sizeof *reached;
    make_set(b, &b->reached, sizeof *reached);

    b->cuts.size = 0;
    add_cuts(b, 1, FIRST_SURROGATE - 1);
    add_cuts(b, LAST_SURROGATE + 1, UTF8_LAST_CODE);
    uint32_t last_range = UINT32_MAX, last_duties = NO_DUTIES; /* neighbours often share them */
    for (size_t i = 0; i < n_kept; i++) {
        const struct regex_step *step = &b->regex->steps[reached[i].step];
        const struct code_range *ranges = &b->regex->ranges[step->first_range];
        size_t size = b->cuts.size;
        for (uint32_t r = 0; r < step->n_ranges && step->first_range != last_range; r++)
            add_cuts(b, ranges[r].first, ranges[r].last);
        if (reached[i].duties != last_duties) add_cuts_of_duties(b, reached[i].duties);
        if (step->n_ranges) last_range = step->first_range;
        last_duties = reached[i].duties;
        if (arena_spend(b->arena, b->cuts.size - size, b->err) < 0) return -1;
    }
    make_set(b, &b->cuts, sizeof(uint32_t));
    return 0;
}

static uint32_t state_after(struct builder *b, int32_t code) {
    b->subset.size = 0;
    bool has_duties = false;
    for (size_t i = 0; i < LIST_COUNT(&b->reached, struct thread); i++) {
        struct thread thread = LIST_ITEMS(&b->reached, struct thread)[i];
        const struct regex_step *step = &b->regex->steps[thread.step++];
        const struct code_range *ranges = &b->regex->ranges[step->first_range];
        uint32_t r = 0;
        while (r < step->n_ranges && (code < ranges[r].first || code > ranges[r].last)) r++;
        b->arena->n_steps += r + 1;
        if (r == step->n_ranges) continue;
        has_duties |= thread.duties != NO_DUTIES;
        thread.duties = duties_after(b, thread.duties, code);
        if (thread.duties != FAILED) LIST_PUSH(&b->subset, thread);
    }
    if (has_duties) make_set(b, &b->subset, sizeof(struct thread));
    b->arena->n_steps += 16 + b->subset.size;
    return interner_add(&b->subsets, b->subset.data, b->subset.size);
}

static void add_edge(struct builder *b, struct pattern_state *state, struct pattern_edge edge) {
    struct pattern_edge *last =
        state->n_edges
            ? &LIST_ITEMS(&b->edges, struct pattern_edge)[state->first_edge + state->n_edges - 1]
            : NULL;
    if (last && last->to == edge.to && last->last + 1 == edge.first) {
        last->last = edge.last;
        return;
    }
    LIST_PUSH(&b->edges, edge);
    state->n_edges++;
}

static int add_state(struct builder *b, uint32_t id) {
    if (close_over(b, id, true) < 0) return -1;
    bool matches = false;
    for (size_t i = 0; i < LIST_COUNT(&b->reached, struct thread); i++) {
        struct thread thread = LIST_ITEMS(&b->reached, struct thread)[i];
        matches = matches || (thread.step == b->end_step && duties_are_met(b, thread.duties));
    }
    struct pattern_state state = {LIST_COUNT(&b->edges, struct pattern_edge), 0,
                                  matches != b->is_inverted ? 0 : PATTERN_NEVER};
    if (close_over(b, id, false) < 0) return -1;
    /* An expression ends in a loop that takes anything, so nothing can undo a match now. */
    bool is_settled = b->visits[b->end_step - b->first_step] == b->visit;
    if (is_settled) b->reached.size = 0;
    if (find_cuts(b) < 0) return -1;
    const uint32_t *cuts = LIST_ITEMS(&b->cuts, uint32_t);
    for (size_t i = 0; i + 1 < LIST_COUNT(&b->cuts, uint32_t); i++) {
        if (cuts[i] == 0 || (cuts[i] >= FIRST_SURROGATE && cuts[i] <= LAST_SURROGATE)) continue;
        uint32_t to = is_settled ? id : state_after(b, cuts[i]);
        add_edge(b, &state, (struct pattern_edge){cuts[i], cuts[i + 1] - 1, to});
        if (arena_spend(b->arena, sizeof(struct pattern_edge), b->err) < 0) return -1;
    }
    LIST_PUSH(&b->states, state);
    return 0;
}

/* States are numbered outwards from the start, so going backwards settles them in a few rounds. */
static int measure_distances(struct builder *b) {
    struct pattern_state *states = LIST_ITEMS(&b->states, struct pattern_state);
    const struct pattern_edge *edges = LIST_ITEMS(&b->edges, struct pattern_edge);
    size_t n_states = LIST_COUNT(&b->states, struct pattern_state);
    for (bool changed = true; changed;) {
        if (arena_spend(b->arena, LIST_COUNT(&b->edges, struct pattern_edge), b->err) < 0)
            return -1;
        changed = false;
        for (size_t i = n_states; i-- > 0;) {
            for (uint32_t e = 0; e < states[i].n_edges; e++) {
                uint32_t to = edges[states[i].first_edge + e].to;
                if (to >= n_states || states[to].distance + UINT64_C(1) >= states[i].distance)
                    continue;
                states[i].distance = states[to].distance + 1;
                changed = true;
            }
        }
    }
    return 0;
}

/* Keeps only the edges that can lead to a match. */
static void prune_edges(struct builder *b) {
    struct pattern_state *states = LIST_ITEMS(&b->states, struct pattern_state);
    struct pattern_edge *edges = LIST_ITEMS(&b->edges, struct pattern_edge);
    size_t n_states = LIST_COUNT(&b->states, struct pattern_state), n_kept = 0;
    for (size_t i = 0; i < n_states; i++) {
        uint32_t first = states[i].first_edge, end = first + states[i].n_edges;
        states[i].first_edge = n_kept;
        for (uint32_t e = first; e < end; e++)
            if (edges[e].to < n_states && states[edges[e].to].distance != PATTERN_NEVER)
                edges[n_kept++] = edges[e];
        states[i].n_edges = n_kept - states[i].first_edge;
    }
    b->edges.size = n_kept * sizeof *edges;
}

/* Leaving states out only leaves texts out, but a lookahead that did so might be inverted. */
static int add_states(struct builder *b, const struct pattern *also) {
    b->visits = arena_alloc(b->arena, b->end_step - b->first_step + 1, sizeof *b->visits);
    keep_duties(b);
    if (also) {
        struct look look = {NO_STEP, true, also};
        struct duty duty = {0};
        LIST_PUSH(&b->looks, look);
        LIST_PUSH(&b->duties, duty);
    }
    interner_add(&b->subsets, &(struct thread){b->first_step, keep_duties(b)},
                 sizeof(struct thread));
    for (uint32_t id = 0; id < b->subsets.count && id < MAX_STATES; id++)
        if (add_state(b, id) < 0) return -1;
    if (measure_distances(b) < 0) return -1;
    prune_edges(b);
    bool is_empty = LIST_ITEMS(&b->states, struct pattern_state)->distance == PATTERN_NEVER;
    if (b->subsets.count <= MAX_STATES || (!b->is_lookahead && !is_empty)) return 0;
    return err_set(b->err, EINVAL, "it takes more than %d states to follow", MAX_STATES);
}

static const struct pattern *build(struct builder b, const struct pattern *also) {
    struct pattern *pattern = NULL;
    if (add_states(&b, also) == 0) {
        pattern = arena_alloc(b.arena, 1, sizeof *pattern);
        *pattern = (struct pattern){
            arena_copy(b.arena, buffer_span(&b.states)), arena_copy(b.arena, buffer_span(&b.edges)),
            LIST_COUNT(&b.states, struct pattern_state), LIST_COUNT(&b.edges, struct pattern_edge)};
    }
    interner_fini(&b.subsets);
    interner_fini(&b.duty_lists);
    buffer_fini(&b.looks);
    buffer_fini(&b.states);
    buffer_fini(&b.edges);
    buffer_fini(&b.reached);
    buffer_fini(&b.subset);
    buffer_fini(&b.cuts);
    buffer_fini(&b.duties);
    return pattern;
}

/* All but the result is made in an arena of its own, which shares the count of work. */
const struct pattern *pattern_new(struct span source, bool inverted, const struct pattern *also,
                                  struct arena *arena, struct err *err) {
    struct arena scratch = {.n_steps = arena->n_steps};
    struct regex regex;
    const struct pattern *made = NULL;
    if (regex_parse(&regex, source, &scratch, err) == 0)
        made = build(
            (struct builder){&regex, 0, regex.n_steps, true, inverted, false, &scratch, .err = err},
            also == &PATTERN_ANY ? NULL : also);
    arena->n_steps = scratch.n_steps;
    struct pattern *pattern = made ? arena_alloc(arena, 1, sizeof *pattern) : NULL;
    if (made) {
        struct span states = {(const char *)made->states, made->n_states * sizeof *made->states};
        struct span edges = {(const char *)made->edges, made->n_edges * sizeof *made->edges};
        *pattern = (struct pattern){arena_copy(arena, states), arena_copy(arena, edges),
                                    made->n_states, made->n_edges};
    }
    arena_fini(&scratch);
    return pattern;
}
