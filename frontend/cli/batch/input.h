/* The lines of a batch's input, one at a time, in whatever way the file was saved: as UTF-8 or
 * UTF-16, with any line ends, byte order marks and blank lines. */
#ifndef NTX_FRONTEND_CLI_BATCH_INPUT_H
#define NTX_FRONTEND_CLI_BATCH_INPUT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "frontend/text/span.h"
#include "shared/err.h"

enum { INPUT_MAX_LINE_BYTES = 16 << 20, INPUT_MAX_LINES = 100000000 };

struct input_line {
    uint32_t number;  /* from 1, as an editor counts */
    uint32_t ordinal; /* from 0, among the lines that are not blank */
    /* Trimmed, never empty, and valid until the next call. UTF-8, unless the file is faulty. */
    struct span text;
    bool is_too_long; /* `text` is only its start */
};

struct input;

/* "-" is standard input. A pipe is first read to its end, into a temporary file. Here and below,
 * errors name the input. */
struct input *input_open(const char *path, struct err *err);
void input_close(struct input *input); /* accepts NULL */

bool input_is_file(const struct input *input, const struct stat *file);

/* Returns 1, or 0 at the end, or -1. Fails rather than give a line of a file that has changed. */
int input_next(struct input *input, struct input_line *line, struct err *err);
void input_rewind(struct input *input);

/* A line without the blanks and byte order marks around it. */
struct span input_trim(struct span text);

#endif
