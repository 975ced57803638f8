#include "shared/util.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#include "shared/log.h"

static void *or_abort(void *memory) {
    if (memory) return memory;
    log_error("out of memory");
    abort();
}

void *xcalloc(size_t count, size_t size) {
    return or_abort(calloc(count ? count : 1, size));
}

void *xrealloc(void *memory, size_t count, size_t size) {
    return or_abort(reallocarray(memory, count ? count : 1, size));
}

char *xstrdup(const char *text) {
    return or_abort(strdup(text));
}

char *xasprintf(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) < 0) text = NULL;
    va_end(args);
    return or_abort(text);
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return timespec_ns(now);
}

int parse_int(const char *text, int64_t least, int64_t most, int64_t *value, struct err *err) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (errno || end == text || *end || *value < least || *value > most)
        return err_set(err, EINVAL, "'%s' is not a whole number from %" PRId64 " to %" PRId64, text,
                       least, most);
    return 0;
}

int parse_size(const char *text, uint64_t *size_bytes, struct err *err) {
    static const char units[] = "KMGT";
    char *end;
    double size = strtod(text, &end);
    int is_decimal = end > text && end == text + strspn(text, "0123456789.");
    while (*end == ' ') end++;
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        size *= (double)(KIB << 10 * (unit - units));
        end += strcasecmp(end + 1, "ib") == 0 ? 2 : 1;
    }
    if (!is_decimal || (*end && strcasecmp(end, "b") != 0) || size >= 0x1p60)
        return err_set(err, EINVAL, "'%s' is not a size such as 24G, 1.5GiB or 512M", text);
    *size_bytes = (uint64_t)size;
    return 0;
}

struct size_text format_size(uint64_t size_bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double size = (double)size_bytes;
    int unit = 0;
    for (; size >= 1024; size /= 1024) unit++;
    struct size_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit > 0 && size < 100, size, units[unit]);
    return out;
}
