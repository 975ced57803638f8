/* Rotary position embedding: how far each pair of a head's elements turns with the position. */
#ifndef NTX_GPUWORKER_MODEL_ROPE_H
#define NTX_GPUWORKER_MODEL_ROPE_H

#include "gpuworker/model/keys.h"
#include "gpuworker/model/shards.h"

struct rope {
    uint32_t n_pairs;
    bool is_split;          /* see struct kern_attention */
    float base, scale;      /* positions are divided by the scale */
    float magnitude;        /* of the cosines and sines */
    uint32_t yarn_ctx_size; /* the context before YaRN stretched it, or 0 without YaRN */
    struct tensor divisors; /* one for each pair's frequency; n_cols is 0 if absent */
};

/* All but the divisors. */
int rope_read(struct rope *rope, const struct keys *keys, uint32_t head_size, uint32_t ctx_size,
              struct err *err);

/* The pair's angle for one position in radians, before its divisor. */
double rope_turn(const struct rope *rope, uint32_t pair);

#endif
