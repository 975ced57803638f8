/* The gated delta net: a layer that keeps a matrix for each head in place of keys and values.
 * kernels.h's rules hold, and on the CPU a guess gives the same bits as if it had been certain.
 *
 * For each token, q, k and v pass a causal convolution by channel, and SiLU. q and k are then
 * divided by sqrt(sum of squares + norm_eps), and q by sqrt(head_size) too. With
 * b = sigmoid(beta) and g = decay * softplus(alpha + alpha_bias), a value head does
 *
 *     S = exp(g) S;   d = b (v - S^T k);   S = S + k d^T;   out = RMSNorm(S^T q) * silu(z)
 *
 * In Kimi's delta attention (KDA, arXiv:2510.26692) each row of S has an alpha, a bias and so a g
 * of its own, and KERN_KDA_EPS stands for norm_eps in the lengths of q and k.
 *
 * A state is every S and the convolution's last inputs. It cannot be cut back to an earlier token,
 * so only tokens that are certain advance it. The others are guesses: they form a tree below the
 * state, and leave their inputs in pages, from which a commit replays one path. */
#ifndef NTX_KERNELS_DELTA_NET_H
#define NTX_KERNELS_DELTA_NET_H

#include <stdbool.h>

#include "kernels/kernels.h"

enum {
    KERN_DELTA_TAPS = 4,
    KERN_DELTA_HEAD_SIZE = 128, /* of keys and values, as in every published model */
    KERN_DELTA_MAX_HEADS = 256,
    KERN_DELTA_MAX_GUESSES = 1024, /* in one tree */
    KERN_DELTA_PAGE_GUESSES = 8,
    KERN_DELTA_HEAD_STATE_BYTES =
        sizeof(float) * KERN_DELTA_HEAD_SIZE * (KERN_DELTA_HEAD_SIZE + 3 * (KERN_DELTA_TAPS - 1)),
};

#define KERN_KDA_EPS 1e-6f

struct kern_delta_heads {
    uint32_t n_keys, n_values; /* the second is a multiple of the first */
    bool is_tiled; /* value head h has key head h % n_keys, and not h / (n_values / n_keys) */
    bool is_kda;   /* and then n_keys is n_values */
};

/* Those of q, then k, then v. */
static inline uint32_t kern_delta_n_channels(struct kern_delta_heads heads) {
    return (2 * heads.n_keys + heads.n_values) * KERN_DELTA_HEAD_SIZE;
}

/* What one layer takes of a state, and of a page of guesses. delta_layout.h has their layouts. */
static inline size_t kern_delta_state_bytes(struct kern_delta_heads heads) {
    return (size_t)heads.n_values * KERN_DELTA_HEAD_STATE_BYTES;
}

static inline size_t kern_delta_page_bytes(struct kern_delta_heads heads) {
    size_t n_gates = heads.is_kda ? 2 + KERN_DELTA_HEAD_SIZE : 2;
    size_t size = sizeof(float) * (kern_delta_n_channels(heads) + n_gates * heads.n_values);
    return (KERN_DELTA_PAGE_GUESSES * size + KERN_ALIGN - 1) / KERN_ALIGN * KERN_ALIGN;
}

/* One layer's part of each frame of a store, which is KERN_ALIGN aligned. */
struct kern_frames {
    uint8_t *data;
    size_t stride_bytes;
};

/* What both operations need of a layer. */
struct kern_delta_layer {
    struct kern_delta_heads heads;
    const float *taps;               /* [n_channels][KERN_DELTA_TAPS], the oldest token's first */
    const float *decay, *alpha_bias; /* [n_values]; in KDA the latter has a head for each */
    float norm_eps;
    struct kern_frames states, pages;
    uint32_t has_sigmoid_gate; /* in place of silu(z) */
    float least_g; /* in KDA, or 0: g = least_g * sigmoid(-decay * (alpha + alpha_bias)) instead */
};

/* Heads that lie among others in the rows of a product. They come in n_keys groups of as many each,
 * and head i of group j starts at data + token * row_stride + j * group_stride + i * its size. That
 * is head j * (n_values / n_keys) + i of the value heads, whether or not they are tiled. */
struct kern_delta_input {
    const float *data; /* 16-byte aligned, as both strides keep it, but for beta and alpha */
    uint32_t row_stride, group_stride;
};

/* The tokens of a batch that belong to one sequence. Offsets are into `tables`. */
struct kern_delta_span {
    uint32_t first_token, n_tokens;
    uint32_t state;    /* its frame */
    uint32_t is_empty; /* the state is that before any token, whatever the frame holds */

    /* The first tokens are a chain, and advance the state; if there is none, it is not written.
     * A checkpoint is a copy of the state after `count` of them, with counts rising from 1. */
    uint32_t n_certain;
    uint32_t n_checkpoints, checkpoints_at; /* [n_checkpoints][count, frame] */

    /* The other tokens are guesses n_earlier and up; with earlier ones, no token is certain. */
    uint32_t n_earlier;
    uint32_t parents_at; /* of every guess: an earlier one, or UINT32_MAX for the state */
    uint32_t pages_at;   /* guess i is in frame tables[pages_at + i / KERN_DELTA_PAGE_GUESSES] */
};

struct kern_delta_net {
    struct kern_delta_layer layer;
    uint32_t n_tokens;
    struct kern_delta_input q, k, v, z, beta,
        alpha;         /* but for KDA's alpha, a head of the last two is one number */
    const float *norm; /* [KERN_DELTA_HEAD_SIZE] */
    float *out;        /* [n_tokens][n_values][KERN_DELTA_HEAD_SIZE] */

    uint32_t n_spans; /* in order, covering all tokens */
    const struct kern_delta_span *spans, *host_spans;
    const uint32_t *tables, *host_tables; /* those on the host are valid during the call */
    void *scratch;
};

/* Advances a state by a path of guesses, with the plain recurrence in floats. */
struct kern_delta_commit {
    struct kern_delta_layer layer;
    uint32_t state, is_empty;
    uint32_t n_guesses;    /* at least 1 */
    const uint32_t *cells; /* from the root down, each frame * KERN_DELTA_PAGE_GUESSES + place */
};

#endif
