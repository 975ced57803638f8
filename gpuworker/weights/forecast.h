/* Forecasts how often each expert will be chosen. Pure arithmetic.
 *
 * No one length of memory suits all texts. Telling a rare expert from a rarer one takes a thousand
 * tokens, while a change of topic shows within a few. So uses are counted over several spans, and
 * the forecast is a blend of those, weighted by how well each has foreseen the latest choices. It
 * ranks as LFU does on a steady text, and as LRU does just after a change. If the latest
 * choices refute it outright, it starts over from those. */
#ifndef NTX_GPUWORKER_WEIGHTS_FORECAST_H
#define NTX_GPUWORKER_WEIGHTS_FORECAST_H

#include <stdbool.h>
#include <stdint.h>

/* The last counts nothing. It takes the credit for choices that no span has foreseen. */
enum forecast_span { SPAN_SHORT, SPAN_MEDIUM, SPAN_LONG, SPAN_EVEN, FORECAST_N_SPANS };

struct forecast {
    uint32_t n_layers, n_experts, n_choices; /* the last two are of one layer */
    float (*uses)[FORECAST_N_SPANS];         /* [layer][index] */
    /* That each layer has counted: within a pass, the first are ahead of the last. */
    double (*n_tokens)[FORECAST_N_SPANS];
    double weights[FORECAST_N_SPANS]; /* they add up to about 1 */

    /* Since the last review. The uses are shared out among the spans as credit. */
    double n_new_uses, credits[FORECAST_N_SPANS];
    float *new_uses;      /* like `uses` */
    double log_foresight; /* summed over them: of their rate, over that of even routing */
};

void forecast_init(struct forecast *f, uint32_t n_layers, uint32_t n_experts, uint32_t n_choices);
void forecast_fini(struct forecast *f);

/* Adds uses from an earlier start, to the long span alone. */
void forecast_recall(struct forecast *f, uint32_t expert, double n_uses);

/* One pass's uses of each of a layer's experts, of which each counts as `weight`. */
void forecast_count(struct forecast *f, uint32_t layer, const uint32_t *n_uses, double weight);

static inline double forecast_n_new_tokens(const struct forecast *f) {
    return f->n_new_uses / f->n_layers / f->n_choices;
}

/* By the uses since the last review, so that the next will start over. */
bool forecast_is_refuted(const struct forecast *f);

/* Lets old uses fade, and weighs the spans anew. This changes the rates of all experts. */
void forecast_review(struct forecast *f);

/* In uses a token. */
double forecast_rate(const struct forecast *f, uint32_t expert);

/* What one more use would add to that, between passes. */
double forecast_rate_of_use(const struct forecast *f);

#endif
