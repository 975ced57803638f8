/* Random sequences for a delta net, and ways to run them. delta_reference.h judges the results. */
#ifndef NTX_TESTS_KERNELS_DELTA_CASE_H
#define NTX_TESTS_KERNELS_DELTA_CASE_H

#include "kernels/delta_layout.h"
#include "tests/kernels/rig.h"

enum { DELTA_MAX_SPANS = 16, DELTA_MAX_CHECKPOINTS = 4 };

enum delta_values {
    VALUES_NORMAL,   /* heads range from forgetting at once to hardly ever */
    VALUES_REPEATED, /* tokens are nearly alike, so each undoes most of what the last one wrote */
    VALUES_HUGE,     /* v and S are beyond a half's range, and beta and alpha saturate */
    VALUES_TINY,     /* q and k are about as small as the epsilon, and some tokens are zeros */
    VALUES_END,
};

enum delta_tree {
    TREE_DRAFTED, /* level by level and 6 deep, as a drafter grows it */
    TREE_DEEP,    /* parents are mostly recent */
    TREE_CHAIN,
    TREE_BINARY, /* which takes the most states to walk */
    TREE_END,
};

struct delta_span_spec {
    uint32_t n_certain, n_guesses;
    enum delta_tree tree;
    bool is_empty;
    uint32_t checkpoints[DELTA_MAX_CHECKPOINTS]; /* counts, up to the first 0 */
};

struct delta_spec {
    struct kern_delta_heads heads;
    struct delta_span_spec spans[DELTA_MAX_SPANS]; /* up to the first without tokens */
    enum delta_values values;
    bool is_joined; /* a row has the inputs by key head, and not by kind */
    float least_g;  /* as in kern_delta_layer */
};

enum { INPUT_Z = DELTA_PARTS, INPUT_BETA, INPUT_ALPHA, N_INPUTS };

/* A span's tokens are its certain ones and then its guesses. Its frames follow each other: the
 * state, its checkpoints, and one that nothing may write. */
struct delta_sequence {
    struct delta_span_spec spec;
    uint32_t first_token, n_tokens, first_frame, first_page;
    uint32_t *parents; /* of the guesses */
};

/* All in host memory. Frames have room for other layers, and what is not a state is poison. */
struct delta_case {
    struct delta_spec spec;
    struct kern_delta_layer layer; /* without pages */
    float norm[DELTA_SIZE];
    uint32_t n_spans, n_tokens, n_frames, n_pages, row_size;
    struct delta_sequence spans[DELTA_MAX_SPANS];
    float *rows; /* [n_tokens][row_size] */
    struct {
        uint32_t first, group_stride;
    } inputs[N_INPUTS];
    char name[400];
};

struct delta_case *delta_case_new(const struct delta_spec *spec);
void delta_case_free(struct delta_case *c);

/* A case with one span, whose tokens are all certain: those on the way to a guess of `c`. */
struct delta_case *delta_case_of_path(const struct delta_case *c, uint32_t span, uint32_t guess);

/* Lists the guesses from the root down to one, and returns how many they are. */
uint32_t delta_path(const struct delta_sequence *s, uint32_t guess, uint32_t *path);

/* A value head's input in a token's row. */
float *delta_case_input(const struct delta_case *c, uint32_t token, int input, uint32_t head);

/* Puts a new copy of the weights and the stores on the device. The operation has no tokens. */
struct kern_delta_net delta_case_place(const struct delta_case *c, struct rig *rig);

/* An operation on the placed layer, for each span's tokens from `first`, and `count` at most. */
struct delta_pass {
    struct kern_delta_net op;
    struct kern_delta_span spans[DELTA_MAX_SPANS];
    uint32_t *tokens; /* in the case, of each of the operation's */
    uint32_t tables[];
};

struct delta_pass *delta_pass_new(const struct delta_case *c, struct rig *rig,
                                  const struct kern_delta_net *placed, uint32_t first,
                                  uint32_t count);
void delta_pass_free(struct delta_pass *pass);

/* Of the path to a guess, once a pass has stored it. */
struct kern_delta_commit delta_case_commit(const struct delta_case *c, struct rig *rig,
                                           const struct kern_delta_net *placed, uint32_t span,
                                           uint32_t guess);

/* What running a case leaves. The commits are of each span's last guess. */
struct delta_results {
    float *out;                  /* [n_tokens][n_values][DELTA_SIZE] */
    uint8_t *states, *committed; /* all frames, before the commits and after */
};

/* In passes of `step` tokens of each span, which are queued without a wait between them. */
struct delta_results delta_case_run(const struct delta_case *c, struct rig *rig,
                                    const struct kern_delta_net *placed, uint32_t step);
void delta_results_free(struct delta_results *results);

static inline size_t delta_case_width(const struct delta_case *c) { /* of a token's output */
    return (size_t)c->spec.heads.n_values * DELTA_SIZE;
}

static inline size_t delta_case_store_bytes(const struct delta_case *c) {
    return c->n_frames * c->layer.states.stride_bytes;
}

/* The first head of a frame in a copy of the store. */
static inline struct delta_state *delta_case_frame(const struct delta_case *c, uint8_t *store,
                                                   uint32_t frame) {
    return (struct delta_state *)(store + frame * c->layer.states.stride_bytes);
}

#endif
