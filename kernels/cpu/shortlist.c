#include "kernels/cpu/shortlist.h"

#include <float.h>
#include <stdlib.h>

static int by_index(const void *a, const void *b) {
    const struct scored_block *x = a, *y = b;
    return (x->index > y->index) - (x->index < y->index);
}

static int by_score(const void *a, const void *b) {
    const struct scored_block *x = a, *y = b;
    return x->score == y->score ? by_index(a, b) : x->score < y->score ? 1 : -1;
}

static void keep_best(struct shortlist *list) {
    if (list->count <= list->n_best) return;
    qsort(list->blocks, list->count, sizeof *list->blocks, by_score);
    list->count = list->n_best;
    list->bar = list->blocks[list->count - 1].score;
}

void shortlist_begin(struct shortlist *list, uint32_t n_best) {
    list->n_best = n_best;
    list->count = 0;
    list->bar = -INFINITY;
}

void shortlist_offer(struct shortlist *list, uint32_t index, float score) {
    score = fmaxf(score, -FLT_MAX);
    if (score > list->bar) list->blocks[list->count++] = (struct scored_block){index, score};
    if (list->count == 2 * list->n_best) keep_best(list);
}

void shortlist_end(struct shortlist *list) {
    keep_best(list);
    qsort(list->blocks, list->count, sizeof *list->blocks, by_index);
}
