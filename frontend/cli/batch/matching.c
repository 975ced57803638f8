#include "frontend/cli/batch/matching.h"

#include <errno.h>
#include <stdlib.h>

#include "shared/util.h"

void matching_add(struct matching *matching, struct job_line record, bool has_failed) {
    if (matching->count == matching->capacity) {
        matching->capacity = max_u64(64, 2 * matching->capacity);
        matching->items = xrealloc(matching->items, matching->capacity, sizeof *matching->items);
    }
    matching->items[matching->count++] = (struct match){record.sum, record.number, 0, has_failed};
}

void matching_fini(struct matching *matching) {
    free(matching->items);
    *matching = (struct matching){0};
}

static int compare_records(const void *left, const void *right) {
    const struct match *a = left, *b = right;
    if (a->sum != b->sum) return a->sum < b->sum ? -1 : 1;
    return (a->old_line > b->old_line) - (a->old_line < b->old_line);
}

static struct match *find(const struct matching *matching, struct job_line record) {
    struct match key = {.sum = record.sum, .old_line = record.number};
    return bsearch(&key, matching->items, matching->count, sizeof key, compare_records);
}

const struct match *matching_find(const struct matching *matching, struct job_line record) {
    return matching->count ? find(matching, record) : NULL;
}

/* Among the records of one text, those without a line go last. */
static int compare_for_moving(const void *left, const void *right) {
    const struct match *a = left, *b = right;
    return a->sum == b->sum && !a->line != !b->line ? !a->line - !b->line
                                                    : compare_records(left, right);
}

/* In that order, the first record of this text that has no line, or NULL. */
static struct match *find_unmatched(const struct matching *matching, uint64_t sum) {
    size_t low = 0;
    for (size_t high = matching->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const struct match *match = &matching->items[middle];
        if (match->sum < sum || (match->sum == sum && match->line))
            low = middle + 1;
        else
            high = middle;
    }
    return low < matching->count && matching->items[low].sum == sum ? &matching->items[low] : NULL;
}

static void sort(struct matching *matching, int (*compare)(const void *, const void *)) {
    qsort(matching->items, matching->count, sizeof *matching->items, compare);
}

/* Gives records to the lines that `has_record` lacks, and counts them off `n_left`. */
static int match_lines(struct matching *matching, const struct job *job, struct input *input,
                       bool may_move, bool *has_record, size_t *n_left, struct err *err) {
    struct input_line line;
    int status = 0;
    while (*n_left && (status = input_next(input, &line, err)) > 0) {
        if (!job_includes(job, &line) || has_record[line.number]) continue;
        struct job_line request = job_line_of(&line);
        struct match *match =
            may_move ? find_unmatched(matching, request.sum) : find(matching, request);
        if (!match) continue;
        match->line = line.number;
        has_record[line.number] = true;
        --*n_left;
    }
    input_rewind(input);
    return status < 0 ? -1 : 0;
}

/* Lines that stayed in place come first, since a text may be on many lines. */
int matching_run(struct matching *matching, const struct job *job, struct input *input,
                 struct err *err) {
    if (matching->count == 0) return 0;
    sort(matching, compare_records);
    for (const struct match *m = matching->items + 1; m < matching->items + matching->count; m++)
        if (compare_records(m - 1, m) == 0)
            return err_set(err, EEXIST, "has two records for line %u", m->old_line);

    bool *has_record = xcalloc((size_t)job->last_line + 1, sizeof *has_record);
    size_t n_left = matching->count;
    int status = match_lines(matching, job, input, false, has_record, &n_left, err);
    if (status == 0 && n_left) {
        sort(matching, compare_for_moving);
        status = match_lines(matching, job, input, true, has_record, &n_left, err);
        sort(matching, compare_records);
    }
    free(has_record);
    return status;
}
