#include "shared/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char *log_program = "ntx";
static enum log_level log_threshold = LOG_NORMAL;

void log_init(const char *program, enum log_level level) {
    log_program = program;
    log_threshold = level;
}

enum log_level log_level(void) {
    return log_threshold;
}

/* Names and requests may hold anything. Control characters get Unicode's symbols for them, or
 * U+FFFD if there is none, so that they can neither end a line nor command a terminal. */
static void write_visibly(const char *text, char *out) {
    enum { DELETE = 0x7F, C1_FIRST = 0x80, C1_LAST = 0x9F, C1_LEAD = 0xC2 };
    int n_due = 0; /* of the bytes that continue a character */
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at == C1_LEAD && at[1] >= C1_FIRST && at[1] <= C1_LAST) {
            n_due = 0;
            continue;
        }
        if (*at < ' ') {
            out = stpcpy(out, "\xE2\x90"); /* U+2400 and on */
            *out++ = (char)(0x80 + *at);
        } else if (*at == DELETE || (*at >= C1_FIRST && *at <= C1_LAST && n_due <= 0)) {
            out = stpcpy(out, "\xEF\xBF\xBD");
        } else {
            *out++ = (char)*at;
        }
        n_due = (*at & 0xC0) == 0x80 ? n_due - 1 : (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
    }
    *out = '\0';
}

void log_line(enum log_level level, const char *format, ...) {
    if (level > log_threshold) return;
    char text[1024], visible[3 * sizeof text];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    write_visibly(text, visible);
    /* A sibling process may have a progress bar on the terminal's last line. */
    const char *erase = isatty(STDERR_FILENO) ? "\r\033[K" : "";
    dprintf(STDERR_FILENO, "%s%s: %s\n", erase, log_program, visible);
}
