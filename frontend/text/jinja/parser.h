/* The cursor over lexemes, and the grammar of expressions, on which statements.c builds. */
#ifndef NTX_FRONTEND_TEXT_JINJA_PARSER_H
#define NTX_FRONTEND_TEXT_JINJA_PARSER_H

#include "frontend/text/jinja/syntax.h"

struct parser {
    struct vm *vm;
    const struct lexeme *next;
};

/* `words` are names or symbols, parted by spaces. */
bool parser_sees(const struct parser *parser, const char *words);
bool parser_accept(struct parser *parser, const char *word);
void parser_expect(struct parser *parser, const char *word);
struct str parser_name(struct parser *parser);
_Noreturn void parser_fail(struct parser *parser, const char *wanted);

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *subject);

/* Whether a list in brackets goes on. Takes the comma before an item, or the closing bracket. */
bool parser_has_item(struct parser *parser, bool is_first, const char *closing);

struct node *parser_primary(struct parser *parser);
struct node *parser_or(struct parser *parser); /* an expression without `if` */
struct node *parser_expression(struct parser *parser);

/* One `item`, or several with commas and no brackets. */
struct node *parser_tuple(struct parser *parser, struct node *(*item)(struct parser *));

/* From just after the bar. */
struct node *parser_filter(struct parser *parser, struct node *subject);

#endif
