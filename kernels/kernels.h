/* The operations of a forward pass, as arguments that every set of kernels takes.
 *
 * They are coarse, so that each back end can fuse as it likes. Pointers are device memory unless
 * marked, and arrays are row-major. Results depend on the arguments' values alone: never on an
 * address, on timing or on what scratch memory held. CPU results also do not depend on how tokens
 * are batched, or on the number of threads. */
#ifndef NTX_KERNELS_KERNELS_H
#define NTX_KERNELS_KERNELS_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/model/quant.h"

/* For what the host and a GPU compute alike. */
#ifdef __CUDACC__
#define KERN_INLINE static __host__ __device__ __forceinline__
#else
#define KERN_INLINE static inline
#endif

KERN_INLINE float kern_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

KERN_INLINE float kern_softplus(float x) {
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

enum {
    KERN_ALIGN = 256,      /* of every device array, and readable to the next multiple of it */
    KERN_COL_MULTIPLE = 8, /* of n_cols, besides whole blocks */
    KERN_MAX_COLS = 1 << 16,
    KERN_MAX_MATRICES = 4,
    KERN_MAX_TOP = 1024,
    KERN_MAX_HEAD_SIZE = 512,     /* and even; also of a latent */
    KERN_MAX_PLAIN_SIZE = 256,    /* larger heads have no gates, nor cells unless they are latent */
    KERN_MAX_RELATIVE_SIZE = 128, /* of a head with a relative bias */
    KERN_MAX_TURNED_SIZE = 64,    /* of what a key has besides its latent */
    KERN_MAX_KEY_SIZE = KERN_MAX_HEAD_SIZE + KERN_MAX_TURNED_SIZE,
    KERN_PAGE_SLOTS = 64,  /* tokens in a page of the KV cache */
    KERN_KV_BLOCK = 32,    /* values that share a scale in a Q8_0 cache */
    KERN_INDEX_SIZE = 128, /* of an indexer's keys and queries */
};

#define KERN_KV_Q8_MAX (127 * 512.0f) /* so that no scale * q rounds to infinity */

/* The largest operations of a model, from which a back end sizes its scratch memory. */
struct kern_limits {
    uint32_t n_tokens;
    uint32_t n_cols, n_rows; /* of any matrix; the output matrix's rows do not count */
    uint32_t n_heads, n_kv_heads, head_size;
    uint32_t n_experts, n_choices, n_embd, n_expert_ffn; /* of a mixture (mixture.h), or all 0 */
    uint32_t n_delta_keys, n_delta_values; /* heads of a delta net (delta_net.h), or 0 */
    uint32_t n_best_blocks;                /* that an indexer chooses (indexer.h), or 0 */
    uint32_t n_stack_cols;                 /* of a stack with a matrix for each head, or 0 */
    uint32_t has_capped_experts;           /* see kern_caps in mixture.h */
    uint32_t has_selection;                /* select.h scores blocks */
    uint32_t n_slots;                      /* of a sequence, with its tree */
};

/* How a GPU multiplies quantized matrices by a batch: with x in halves, with x rounded to 8 bits as
 * for a single token, or in the way that is faster on the card. */
enum kern_matmul_mode { KERN_MATMUL_AUTO, KERN_MATMUL_F16, KERN_MATMUL_INT8 };

enum kern_epilogue {
    KERN_STORE,  /* y[i] = w[i] x, for each matrix */
    KERN_ADD,    /* y[0] += w[0] x */
    KERN_SWIGLU, /* y[0] = gating(w[0] x, w[1] x) */
};

enum kern_gating {
    KERN_GATING_SILU,    /* silu(gate) * up */
    KERN_GATING_CLAMPED, /* g sigmoid(SLOPE g) (u + 1); g is at most LIMIT, and u within +-LIMIT */
    KERN_GATING_GELU,    /* g sigmoid(kern_gelu_slope(g) g) u, which is GELU's form with tanh */
};

#define KERN_CLAMPED_SLOPE 1.702f
#define KERN_CLAMPED_LIMIT 7.0f

/* 2 sqrt(2 / pi) (1 + 0.044715 g^2). The cap keeps it finite, where the sigmoid is 0 or 1 anyway.
 */
KERN_INLINE float kern_gelu_slope(float gate) {
    float slope = 1.5957691f + 0.071354816f * gate * gate;
    return slope < 64 ? slope : 64;
}

static inline bool is_quantized(enum quant_type type) {
    return quant_info(type)->block_weights > 1;
}

struct kern_matrix {
    const void *data; /* [n_rows][n_cols] in GGUF's own layout */
    enum quant_type type;
    uint32_t n_rows;
};

/* One input through up to four matrices, which may differ in type. Any finite x is fine, also far
 * beyond the range of a half. No y overlaps x. */
struct kern_matmul {
    uint32_t n_tokens, n_cols;
    const float *x;    /* [n_tokens][n_cols] */
    const float *norm; /* [n_cols], or NULL: x first goes through RMSNorm with this gain */
    float norm_eps;
    enum kern_epilogue epilogue;
    uint32_t n_matrices;
    struct kern_matrix w[KERN_MAX_MATRICES];
    float *y[KERN_MAX_MATRICES]; /* [n_tokens][w[i].n_rows] */
    void *scratch;
    const float *biases[KERN_MAX_MATRICES]; /* added to w[i] x, or NULL; none with KERN_SWIGLU */
    const float *scales[KERN_MAX_MATRICES]; /* [1], a factor of an NVFP4 w[i]; or NULL */
    enum kern_gating gating;

    /* If it is not 0, the one matrix is a stack of so many, each with a multiple of 32 rows and an
     * input of its own: x is [n_tokens][n_heads][x_stride]. It is stored, with no norm, scale
     * or bias. */
    uint32_t n_heads, x_stride; /* the latter a multiple of KERN_COL_MULTIPLE */
};

/* The plain operation for what no other fuses: y = RMSNorm(x) * gain, row by row. */
struct kern_norm {
    uint32_t n_rows, n_cols;
    const float *x;       /* [][n_cols] */
    const uint32_t *rows; /* [n_rows]: the row of x for each row of y; or NULL for the same one */
    const float *gain;    /* [n_cols]; or NULL to copy the rows as they are, adding to nothing */
    float norm_eps;
    float *y;          /* may be x, if there are no `rows` and y_stride is n_cols */
    uint32_t y_stride; /* floats from one row to the next, a multiple of KERN_COL_MULTIPLE */
    /* If it is not 0, so many rows in a row are one token's streams. Each has a gain of its own,
     * and `rows` counts in tokens. */
    uint32_t n_streams;
    uint32_t adds;      /* y += instead, and it is not x */
    const float *scale; /* [1], or NULL: a factor of that sum */
};

/* Squeezes values between -cap and cap: x = cap tanh(x / cap). */
struct kern_softcap {
    float *x;
    uint32_t count;
    float cap;
};

/* Multiplies each head by its gains, shortens it to a length of `limit` if it is longer, and then
 * multiplies it by its token's scale. */
struct kern_clip {
    uint32_t n_tokens, n_heads, head_size;
    float *x;           /* [n_tokens][n_heads][head_size] */
    const float *gains; /* [n_heads][head_size], or NULL */
    float limit;
    const float *scales; /* [n_tokens], or NULL */
};

/* `row` is token * n_heads + head. */
KERN_INLINE float kern_clip_input(const struct kern_clip *op, size_t row, size_t i) {
    float gain = op->gains ? op->gains[row % op->n_heads * op->head_size + i] : 1;
    return op->x[row * op->head_size + i] * gain;
}

KERN_INLINE float kern_clip_factor(const struct kern_clip *op, size_t row, float squares) {
    float scale = op->scales ? op->scales[row / op->n_heads] : 1;
    return fminf(op->limit / (sqrtf(squares) + 1e-6f), 1) * scale;
}

KERN_INLINE uint32_t kern_norm_stream(const struct kern_norm *op, uint32_t row) {
    return op->n_streams ? row % op->n_streams : 0;
}

/* The row of x for a row of y. */
KERN_INLINE uint32_t kern_norm_source(const struct kern_norm *op, uint32_t row) {
    uint32_t n_streams = op->n_streams ? op->n_streams : 1;
    return op->rows ? op->rows[row / n_streams] * n_streams + row % n_streams : row;
}

/* The paged KV cache is planes, as [page][layer][key, value][kv head], so it grows at its end. A
 * plane has a row for each slot, filled up with zeros. Slots that were never stored hold anything,
 * NaNs too. A key's elements that turn together lie side by side, also if RoPE is split.
 *
 * In F16 a plane is halves[slot][row], which saturate at HALF_MAX. In Q8_0 it is int8_t
 * q[slot][row] and then halves scale[slot][block], apart so that rows stay aligned. A value
 * saturates at KERN_KV_Q8_MAX, and counts as scale * q rounded to a half.
 *
 * A latent cache has one KV head and no planes of values: a key ends with its value, the latent.
 * What comes before that is the part that turns. Both sizes are multiples of 8. */
struct kern_kv {
    void *data;
    uint32_t n_layers, n_kv_heads, head_size;
    enum quant_type type; /* QUANT_F16 or QUANT_Q8_0 */
    uint32_t has_index;   /* a page ends with an indexer's halves[layer][slot][KERN_INDEX_SIZE] */
    uint32_t latent_size; /* or 0 */
    uint32_t n_extra;     /* a multiple of 8. Last come halves[slot][n_extra], for all layers. */
};

KERN_INLINE uint32_t kern_kv_value_size(const struct kern_kv *kv) {
    return kv->latent_size ? kv->latent_size : kv->head_size;
}

static inline uint32_t kern_kv_n_sides(const struct kern_kv *kv) { /* keys, and perhaps values */
    return kv->latent_size ? 1 : 2;
}

static inline uint32_t kern_kv_row_size(const struct kern_kv *kv) { /* in values */
    uint32_t step = kv->type == QUANT_Q8_0 ? KERN_KV_BLOCK : 8;
    return (kv->head_size + step - 1) / step * step;
}

static inline size_t kern_kv_plane_bytes(const struct kern_kv *kv) {
    size_t count = (size_t)KERN_PAGE_SLOTS * kern_kv_row_size(kv);
    return kv->type == QUANT_Q8_0 ? count + count / KERN_KV_BLOCK * sizeof(uint16_t)
                                  : count * sizeof(uint16_t);
}

static inline size_t kern_kv_layer_bytes(const struct kern_kv *kv) { /* within one page */
    return kern_kv_plane_bytes(kv) * kern_kv_n_sides(kv) * kv->n_kv_heads;
}

static inline size_t kern_kv_index_at(const struct kern_kv *kv, uint32_t layer) { /* likewise */
    size_t index_bytes = kv->has_index ? sizeof(uint16_t) * KERN_PAGE_SLOTS * KERN_INDEX_SIZE : 0;
    return kv->n_layers * kern_kv_layer_bytes(kv) + layer * index_bytes;
}

static inline size_t kern_kv_extra_at(const struct kern_kv *kv) {
    return kern_kv_index_at(kv, kv->n_layers);
}

static inline size_t kern_kv_page_bytes(const struct kern_kv *kv) {
    return kern_kv_extra_at(kv) + sizeof(uint16_t) * KERN_PAGE_SLOTS * kv->n_extra;
}

/* A row of halves for each cell, which is page * KERN_PAGE_SLOTS + slot. */
struct kern_rows {
    uint16_t *data;
    size_t page_halves;
    uint32_t slot_halves;
};

KERN_INLINE uint16_t *kern_row_at(const struct kern_rows *rows, size_t cell) {
    return rows->data + cell / KERN_PAGE_SLOTS * rows->page_halves +
           cell % KERN_PAGE_SLOTS * rows->slot_halves;
}

/* Those from element `first` of each slot's extra halves. */
static inline struct kern_rows kern_kv_extra(const struct kern_kv *kv, uint32_t first) {
    struct kern_rows rows = {(uint16_t *)((char *)kv->data + kern_kv_extra_at(kv)) + first,
                             kern_kv_page_bytes(kv) / sizeof(uint16_t), kv->n_extra};
    return rows;
}

/* Where a compressed key lies (compress.h). A cell of such a key has this, plus 1, in its top bits.
 */
enum kern_key_place { KERN_KEY_STORED, KERN_KEY_PENDING, KERN_KEY_PLACES };
enum { KERN_CELL_BITS = 30 };

KERN_INLINE uint16_t *kern_compressed_row(const struct kern_rows *places, uint32_t cell) {
    return kern_row_at(&places[(cell >> KERN_CELL_BITS) - 1], cell % (1u << KERN_CELL_BITS));
}

/* The tokens of a batch that belong to one sequence. Its slot s lies in page
 * tables[pages_at + s / KERN_PAGE_SLOTS]. Token i of the span is stored in slot first_slot + i and
 * sees the slots up to its own. In a tree it sees slot tree_slot + j only if bit j of its mask is
 * set; the mask is mask_words words from tables[masks_at + i * mask_words], lowest bit first. */
struct kern_span {
    uint32_t first_token, n_tokens;
    uint32_t first_slot, pages_at;
    uint32_t tree_slot, masks_at, mask_words; /* mask_words is 0 for a chain */
};

/* How many slots from `slot` on the span's token i sees. Its own is one of them. */
KERN_INLINE uint32_t kern_span_n_seen(const struct kern_span *span, const uint32_t *tables,
                                      uint32_t i, uint32_t slot) {
    uint32_t end = span->first_slot + i + 1;
    if (!span->mask_words) return end - slot;
    const uint32_t *mask = tables + span->masks_at + (size_t)i * span->mask_words;
    uint32_t count = slot < span->tree_slot ? span->tree_slot - slot : 0;
    for (uint32_t node = slot + count - span->tree_slot; span->tree_slot + node < end; node++)
        count += mask[node / 32] >> node % 32 & 1;
    return count;
}

/* What attention has in place of RoPE, if `table` is not NULL. A query's score for the key that
 * lies d tokens back gains terms . table[d], if the table goes that far. Its heads are at most
 * KERN_MAX_RELATIVE_SIZE, and of the other options it has only a window and norms_values. */
struct kern_relative {
    uint32_t n_terms, n_distances; /* the former a multiple of 4 */
    const float *table;            /* [n_distances][n_terms] */
    const float *terms;            /* [n_tokens][n_heads][n_terms] */
    const float *sinks;            /* [n_tokens][n_heads] */
    const float *gates;            /* as out, which their sigmoids multiply */
};

/* `query` is token * n_heads + head. */
KERN_INLINE float kern_relative_bias(const struct kern_relative *r, size_t query, size_t distance) {
    float sum = 0;
    for (size_t i = 0; distance < r->n_distances && i < r->n_terms; i++)
        sum += r->terms[query * r->n_terms + i] * r->table[distance * r->n_terms + i];
    return sum;
}

/* Rotates q and k, stores k and v in the cache, and attends. It may overwrite q, and v may be k.
 * If q and out are NULL it only stores k and v, with the same bits. */
struct kern_attention {
    uint32_t n_tokens, n_heads; /* any multiple of kv.n_kv_heads */
    float *q;                   /* [n_tokens][n_heads][head_size] */
    float *k, *v;               /* [n_tokens][n_kv_heads][head_size] */
    float *out;                 /* as q */
    float scale;                /* of the scores */

    uint32_t n_rope_pairs; /* a head's elements 2i and 2i + 1 turn together, for i below this */
    const float *rope;     /* [n_tokens][n_rope_pairs][cosine, sine] */

    struct kern_kv kv;
    uint32_t layer;
    uint32_t n_spans; /* in order, covering all tokens */
    const struct kern_span *spans;
    const struct kern_span *host_spans; /* the same in host memory, valid during the call */
    const uint32_t *tables;
    void *scratch;

    uint32_t is_rope_split;       /* it is elements i and i + n_rope_pairs that turn together */
    const float *q_norm, *k_norm; /* [head_size], or both NULL: RMSNorm of each head, before RoPE */
    float norm_eps;
    const float *sinks; /* [n_heads], or NULL: one more score in the softmax, which has no value */
    /* A sliding window: no token sees a slot below its first_slots[token], or NULL. Among the
     * tokens of a chain they never fall, and none is above the token's own slot. Pages wholly below
     * all first slots of a span may be gone, and their entries in the table hold anything. */
    const uint32_t *first_slots, *host_first_slots;
    const float *query_scales; /* [n_tokens], or NULL: factors of q, which has no norm or gates */
    /* Each head of q is followed by as many gates, whose sigmoids multiply its output: q is
     * [n_tokens][n_heads][2][head_size], and out keeps its shape. */
    uint32_t is_gated;
    /* Sparse attention, or NULL. A token's row is a count of at least 1, and then the cells that it
     * sees in place of any others. It has no window, and only with a latent cache sinks. */
    const uint32_t *cells; /* [n_tokens][cells_stride] */
    uint32_t cells_stride;
    uint32_t norms_values; /* each head of v goes through RMSNorm, with no gain */

    /* With a latent cache, the heads of q, v and out have the latent's size, and out may be q. The
     * parts that turn, all in adjacent pairs, are k and this. There are no norms or query_scales.
     */
    const float *q_turned; /* [n_tokens][n_heads][q_turned_stride], aligned to two floats */
    uint32_t q_turned_stride;

    struct kern_relative relative;

    /* With a latent cache whose size is a multiple of KERN_KV_BLOCK, cells may be of these too. */
    struct kern_rows compressed[KERN_KEY_PLACES];
};

/* Copies slots in all layers, one move after the other. */
struct kern_kv_move {
    struct kern_kv kv;
    uint32_t n_moves;
    const uint32_t *cells; /* [n_moves][from, to] */
};

struct kern_candidate {
    int32_t token;
    float logit;
};

/* The best of each row of logits. A row of `out` is a double, the log of the row's sum of
 * exponentials or 0 if that is not wanted, and then n_top candidates: falling, the lower token
 * first in a tie. If the row holds a NaN, which no order could show, the first token is -1. */
struct kern_top {
    uint32_t n_rows, n_cols;
    uint32_t n_top; /* from 1 to n_cols, and at most KERN_MAX_TOP */
    uint32_t wants_log_sum;
    const float *logits;
    void *out;
};

static inline size_t kern_top_row_bytes(uint32_t n_top) {
    return sizeof(double) + n_top * sizeof(struct kern_candidate);
}

#endif
