#include "frontend/text/grammar/graph.h"

const struct value_syntax VALUE_JSON = {
    .takes_quoted = true, .takes_others = true, .inner = &VALUE_JSON};
const struct value_syntax VALUE_ARGUMENTS = {
    .takes_quoted = true, .takes_others = true, .any_order = true, .inner = &VALUE_ARGUMENTS};

void graph_init(struct graph *graph) {
    *graph = (struct graph){0};
    struct graph_edge none = {0};
    LIST_PUSH(&graph->edges, none);
    graph_node(graph, 0);
}

void graph_fini(struct graph *graph) {
    arena_fini(&graph->arena);
    buffer_fini(&graph->nodes);
    buffer_fini(&graph->edges);
}

uint32_t graph_node(struct graph *graph, unsigned flags) {
    struct graph_node node = {0, flags};
    LIST_PUSH(&graph->nodes, node);
    return LIST_COUNT(&graph->nodes, struct graph_node) - 1;
}

void graph_flag(struct graph *graph, uint32_t node, unsigned flags) {
    LIST_ITEMS(&graph->nodes, struct graph_node)[node].flags |= flags;
}

static uint32_t add_edge(struct graph *graph, uint32_t from, struct graph_edge edge) {
    struct graph_node *node = &LIST_ITEMS(&graph->nodes, struct graph_node)[from];
    edge.next = node->first_edge;
    node->first_edge = LIST_COUNT(&graph->edges, struct graph_edge);
    LIST_PUSH(&graph->edges, edge);
    graph->arena.n_steps += sizeof edge + sizeof *node;
    return edge.to;
}

void graph_link(struct graph *graph, uint32_t from, uint32_t to) {
    add_edge(graph, from, (struct graph_edge){to, .kind = EDGE_LINK});
}

static uint32_t add_byte(struct graph *graph, uint32_t from, enum edge_kind kind, uint8_t byte) {
    for (const struct graph_edge *edge =
             graph_edge_at(graph, graph_node_at(graph, from)->first_edge);
         edge; edge = graph_edge_at(graph, edge->next))
        if (edge->kind == kind && edge->byte == byte) return edge->to;
    return add_edge(graph, from,
                    (struct graph_edge){graph_node(graph, 0), .kind = kind, .byte = byte});
}

uint32_t graph_text(struct graph *graph, uint32_t from, struct span text) {
    for (size_t i = 0; i < text.size; i++) from = add_byte(graph, from, EDGE_BYTE, text.data[i]);
    return from;
}

uint32_t graph_layout(struct graph *graph, uint32_t from, struct span text) {
    for (size_t i = 0; i < text.size; i++) {
        bool is_space = text.data[i] == ' ' || text.data[i] == '\n';
        from = add_byte(graph, from, is_space ? EDGE_OPTIONAL : EDGE_BYTE, text.data[i]);
    }
    return from;
}

uint32_t graph_value(struct graph *graph, uint32_t from, const struct rule *rule,
                     const struct value_syntax *syntax) {
    struct graph_edge edge = {graph_node(graph, 0), .kind = EDGE_VALUE, .rule = rule,
                              .syntax = syntax};
    graph->may_have_sets |= rule->may_have_sets;
    return add_edge(graph, from, edge);
}

uint32_t graph_once(struct graph *graph, uint32_t from, uint32_t bit) {
    struct graph_edge edge = {graph_node(graph, 0), .kind = EDGE_ONCE, .bits = UINT64_C(1) << bit};
    return add_edge(graph, from, edge);
}

uint32_t graph_after_all(struct graph *graph, uint32_t from, uint64_t bits) {
    struct graph_edge edge = {graph_node(graph, 0), .kind = EDGE_AFTER_ALL, .bits = bits};
    return add_edge(graph, from, edge);
}

struct value_syntax *graph_syntax(struct graph *graph, struct value_syntax syntax) {
    return arena_copy(&graph->arena, (struct span){(const char *)&syntax, sizeof syntax});
}
