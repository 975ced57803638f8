/* Facts about a row of logits as the model gave it, before any sampler. */
#ifndef NTX_FRONTEND_ENGINE_LOGITS_H
#define NTX_FRONTEND_ENGINE_LOGITS_H

#include <stdint.h>

#include "shared/err.h"
#include "shared/ipc/work_proto.h"

struct logprob {
    int32_t token;
    double logprob; /* natural logarithm */
};

/* The `count` likeliest tokens, likeliest first; `count` is at most n_vocab, or the number of
 * candidates in `top`, whose log_sum_exp must have been asked for. Both fail on NaN. */
int logprobs_from_row(const float *logits, uint32_t n_vocab, uint32_t count, struct logprob *out,
                      struct err *err);
int logprobs_from_top(const struct work_top *top, uint32_t count, struct logprob *out,
                      struct err *err);

/* A token's log-probability is its logit less this. Not finite if a logit is NaN or +infinity. */
double logits_log_sum_exp(const float *logits, uint32_t n_vocab);

/* Fails, naming the token, on NaN or +infinity: the model or the computation is broken. */
int logits_check(struct work_candidate candidate, struct err *err);

/* Puts the best `n_best` of `n_all` candidates first, ordered as in struct work_top. The rest are
 * lost. No logit may be NaN. */
void logits_keep_best(struct work_candidate *candidates, uint32_t n_all, uint32_t n_best);

#endif
