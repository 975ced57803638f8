#include "gpuworker/weights/forecast.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

/* The most tokens that each span holds. On the traces of tests/worker/test_replay.c, half or twice
 * as many change the misses by under 4%, and more spans gain nothing. */
static const double span_tokens[SPAN_EVEN] = {6, 96, 2048};

/* From which a span that has become right again takes the lead within a few reviews. */
#define LEAST_WEIGHT 1e-3

/* A count below this is dropped, before it becomes a denormal number, which is slow. */
#define LEAST_USES 1e-20f

void forecast_init(struct forecast *f, uint32_t n_experts, uint32_t n_token_uses) {
    *f = (struct forecast){n_experts, n_token_uses, xcalloc(n_experts, sizeof *f->uses),
                           .totals[SPAN_EVEN] = n_experts};
    for (uint32_t i = 0; i < n_experts; i++) f->uses[i][SPAN_EVEN] = 1;
    for (int span = 0; span < FORECAST_N_SPANS; span++) f->weights[span] = 1.0 / FORECAST_N_SPANS;
}

void forecast_fini(struct forecast *f) {
    free(f->uses);
}

void forecast_recall(struct forecast *f, uint32_t expert, double n_uses) {
    f->uses[expert][SPAN_LONG] += (float)n_uses;
    f->totals[SPAN_LONG] += n_uses;
}

/* What a span adds to the expert's rate. */
static double part_of_rate(const struct forecast *f, uint32_t expert, int span) {
    double n_tokens = f->totals[span] / f->n_token_uses;
    return f->weights[span] * f->uses[expert][span] / (n_tokens > 1 ? n_tokens : 1);
}

double forecast_rate(const struct forecast *f, uint32_t expert) {
    double rate = 0;
    for (int span = 0; span < FORECAST_N_SPANS; span++) rate += part_of_rate(f, expert, span);
    return rate;
}

/* Crediting and reviewing are the two steps of expectation-maximization, for a mixture's weights.
 */
void forecast_count(struct forecast *f, uint32_t expert, double n_uses) {
    double rate = forecast_rate(f, expert);
    for (int span = 0; span < FORECAST_N_SPANS; span++)
        f->credits[span] += n_uses * part_of_rate(f, expert, span) / rate;
    for (int span = 0; span < SPAN_EVEN; span++) {
        f->uses[expert][span] += (float)n_uses;
        f->totals[span] += n_uses;
    }
    f->n_new_uses += n_uses;
}

void forecast_review(struct forecast *f) {
    if (f->n_new_uses == 0) return;
    float kept[FORECAST_N_SPANS] = {[SPAN_EVEN] = 1};
    for (int span = 0; span < FORECAST_N_SPANS; span++) {
        if (span != SPAN_EVEN)
            kept[span] = (float)fmin(span_tokens[span] * f->n_token_uses / f->totals[span], 1);
        f->totals[span] *= kept[span];
        f->weights[span] = fmax(f->credits[span] / f->n_new_uses, LEAST_WEIGHT);
        f->credits[span] = 0;
    }
    f->n_new_uses = 0;
    for (uint32_t i = 0; i < f->n_experts; i++)
        for (int span = 0; span < FORECAST_N_SPANS; span++)
            f->uses[i][span] = f->uses[i][span] < LEAST_USES ? 0 : f->uses[i][span] * kept[span];
}
