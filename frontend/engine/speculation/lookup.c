/* Guesses that the text goes on as it did wherever its last tokens came before. Each such place
 * votes for its next token, with the square of the length that matches. */
#include "frontend/engine/speculation/drafter.h"
#include "shared/util.h"

enum {
    MAX_MATCHES = DRAFTER_MAX_CHILDREN,
    MAX_LENGTH = 16, /* a longer match says no more */

    /* For a token that none of them has. On the high side, since the sizing is hopeful about costs
     * that it has not measured: a match of one token must not be enough to try them. */
    VOTES_AGAINST = 16,
};

#define LEAST_CHANCE 0.002F /* of a node that gets children */

struct lookup_match {
    size_t next; /* where in the text its continuation starts */
    uint32_t length;
};

struct matches {
    uint32_t count;
    struct lookup_match all[MAX_MATCHES];
};

/* The longest, and of those the latest. */
static struct matches find_matches(const struct tokens *text) {
    struct matches found = {0};
    const int32_t *end = text->ids + text->count;
    for (size_t next = text->count - 1; next > 0; next--) {
        uint32_t length = 0;
        while (length < min_u64(next, MAX_LENGTH) &&
               text->ids[next - 1 - length] == *(end - 1 - length))
            length++;
        if (length <= found.all[MAX_MATCHES - 1].length) continue;
        if (found.count < MAX_MATCHES) found.count++;
        uint32_t at = found.count - 1;
        for (; at > 0 && found.all[at - 1].length < length; at--) found.all[at] = found.all[at - 1];
        found.all[at] = (struct lookup_match){next, length};
        if (found.all[MAX_MATCHES - 1].length == MAX_LENGTH) break;
    }
    return found;
}

/* A continuation that reaches the end of the text has become a loop. */
static int32_t token_after(const struct tokens *text, struct lookup_match match, uint32_t depth) {
    return text->ids[match.next + depth % (text->count - match.next)];
}

/* Gives `leaf` the children that its matches vote for, and moves each match on to its child. */
static void vote(struct drafter *drafter, const struct matches *matches, int32_t *leaves,
                 int32_t leaf) {
    uint32_t depth = drafter->tree.nodes[leaf].depth, count = 0;
    int32_t tokens[MAX_MATCHES], first = (int32_t)drafter->tree.n_nodes;
    float claims[MAX_MATCHES] = {0}, total = VOTES_AGAINST;
    for (uint32_t i = 0; i < matches->count; i++) {
        if (leaves[i] != leaf) continue;
        uint32_t child = 0;
        tokens[count] = token_after(drafter->context->tokens, matches->all[i], depth);
        while (tokens[child] != tokens[count]) child++;
        if (child == count) count++;
        float length = (float)min_u64(matches->all[i].length + depth, MAX_LENGTH);
        claims[child] += length * length;
        total += length * length;
        leaves[i] = first + (int32_t)child;
    }
    for (uint32_t i = 0; i < count; i++) claims[i] /= total;
    drafter_branch(drafter, leaf, tokens, claims, count);
}

static enum draft_status grow(struct drafter *drafter) {
    struct matches matches = find_matches(drafter->context->tokens);
    int32_t leaves[MAX_MATCHES] = {0}; /* how far each match has been followed */
    for (uint32_t i = 0; i < matches.count; i++) {
        while (drafter->tree.nodes[leaves[i]].depth < drafter->shape.max_depth &&
               drafter->tree.nodes[leaves[i]].chance >= LEAST_CHANCE)
            vote(drafter, &matches, leaves, leaves[i]);
    }
    return DRAFT_DONE;
}

struct drafter *drafter_new_lookup(const struct draft_context *context, struct odds *odds) {
    static const struct drafter_ops ops = {.grow = grow};
    struct drafter *drafter = xcalloc(1, sizeof *drafter);
    *drafter = (struct drafter){&ops, context, odds, .at = TREE_NONE};
    return drafter;
}
