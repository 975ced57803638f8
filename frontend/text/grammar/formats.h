/* The values of JSON Schema's "format", as regular expressions. Each takes the everyday part of its
 * format, and nothing that is outside it. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_FORMATS_H
#define NTX_FRONTEND_TEXT_GRAMMAR_FORMATS_H

/* "" for a name that is not known here, which the standard makes an annotation. */
const char *format_expression(const char *name);

#endif
