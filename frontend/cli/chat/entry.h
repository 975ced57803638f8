/* One thing that the user enters, a message or a command, put together from lines. It goes on after
 * a line that ends in a backslash or in a pasted newline, and from one """ to the next. */
#ifndef NTX_FRONTEND_CLI_CHAT_ENTRY_H
#define NTX_FRONTEND_CLI_CHAT_ENTRY_H

#include <stdbool.h>

#include "frontend/cli/chat/editor.h"
#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

enum entry_kind {
    ENTRY_MESSAGE,
    ENTRY_COMMAND,
    ENTRY_BLANK,
    ENTRY_ABORTED,
    ENTRY_END_OF_INPUT,
};

/* Start from {0}. */
struct entry {
    struct buffer typed;
    bool is_pasted;      /* from its start, so quotes there are part of the text */
    struct span command; /* with its slash */
    struct span text;    /* the message, or what follows the command */
    bool is_quoted;      /* the text stood in a block, and so counts even if it is empty */
};

/* Replaces the entry with the next one, and adds that to the history. */
enum entry_kind entry_read(struct entry *entry, struct editor *editor);
void entry_fini(struct entry *entry);

#endif
