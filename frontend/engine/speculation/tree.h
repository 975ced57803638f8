/* Guesses at how a text goes on. Node 0, the root, is its last certain token.
 *
 * No node is likelier than its parent, so the n likeliest nodes are a tree themselves, and of all
 * trees of n nodes the one that is expected to yield the most tokens: the sum of their chances. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_TREE_H
#define NTX_FRONTEND_ENGINE_SPECULATION_TREE_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/ipc/work_proto.h"

enum { TREE_NONE = -1 };

struct tree_node {
    int32_t token, parent, first_child, next_sibling;
    uint32_t depth;
    float chance; /* that the text takes the whole path to here */
    float claim;  /* the chance after its parent, as the drafter saw it; see odds.h */
    int32_t slot; /* its number in the draft's pending tree, or TREE_NONE */
};

/* Start from {0}. */
struct tree {
    struct tree_node *nodes;
    uint32_t n_nodes, capacity;
    uint32_t n_best, max_best;
    int32_t best[WORK_MAX_TREE_NODES]; /* the likeliest nodes, falling; parents first */
};

/* Leaves only a root. */
void tree_reset(struct tree *tree, int32_t token, uint32_t max_best);
void tree_fini(struct tree *tree);

/* Adds a child whose chance is at most its parent's, and returns its number. */
int32_t tree_add(struct tree *tree, int32_t parent, int32_t token, float chance, float claim);

/* Or TREE_NONE, also if the parent is. */
int32_t tree_child(const struct tree *tree, int32_t parent, int32_t token);

/* The chance that a new node must beat to be among the best. */
float tree_cutoff(const struct tree *tree);

/* Adds to a bare root the best nodes of `sources`, which have the same root. They are numbered by
 * falling chance. A path that several have gets the highest of its chances. */
void tree_merge(struct tree *tree, const struct tree *const *sources, uint32_t n_sources);

#endif
