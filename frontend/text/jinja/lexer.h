/* A template's source as a list of lexemes, with the white space around tags already trimmed. */
#ifndef NTX_FRONTEND_TEXT_JINJA_LEXER_H
#define NTX_FRONTEND_TEXT_JINJA_LEXER_H

#include "frontend/text/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_NAME,
    LEXEME_LITERAL,
    LEXEME_SYMBOL, /* an operator or a bracket, or one of {{ }} {% %} */
};

struct lexeme {
    enum lexeme_kind kind;
    int line;
    struct str text;
    struct value literal;
};

/* Ends with LEXEME_END, and does not refer to `source`. */
const struct lexeme *lexer_run(struct vm *vm, struct span source);

#endif
