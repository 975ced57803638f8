#include "gpuworker/weights/forecast.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

/* The most tokens that each span holds. On the traces of tests/worker/test_replay.c, half or twice
 * as many change the misses by under 4%, and more spans gain nothing. */
static const double span_tokens[SPAN_EVEN] = {6, 96, 2048};

/* From which a span that has become right again takes the lead within a few reviews. */
#define LEAST_WEIGHT 1e-3

/* Choices to which the forecast gave under this part of an even chance, in the geometric mean, show
 * that the text has changed. At 1, single odd tokens of Granite's would, and cost a tenth more
 * misses. */
#define LEAST_FORESIGHT 0.5

/* Of the short span then: enough for one new use to outrank any old favourite. Four times as much
 * changes no replayed trace's misses by 1%. */
#define FRESH_WEIGHT 0.05

/* A count below this is dropped, before it becomes a denormal number, which is slow. */
#define LEAST_USES 1e-20f

void forecast_init(struct forecast *f, uint32_t n_layers, uint32_t n_experts, uint32_t n_choices) {
    size_t n_all = (size_t)n_layers * n_experts;
    *f = (struct forecast){n_layers,
                           n_experts,
                           n_choices,
                           .uses = xcalloc(n_all, sizeof *f->uses),
                           .n_tokens = xcalloc(n_layers, sizeof *f->n_tokens),
                           .new_uses = xcalloc(n_all, sizeof *f->new_uses)};
    for (size_t i = 0; i < n_all; i++) f->uses[i][SPAN_EVEN] = 1;
    for (uint32_t layer = 0; layer < n_layers; layer++)
        f->n_tokens[layer][SPAN_EVEN] = (double)n_experts / n_choices;
    for (int span = 0; span < FORECAST_N_SPANS; span++) f->weights[span] = 1.0 / FORECAST_N_SPANS;
}

void forecast_fini(struct forecast *f) {
    free(f->new_uses);
    free(f->n_tokens);
    free(f->uses);
}

void forecast_recall(struct forecast *f, uint32_t expert, double n_uses) {
    f->uses[expert][SPAN_LONG] += (float)n_uses;
    f->n_tokens[expert / f->n_experts][SPAN_LONG] += n_uses / f->n_choices;
}

/* What a span adds to the expert's rate. */
static double part_of_rate(const struct forecast *f, uint32_t expert, int span) {
    double n_tokens = f->n_tokens[expert / f->n_experts][span];
    return f->weights[span] * f->uses[expert][span] / (n_tokens > 1 ? n_tokens : 1);
}

double forecast_rate(const struct forecast *f, uint32_t expert) {
    double rate = 0;
    for (int span = 0; span < FORECAST_N_SPANS; span++) rate += part_of_rate(f, expert, span);
    return rate;
}

double forecast_rate_of_use(const struct forecast *f) {
    double rate = 0;
    for (int span = 0; span < SPAN_EVEN; span++)
        rate += f->weights[span] / (f->n_tokens[0][span] + 1);
    return rate;
}

/* Of a layer's experts. A span that is still empty adds nothing to it. */
static double mean_rate(const struct forecast *f, uint32_t layer) {
    double weight = 0;
    for (int span = 0; span < FORECAST_N_SPANS; span++)
        weight += f->weights[span] * fmin(f->n_tokens[layer][span], 1);
    return weight * f->n_choices / f->n_experts;
}

/* Crediting and reviewing are the two steps of expectation-maximization, for a mixture's weights.
 */
void forecast_count(struct forecast *f, uint32_t layer, const uint32_t *n_uses, double weight) {
    double total = 0, even_rate = mean_rate(f, layer);
    for (uint32_t i = 0; i < f->n_experts; i++) {
        if (n_uses[i] == 0) continue;
        uint32_t expert = layer * f->n_experts + i;
        double count = weight * n_uses[i], rate = forecast_rate(f, expert);
        for (int span = 0; span < FORECAST_N_SPANS; span++)
            f->credits[span] += count * part_of_rate(f, expert, span) / rate;
        for (int span = 0; span < SPAN_EVEN; span++) f->uses[expert][span] += (float)count;
        f->new_uses[expert] += (float)count;
        f->log_foresight += count * logf((float)(rate / even_rate));
        total += count;
    }
    for (int span = 0; span < SPAN_EVEN; span++) f->n_tokens[layer][span] += total / f->n_choices;
    f->n_new_uses += total;
}

static void fade(struct forecast *f, size_t layer) {
    float kept[FORECAST_N_SPANS] = {[SPAN_EVEN] = 1};
    for (int span = 0; span < SPAN_EVEN; span++) {
        kept[span] = (float)(span_tokens[span] / fmax(f->n_tokens[layer][span], span_tokens[span]));
        f->n_tokens[layer][span] *= kept[span];
    }
    for (size_t i = layer * f->n_experts; i < (layer + 1) * f->n_experts; i++)
        for (int span = 0; span < FORECAST_N_SPANS; span++)
            f->uses[i][span] = f->uses[i][span] < LEAST_USES ? 0 : f->uses[i][span] * kept[span];
}

bool forecast_is_refuted(const struct forecast *f) {
    return f->log_foresight < f->n_new_uses * log(LEAST_FORESIGHT);
}

/* Fading and crediting would take ten tokens to unseat the old favourites, and until then each
 * newcomer would push out another. The longer spans stay, in case the old topic returns. */
static void start_over(struct forecast *f) {
    for (uint32_t layer = 0; layer < f->n_layers; layer++) f->n_tokens[layer][SPAN_SHORT] = 0;
    for (uint32_t i = 0; i < f->n_layers * f->n_experts; i++) {
        f->uses[i][SPAN_SHORT] = f->new_uses[i];
        f->n_tokens[i / f->n_experts][SPAN_SHORT] += (double)f->new_uses[i] / f->n_choices;
    }
    f->weights[SPAN_SHORT] = FRESH_WEIGHT;
    f->weights[SPAN_MEDIUM] = f->weights[SPAN_LONG] = LEAST_WEIGHT;
    f->weights[SPAN_EVEN] = 1 - FRESH_WEIGHT;
}

void forecast_review(struct forecast *f) {
    if (f->n_new_uses == 0) return;
    for (int span = 0; span < FORECAST_N_SPANS; span++) {
        f->weights[span] = fmax(f->credits[span] / f->n_new_uses, LEAST_WEIGHT);
        f->credits[span] = 0;
    }
    if (forecast_is_refuted(f)) start_over(f);
    f->n_new_uses = f->log_foresight = 0;
    memset(f->new_uses, 0, (size_t)f->n_layers * f->n_experts * sizeof *f->new_uses);
    for (uint32_t layer = 0; layer < f->n_layers; layer++) fade(f, layer);
}
