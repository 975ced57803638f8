/* Chooses the next token of one sequence, in llama.cpp's order: bias and penalties, top-k, top-p,
 * min-p, temperature. Each choice takes exactly one number from the seeded generator. */
#ifndef NTX_FRONTEND_ENGINE_SAMPLER_H
#define NTX_FRONTEND_ENGINE_SAMPLER_H

#include <stddef.h>
#include <stdint.h>

#include "frontend/text/tokens.h"
#include "shared/err.h"
#include "shared/ipc/work_proto.h"
#include "shared/model/gguf.h"

enum { SAMPLER_PENALTY_WINDOW = 64 }; /* tokens, by default; as in llama.cpp */

struct sampler_bias {
    int32_t token;
    float bias; /* added to the logit; -INFINITY bans the token */
};

struct sampler_params {
    float temperature;       /* 0 takes the likeliest token */
    uint32_t top_k;          /* 0 is off */
    float top_p;             /* 0 to 1; 1 is off */
    float min_p;             /* 0 to 1; 0 is off */
    float repeat_penalty;    /* above 0; 1 is off */
    float frequency_penalty; /* 0 is off */
    float presence_penalty;  /* 0 is off */
    uint32_t penalty_window; /* the three look at so many of the latest tokens; 0 is off */
    uint64_t seed;

    const struct sampler_bias *biases;
    size_t n_biases;
    const struct tokens *banned;     /* or NULL; for --ignore-eos, tokenizer_end_tokens() */
    uint32_t n_banned_choices;       /* the ban ends after so many choices; with 0, never */
    const struct tokens *suppressed; /* or NULL; banned for good, whatever their bias */
};

/* Temperature 0.7, top-k 40, top-p 0.9, the rest off, seed 0. */
struct sampler_params sampler_defaults(void);

/* Replaces the values for which the model has a `general.sampling.*` key. */
int sampler_params_from_gguf(struct sampler_params *params, const struct gguf *gguf,
                             struct err *err);

/* Spares each sampler that is made from a long list the time to sort it. */
void sampler_sort_biases(struct sampler_bias *biases, size_t count);

struct sampler;

/* Names any value that is out of range. Copies all that `params` points to. `n_vocab` is the length
 * of the model's rows of logits. The sampler is small until it is first given a token or a row. */
struct sampler *sampler_new(const struct sampler_params *params, uint32_t n_vocab, struct err *err);
void sampler_free(struct sampler *sampler);

/* Tells the penalties of a token. Call it for each token of the prompt and each one chosen. */
void sampler_accept(struct sampler *sampler, int32_t token);

/* So many of a row's best candidates always give the token that the whole row would. At most
 * WORK_MAX_TOP and n_vocab, or 0 if it takes the whole row. Fixed for the sampler's life. */
uint32_t sampler_n_candidates(const struct sampler *sampler);

/* Both fail on a logit that is NaN or +infinity, or if no token is possible. `best` is ordered as
 * in struct work_top and holds at least sampler_n_candidates(); its token ids are checked. */
int sampler_pick_row(struct sampler *sampler, const float *logits, int32_t *token, struct err *err);
int sampler_pick_top(struct sampler *sampler, const struct work_candidate *best, uint32_t n_best,
                     int32_t *token, struct err *err);

/* The chance that each of a draft's `best` candidates is what the model's own logits will give, by
 * the penalties as they stand. The chances add up to 1, or to 0 if all those tokens are banned. */
void sampler_forecast(const struct sampler *sampler, const struct work_candidate *best,
                      uint32_t n_best, float *chances);

#endif
