#include "frontend/engine/speculation/tree.h"

#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

static float chance_at(const struct tree *tree, uint32_t rank) {
    return tree->nodes[tree->best[rank]].chance;
}

float tree_cutoff(const struct tree *tree) {
    return tree->n_best < tree->max_best ? 0 : chance_at(tree, tree->n_best - 1);
}

/* It goes behind its equals, and so behind its parent. */
static void rank(struct tree *tree, int32_t node) {
    float chance = tree->nodes[node].chance;
    if (chance <= tree_cutoff(tree)) return;
    if (tree->n_best == tree->max_best) tree->n_best--;
    uint32_t low = 0;
    for (uint32_t high = tree->n_best; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (chance_at(tree, middle) >= chance)
            low = middle + 1;
        else
            high = middle;
    }
    memmove(tree->best + low + 1, tree->best + low, (tree->n_best++ - low) * sizeof *tree->best);
    tree->best[low] = node;
}

int32_t tree_add(struct tree *tree, int32_t parent, int32_t token, float chance, float claim) {
    if (tree->n_nodes == tree->capacity) {
        tree->capacity = 2 * tree->capacity + 64;
        tree->nodes = xrealloc(tree->nodes, tree->capacity, sizeof *tree->nodes);
    }
    int32_t number = (int32_t)tree->n_nodes++;
    struct tree_node *node = &tree->nodes[number];
    *node = (struct tree_node){token, parent, TREE_NONE, TREE_NONE, 0, chance, claim, TREE_NONE};
    if (parent != TREE_NONE) {
        node->depth = tree->nodes[parent].depth + 1;
        node->next_sibling = tree->nodes[parent].first_child;
        tree->nodes[parent].first_child = number;
    }
    rank(tree, number);
    return number;
}

void tree_reset(struct tree *tree, int32_t token, uint32_t max_best) {
    tree->n_nodes = tree->n_best = 0;
    tree->max_best = max_best;
    tree_add(tree, TREE_NONE, token, 1, 1);
}

void tree_fini(struct tree *tree) {
    free(tree->nodes);
}

int32_t tree_child(const struct tree *tree, int32_t parent, int32_t token) {
    int32_t child = parent == TREE_NONE ? TREE_NONE : tree->nodes[parent].first_child;
    while (child != TREE_NONE && tree->nodes[child].token != token)
        child = tree->nodes[child].next_sibling;
    return child;
}

/* How far a source of tree_merge has been taken. */
struct feed {
    const struct tree *source;
    uint32_t n_taken;
    int32_t *twins; /* for each of its nodes that was taken, that of the merged tree */
};

static struct feed *likeliest(struct feed *feeds, uint32_t count) {
    struct feed *best = NULL;
    for (struct feed *feed = feeds; feed < feeds + count; feed++) {
        if (feed->n_taken == feed->source->n_best) continue;
        if (!best ||
            chance_at(feed->source, feed->n_taken) > chance_at(best->source, best->n_taken))
            best = feed;
    }
    return best;
}

void tree_merge(struct tree *tree, const struct tree *const *sources, uint32_t n_sources) {
    struct feed *feeds = xcalloc(n_sources, sizeof *feeds);
    for (uint32_t i = 0; i < n_sources; i++)
        feeds[i] = (struct feed){sources[i], 1, xcalloc(sources[i]->n_nodes, sizeof(int32_t))};

    for (struct feed *feed;
         tree->n_nodes < tree->max_best && (feed = likeliest(feeds, n_sources));) {
        int32_t number = feed->source->best[feed->n_taken++];
        const struct tree_node *node = &feed->source->nodes[number];
        int32_t parent = feed->twins[node->parent];
        int32_t twin = tree_child(tree, parent, node->token);
        if (twin == TREE_NONE) twin = tree_add(tree, parent, node->token, node->chance, 0);
        feed->twins[number] = twin;
    }
    for (uint32_t i = 0; i < n_sources; i++) free(feeds[i].twins);
    free(feeds);
}
