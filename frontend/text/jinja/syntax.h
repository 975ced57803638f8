/* The syntax tree. The comment on each kind names its parts; "..." marks a list, which is linked
 * through `next`, and "?" a part that may be NULL. */
#ifndef NTX_FRONTEND_TEXT_JINJA_SYNTAX_H
#define NTX_FRONTEND_TEXT_JINJA_SYNTAX_H

#include "frontend/text/jinja/lexer.h"
#include "frontend/text/jinja/operators.h"
#include "frontend/text/jinja/value.h"

enum node_kind {
    NODE_LITERAL,     /* literal */
    NODE_NAME,        /* name */
    NODE_LIST,        /* items... */
    NODE_TUPLE,       /* items... */
    NODE_DICT,        /* items...: keys and values in turn */
    NODE_ATTRIBUTE,   /* subject.name */
    NODE_ITEM,        /* subject[items] */
    NODE_SLICE,       /* subject[items...]: start, stop and step */
    NODE_CALL,        /* subject(items...), with body? as its `caller` */
    NODE_FILTER,      /* subject | name(items...) */
    NODE_TEST,        /* subject is name(items...) */
    NODE_KEYWORD,     /* name=subject?, among arguments or parameters */
    NODE_SPREAD,      /* *subject or **subject among arguments, as the name says */
    NODE_NOT,         /* not subject */
    NODE_SIGN,        /* operation subject */
    NODE_BINARY,      /* subject operation items */
    NODE_COMPARISON,  /* subject items...: each a NODE_BINARY without a subject */
    NODE_AND,         /* subject and items */
    NODE_OR,          /* subject or items */
    NODE_CONDITIONAL, /* body if subject else otherwise? */
    NODE_CAPTURE,     /* the text that body... writes */
    NODE_MACRO,       /* name(items...) body... */

    NODE_PRINT, /* subject */
    NODE_IF,    /* if subject: body... else otherwise... */
    NODE_FOR,   /* for target in subject if items?: body... else otherwise... */
    NODE_SET,   /* target = subject */
    NODE_WITH,  /* with items... (each a NODE_SET): body... */
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    int line;
    struct str name;
    struct value literal;
    enum operation operation;
    struct node *target, *subject, *items, *body, *otherwise, *next;
    bool recursive; /* a loop */

    /* Filled by syntax_check. */
    const struct builtin *builtin; /* of a filter or a test; NULL if there is no such thing */
    bool takes_varargs, takes_kwargs, takes_caller; /* a macro */
};

/* The statements of a whole template, or NULL for an empty one. */
struct node *syntax_parse(struct vm *vm, const struct lexeme *lexemes);

/* Looks up filters and tests, and refuses what Jinja2 refuses when it compiles. */
void syntax_check(struct vm *vm, struct node *statements);

/* Whether the first that the outermost scope does with `name` is to set it, whatever the
 * conditions. Jinja2 then hides the variable of that name, even from loops and macros before. */
bool syntax_hides(struct vm *vm, const struct node *statements, struct str name);

#endif
