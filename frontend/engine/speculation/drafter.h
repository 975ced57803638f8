/* A source of guesses for one generation: n-grams of its own text, or the worker's draft, be that a
 * small model, an MTP layer or a part of the target. Each grows a tree of its own.
 *
 * A drafter that needs the worker borrows the generation's one call. Whatever goes wrong there only
 * leaves its tree smaller. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_DRAFTER_H
#define NTX_FRONTEND_ENGINE_SPECULATION_DRAFTER_H

#include "frontend/engine/client.h"
#include "frontend/engine/sampler.h"
#include "frontend/engine/speculation/odds.h"
#include "frontend/engine/speculation/sizing.h"
#include "frontend/engine/speculation/tree.h"
#include "frontend/text/tokens.h"

enum { DRAFTER_MAX_CHILDREN = 32 };

/* The generation, as its drafters see it. */
struct draft_context {
    struct client *client;
    struct client_call *call;
    const struct tokens *tokens; /* the prompt, then the answer so far */
    const struct sampler *sampler;
    const struct client_opening *opening; /* of the target's sequence */

    /* That sequence, and what its next step commits, for an MTP layer that drafts on it. */
    const uint32_t *sequence;
    int32_t *last_node;
};

struct draft_shape {
    uint32_t max_nodes, max_depth;
    struct sizing *sizing; /* decides how much of that to use; or NULL for all of it */
};

enum draft_status {
    DRAFT_DONE,
    DRAFT_CALLING,   /* the call is in flight; hand over its reply, and ask again */
    DRAFT_CONGESTED, /* the client is full; ask again later */
};

struct drafter {
    const struct drafter_ops *ops;
    const struct draft_context *context;
    struct odds *odds;
    struct draft_shape shape;
    struct tree tree;
    bool is_grown;
    int32_t at; /* the node that the text has come to, or TREE_NONE once it has left the tree */
    double draft_s, setup_s; /* what the tree took, and getting ready for it */
};

/* All but `grow` may be NULL. */
struct drafter_ops {
    /* Last look at the old tree. */
    void (*begin)(struct drafter *drafter);
    enum draft_status (*grow)(struct drafter *drafter);
    /* Gives up what it has on the worker. It may begin again later. */
    enum draft_status (*release)(struct drafter *drafter);
    /* Takes the reply to its call. If that is a failure, it has to be released. */
    void (*take_reply)(struct drafter *drafter);
};

/* `context` and `odds` must outlive the drafter. */
struct drafter *drafter_new_lookup(const struct draft_context *context, struct odds *odds);
struct drafter *drafter_new_model(const struct draft_context *context, struct odds *odds);
void drafter_free(struct drafter *drafter);

/* Starts a tree at the text's last token. */
void drafter_begin(struct drafter *drafter, struct draft_shape shape);

/* Follows the text down the tree, and learns from it, whether or not the nodes were verified. */
void drafter_follow(struct drafter *drafter, int32_t token);

/* For `grow`: gives a leaf its children, which get the next numbers in order. */
void drafter_branch(struct drafter *drafter, int32_t leaf, const int32_t *tokens,
                    const float *claims, uint32_t count);

#endif
