#include "frontend/engine/sampler.h"

#include <assert.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/engine/logits.h"
#include "shared/util.h"

struct sampler {
    struct sampler_params params; /* without its lists, and with a top_k from 1 to n_vocab */
    uint32_t n_vocab, n_candidates;
    uint64_t random_state, n_choices;
    struct sampler_bias *listed; /* by token, each once */
    size_t n_listed;
    struct tokens banned;

    struct tokens window; /* a ring of the latest tokens */
    uint64_t n_accepted;

    /* Each is [n_vocab], and made on first use. */
    float *biases;
    uint32_t *n_in_window;
    struct work_candidate *pool; /* the tokens still in the running */
    uint32_t pool_size;
};

struct sampler_params sampler_defaults(void) {
    return (struct sampler_params){.temperature = 0.7F,
                                   .top_k = 40,
                                   .top_p = 0.9F,
                                   .repeat_penalty = 1,
                                   .penalty_window = SAMPLER_PENALTY_WINDOW};
}

static int check_params(const struct sampler_params *params, struct err *err) {
    const struct {
        const char *name, *range;
        float value, least, most;
    } checks[] = {
        {"temperature", "0 or more", params->temperature, 0, FLT_MAX},
        {"top-p", "from 0 to 1", params->top_p, 0, 1},
        {"min-p", "from 0 to 1", params->min_p, 0, 1},
        {"repeat penalty", "above 0", params->repeat_penalty, FLT_MIN, FLT_MAX},
        {"frequency penalty", "finite", params->frequency_penalty, -FLT_MAX, FLT_MAX},
        {"presence penalty", "finite", params->presence_penalty, -FLT_MAX, FLT_MAX},
    };
    for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
        if (!(checks[i].value >= checks[i].least && checks[i].value <= checks[i].most))
            return err_set(err, EINVAL, "%s must be %s, not %g", checks[i].name, checks[i].range,
                           checks[i].value);
    return 0;
}

/* Some models say -1 for "all". */
static int read_count(const struct gguf *gguf, const char *key, uint32_t all, uint32_t *count,
                      struct err *err) {
    if (gguf_get_u32(gguf, key, count, err) >= 0) return 0;
    if (err->code != ERANGE) return -1;
    *count = all;
    return 0;
}

int sampler_params_from_gguf(struct sampler_params *params, const struct gguf *gguf,
                             struct err *err) {
    if (gguf_get_f32(gguf, "general.sampling.temp", &params->temperature, err) < 0 ||
        read_count(gguf, "general.sampling.top_k", 0, &params->top_k, err) < 0 ||
        read_count(gguf, "general.sampling.penalty_last_n", WORK_MAX_CTX, &params->penalty_window,
                   err) < 0 ||
        gguf_get_f32(gguf, "general.sampling.top_p", &params->top_p, err) < 0 ||
        gguf_get_f32(gguf, "general.sampling.min_p", &params->min_p, err) < 0 ||
        gguf_get_f32(gguf, "general.sampling.penalty_repeat", &params->repeat_penalty, err) < 0)
        return -1;
    return check_params(params, err) < 0 ? err_wrap(err, "general.sampling") : 0;
}

static int by_token(const void *a, const void *b) {
    int32_t left = ((const struct sampler_bias *)a)->token;
    int32_t right = ((const struct sampler_bias *)b)->token;
    return (left > right) - (left < right);
}

void sampler_sort_biases(struct sampler_bias *biases, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (biases[i - 1].token > biases[i].token) {
            qsort(biases, count, sizeof *biases, by_token);
            return;
        }
}

static int list_biases(struct sampler *sampler, const struct sampler_params *params,
                       struct err *err) {
    size_t count = params->n_biases,
           n_suppressed = params->suppressed ? params->suppressed->count : 0;
    struct sampler_bias *list = sampler->listed = xcalloc(count + n_suppressed + 1, sizeof *list);
    for (size_t i = 0; i < count; i++) list[i] = params->biases[i];
    for (size_t i = 0; i < n_suppressed; i++)
        if ((uint32_t)params->suppressed->ids[i] < sampler->n_vocab)
            list[count++] = (struct sampler_bias){params->suppressed->ids[i], -INFINITY};
    sampler_sort_biases(list, count);
    for (size_t i = 0; i < count; i++) {
        struct sampler_bias entry = list[i];
        if ((uint32_t)entry.token >= sampler->n_vocab)
            return err_set(err, EINVAL, "logit bias for token %d: there are only %u tokens",
                           entry.token, sampler->n_vocab);
        if (sampler->n_listed && list[sampler->n_listed - 1].token == entry.token)
            entry.bias += list[--sampler->n_listed].bias;
        if (!(entry.bias < INFINITY))
            return err_set(err, EINVAL, "logit bias for token %d is %g", entry.token, entry.bias);
        list[sampler->n_listed++] = entry;
    }
    for (size_t i = 0; params->banned && i < params->banned->count; i++)
        if ((uint32_t)params->banned->ids[i] < sampler->n_vocab)
            tokens_push(&sampler->banned, params->banned->ids[i]);
    return 0;
}

static void set_biases(struct sampler *sampler, float of_banned) {
    for (size_t i = 0; i < sampler->banned.count; i++)
        sampler->biases[sampler->banned.ids[i]] = of_banned;
    for (size_t i = 0; i < sampler->n_listed; i++)
        if (sampler->biases[sampler->listed[i].token] > -INFINITY)
            sampler->biases[sampler->listed[i].token] = sampler->listed[i].bias;
}

static void make_tables(struct sampler *sampler) {
    if (sampler->pool) return;
    sampler->biases = xcalloc(sampler->n_vocab, sizeof *sampler->biases);
    sampler->n_in_window = xcalloc(sampler->n_vocab, sizeof *sampler->n_in_window);
    sampler->pool = xcalloc(sampler->n_vocab, sizeof *sampler->pool);
    set_biases(sampler, -INFINITY);
}

/* If at most m logits are lowered and none is raised, then k of the best k + m are untouched and
 * still beat all the others, so the best k afterwards are among them. A raised token could come
 * from anywhere, and without top-k every token counts. */
static uint32_t count_candidates(const struct sampler *sampler) {
    const struct sampler_params *p = &sampler->params;
    if (p->repeat_penalty < 1 || p->frequency_penalty < 0 || p->presence_penalty < 0) return 0;
    uint64_t count = p->top_k + sampler->banned.count + p->penalty_window;
    for (size_t i = 0; i < sampler->n_listed; i++) {
        if (sampler->listed[i].bias > 0) return 0;
        count += sampler->listed[i].bias < 0;
    }
    return count < sampler->n_vocab && count <= WORK_MAX_TOP ? (uint32_t)count : 0;
}

struct sampler *sampler_new(const struct sampler_params *params, uint32_t n_vocab,
                            struct err *err) {
    if (check_params(params, err) < 0) return NULL;
    if (n_vocab == 0 || n_vocab > WORK_MAX_VOCAB) {
        err_format(err, EINVAL, "cannot sample from %u tokens; the limit is %d", n_vocab,
                   WORK_MAX_VOCAB);
        return NULL;
    }
    struct sampler *sampler = xcalloc(1, sizeof *sampler);
    sampler->n_vocab = n_vocab;
    sampler->random_state = params->seed;
    if (list_biases(sampler, params, err) < 0) {
        sampler_free(sampler);
        return NULL;
    }

    sampler->params = *params;
    sampler->params.biases = NULL;
    sampler->params.banned = sampler->params.suppressed = NULL;
    if (params->top_k == 0 || params->top_k > n_vocab) sampler->params.top_k = n_vocab;
    if (params->temperature == 0) { /* greedy: any temperature does for a single candidate */
        sampler->params.top_k = 1;
        sampler->params.temperature = 1;
    }
    if (params->repeat_penalty == 1 && !params->frequency_penalty && !params->presence_penalty)
        sampler->params.penalty_window = 0;
    sampler->n_candidates = count_candidates(sampler);
    return sampler;
}

void sampler_free(struct sampler *sampler) {
    if (!sampler) return;
    free(sampler->pool);
    free(sampler->n_in_window);
    free(sampler->biases);
    tokens_fini(&sampler->window);
    tokens_fini(&sampler->banned);
    free(sampler->listed);
    free(sampler);
}

uint32_t sampler_n_candidates(const struct sampler *sampler) {
    return sampler->n_candidates;
}

void sampler_accept(struct sampler *sampler, int32_t token) {
    uint32_t size = sampler->params.penalty_window;
    make_tables(sampler);
    if (size == 0 || (uint32_t)token >= sampler->n_vocab) return; /* it has no logit to penalize */
    if (sampler->n_accepted < size) {
        tokens_push(&sampler->window, token);
    } else {
        int32_t *oldest = &sampler->window.ids[sampler->n_accepted % size];
        sampler->n_in_window[*oldest]--;
        *oldest = token;
    }
    sampler->n_accepted++;
    sampler->n_in_window[token]++;
}

/* Uniform in [0, 1), by SplitMix64. Changing it would change the text of every seed. */
static double next_random(struct sampler *sampler) {
    uint64_t bits = sampler->random_state += UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static float penalize(const struct sampler_params *params, float logit, unsigned n_seen) {
    logit = logit > 0 ? logit / params->repeat_penalty : logit * params->repeat_penalty;
    return logit - ((float)n_seen * params->frequency_penalty + params->presence_penalty);
}

/* With bias and penalties. A look into either table is a cache miss, so an empty one gets none. */
static float adjusted_logit(const struct sampler *sampler, struct work_candidate candidate) {
    if (!sampler->pool) return candidate.logit; /* a forecast before any token */
    float logit = candidate.logit;
    if (sampler->n_listed || sampler->banned.count) logit += sampler->biases[candidate.token];
    unsigned n_seen = sampler->window.count ? sampler->n_in_window[candidate.token] : 0;
    if (n_seen) logit = penalize(&sampler->params, logit, n_seen);
    return logit > FLT_MAX ? FLT_MAX : logit;
}

/* Lets the token into the pool, unless its bias rules it out. */
static int admit(struct sampler *sampler, struct work_candidate candidate, struct err *err) {
    if (!(candidate.logit < INFINITY)) return logits_check(candidate, err);
    candidate.logit = adjusted_logit(sampler, candidate);
    if (candidate.logit > -INFINITY) sampler->pool[sampler->pool_size++] = candidate;
    return 0;
}

/* In proportion to the probability, and 1 for the likeliest token. */
static double weight_of(struct work_candidate candidate, double highest, double temperature) {
    return exp((candidate.logit - highest) / temperature);
}

static double total_weight(const struct sampler *sampler, double highest, double temperature) {
    double total = 0;
    for (uint32_t i = 0; i < sampler->pool_size; i++)
        total += weight_of(sampler->pool[i], highest, temperature);
    return total;
}

/* How many of the pool's first tokens it takes to weigh more than `goal`; at most all. */
static uint32_t count_until(const struct sampler *sampler, double goal, double highest,
                            double temperature) {
    double sum = 0;
    uint32_t count = 0;
    while (count < sampler->pool_size && sum <= goal)
        sum += weight_of(sampler->pool[count++], highest, temperature);
    return count;
}

static void drop_below(struct sampler *sampler, double least_logit) {
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < sampler->pool_size; i++)
        if (sampler->pool[i].logit >= least_logit) sampler->pool[n_kept++] = sampler->pool[i];
    sampler->pool_size = n_kept;
}

static void keep_top_k(struct sampler *sampler, uint32_t top_k) {
    uint32_t n_kept = (uint32_t)min_u64(top_k, sampler->pool_size);
    logits_keep_best(sampler->pool, sampler->pool_size, n_kept);
    sampler->pool_size = n_kept;
}

/* Keeps the fewest best tokens whose probabilities add up to top_p or more. */
static void keep_top_p(struct sampler *sampler, double top_p, double highest) {
    double total = total_weight(sampler, highest, 1);
    /* Tokens this light cannot together make up what is left out, which spares sorting them. */
    double negligible = (1 - top_p) * total / sampler->pool_size;
    drop_below(sampler, highest + log(negligible));
    keep_top_k(sampler, sampler->pool_size);
    sampler->pool_size = count_until(sampler, nextafter(top_p * total, 0), highest, 1);
}

static int pick_from_pool(struct sampler *sampler, int32_t *token, struct err *err) {
    const struct sampler_params *params = &sampler->params;
    if (sampler->pool_size == 0)
        return err_set(err, EDOM, "no token is possible: each is banned or has a logit of -inf");
    /* This sorts the pool, so the order in which the tokens came makes no difference. */
    if (params->top_k < sampler->n_vocab) keep_top_k(sampler, params->top_k);

    double highest = -INFINITY;
    for (uint32_t i = 0; i < sampler->pool_size; i++)
        if (sampler->pool[i].logit > highest) highest = sampler->pool[i].logit;
    if (params->top_p < 1) keep_top_p(sampler, params->top_p, highest);
    if (params->min_p > 0) drop_below(sampler, highest + log((double)params->min_p));

    double goal = next_random(sampler) * total_weight(sampler, highest, params->temperature);
    *token = sampler->pool[count_until(sampler, goal, highest, params->temperature) - 1].token;
    if (++sampler->n_choices == params->n_banned_choices) set_biases(sampler, 0);
    return 0;
}

int sampler_pick_row(struct sampler *sampler, const float *logits, int32_t *token,
                     struct err *err) {
    make_tables(sampler);
    sampler->pool_size = 0;
    for (uint32_t i = 0; i < sampler->n_vocab; i++)
        if (admit(sampler, (struct work_candidate){(int32_t)i, logits[i]}, err) < 0) return -1;
    return pick_from_pool(sampler, token, err);
}

int sampler_pick_top(struct sampler *sampler, const struct work_candidate *best, uint32_t n_best,
                     int32_t *token, struct err *err) {
    assert(sampler->n_candidates > 0 && n_best >= sampler->n_candidates);
    assert(n_best <= sampler->n_vocab);
    make_tables(sampler);
    sampler->pool_size = 0;
    for (uint32_t i = 0; i < n_best; i++) {
        struct work_candidate candidate = best[i]; /* a copy: the worker may still write there */
        if ((uint32_t)candidate.token >= sampler->n_vocab)
            return err_set(err, EPROTO, "the worker offered token %d, but there are only %u",
                           candidate.token, sampler->n_vocab);
        if (admit(sampler, candidate, err) < 0) return -1;
    }
    return pick_from_pool(sampler, token, err);
}

/* A draft's errors spread its chances as a temperature does. These two numbers predict best what
 * SmolLM2-1.7B says from the logits of the 135M. */
void sampler_forecast(const struct sampler *sampler, const struct work_candidate *best,
                      uint32_t n_best, float *chances) {
    float sampled = sampler->params.top_k > 1 ? sampler->params.temperature : 0;
    float temperature = hypotf(0.85F, 0.75F * sampled);
    float highest = -FLT_MAX, total = FLT_MIN;
    for (uint32_t i = 0; i < n_best; i++) {
        chances[i] = adjusted_logit(sampler, best[i]);
        highest = fmaxf(highest, chances[i]);
    }
    for (uint32_t i = 0; i < n_best; i++) {
        chances[i] = expf((chances[i] - highest) / temperature);
        total += chances[i];
    }
    for (uint32_t i = 0; i < n_best; i++) chances[i] /= total;
}
