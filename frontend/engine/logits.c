#include "frontend/engine/logits.h"

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

int logits_check(struct work_candidate candidate, struct err *err) {
    if (candidate.logit < INFINITY) return 0;
    return err_set(err, EDOM, "the model gave token %d a logit of %s; its file may be damaged",
                   candidate.token, isnan(candidate.logit) ? "NaN" : "infinity");
}

static bool is_better(struct work_candidate a, struct work_candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

/* Puts `item` in the hole at `at`, or below it, in a heap with the worst candidate on top. */
static void sink(struct work_candidate *heap, uint32_t size, uint32_t at,
                 struct work_candidate item) {
    for (uint32_t child = 2 * at + 1; child < size; child = 2 * at + 1) {
        if (child + 1 < size && is_better(heap[child], heap[child + 1])) child++;
        if (!is_better(item, heap[child])) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = item;
}

/* A number that is lower for the better candidate. */
static uint64_t rank_of(struct work_candidate candidate) {
    float logit = candidate.logit + 0.0F; /* which makes -0 into 0 */
    uint32_t bits;
    memcpy(&bits, &logit, sizeof bits);
    return (uint64_t)(bits >> 31 ? bits : bits ^ INT32_MAX) << 32 | (uint32_t)candidate.token;
}

/* A radix sort of them all, from the lowest digit of their ranks. */
static void sort_all(struct work_candidate *candidates, uint32_t count) {
    enum { DIGIT_BITS = 11, N_VALUES = 1 << DIGIT_BITS };
    /* Two digits cover a token and three a logit. */
    static const int shifts[] = {0, DIGIT_BITS, 32, 32 + DIGIT_BITS, 32 + 2 * DIGIT_BITS};
    _Static_assert(WORK_MAX_VOCAB <= N_VALUES * N_VALUES, "a token has two digits");
    struct work_candidate *spare = xcalloc(count, sizeof *spare), *from = spare, *to = candidates;
    memcpy(spare, candidates,
           count * sizeof *spare); /* an odd number of passes then ends at home */
    for (size_t pass = 0; pass < ARRAY_SIZE(shifts); pass++) {
        uint32_t starts[N_VALUES + 1] = {0};
        for (uint32_t i = 0; i < count; i++)
            starts[(rank_of(from[i]) >> shifts[pass]) % N_VALUES + 1]++;
        for (uint32_t value = 1; value < N_VALUES; value++) starts[value] += starts[value - 1];
        for (uint32_t i = 0; i < count; i++)
            to[starts[(rank_of(from[i]) >> shifts[pass]) % N_VALUES]++] = from[i];
        from = to;
        to = from == spare ? candidates : spare;
    }
    free(spare);
}

static bool is_sorted(const struct work_candidate *candidates, uint32_t count) {
    for (uint32_t i = 1; i < count; i++)
        if (!is_better(candidates[i - 1], candidates[i])) return false;
    return true;
}

void logits_keep_best(struct work_candidate *candidates, uint32_t n_all, uint32_t n_best) {
    if (n_best == 0 || is_sorted(candidates, n_all)) return; /* as the worker's candidates are */
    if (n_best > WORK_MAX_TOP && n_best > n_all / 16) {      /* as top-p does with a flat row */
        sort_all(candidates, n_all);
        return;
    }
    for (uint32_t i = n_best / 2; i-- > 0;) sink(candidates, n_best, i, candidates[i]);
    for (uint32_t i = n_best; i < n_all; i++)
        if (is_better(candidates[i], candidates[0])) sink(candidates, n_best, 0, candidates[i]);
    for (uint32_t size = n_best - 1; size > 0; size--) {
        struct work_candidate worst = candidates[0];
        sink(candidates, size, 0, candidates[size]);
        candidates[size] = worst;
    }
}

double logits_log_sum_exp(const float *logits, uint32_t n_vocab) {
    double highest = -INFINITY, sum = 0;
    for (uint32_t i = 0; i < n_vocab; i++)
        if (logits[i] > highest) highest = logits[i];
    for (uint32_t i = 0; i < n_vocab; i++) sum += exp(logits[i] - highest);
    return highest + log(sum);
}

static int normalize(const struct work_candidate *best, uint32_t count, double log_sum_exp,
                     struct logprob *out, struct err *err) {
    if (!isfinite(log_sum_exp))
        return err_set(err, EDOM,
                       "the model's logits are NaN or infinite; its file may be damaged");
    for (uint32_t i = 0; i < count; i++) {
        if (logits_check(best[i], err) < 0) return -1;
        out[i] = (struct logprob){best[i].token, best[i].logit - log_sum_exp};
    }
    return 0;
}

int logprobs_from_top(const struct work_top *top, uint32_t count, struct logprob *out,
                      struct err *err) {
    return normalize(top->best, count, top->log_sum_exp, out, err);
}

int logprobs_from_row(const float *logits, uint32_t n_vocab, uint32_t count, struct logprob *out,
                      struct err *err) {
    double log_sum_exp = logits_log_sum_exp(logits, n_vocab);
    struct work_candidate *all = xcalloc(n_vocab, sizeof *all);
    for (uint32_t i = 0; i < n_vocab; i++) all[i] = (struct work_candidate){(int32_t)i, logits[i]};
    if (isfinite(log_sum_exp)) logits_keep_best(all, n_vocab, count);
    int status = normalize(all, count, log_sum_exp, out, err);
    free(all);
    return status;
}
