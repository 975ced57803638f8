/* The grammar of tags. */
#include "frontend/text/jinja/parser.h"
#include "frontend/text/jinja/syntax.h"

static struct node *parse_statement(struct parser *parser);

/* Stops at the name of a tag that is among `ends`, or if that is NULL at the end of the source. */
static struct node *parse_statements(struct parser *parser, const char *ends) {
    struct node *first = NULL;
    vm_enter(parser->vm);
    for (struct node **tail = &first; parser->next->kind != LEXEME_END; tail = &(*tail)->next) {
        parser->vm->line = parser->next->line;
        if (parser->next->kind == LEXEME_TEXT) {
            *tail = parser_node(parser, NODE_PRINT, parser_node(parser, NODE_LITERAL, NULL));
            (*tail)->subject->literal = value_string(parser->next++->text);
        } else if (parser_accept(parser, "{{")) {
            *tail = parser_node(parser, NODE_PRINT, parser_tuple(parser, parser_expression));
            parser_expect(parser, "}}");
        } else {
            parser_expect(parser, "{%");
            if (ends && parser_sees(parser, ends)) break;
            *tail = parse_statement(parser);
            parser_expect(parser, "%}");
        }
    }
    vm_leave(parser->vm);
    return first;
}

/* From the end of the opening tag to the name of one of `ends`. */
static struct node *parse_branch(struct parser *parser, const char *ends) {
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    return parse_statements(parser, ends);
}

static struct node *parse_body(struct parser *parser, const char *end) {
    struct node *body = parse_branch(parser, end);
    parser_expect(parser, end);
    return body;
}

static struct node *parse_if(struct parser *parser) {
    struct node *first = NULL, **tail = &first;
    do {
        *tail = parser_node(parser, NODE_IF, parser_tuple(parser, parser_or));
        (*tail)->body = parse_branch(parser, "elif else endif");
        tail = &(*tail)->otherwise;
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) *tail = parse_branch(parser, "endif");
    parser_expect(parser, "endif");
    return first;
}

static void check_target(struct parser *parser, const struct node *target) {
    if (target->kind != NODE_NAME && target->kind != NODE_TUPLE)
        vm_fail(parser->vm, "only a name can be assigned to");
    for (const struct node *item = target->items; item; item = item->next)
        check_target(parser, item);
}

static struct node *parse_target(struct parser *parser) {
    struct node *target = parser_primary(parser);
    check_target(parser, target);
    return target;
}

/* `set` can also assign to an attribute of a namespace. */
static struct node *parse_set_target(struct parser *parser) {
    struct node *target = parse_target(parser);
    if (target->kind != NODE_NAME || !parser_accept(parser, ".")) return target;
    target = parser_node(parser, NODE_ATTRIBUTE, target);
    target->name = parser_name(parser);
    return target;
}

static struct node *parse_for(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_FOR, NULL);
    node->target = parser_tuple(parser, parse_target);
    parser_expect(parser, "in");
    node->subject = parser_tuple(parser, parser_or);
    if (parser_accept(parser, "if")) node->items = parser_expression(parser);
    node->recursive = parser_accept(parser, "recursive");
    node->body = parse_branch(parser, "else endfor");
    if (parser_accept(parser, "else")) node->otherwise = parse_branch(parser, "endfor");
    parser_expect(parser, "endfor");
    return node;
}

/* The text of a block, passed through the filters of its opening tag. */
static struct node *parse_capture(struct parser *parser, bool starts_with_filter, const char *end) {
    struct node *capture = parser_node(parser, NODE_CAPTURE, NULL);
    struct node *node = starts_with_filter ? parser_filter(parser, capture) : capture;
    while (parser_accept(parser, "|")) node = parser_filter(parser, node);
    capture->body = parse_body(parser, end);
    return node;
}

static struct node *parse_set(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_SET, NULL);
    node->target = parser_tuple(parser, parse_set_target);
    node->subject = parser_accept(parser, "=") ? parser_tuple(parser, parser_expression)
                                               : parse_capture(parser, false, "endset");
    return node;
}

static struct node *parse_filter_block(struct parser *parser) {
    return parser_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

/* From just after the opening bracket. */
static void parse_parameters(struct parser *parser, struct node *macro) {
    bool had_default = false;
    for (struct node **tail = &macro->items; parser_has_item(parser, !macro->items, ")");
         tail = &(*tail)->next) {
        *tail = parser_node(parser, NODE_KEYWORD, NULL);
        (*tail)->name = parser_name(parser);
        if (parser_accept(parser, "="))
            (*tail)->subject = parser_expression(parser);
        else if (had_default)
            vm_fail(parser->vm, "a parameter without a default follows one with a default");
        had_default = (*tail)->subject;
    }
}

static struct node *parse_macro(struct parser *parser) {
    struct node *macro = parser_node(parser, NODE_MACRO, NULL);
    struct node *node = parser_node(parser, NODE_SET, macro);
    node->target = parser_node(parser, NODE_NAME, NULL);
    node->target->name = macro->name = parser_name(parser);
    parser_expect(parser, "(");
    parse_parameters(parser, macro);
    macro->body = parse_body(parser, "endmacro");
    return node;
}

static struct node *parse_call_block(struct parser *parser) {
    struct node *caller = parser_node(parser, NODE_MACRO, NULL);
    caller->name = str_of("caller");
    if (parser_accept(parser, "(")) parse_parameters(parser, caller);
    struct node *call = parser_expression(parser);
    if (call->kind != NODE_CALL) vm_fail(parser->vm, "'call' needs a call");
    call->body = caller;
    caller->body = parse_body(parser, "endcall");
    return parser_node(parser, NODE_PRINT, call);
}

static struct node *parse_with(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_WITH, NULL);
    for (struct node **tail = &node->items; !parser_sees(parser, "%}"); tail = &(*tail)->next) {
        if (node->items) parser_expect(parser, ",");
        *tail = parser_node(parser, NODE_SET, NULL);
        (*tail)->target = parser_tuple(parser, parse_target);
        parser_expect(parser, "=");
        (*tail)->subject = parser_expression(parser);
    }
    node->body = parse_body(parser, "endwith");
    return node;
}

/* Hugging Face marks the assistant's text with it for training. Here it is only a scope. */
static struct node *parse_generation(struct parser *parser) {
    struct node *node = parser_node(parser, NODE_WITH, NULL);
    node->body = parse_body(parser, "endgeneration");
    return node;
}

static struct node *parse_statement(struct parser *parser) {
    if (parser_accept(parser, "if")) return parse_if(parser);
    if (parser_accept(parser, "for")) return parse_for(parser);
    if (parser_accept(parser, "set")) return parse_set(parser);
    if (parser_accept(parser, "macro")) return parse_macro(parser);
    if (parser_accept(parser, "call")) return parse_call_block(parser);
    if (parser_accept(parser, "filter")) return parse_filter_block(parser);
    if (parser_accept(parser, "with")) return parse_with(parser);
    if (parser_accept(parser, "generation")) return parse_generation(parser);
    if (parser_accept(parser, "break")) return parser_node(parser, NODE_BREAK, NULL);
    if (parser_accept(parser, "continue")) return parser_node(parser, NODE_CONTINUE, NULL);

    struct str name = parser_name(parser);
    if (span_starts_with(str_span(name), span_of("end")) || str_is_among(name, "elif else"))
        vm_fail(parser->vm, "'%.*s' does not belong to the open block", STR_QUOTED(name));
    vm_fail(parser->vm, "the tag '%.*s' is not supported", STR_QUOTED(name));
}

struct node *syntax_parse(struct vm *vm, const struct lexeme *lexemes) {
    return parse_statements(&(struct parser){vm, lexemes}, NULL);
}
