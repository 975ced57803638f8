/* The outline of an answer, as an automaton over bytes. An edge takes one byte, nothing, or a whole
 * value that fits a rule. Whoever builds it sees to it that every node can lead to a whole answer.
 */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_GRAPH_H
#define NTX_FRONTEND_TEXT_GRAMMAR_GRAPH_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/arena.h"
#include "frontend/text/grammar/rules.h"

enum { GRAPH_START = 0 };

enum node_flag {
    NODE_FREE = 1 << 0,    /* any byte may also leave the answer here */
    NODE_TEXT = 1 << 1,    /* or any that is no marker's first */
    NODE_WHOLE = 1 << 2,   /* the answer may end here */
    NODE_COMMITS = 1 << 3, /* a byte that leads here ends all other readings of the answer */
};

/* How a value is written. */
struct value_syntax {
    bool takes_quoted; /* strings as JSON has them */
    bool takes_others; /* what is no string, as JSON has it */
    bool takes_python; /* True, False and None too */

    /* Strings without escapes: between `open` and `close`, and never holding `banned`. */
    struct span open, close, banned;
    bool is_word; /* or with nothing around them: a name, without brackets or quotes */

    bool any_order;                   /* of an object's first RULE_MAX_UNORDERED properties */
    bool has_bare_keys;               /* wherever that is not ambiguous */
    const struct value_syntax *inner; /* of the values within */
};

extern const struct value_syntax VALUE_JSON;
extern const struct value_syntax VALUE_ARGUMENTS; /* the same, in any order */

enum edge_kind {
    EDGE_BYTE,
    EDGE_OPTIONAL, /* that byte or nothing */
    EDGE_VALUE,
    /* These take nothing. A reading of the answer carries a set of bits, at first empty. */
    EDGE_LINK,
    EDGE_ONCE,      /* if `bits` are not in it; adds them */
    EDGE_AFTER_ALL, /* if they all are; empties it */
};

struct graph_edge {
    uint32_t to, next; /* `next` is the node's next edge, or 0 */
    uint8_t kind, byte;
    union {
        uint64_t bits;
        struct {
            const struct rule *rule;
            const struct value_syntax *syntax;
        };
    };
};

struct graph_node {
    uint32_t first_edge; /* or 0 */
    uint32_t flags;
};

struct graph {
    struct arena arena; /* of its rules, and the count of all the work */
    struct buffer nodes, edges;
    bool may_have_sets;
};

void graph_init(struct graph *graph);
void graph_fini(struct graph *graph);

uint32_t graph_node(struct graph *graph, unsigned flags);
void graph_flag(struct graph *graph, uint32_t node, unsigned flags);
void graph_link(struct graph *graph, uint32_t from, uint32_t to);

/* Each adds a way on from a node, and returns where it ends. Texts from one node share the nodes of
 * what they begin with. In a layout, each space and line break may be left out. */
uint32_t graph_text(struct graph *graph, uint32_t from, struct span text);
uint32_t graph_layout(struct graph *graph, uint32_t from, struct span text);
uint32_t graph_value(struct graph *graph, uint32_t from, const struct rule *rule,
                     const struct value_syntax *syntax);
uint32_t graph_once(struct graph *graph, uint32_t from, uint32_t bit);
uint32_t graph_after_all(struct graph *graph, uint32_t from, uint64_t bits);

/* A copy that lives as long as the graph. */
struct value_syntax *graph_syntax(struct graph *graph, struct value_syntax syntax);

static inline const struct graph_node *graph_node_at(const struct graph *graph, uint32_t node) {
    return &LIST_ITEMS(&graph->nodes, const struct graph_node)[node];
}

static inline const struct graph_edge *graph_edge_at(const struct graph *graph, uint32_t edge) {
    return edge ? &LIST_ITEMS(&graph->edges, const struct graph_edge)[edge] : NULL;
}

#endif
