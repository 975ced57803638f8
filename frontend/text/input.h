/* Reads a user's text from a file or standard input. Blocks until the end of the input. */
#ifndef NTX_FRONTEND_TEXT_INPUT_H
#define NTX_FRONTEND_TEXT_INPUT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

#include "frontend/text/span.h"
#include "shared/err.h"

enum { PROMPT_MAX_BYTES = 64 << 20 };

#define PROMPT_HAS_NUL "is binary, UTF-32, or UTF-16 without a byte order mark; save it as UTF-8"

/* For both, a `path` of NULL or "-" is standard input, and errors name the input. The caller frees
 * the result, which has a NUL after its *size bytes. */

/* The text as its author meant it, in UTF-8: a byte order mark is dropped, UTF-16 that has one is
 * converted, and CRLF becomes LF. Other encodings and binary files are refused by name. */
char *prompt_read(const char *path, size_t *size, struct err *err);

/* Byte for byte. */
char *prompt_read_raw(const char *path, size_t *size, struct err *err);

/* For text that came another way, such as an argument: fails, with the offset, unless it is UTF-8.
 * The error does not name the input. */
int prompt_check_utf8(const char *text, size_t size, struct err *err);

/* For a file too large to hold: whether it starts with UTF-16's mark, and its conversion. */
bool prompt_is_utf16(struct span start);
int prompt_convert_utf16(FILE *from, FILE *to, struct err *err);

#endif
