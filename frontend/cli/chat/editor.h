/* Reads lines from the terminal through libedit, in UTF-8, while an event loop goes on running.
 * Between lines the terminal echoes nothing, so keys pressed during an answer wait for the next. */
#ifndef NTX_FRONTEND_CLI_CHAT_EDITOR_H
#define NTX_FRONTEND_CLI_CHAT_EDITOR_H

#include <stdbool.h>
#include <uv.h>

#include "frontend/text/buffer.h"
#include "shared/err.h"

enum editor_ending {
    EDITOR_ENTER,
    EDITOR_PASTED_NEWLINE,
    EDITOR_ABORTED,
    EDITOR_END_OF_INPUT, /* Ctrl-D, or the terminal is gone */
};

struct editor;

/* There can be only one. It has the terminal until it is freed. */
struct editor *editor_new(uv_loop_t *loop, struct err *err);
void editor_free(struct editor *editor);

/* Appends a line to `text`, without its newline. One from the history may have newlines inside. */
enum editor_ending editor_read(struct editor *editor, const char *prompt, struct buffer *text);

bool editor_began_with_paste(const struct editor *editor); /* of that line */

/* For the loop's callbacks: forgets what was typed, and ends any editor_read under way. */
void editor_abort(struct editor *editor);

void editor_remember(struct editor *editor, const char *entry);

#endif
