#include "frontend/text/jinja/parser.h"

#include <stdio.h>

#include "shared/util.h"

/* From the loosest to the tightest. All group to the left, in Jinja even `**`. */
static const struct {
    enum operation first, last;
} precedence[] = {
    {OPERATION_ADD, OPERATION_SUBTRACT},
    {OPERATION_CONCAT, OPERATION_CONCAT},
    {OPERATION_MULTIPLY, OPERATION_MODULO},
    {OPERATION_POWER, OPERATION_POWER},
};

static bool is_word(const struct lexeme *lexeme, const char *words) {
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SYMBOL) &&
           str_is_among(lexeme->text, words);
}

bool parser_sees(const struct parser *parser, const char *words) {
    return is_word(parser->next, words);
}

static const struct lexeme *advance(struct parser *parser) {
    parser->vm->line = parser->next->line;
    return parser->next++;
}

bool parser_accept(struct parser *parser, const char *word) {
    return parser_sees(parser, word) && advance(parser);
}

void parser_fail(struct parser *parser, const char *wanted) {
    parser->vm->line = parser->next->line;
    if (parser->next->kind == LEXEME_END)
        vm_fail(parser->vm, "expected %s, not the end of the template", wanted);
    vm_fail(parser->vm, "expected %s, not '%.*s'", wanted, STR_QUOTED(parser->next->text));
}

void parser_expect(struct parser *parser, const char *word) {
    if (parser_accept(parser, word)) return;
    char quoted[32];
    snprintf(quoted, sizeof quoted, "'%s'", word);
    parser_fail(parser, quoted);
}

struct str parser_name(struct parser *parser) {
    if (parser->next->kind != LEXEME_NAME) parser_fail(parser, "a name");
    return advance(parser)->text;
}

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *subject) {
    struct node *node = vm_alloc(parser->vm, sizeof *node);
    *node = (struct node){.kind = kind, .line = parser->vm->line, .subject = subject};
    return node;
}

bool parser_has_item(struct parser *parser, bool is_first, const char *closing) {
    if (is_first || parser_accept(parser, ",")) return !parser_accept(parser, closing);
    parser_expect(parser, closing);
    return false;
}

static struct node *literal(struct parser *parser, struct value value) {
    struct node *node = parser_node(parser, NODE_LITERAL, NULL);
    node->literal = value;
    return node;
}

static bool sees_string(const struct parser *parser) {
    return parser->next->literal.kind == VALUE_STRING;
}

static struct node *parse_literal(struct parser *parser) {
    if (!sees_string(parser)) return literal(parser, advance(parser)->literal);
    struct writer joined = {0};
    while (sees_string(parser)) writer_add(parser->vm, &joined, advance(parser)->literal.str);
    return literal(parser, value_string(writer_str(&joined)));
}

static struct node *parse_collection(struct parser *parser, enum node_kind kind, const char *end) {
    struct node *node = parser_node(parser, kind, NULL), **tail = &node->items;
    while (parser_has_item(parser, tail == &node->items, end)) {
        struct node *last = *tail = parser_expression(parser);
        if (kind == NODE_DICT) {
            parser_expect(parser, ":");
            last = last->next = parser_expression(parser);
        }
        tail = &last->next;
    }
    return node;
}

struct node *parser_primary(struct parser *parser) {
    if (parser->next->kind == LEXEME_LITERAL) return parse_literal(parser);
    if (parser_accept(parser, "true True")) return literal(parser, value_bool(true));
    if (parser_accept(parser, "false False")) return literal(parser, value_bool(false));
    if (parser_accept(parser, "none None")) return literal(parser, value_none());
    if (parser_accept(parser, "[")) return parse_collection(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{")) return parse_collection(parser, NODE_DICT, "}");
    if (parser_accept(parser, "(")) {
        struct node *node = parser_sees(parser, ")") ? parser_node(parser, NODE_TUPLE, NULL)
                                                     : parser_tuple(parser, parser_expression);
        parser_expect(parser, ")");
        return node;
    }
    if (parser->next->kind != LEXEME_NAME) parser_fail(parser, "an expression");
    struct str name = parser_name(parser);
    struct node *node = parser_node(parser, NODE_NAME, NULL);
    node->name = name;
    return node;
}

static struct node *parse_argument(struct parser *parser) {
    bool is_keyword = parser->next->kind == LEXEME_NAME && is_word(parser->next + 1, "=");
    if (!is_keyword && !parser_sees(parser, "* **")) return parser_expression(parser);
    struct node *node = parser_node(parser, is_keyword ? NODE_KEYWORD : NODE_SPREAD, NULL);
    node->name = advance(parser)->text;
    if (is_keyword) advance(parser);
    node->subject = parser_expression(parser);
    return node;
}

/* From just after the opening bracket. */
static struct node *parse_arguments(struct parser *parser, struct node *call) {
    bool had_keyword = false;
    for (struct node **tail = &call->items; parser_has_item(parser, !call->items, ")");
         tail = &(*tail)->next) {
        *tail = parse_argument(parser);
        had_keyword |= (*tail)->kind == NODE_KEYWORD;
        if (had_keyword && (*tail)->kind != NODE_KEYWORD && (*tail)->kind != NODE_SPREAD)
            vm_fail(parser->vm, "an argument without a name follows one with a name");
    }
    return call;
}

static struct node *parse_bound(struct parser *parser) {
    return parser_sees(parser, ": ]") ? literal(parser, value_none()) : parser_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *subject) {
    struct node *node = parser_node(parser, NODE_ITEM, subject);
    if (parser_sees(parser, "]")) parser_fail(parser, "an index");
    node->items = parse_bound(parser);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        struct node *stop = node->items->next = parse_bound(parser);
        stop->next =
            parser_accept(parser, ":") ? parse_bound(parser) : literal(parser, value_none());
    }
    parser_expect(parser, "]");
    return node;
}

static struct node *parse_attribute(struct parser *parser, struct node *subject) {
    bool is_index = parser->next->literal.kind == VALUE_INT;
    struct node *node = parser_node(parser, is_index ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (is_index)
        node->items = parse_literal(parser);
    else
        node->name = parser_name(parser);
    return node;
}

static struct node *parse_postfix(struct parser *parser, struct node *node) {
    for (;;) {
        if (parser_accept(parser, "."))
            node = parse_attribute(parser, node);
        else if (parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, parser_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

struct node *parser_filter(struct parser *parser, struct node *subject) {
    struct node *node = parser_node(parser, NODE_FILTER, subject);
    node->name = parser_name(parser);
    return parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* One argument needs no brackets: `x is divisibleby 3`. */
static struct node *parse_test(struct parser *parser, struct node *subject) {
    bool negated = parser_accept(parser, "not");
    struct node *node = parser_node(parser, NODE_TEST, subject);
    node->name = parser_name(parser);
    bool starts_value = parser->next->kind == LEXEME_NAME || parser->next->kind == LEXEME_LITERAL ||
                        parser_sees(parser, "[ {");
    if (parser_accept(parser, "("))
        parse_arguments(parser, node);
    else if (starts_value && !parser_sees(parser, "else or and"))
        node->items = parse_postfix(parser, parser_primary(parser));
    return negated ? parser_node(parser, NODE_NOT, node) : node;
}

static bool accept_operation(struct parser *parser, enum operation first, enum operation last,
                             enum operation *found) {
    for (*found = first; *found <= last; ++*found)
        if (parser_accept(parser, operation_symbol(*found))) return true;
    return false;
}

static struct node *parse_signed(struct parser *parser) {
    enum operation sign;
    if (!accept_operation(parser, OPERATION_ADD, OPERATION_SUBTRACT, &sign))
        return parse_postfix(parser, parser_primary(parser));
    vm_enter(parser->vm);
    struct node *node = parser_node(parser, NODE_SIGN, parse_signed(parser));
    vm_leave(parser->vm);
    node->operation = sign;
    return node;
}

static struct node *parse_filtered(struct parser *parser) {
    for (struct node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = parser_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, parser_node(parser, NODE_CALL, node));
        else
            return node;
    }
}

static struct node *parse_arithmetic(struct parser *parser, size_t level) {
    if (level == ARRAY_SIZE(precedence)) return parse_filtered(parser);
    struct node *node = parse_arithmetic(parser, level + 1);
    enum operation operation;
    while (accept_operation(parser, precedence[level].first, precedence[level].last, &operation)) {
        node = parser_node(parser, NODE_BINARY, node);
        node->operation = operation;
        node->items = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static bool accept_comparison(struct parser *parser, enum operation *found) {
    if (!parser_sees(parser, "not") || !is_word(parser->next + 1, "in"))
        return accept_operation(parser, OPERATION_EQUAL, OPERATION_IN, found);
    parser->next += 2;
    *found = OPERATION_NOT_IN;
    return true;
}

static struct node *parse_comparison(struct parser *parser) {
    struct node *left = parse_arithmetic(parser, 0), *links = NULL;
    enum operation operation;
    for (struct node **tail = &links; accept_comparison(parser, &operation);
         tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_BINARY, NULL);
        (*tail)->operation = operation;
        (*tail)->items = parse_arithmetic(parser, 0);
    }
    if (!links) return left;
    struct node *node = parser_node(parser, NODE_COMPARISON, left);
    node->items = links;
    return node;
}

static struct node *parse_not(struct parser *parser) {
    vm_enter(parser->vm);
    struct node *node = parser_accept(parser, "not")
                            ? parser_node(parser, NODE_NOT, parse_not(parser))
                            : parse_comparison(parser);
    vm_leave(parser->vm);
    return node;
}

static struct node *parse_logic(struct parser *parser, const char *word, enum node_kind kind,
                                struct node *(*operand)(struct parser *)) {
    struct node *node = operand(parser);
    while (parser_accept(parser, word)) {
        node = parser_node(parser, kind, node);
        node->items = operand(parser);
    }
    return node;
}

static struct node *parse_and(struct parser *parser) {
    return parse_logic(parser, "and", NODE_AND, parse_not);
}

struct node *parser_or(struct parser *parser) {
    return parse_logic(parser, "or", NODE_OR, parse_and);
}

struct node *parser_expression(struct parser *parser) {
    vm_enter(parser->vm);
    struct node *node = parser_or(parser);
    while (parser_accept(parser, "if")) {
        struct node *choice = parser_node(parser, NODE_CONDITIONAL, parser_or(parser));
        choice->body = node;
        if (parser_accept(parser, "else")) choice->otherwise = parser_expression(parser);
        node = choice;
    }
    vm_leave(parser->vm);
    return node;
}

struct node *parser_tuple(struct parser *parser, struct node *(*item)(struct parser *)) {
    struct node *last = item(parser);
    if (!parser_sees(parser, ",")) return last;
    struct node *tuple = parser_node(parser, NODE_TUPLE, NULL);
    tuple->items = last;
    while (parser_accept(parser, ",") && !parser_sees(parser, ") }} %} in"))
        last = last->next = item(parser);
    return tuple;
}
