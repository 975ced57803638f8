/* Jinja templates, rendered byte for byte as Python's Jinja2 renders them with Hugging Face's
 * settings for chat. What is not supported is an error that names it. A compiled template never
 * changes, so threads may share it. This is the module's only public header.
 *
 * One difference: `map`, `select` and their like run at once, so a fault in one is an error even if
 * nothing reads its result. */
#ifndef NTX_FRONTEND_TEXT_JINJA_JINJA_H
#define NTX_FRONTEND_TEXT_JINJA_JINJA_H

#include <jansson.h>

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"
#include "shared/err.h"

/* Going past one of these is E2BIG. */
enum {
    JINJA_MAX_SOURCE_BYTES = 1 << 20,
    JINJA_MAX_TEXT_BYTES = 16 << 20, /* of the output, and of any string on the way */
    JINJA_MAX_MEMORY_BYTES = 512 << 20,
    JINJA_MAX_STEPS = 50 * 1000 * 1000,
    JINJA_MAX_DEPTH = 1000,   /* of statements, expressions, calls and data together */
    JINJA_MAX_RANGE = 100000, /* as in Jinja2's sandbox */
};

struct jinja;

/* Errors here and below begin with the line. One in the template or its variables is EINVAL. */
struct jinja *jinja_new(struct span source, struct err *err);
void jinja_free(struct jinja *jinja);

enum jinja_sandbox {
    JINJA_IMMUTABLE,   /* Hugging Face's */
    JINJA_LISTS_CHANGE /* by append and pop, which templates that were written for llama.cpp use */
};

struct jinja_output {
    struct buffer text;
    struct buffer foreign; /* for each byte of the text, 1 if it came from the variables, else 0 */
};

/* `variables` is an object. `trusted` is NULL, or an array of those strings in it (the very same
 * json_t) that count as the template's own text. An array whose first item is `trusted` itself,
 * which no request can name, stands for one string: its other items joined. Each is a string, or an
 * array of one string that is the template's own. A string with JSON_DIGITS_MARK is an integer.
 * If the template calls raise_exception, the error
 * is ECANCELED with its message alone. `output` starts as {0}, and a failure leaves it so. */
int jinja_render(const struct jinja *jinja, const json_t *variables, const json_t *trusted,
                 enum jinja_sandbox sandbox, struct jinja_output *output, struct err *err);
void jinja_output_fini(struct jinja_output *output);

#endif
