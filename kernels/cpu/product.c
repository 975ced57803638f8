#include "kernels/cpu/product.h"

#include <string.h>

#include "kernels/cpu/pool.h"
#include "shared/util.h"

enum { LOOKAHEAD_BYTES = 2048 }; /* covers memory's latency */

static size_t count_tiles(uint32_t n_cols) {
    return div_up(n_cols, TILE_COLS);
}

static size_t floats_bytes(size_t n_tokens, uint32_t n_cols) {
    return round_up(n_tokens * n_cols * sizeof(float), KERN_ALIGN);
}

size_t slab_bytes(size_t n_tokens, uint32_t n_cols) {
    return floats_bytes(n_tokens, n_cols) +
           round_up(n_tokens * count_tiles(n_cols) * sizeof(struct tile), KERN_ALIGN);
}

struct token_slab slab_at(void *memory, uint32_t n_tokens, uint32_t n_cols, bool has_tiles) {
    void *tiles = (char *)memory + floats_bytes(n_tokens, n_cols);
    return (struct token_slab){n_tokens, n_cols, memory, has_tiles ? tiles : NULL};
}

struct token_slab slab_part(const struct token_slab *whole, uint32_t first_token,
                            uint32_t n_tokens) {
    struct token_slab part = *whole;
    part.n_tokens = n_tokens;
    part.floats += (size_t)first_token * part.n_cols;
    if (part.tiles) part.tiles += first_token * count_tiles(part.n_cols);
    return part;
}

void slab_quantize(const struct isa *isa, const struct token_slab *s, uint32_t token) {
    if (!s->tiles) return;
    size_t n_cols = s->n_cols, first = round_down(token, ISA_TOKENS), at = 0;
    size_t stride = min_u64(ISA_TOKENS, s->n_tokens - first);
    const float *x = s->floats + token * n_cols;
    struct tile *tile = s->tiles + first * count_tiles(s->n_cols) + (token - first);
    for (; at + TILE_COLS <= n_cols; at += TILE_COLS, tile += stride) isa->quantize(x + at, tile);
    if (at < n_cols) {
        float padded[TILE_COLS] = {0};
        memcpy(padded, x + at, (n_cols - at) * sizeof *x);
        isa->quantize(padded, tile);
    }
}

struct patch patch_first(const struct token_slab *s, uint32_t begin, uint32_t end) {
    return (struct patch){begin, (uint32_t)min_u64(ISA_ROWS, end - begin), 0,
                          (uint32_t)min_u64(ISA_TOKENS, s->n_tokens)};
}

struct patch patch_next(const struct token_slab *s, struct patch p, uint32_t end) {
    p.first_token += p.n_tokens;
    p.n_tokens = (uint32_t)min_u64(ISA_TOKENS, s->n_tokens - p.first_token);
    return p.n_tokens ? p : patch_first(s, p.first_row + p.n_rows, end);
}

void patch_multiply(const struct isa *isa, const struct token_slab *s, const struct kern_matrix *w,
                    const float *scale, const float *bias, struct patch p, float (*out)[ISA_ROWS]) {
    size_t row_bytes = quant_bytes(w->type, s->n_cols);
    const char *rows = (const char *)w->data + p.first_row * row_bytes;
    bool streams = p.n_tokens == 1 && is_quantized(w->type);
    struct token_slab tokens = slab_part(s, p.first_token, p.n_tokens);
    struct dots dots = {
        .rows = rows,
        .next = rows + (streams ? LOOKAHEAD_BYTES : ISA_PANEL_ROWS * row_bytes),
        .type = w->type,
        .n_rows = p.n_rows,
        .n_cols = s->n_cols,
        .n_tokens = p.n_tokens,
        .floats = tokens.floats,
        .tiles = tokens.tiles,
        .out = out,
    };
    (is_quantized(w->type) ? isa->dot_tiles : isa->dot_floats)(&dots);
    for (uint32_t t = 0; scale && t < p.n_tokens; t++)
        for (uint32_t r = 0; r < p.n_rows; r++) out[t][r] *= *scale;
    for (uint32_t t = 0; bias && t < p.n_tokens; t++)
        for (uint32_t r = 0; r < p.n_rows; r++) out[t][r] += bias[p.first_row + r];
}

static void clamp_for_swiglu(float *gate, float *up, uint32_t count) {
    const float limit = KERN_CLAMPED_LIMIT;
    for (uint32_t i = 0; i < count; i++) {
        float below = up[i] > limit ? limit : up[i], within = below < -limit ? -limit : below;
        gate[i] = (gate[i] > limit ? limit : gate[i]) * KERN_CLAMPED_SLOPE;
        up[i] = (within + 1) * (1 / KERN_CLAMPED_SLOPE);
    }
}

/* g sigmoid(slope g) is silu(slope g) / slope, so SwiGLU can do the rest. A NaN stays one. */
void apply_gating(const struct isa *isa, enum kern_gating gating, float gate[ISA_ROWS], float *up,
                  uint32_t count) {
    if (gating == KERN_GATING_CLAMPED) clamp_for_swiglu(gate, up, count);
    for (uint32_t i = 0; gating == KERN_GATING_GELU && i < count; i++) {
        float slope = kern_gelu_slope(gate[i]);
        gate[i] *= slope;
        up[i] /= slope;
    }
    isa->swiglu(gate, up, count);
}

void rows_prefetch(const struct kern_matrix *w, uint32_t n_cols, uint32_t first_row) {
    const char *rows = (const char *)w->data + first_row * quant_bytes(w->type, n_cols);
    for (size_t at = 0; at < LOOKAHEAD_BYTES; at += CACHE_LINE) __builtin_prefetch(rows + at);
}
