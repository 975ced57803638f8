/* The options of llama.cpp, Ollama and NTransformer that ntx does not have under that name.
 * One is ignored only if an answer cannot depend on it, but for rounding. */
#ifndef NTX_FRONTEND_CLI_FOREIGN_H
#define NTX_FRONTEND_CLI_FOREIGN_H

#include <stdbool.h>

#include "frontend/text/span.h"

enum foreign_action {
    FOREIGN_IGNORED,
    FOREIGN_RENAMED, /* `text` is ntx's option, with "=VALUE" unless it gets the one given */
    FOREIGN_REFUSED, /* `text` says what to do instead */
};

#define FOREIGN_ANY "*"

struct foreign_option {
    const char *names;  /* joined by spaces */
    const char *values; /* for which this row holds, joined by '|'; FOREIGN_ANY; or NULL for none */
    enum foreign_action action;
    const char *text;
};

/* Ends with a row that has no names. */
extern const struct foreign_option foreign_options[];

/* The first row for this name and value, or NULL. Without a value, `value` is NULL. */
const struct foreign_option *foreign_find(struct span name, const char *value);

/* As in llama.cpp, a long option may have '_' for '-'. */
bool foreign_is_spelling(struct span typed, struct span name);

/* What to use for a command of Ollama's, or NULL. */
const char *foreign_command(const char *word);

#endif
