/* The text that `ntx run` continues or `ntx chat` answers: from -p, -f or standard input. */
#ifndef NTX_FRONTEND_CLI_QUESTION_H
#define NTX_FRONTEND_CLI_QUESTION_H

#include "frontend/cli/options.h"

/* With both options it is the file, a blank line and the text of -p. The caller frees the result,
 * which is UTF-8 and has a NUL after its *size bytes. */
char *question_read(const struct options *options, size_t *size, struct err *err);

/* -p or -f leaves standard input to others, such as a `while read` loop, but not in silence. Call
 * it last, so that a program before us in a pipeline has had time to end without any text. */
void question_note_unread(const struct options *options);

#endif
