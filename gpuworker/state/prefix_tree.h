/* The runs of tokens whose state is stored, as a tree with a node for each page of the KV cache.
 *
 * A whole node is found by a hash of its parent and its tokens. A run's last node may be shorter,
 * and is found among its siblings. Nodes keep their pages, wherever pages.h has put those.
 *
 * Keys and values serve a prompt however early it parts from them. Windowed and recurrent state do
 * not, so such a model resumes only at a checkpoint, which hangs on the node of its last token. */
#ifndef NTX_GPUWORKER_STATE_PREFIX_TREE_H
#define NTX_GPUWORKER_STATE_PREFIX_TREE_H

#include "gpuworker/model/state_layout.h"
#include "gpuworker/state/pages.h"

/* Nobody finds the prefixes of another scope: how much is cached would tell what they wrote. */
struct prefix_scope {
    uint64_t user, salt;
};

struct checkpoint {
    uint32_t position; /* the number of tokens before it */
    /* The pages of each kind that a sequence has there, but for the tree's own and any guesses. */
    struct page_table tables[STATE_N_KINDS];
    float *hidden; /* as in struct sequence */

    LIST_ENTRY(checkpoint) of_node;
    TAILQ_ENTRY(checkpoint) of_tree;
};

LIST_HEAD(prefix_nodes, prefix_node);

struct prefix_node {            /* others only read it */
    struct prefix_node *parent; /* NULL for a run's first page */
    struct prefix_scope scope;
    uint32_t index; /* of its page in the run */
    uint32_t n_tokens;
    int32_t tokens[KERN_PAGE_SLOTS];
    struct page *page;
    bool is_growing; /* a sequence is still writing in that */

    uint64_t hash; /* once it is whole */
    struct prefix_nodes children;
    LIST_ENTRY(prefix_node) of_parent, of_bucket;
    LIST_HEAD(, checkpoint) checkpoints;
};

/* Of the run that ends with `last`, which may be NULL. */
static inline uint32_t prefix_n_pages(const struct prefix_node *last) {
    return last ? last->index + 1 : 0;
}

struct prefix_tree;

/* `pages` has one for each kind of state, or NULL. */
struct prefix_tree *prefix_tree_new(struct pages *const *pages);
void prefix_tree_free(struct prefix_tree *tree);

/* Forgets the nodes and checkpoints whose pages were lost. Call it before matching; it costs
 * nothing if none were. */
void prefix_tree_prune(struct prefix_tree *tree);

struct prefix_query {
    struct prefix_scope scope;
    const int32_t *tokens;
    uint32_t n_tokens;
    bool needs_frames; /* pages that have spilled do not count */
    struct prefix_node
        *from; /* NULL, or a whole node that is known to match, and to search below */
};

struct prefix_match {
    uint32_t n_tokens;
    struct prefix_node *node;      /* that holds the last of them, or NULL */
    struct checkpoint *checkpoint; /* from prefix_match_checkpoint */
};

/* The longest start of the query that has keys and values, and the longest with a checkpoint. */
struct prefix_match prefix_match(const struct prefix_tree *tree, const struct prefix_query *query);
struct prefix_match prefix_match_checkpoint(const struct prefix_tree *tree,
                                            const struct prefix_query *query);

/* Makes it the last to be lost. */
void prefix_renew(struct prefix_tree *tree, struct checkpoint *checkpoint);

/* A sequence adds a page in three steps, and must use it and all its ancestors' meanwhile. */
struct prefix_node *prefix_begin(struct prefix_tree *tree, struct prefix_scope scope,
                                 struct prefix_node *parent, struct page *page);
void prefix_grow(struct prefix_node *node, const int32_t *tokens, uint32_t n_tokens);
/* If a sibling has the same tokens, or more, that one takes the node's place and is returned. A
 * whole one also takes the node's page, unless somebody is using its own. */
struct prefix_node *prefix_finish(struct prefix_tree *tree, struct prefix_node *node);

/* Hangs a checkpoint on `last` or on the ancestor that holds its last token. It keeps the pages,
 * and takes over the arrays. */
void prefix_add_checkpoint(struct prefix_tree *tree, struct prefix_node *last,
                           struct checkpoint checkpoint);

#endif
