#include "frontend/text/json.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

#define LARGEST_REAL "1.7976931348623157e308"

/* The text as Jansson will take it, and how much longer that is before a given place. */
struct mended {
    struct buffer text;
    size_t until;
    ptrdiff_t growth;
};

static long code_at(struct span text, size_t at) {
    char digits[5] = {0};
    if (at + 6 > text.size || text.data[at] != '\\' || text.data[at + 1] != 'u') return -1;
    memcpy(digits, text.data + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

/* These copy what begins at `at`, and return where it ends. */

static size_t copy_string(struct span text, size_t at, struct buffer *out) {
    size_t start = at, out_start = out->size;
    for (at++; at < text.size && text.data[at] != '"'; at++) at += text.data[at] == '\\';
    size_t end = min_u64(at + 1, text.size);
    buffer_append(out, span_slice(text, start, end));
    for (at = end; at < text.size && isspace((uint8_t)text.data[at]);) at++;
    bool is_key = at < text.size && text.data[at] == ':';
    for (at = start; at < end; at++) {
        if (text.data[at] != '\\') continue;
        long code = code_at(text, at);
        if (code >> 10 == 0xD800 >> 10 && code_at(text, at + 6) >> 10 == 0xDC00 >> 10)
            at += 6;
        else if (code >> 11 == 0xD800 >> 11 || (code == 0 && is_key))
            for (size_t i = 0; i < 4; i++) out->data[out_start + at - start + 2 + i] = "fffd"[i];
        at++;
    }
    return end;
}

static size_t copy_number(struct span text, size_t at, unsigned flags, struct mended *mended) {
    struct buffer *out = &mended->text;
    size_t start = at, out_start = out->size;
    while (at < text.size && text.data[at] && strchr("+-.0123456789Ee", text.data[at])) at++;
    struct span number = span_slice(text, start, at);
    buffer_append(out, number);
    *buffer_reserve(out, 1) = '\0';
    char *copy = out->data + out_start, *end;
    errno = 0;
    (void)!strtoll(copy, &end, 10);
    bool is_huge_integer = errno == ERANGE && !*end && copy[*copy == '-'] != '0';
    if (is_huge_integer && (flags & JSON_READ_DIGITS)) {
        out->size = out_start;
        buffer_append(out, span_of("\"\\u0000\\uFDD0"));
        buffer_append(out, number);
        buffer_push(out, '"');
    } else if (isinf(strtod(copy, &end)) && !*end) {
        out->size = out_start + (*copy == '-');
        buffer_append(out, span_of(LARGEST_REAL));
    } else if (is_huge_integer) {
        buffer_append(out, span_of(".0"));
    }
    if (out->size <= mended->until)
        mended->growth += (ptrdiff_t)(out->size - out_start) - (ptrdiff_t)number.size;
    return at;
}

static struct mended mend(struct span text, unsigned flags, size_t until) {
    struct mended mended = {.until = until};
    for (size_t at = 0; at < text.size;) {
        if (text.data[at] == '"')
            at = copy_string(text, at, &mended.text);
        else if (text.data[at] == '-' || isdigit((uint8_t)text.data[at]))
            at = copy_number(text, at, flags, &mended);
        else
            buffer_push(&mended.text, text.data[at++]);
    }
    return mended;
}

json_t *json_read(struct span text, unsigned flags, json_error_t *fault) {
    size_t options = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    if (flags & JSON_READ_REALS) options |= JSON_DECODE_INT_AS_REAL;
    json_t *value = json_loadb(text.data, text.size, options, fault);
    if (value) return value;

    struct mended mended = mend(text, flags, 0);
    value = json_loadb(buffer_span(&mended.text).data, mended.text.size, options, fault);
    buffer_fini(&mended.text);
    if (value || !fault) return value;
    mended = mend(text, flags, fault->position);
    fault->position -= mended.growth;
    buffer_fini(&mended.text);
    return NULL;
}

json_t *json_to_text(const json_t *value) {
    if (!value) return NULL;
    for (int n_digits = DBL_DIG;; n_digits++) {
        char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(n_digits));
        if (!text) abort(); /* out of memory, as in xcalloc */
        json_t *read = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        bool is_exact = json_equal(read, value) || n_digits == DBL_DECIMAL_DIG;
        json_t *string = is_exact ? json_string_nocheck(text) : NULL;
        json_decref(read);
        free(text);
        if (is_exact) return string;
    }
}

size_t json_escape(char byte, char escape[static JSON_MAX_ESCAPE_BYTES]) {
    static const char meanings[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *meaning = memchr(meanings, byte, sizeof meanings - 1);
    if (!meaning && (uint8_t)byte >= ' ') {
        escape[0] = byte;
        return 1;
    }
    const char spelled[] = {'\\',
                            meaning ? letters[meaning - meanings] : 'u',
                            '0',
                            '0',
                            '0' + (byte >> 4),
                            "0123456789ABCDEF"[byte & 15]};
    memcpy(escape, spelled, sizeof spelled);
    return meaning ? 2 : sizeof spelled;
}
