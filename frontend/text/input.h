/* Reads a user's text from a file or standard input. Blocks until the end of the input. */
#ifndef NTX_FRONTEND_TEXT_INPUT_H
#define NTX_FRONTEND_TEXT_INPUT_H

#include <stddef.h>

#include "shared/err.h"

enum { PROMPT_MAX_BYTES = 64 << 20 };

/* For both, a `path` of NULL or "-" is standard input, and errors name the input. The caller frees
 * the result, which has a NUL after its *size bytes. */

/* The text as its author meant it, in UTF-8: UTF-16 is converted, a byte order mark is dropped and
 * CRLF becomes LF. Other encodings and binary files are refused by name. */
char *prompt_read(const char *path, size_t *size, struct err *err);

/* Byte for byte. */
char *prompt_read_raw(const char *path, size_t *size, struct err *err);

/* For text that came another way, such as an argument: fails, with the offset, unless it is UTF-8.
 * The error does not name the input. */
int prompt_check_utf8(const char *text, size_t size, struct err *err);

#endif
