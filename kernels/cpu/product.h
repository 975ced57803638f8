/* What matrix products and experts share: tokens made ready for the inner loops, and a patch of
 * their product with a matrix. */
#ifndef NTX_KERNELS_CPU_PRODUCT_H
#define NTX_KERNELS_CPU_PRODUCT_H

#include "kernels/cpu/isa.h"

enum {
    SLAB_TOKENS = 4 * ISA_TOKENS, /* hides reading the weights, and its tiles stay cached */
    STRIP_ROWS = 16,              /* what threads share out: a cache line of outputs */
};

/* Tokens that go through the same weights. */
struct token_slab {
    uint32_t n_tokens, n_cols;
    float *floats;      /* [n_tokens][n_cols] */
    struct tile *tiles; /* for each ISA_TOKENS as in dots; NULL if no matrix is quantized */
};

/* slab_at lays a slab out in that many bytes, which are a multiple of KERN_ALIGN. */
size_t slab_bytes(size_t n_tokens, uint32_t n_cols);
struct token_slab slab_at(void *memory, uint32_t n_tokens, uint32_t n_cols, bool has_tiles);

/* A slab of its own, in the memory of some of the tokens. */
struct token_slab slab_part(const struct token_slab *whole, uint32_t first_token,
                            uint32_t n_tokens);

/* Makes a token's tiles, if there are any, from its floats. */
void slab_quantize(const struct isa *isa, const struct token_slab *s, uint32_t token);

/* A piece of an output, small enough for a call of the inner loops. */
struct patch {
    uint32_t first_row, n_rows, first_token, n_tokens;
};

/* Steps through rows `begin` to `end` for all tokens, until a patch has no rows. */
struct patch patch_first(const struct token_slab *s, uint32_t begin, uint32_t end);
struct patch patch_next(const struct token_slab *s, struct patch p, uint32_t end);

/* out[t][r] is for the patch's token t and row r. `scale` is one factor and `bias` is
 * [w->n_rows]; either may be NULL. */
void patch_multiply(const struct isa *isa, const struct token_slab *s, const struct kern_matrix *w,
                    const float *scale, const float *bias, struct patch p, float (*out)[ISA_ROWS]);

/* Leaves the result in `gate`, and may overwrite `up`. */
void apply_gating(const struct isa *isa, enum kern_gating gating, float gate[ISA_ROWS], float *up,
                  uint32_t count);

/* patch_multiply fetches ahead of where it reads. This fetches what it would begin with. */
void rows_prefetch(const struct kern_matrix *w, uint32_t n_cols, uint32_t first_row);

#endif
