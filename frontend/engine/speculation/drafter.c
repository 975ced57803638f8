#include "frontend/engine/speculation/drafter.h"

#include <math.h>
#include <stdlib.h>

#define MOST_CHANCE 0.99F /* of all of a node's children together */

void drafter_free(struct drafter *drafter) {
    if (!drafter) return;
    tree_fini(&drafter->tree);
    free(drafter);
}

void drafter_begin(struct drafter *drafter, struct draft_shape shape) {
    const struct tokens *text = drafter->context->tokens;
    if (drafter->ops->begin) drafter->ops->begin(drafter);
    tree_reset(&drafter->tree, text->ids[text->count - 1], shape.max_nodes);
    drafter->shape = shape;
    drafter->is_grown = false;
    drafter->at = 0;
    drafter->draft_s = drafter->setup_s = 0;
}

void drafter_follow(struct drafter *drafter, int32_t token) {
    if (drafter->at == TREE_NONE) return;
    const struct tree_node *nodes = drafter->tree.nodes;
    for (int32_t i = nodes[drafter->at].first_child; i != TREE_NONE; i = nodes[i].next_sibling)
        odds_record(drafter->odds, nodes[i].claim, nodes[i].token == token);
    drafter->at = tree_child(&drafter->tree, drafter->at, token);
}

void drafter_branch(struct drafter *drafter, int32_t leaf, const int32_t *tokens,
                    const float *claims, uint32_t count) {
    struct tree *tree = &drafter->tree;
    float chances[DRAFTER_MAX_CHILDREN], total = 0;
    for (uint32_t i = 0; i < count; i++) {
        chances[i] = odds_correct(drafter->odds, claims[i]);
        total += chances[i];
    }
    float scale = tree->nodes[leaf].chance * MOST_CHANCE / fmaxf(total, MOST_CHANCE);
    for (uint32_t i = 0; i < count; i++)
        tree_add(tree, leaf, tokens[i], scale * chances[i], claims[i]);
}
