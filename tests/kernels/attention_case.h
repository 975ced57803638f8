/* Random attention problems, and their reference in float64. */
#ifndef NTX_TESTS_KERNELS_ATTENTION_CASE_H
#define NTX_TESTS_KERNELS_ATTENTION_CASE_H

#include "tests/kernels/rig.h"

enum { ATTENTION_MAX_SPANS = 6 };

enum attention_input {
    ATTEND_NORMAL,
    ATTEND_HUGE_SCORES, /* from q and k that fit halves */
    ATTEND_HUGE_Q,      /* with k so small that the scores are ordinary */
    ATTEND_HUGE_ALL,    /* k and v saturate */
    ATTEND_END,
};

enum attention_feature {
    WITH_SPLIT_ROPE = 1,
    WITH_SCALED_ROPE = 2, /* turns that also stretch, as YaRN's do */
    WITH_NORMS = 4,
    WITH_SINKS = 8,
    WITH_GATES = 16,
    WITH_ALL = 31, /* of those above */
    WITH_NORMED_VALUES = 32,
    WITH_LATENT = 64, /* the pairs that do not turn; with one KV head, and only with cells sinks */
    WITH_RELATIVE = 128,   /* with no RoPE, and no other feature but normed values */
    WITH_COMPRESSED = 256, /* with a latent and cells: most stored keys are listed as compressed */
};

struct span_spec {
    uint32_t depth, n_tokens; /* slots that are already stored, and new ones */
    uint32_t n_nodes;         /* how many of all those slots, from the last, form a random tree */
};

struct attention_spec {
    uint32_t n_kv_heads, group, head_size; /* group: query heads for each KV head */
    uint32_t n_unturned_pairs;
    enum attention_input input;
    struct span_spec spans[ATTENTION_MAX_SPANS]; /* up to the first without tokens */
    bool is_q8;
    uint32_t features; /* attention_feature flags */
    uint32_t window;   /* the most slots that a token sees, or 0 for all */
    uint32_t one_in;   /* if not 0, a token is given its own cell and about so few of the others */
};

/* The operation is in host memory. Its pages are shuffled, and the cache is poison wherever the
 * spans have stored nothing, also in the other layers, and below all of a span's windows.
 * On the device, the table names no page that is wholly below those. With a latent, q and k are
 * whole heads here, and are cut into their parts on the way to the device. */
struct attention_case {
    struct kern_attention op;
    struct kern_span spans[ATTENTION_MAX_SPANS];
    uint32_t *tables;
    size_t n_table_words, n_pages;
    uint32_t one_in;
    bool has_compressed;
    char name[256];
};

struct attention_case *attention_case_new(const struct attention_spec *spec);
void attention_case_free(struct attention_case *c);

/* Puts a new copy of all arrays on the device. */
struct kern_attention attention_case_place(const struct attention_case *c, struct rig *rig);

/* Compares the cache and the output of an operation that has run once with the reference. */
bool attention_case_check(const struct attention_case *c, struct rig *rig,
                          const struct kern_attention *op);

/* Whether the slot is on the path to the span's token `index`, inside its window or not. */
bool attention_case_follows(const struct attention_case *c, const struct kern_span *span,
                            uint32_t index, uint32_t slot);

uint32_t attention_case_cell(const struct attention_case *c, const struct kern_span *span,
                             uint32_t slot);

/* Where a row and its scales lie in the cache, in bytes. */
struct kv_row {
    size_t at, size, scales_at, scales_size;
};

/* `side` is 0 for keys and 1 for values. */
struct kv_row kv_row_find(const struct kern_kv *kv, uint32_t cell, uint32_t layer, uint32_t side,
                          uint32_t head);

#endif
