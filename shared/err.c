#include "shared/err.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int is_continuation(char byte) {
    return (byte & 0xc0) == 0x80;
}

/* Objects come first and causes last, so a long path gives way in the middle. */
static void store(struct err *err, const char *text) {
    size_t size = strlen(text);
    if (size < sizeof err->text) {
        memcpy(err->text, text, size + 1);
    } else {
        int head = ERR_TEXT_BYTES / 3;
        const char *tail = text + size - (ERR_TEXT_BYTES - head - sizeof "...");
        while (head > 0 && is_continuation(text[head])) head--;
        while (is_continuation(*tail)) tail++;
        snprintf(err->text, sizeof err->text, "%.*s...%s", head, text, tail);
    }
    for (char *c = err->text; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
}

static void compose(struct err *err, const char *cause, const char *format, va_list args) {
    char *head, *joined;
    if (vasprintf(&head, format, args) < 0) head = NULL;
    if (!head || !cause || asprintf(&joined, "%s: %s", head, cause) < 0) joined = NULL;
    store(err, joined ? joined : head ? head : "out of memory");
    free(joined);
    free(head);
}

void err_format(struct err *err, int code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(err, NULL, format, args);
    va_end(args);
    err->code = code;
}

void err_format_errno(struct err *err, const char *format, ...) {
    int code = errno;
    va_list args;
    va_start(args, format);
    compose(err, strerror(code), format, args);
    va_end(args);
    err->code = code;
}

void err_prefix(struct err *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(err, err->text, format, args);
    va_end(args);
}

int err_adopt(struct err *err, const struct err *from_peer) {
    return err_set(err, from_peer->code, "%.*s", ERR_TEXT_BYTES - 1, from_peer->text);
}
