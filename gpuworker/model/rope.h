/* Rotary position embedding: how far each pair of a head's elements turns with the position. */
#ifndef NTX_GPUWORKER_MODEL_ROPE_H
#define NTX_GPUWORKER_MODEL_ROPE_H

#include "gpuworker/model/shards.h"

struct builder;

enum rope_pairing {
    ROPE_ADJACENT, /* elements 2i and 2i + 1 turn together */
    ROPE_SPLIT,    /* elements i and i + n_pairs */
};

struct rope {
    uint32_t n_pairs;
    enum rope_pairing pairing;
    float base, scale;              /* positions are divided by the scale */
    float magnitude;                /* of the cosines and sines */
    uint32_t yarn_ctx_size;         /* the context before YaRN stretched it, or 0 without YaRN */
    float fast_rounds, slow_rounds; /* where YaRN's ramp begins and ends */
    float query_growth;             /* see rope_query_scale; or 0 */
    uint32_t query_step;
    bool grows_smoothly;
    struct tensor divisors; /* one for each pair's frequency; n_cols is 0 if absent */
};

/* Fills in the model's, but for the divisors, which some families may have in a tensor. */
void rope_read(struct builder *b, uint32_t head_size, enum rope_pairing pairing);
void rope_take_divisors(struct builder *b);

/* Gives the layers with a window a RoPE of their own, which nothing scales. */
void rope_read_window(struct builder *b, uint32_t head_size);

/* DeepSeek V4 has one RoPE for layers with compressed keys, which is scaled but has no temperature,
 * and a plain one for those with a window alone. */
void rope_read_compressed(struct builder *b, uint32_t head_size);

/* For families in which llama.cpp heeds these: YaRN's own keys, and the queries' temperature. */
void rope_read_yarn_keys(struct builder *b);
void rope_read_temperature(struct builder *b);

/* DeepSeek applies YaRN's temperature to whole heads, and not just to the part that turns. Returns
 * the factor of the scores. */
float rope_move_temperature(struct builder *b);

/* Attention flattens as it spreads over more tokens. To make up for that, queries are multiplied by
 * 1 + query_growth * ln(1 + floor(position / query_step)), or if it grows smoothly,
 * 1 + query_growth * ln(max(1, (position + 1) / query_step)). */
float rope_query_scale(const struct rope *rope, uint32_t position);

/* The pair's angle for one position in radians, before its divisor. */
double rope_turn(const struct rope *rope, uint32_t pair);

#endif
