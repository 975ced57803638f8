#include "gpuworker/state/prefix_tree.h"

#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum {
    N_BUCKETS = 1 << 14, /* one for each node of a million tokens */
    MAX_CHECKPOINTS = 1024,
};

struct prefix_tree {
    struct pages *const *pages;
    struct prefix_nodes firsts; /* of all scopes */
    struct prefix_nodes buckets[N_BUCKETS];
    TAILQ_HEAD(, checkpoint) checkpoints; /* the least recently used first */
    uint32_t n_checkpoints;
};

struct prefix_tree *prefix_tree_new(struct pages *const *pages) {
    struct prefix_tree *tree = xcalloc(1, sizeof *tree);
    tree->pages = pages;
    TAILQ_INIT(&tree->checkpoints);
    return tree;
}

/* Forgetting */

static void forget_checkpoint(struct prefix_tree *tree, struct checkpoint *checkpoint) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        struct page_table *table = &checkpoint->tables[kind];
        for (uint32_t i = table->first; i < table->end; i++)
            page_forget(tree->pages[kind], page_at(table, i));
        free(table->pages);
    }
    LIST_REMOVE(checkpoint, of_node);
    TAILQ_REMOVE(&tree->checkpoints, checkpoint, of_tree);
    tree->n_checkpoints--;
    free(checkpoint->hidden);
    free(checkpoint);
}

static void forget_leaf(struct prefix_tree *tree, struct prefix_node *node) {
    for (struct checkpoint *c = LIST_FIRST(&node->checkpoints), *next; c; c = next) {
        next = LIST_NEXT(c, of_node);
        forget_checkpoint(tree, c);
    }
    if (node->page) page_forget(tree->pages[STATE_PAGED], node->page);
    if (node->of_bucket.le_prev) LIST_REMOVE(node, of_bucket);
    LIST_REMOVE(node, of_parent);
    free(node);
}

/* A context is too deep for recursion. */
static void forget_subtree(struct prefix_tree *tree, struct prefix_node *top) {
    for (struct prefix_node *node = top, *end = top->parent, *parent; node != end; node = parent) {
        while (!LIST_EMPTY(&node->children)) node = LIST_FIRST(&node->children);
        parent = node->parent;
        forget_leaf(tree, node); /* NOLINT(clang-analyzer-unix.Malloc): it leaves the list */
    }
}

void prefix_tree_free(struct prefix_tree *tree) {
    while (!LIST_EMPTY(&tree->firsts)) forget_subtree(tree, LIST_FIRST(&tree->firsts));
    free(tree);
}

static bool has_lost_a_page(const struct checkpoint *checkpoint) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        const struct page_table *table = &checkpoint->tables[kind];
        for (uint32_t i = table->first; i < table->end; i++)
            if (page_is_lost(page_at(table, i))) return true;
    }
    return false;
}

void prefix_tree_prune(struct prefix_tree *tree) {
    for (struct page *page; (page = pages_first_lost(tree->pages[STATE_PAGED]));)
        forget_subtree(tree, page->node);
    bool has_lost = false;
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        has_lost |= tree->pages[kind] && pages_first_lost(tree->pages[kind]);
    if (!has_lost) return;
    for (struct checkpoint *c = TAILQ_FIRST(&tree->checkpoints), *next; c; c = next) {
        next = TAILQ_NEXT(c, of_tree);
        if (has_lost_a_page(c)) forget_checkpoint(tree, c);
    }
}

/* Matching */

/* FNV-1a, by the token. */
static uint64_t hash_of(struct prefix_scope scope, const struct prefix_node *parent,
                        const int32_t *tokens) {
    const uint64_t prime = UINT64_C(0x100000001b3);
    uint64_t hash = parent ? parent->hash : (scope.user * prime ^ scope.salt) * prime;
    for (int i = 0; i < KERN_PAGE_SLOTS; i++) hash = (hash ^ (uint32_t)tokens[i]) * prime;
    return hash ^ hash >> 32;
}

static const struct prefix_nodes *children_of(const struct prefix_tree *tree,
                                              const struct prefix_node *parent) {
    return parent ? &parent->children : &tree->firsts;
}

/* How many of its tokens the query has in the same places. */
static uint32_t n_common(const struct prefix_node *node, const struct prefix_query *query) {
    if (node->scope.user != query->scope.user || node->scope.salt != query->scope.salt ||
        (query->needs_frames && !page_is_placed(node->page)))
        return 0;
    uint32_t first = node->index * KERN_PAGE_SLOTS, count = 0;
    while (count < node->n_tokens && first + count < query->n_tokens &&
           node->tokens[count] == query->tokens[first + count])
        count++;
    return count;
}

/* The last node that matches with all of a page, or NULL. */
static struct prefix_node *last_whole(const struct prefix_tree *tree,
                                      const struct prefix_query *query) {
    struct prefix_node *last = query->from, *node;
    for (uint32_t first = prefix_n_pages(last) * KERN_PAGE_SLOTS;
         first + KERN_PAGE_SLOTS <= query->n_tokens; first += KERN_PAGE_SLOTS) {
        uint64_t hash = hash_of(query->scope, last, query->tokens + first);
        LIST_FOREACH(node, &tree->buckets[hash % N_BUCKETS], of_bucket) {
            if (node->parent == last && n_common(node, query) == KERN_PAGE_SLOTS) break;
        }
        if (!node) break;
        last = node;
    }
    return last;
}

struct prefix_match prefix_match(const struct prefix_tree *tree, const struct prefix_query *query) {
    struct prefix_node *last = last_whole(tree, query), *node;
    uint32_t n_whole = prefix_n_pages(last) * KERN_PAGE_SLOTS;
    struct prefix_match best = {n_whole, last, NULL};
    LIST_FOREACH(node, children_of(tree, last), of_parent) {
        uint32_t n_tokens = n_whole + n_common(node, query);
        if (n_tokens > best.n_tokens) best = (struct prefix_match){n_tokens, node, NULL};
    }
    return best;
}

/* One that parts from the query may still have a checkpoint before it does. */
static struct prefix_match best_checkpoint(const struct prefix_nodes *siblings,
                                           const struct prefix_query *query) {
    struct prefix_match best = {0};
    struct prefix_node *node;
    struct checkpoint *c;
    LIST_FOREACH(node, siblings, of_parent) {
        uint32_t end = node->index * KERN_PAGE_SLOTS + n_common(node, query);
        LIST_FOREACH(c, &node->checkpoints, of_node) {
            if (c->position <= end && c->position > best.n_tokens)
                best = (struct prefix_match){c->position, node, c};
        }
    }
    return best;
}

void prefix_renew(struct prefix_tree *tree, struct checkpoint *checkpoint) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        if (checkpoint->tables[kind].pages)
            pages_renew(tree->pages[kind], &checkpoint->tables[kind]);
    TAILQ_REMOVE(&tree->checkpoints, checkpoint, of_tree);
    TAILQ_INSERT_TAIL(&tree->checkpoints, checkpoint, of_tree);
}

struct prefix_match prefix_match_checkpoint(const struct prefix_tree *tree,
                                            const struct prefix_query *query) {
    for (const struct prefix_node *parent = last_whole(tree, query);; parent = parent->parent) {
        struct prefix_match match = best_checkpoint(children_of(tree, parent), query);
        if (match.checkpoint || parent == query->from) return match;
    }
}

/* Adding */

static void keep_page(struct prefix_node *node, struct page *page) {
    node->page = page;
    page->node = node;
    page_keep(page);
}

struct prefix_node *prefix_begin(struct prefix_tree *tree, struct prefix_scope scope,
                                 struct prefix_node *parent, struct page *page) {
    struct prefix_node *node = xcalloc(1, sizeof *node);
    *node = (struct prefix_node){parent, scope, prefix_n_pages(parent), .is_growing = true};
    keep_page(node, page);
    LIST_INSERT_HEAD(parent ? &parent->children : &tree->firsts, node, of_parent);
    return node;
}

void prefix_grow(struct prefix_node *node, const int32_t *tokens, uint32_t n_tokens) {
    memcpy(node->tokens, tokens, n_tokens * sizeof *tokens);
    node->n_tokens = n_tokens;
}

static struct checkpoint *checkpoint_at(const struct prefix_node *node, uint32_t position) {
    struct checkpoint *checkpoint;
    LIST_FOREACH(checkpoint, &node->checkpoints, of_node) {
        if (checkpoint->position == position) break;
    }
    return checkpoint;
}

/* In place of any that it had there. */
static void hang(struct prefix_tree *tree, struct prefix_node *node,
                 struct checkpoint *checkpoint) {
    struct checkpoint *older = checkpoint_at(node, checkpoint->position);
    if (older) forget_checkpoint(tree, older);
    LIST_INSERT_HEAD(&node->checkpoints, checkpoint, of_node);
}

static bool covers(const struct prefix_node *run, const struct prefix_node *start) {
    return run->scope.user == start->scope.user && run->scope.salt == start->scope.salt &&
           run->n_tokens >= start->n_tokens &&
           memcmp(run->tokens, start->tokens, start->n_tokens * sizeof *run->tokens) == 0;
}

static void merge(struct prefix_tree *tree, struct prefix_node *into, struct prefix_node *leaf) {
    for (struct checkpoint *c = LIST_FIRST(&leaf->checkpoints), *next; c; c = next) {
        next = LIST_NEXT(c, of_node);
        LIST_REMOVE(c, of_node);
        hang(tree, into, c);
    }
    forget_leaf(tree, leaf);
}

struct prefix_node *prefix_finish(struct prefix_tree *tree, struct prefix_node *node) {
    bool is_whole = node->n_tokens == KERN_PAGE_SLOTS;
    for (struct prefix_node *other = LIST_FIRST(children_of(tree, node->parent)), *next; other;
         other = next) {
        next = LIST_NEXT(other, of_parent);
        if (other->is_growing) continue;
        if (!covers(other, node) || (!is_whole && page_is_lost(other->page))) {
            if (covers(node, other)) merge(tree, node, other);
            continue;
        }
        if (is_whole && other->page->n_users == 0) {
            page_forget(tree->pages[STATE_PAGED], other->page);
            keep_page(other, node->page);
        }
        merge(tree, other, node);
        return other;
    }
    node->is_growing = false;
    if (!is_whole) return node;
    node->hash = hash_of(node->scope, node->parent, node->tokens);
    LIST_INSERT_HEAD(&tree->buckets[node->hash % N_BUCKETS], node, of_bucket);
    return node;
}

void prefix_add_checkpoint(struct prefix_tree *tree, struct prefix_node *last,
                           struct checkpoint checkpoint) {
    struct checkpoint *added = xcalloc(1, sizeof *added);
    *added = checkpoint;
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        for (uint32_t i = added->tables[kind].first; i < added->tables[kind].end; i++)
            page_keep(page_at(&added->tables[kind], i));
    while (last->index * KERN_PAGE_SLOTS >= added->position) last = last->parent;
    hang(tree, last, added);
    TAILQ_INSERT_TAIL(&tree->checkpoints, added, of_tree);
    prefix_renew(tree, added);
    if (++tree->n_checkpoints > MAX_CHECKPOINTS)
        forget_checkpoint(tree, TAILQ_FIRST(&tree->checkpoints));
}
