/* A sequence: committed tokens, and a pending tree of nodes that hangs from the last of them.
 *
 * Slot i of a sequence holds committed token i, and slot n_committed + j holds pending node j. This
 * is bookkeeping only: it touches no device. */
#ifndef NTX_GPUWORKER_STATE_SEQUENCE_H
#define NTX_GPUWORKER_STATE_SEQUENCE_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/model/state_layout.h"
#include "gpuworker/state/pages.h"
#include "shared/err.h"
#include "shared/ipc/work_proto.h"

/* Checkpoints in one pass. marks.h chooses one in 2,048 tokens, and a few for special places. */
enum { SEQUENCE_MAX_DUE = WORK_MAX_PASS_NODES / 2048 + 5 };

struct node {
    int32_t parent;
    uint32_t depth; /* its position is n_committed + depth */
    float *hidden;  /* the last layer's output, if logits or an MTP layer will need it */
};

/* A checkpoint that the present pass is to write. */
struct due_checkpoint {
    uint32_t position;
    struct page *state; /* NULL unless the model is recurrent */
};

struct rank {
    bool is_background;
    uint64_t ticket; /* the lower, the older */
};

struct sequence {
    uint32_t n_committed, n_pending;
    uint32_t n_evaluated; /* leading pending nodes whose keys and values are stored */
    uint32_t n_chain;     /* leading pending nodes that form a chain */
    uint32_t n_certain;   /* those of the chain that a commit has to keep */
    bool is_drafted;      /* the pending nodes are the MTP layer's, and no commit can keep any */
    int32_t *tokens;      /* by slot */
    struct node *nodes;
    float *hidden; /* of the last committed token, if its node had one */

    struct page_table tables[STATE_N_KINDS];
    bool is_borrowed[STATE_N_KINDS]; /* its last page is another's, who may write on in it */
    uint32_t n_due;
    struct due_checkpoint due[SEQUENCE_MAX_DUE];
    bool is_torn; /* a pass stopped half way, so its recurrent state is of no use */

    /* The scheduler's. */
    struct rank rank;
    uint64_t opened_ns;
    uint64_t active_ns;   /* when it was opened, or last answered */
    uint64_t answered_ns; /* when its last step was, or 0 */
    uint32_t n_offered;   /* its tokens when it was last offered for saving */
};

/* The tokens that are stored for good, and that its recurrent state has seen. */
static inline uint32_t sequence_n_stored(const struct sequence *seq) {
    return seq->n_committed +
           (seq->n_certain < seq->n_evaluated ? seq->n_certain : seq->n_evaluated);
}

static inline bool sequence_is_chain(const struct sequence *seq) {
    return seq->n_chain == seq->n_pending;
}

static inline uint32_t sequence_n_unevaluated(const struct sequence *seq) {
    return seq->n_pending - seq->n_evaluated;
}

struct sequence_limits {
    uint32_t ctx_size, n_vocab;
    uint32_t n_guesses;
    bool has_mtp;
};

/* Whether the whole of `step` can be done. */
int sequence_check_step(const struct sequence *seq, const struct work_step *step,
                        const struct work_node *nodes, const int32_t *rows,
                        const struct sequence_limits *limits, struct err *err);

/* Keeps the path down to `node`. Where that is not a prefix of the pending nodes, keys and values
 * must follow: it puts [from, to] slots into `moves`, and returns the number of pairs, which is
 * below both the context size and WORK_MAX_TREE_NODES. */
uint32_t sequence_commit(struct sequence *seq, int32_t node, uint32_t *moves);

void sequence_add(struct sequence *seq, const struct work_node *nodes, uint32_t n_nodes,
                  uint32_t n_guesses);

/* Drops the nodes that were added but not evaluated. */
void sequence_drop_unevaluated(struct sequence *seq);

/* Commits the evaluated chain, with or without its guesses, and drops the other nodes. Nothing has
 * to move. */
void sequence_settle(struct sequence *seq, bool with_guesses);

/* Sets a bit for the node and each of its ancestors, in a mask that starts out zero. */
void sequence_mask(const struct sequence *seq, uint32_t node, uint32_t *mask);

/* The cache takes back the pages first. */
void sequence_fini(struct sequence *seq);

#endif
