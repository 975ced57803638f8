/* The inner loops, once for each instruction set.
 *
 * Each result is summed in an order that depends only on its own inputs, never on how many rows,
 * tokens or queries share the call. That is what makes logits independent of batches and threads.
 */
#ifndef NTX_KERNELS_CPU_ISA_H
#define NTX_KERNELS_CPU_ISA_H

#include <stdbool.h>

#include "kernels/delta_layout.h"
#include "kernels/kernels.h"

enum {
    ISA_ROWS = KERN_PAGE_SLOTS, /* the most rows of weights, or keys, in a call */
    ISA_TOKENS = 32,            /* the most tokens, or queries */
    ISA_PANEL_ROWS = 8, /* the most that are read side by side; one quantized token reads one */
    GROUP_COLS = 32,
    TILE_GROUPS = 8,
    TILE_COLS = TILE_GROUPS * GROUP_COLS,
};

/* A group whose largest magnitude is below this counts as zeros, as 127 / it would overflow. */
#define GROUP_FLOOR 0x1p-120f

/* 256 activations in groups of 32, each of them its group's scale * q, with q from -127 to 127. */
struct tile {
    int8_t q[TILE_COLS]; /* in the order that suits the instruction set */
    float scales[TILE_GROUPS];
    float sums[TILE_GROUPS];            /* of scale * q, for weights with an offset */
    int16_t half_sums[2 * TILE_GROUPS]; /* of q, over 16 columns */
};

/* out[t][r] = row r . token t. The rest of out[t] may be overwritten. */
struct dots {
    const void *rows;
    const void *next; /* as many bytes that are worth prefetching meanwhile; never read */
    enum quant_type type;
    uint32_t n_rows, n_cols, n_tokens;
    const float *floats;      /* for float types: [n_tokens][n_cols] */
    const struct tile *tiles; /* for the others: [n_cols / TILE_COLS, rounded up][n_tokens] */
    float (*out)[ISA_ROWS];
};

/* sums[t] += weights[t][r] * row r, for one row after the other. */
struct blend {
    const uint16_t *rows, *next; /* halves; `next` as above */
    uint32_t n_rows, n_cols, n_tokens;
    float (*weights)[ISA_ROWS];
    float *sums; /* [n_tokens][n_cols] */
};

/* A softmax so far: the largest score, and the sum of e^(score - most). */
struct softmax {
    float most, total;
};

/* One token of a delta net's head, as in delta_net.h. */
struct delta_step {
    const float *q, *k; /* [DELTA_SIZE] */
    float decay, beta;  /* exp(g) and b */
    float overlap;      /* q . k */
};

/* Columns and counts are multiples of 8 unless noted. No pointer needs more than its own alignment.
 */
struct isa {
    const char *name;
    void (*normalize)(const float *x, const float *gain, float eps, float *out, uint32_t n_cols);
    void (*quantize)(const float x[TILE_COLS], struct tile *tile);
    void (*dot_floats)(const struct dots *dots);
    void (*dot_tiles)(const struct dots *dots);
    void (*swiglu)(float gate[ISA_ROWS], const float *up, uint32_t count); /* in place; any count */
    void (*to_halves)(const float *x, uint16_t *out, uint32_t count);      /* saturating */

    /* Takes any number of further scores and turns each into e^(score - most). If `most` grows, the
     * n_cols sums shrink to match. */
    void (*soften)(struct softmax *softmax, float scores[ISA_ROWS], uint32_t n_scores, float *sums,
                   uint32_t n_cols);
    void (*blend)(const struct blend *blend);

    /* Advances a strip of S into `to`, which may be `from` or NULL. v and `read`, which gets the
     * new S^T q, are that strip's columns. */
    void (*delta_step)(const struct delta_step *step, const float *from, float *to, const float *v,
                       float *read);
};

extern const struct isa isa_portable;

/* NULL unless this processor has AVX2, FMA and F16C. */
const struct isa *isa_avx2(void);

/* NULL unless it has AVX-512 with VNNI too. Results have the same bits as with AVX2. */
const struct isa *isa_avx512(void);

static inline const struct isa *isa_fastest(void) {
    const struct isa *isa = isa_avx512();
    if (!isa) isa = isa_avx2();
    return isa ? isa : &isa_portable;
}

#endif
