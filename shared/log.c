#include "shared/log.h"

#include <stdarg.h>
#include <stdio.h>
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

void log_line(enum log_level level, const char *format, ...) {
    if (level > log_threshold) return;
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    /* A sibling process may have a progress bar on the terminal's last line. */
    const char *erase = isatty(STDERR_FILENO) ? "\r\033[K" : "";
    dprintf(STDERR_FILENO, "%s%s: %s\n", erase, log_program, text);
}
