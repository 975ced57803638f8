#include "gpuworker/state/marks.h"

#include <stdlib.h>

#include "shared/util.h"

enum {
    /* Reading so many tokens again takes a resident model about a second. */
    MESSAGE_SPACING = 2048,
    /* A long prompt that is cancelled, or edited in the middle, loses no more than this. */
    MOST_SPACING = 8192,
    LEAST_FORK_GAIN = 64,
};

static int compare_positions(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static uint32_t latest(const struct marks *marks, const struct marks_prompt *prompt) {
    return marks->count ? marks->positions[marks->count - 1] : prompt->n_resumed;
}

/* Adds one there, with more on the way to it if that is far. */
static void add(struct marks *marks, const struct marks_prompt *prompt, uint32_t position) {
    while (latest(marks, prompt) + prompt->least_gain <= position) {
        uint32_t next = (uint32_t)min_u64(position, latest(marks, prompt) + MOST_SPACING);
        marks->positions = xrealloc(marks->positions, marks->count + 1, sizeof next);
        marks->positions[marks->count++] = next;
    }
}

/* The first message is the system prompt, which other conversations share. The last one ends where
 * the next turn will part from this, since templates rewrite what the model then says. And where
 * this prompt parted from an earlier one, the next may too. Without messages, the same prompt may
 * come again, and then only its last token is computed. */
struct marks marks_choose(const struct marks_prompt *prompt) {
    struct marks marks = {0};
    uint32_t *ends = xcalloc(prompt->n_ends + 1, sizeof *ends), n_ends = 0;
    for (uint32_t i = 0; i < prompt->n_ends; i++)
        if (prompt->ends[i] <= prompt->n_tokens) ends[n_ends++] = prompt->ends[i];
    if (n_ends == 0) ends[n_ends++] = (uint32_t)sub_or_zero(prompt->n_tokens, 1);
    qsort(ends, n_ends, sizeof *ends, compare_positions);

    uint32_t fork =
        prompt->n_matched >= prompt->n_resumed + LEAST_FORK_GAIN ? prompt->n_matched : 0;
    for (uint32_t i = 0; i < n_ends; i++) {
        if (fork < ends[i]) add(&marks, prompt, fork);
        if (i == 0 || i == n_ends - 1 || ends[i] >= latest(&marks, prompt) + MESSAGE_SPACING)
            add(&marks, prompt, ends[i]);
    }
    free(ends);
    return marks;
}
