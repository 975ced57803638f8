/* Immutable UTF-8 strings in which every byte remembers whether it is foreign: from the variables,
 * not from the template. Offsets are in bytes, and indices in characters. */
#ifndef NTX_FRONTEND_TEXT_JINJA_STR_H
#define NTX_FRONTEND_TEXT_JINJA_STR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/jinja/vm.h"
#include "frontend/text/span.h"

/* A string in the making. Start from {0}. */
struct writer {
    char *data;
    bool *foreign;
    size_t size, capacity;
};

struct str {
    const char *data;    /* never NULL */
    const bool *foreign; /* one for each byte, or NULL if none is */
    size_t size;
    struct writer *maker; /* or NULL; lets a sum grow in place */
};

enum str_side { STR_LEFT = 1, STR_RIGHT = 2, STR_BOTH = STR_LEFT | STR_RIGHT };

#define STR_NOWHERE SIZE_MAX

/* For "%.*s": as much of a string as belongs in an error. */
#define STR_QUOTED(string) (int)str_head(string, 60).size, (string).data

static inline struct str str_of(const char *text) {
    return (struct str){.data = text, .size = strlen(text)};
}

static inline struct span str_span(struct str str) {
    return (struct span){str.data, str.size};
}

static inline bool str_equals(struct str a, struct str b) {
    return span_equals(str_span(a), str_span(b));
}

static inline bool str_is(struct str str, const char *text) {
    return str_equals(str, str_of(text));
}

static inline bool str_is_foreign(struct str str, size_t offset) {
    return str.foreign && str.foreign[offset];
}

static inline struct str str_slice(struct str str, size_t start, size_t end) {
    return (struct str){str.data + start, str.foreign ? str.foreign + start : NULL, end - start,
                        NULL};
}

static inline struct str str_from(struct str str, size_t start) {
    return str_slice(str, start, str.size);
}

/* The whole characters within the first `size` bytes. */
struct str str_head(struct str str, size_t size);

/* Whether `word` is in `list`, whose words are parted by spaces. */
bool str_is_among(struct str word, const char *list);

/* Accounts for a pass over the string. */
void str_charge(struct vm *vm, struct str str);

int32_t str_code(struct str str, size_t offset);
size_t str_next(struct str str, size_t offset);
size_t str_previous(struct str str, size_t offset);
size_t str_length(struct vm *vm, struct str str);
size_t str_offset(struct vm *vm, struct str str, size_t index); /* at most the size */

/* An offset, or STR_NOWHERE. */
size_t str_find(struct vm *vm, struct str str, struct str needle, size_t start);
size_t str_find_last(struct vm *vm, struct str str, struct str needle);

/* Without the characters of `set`, or if that is NULL without white space. */
struct str str_strip(struct vm *vm, struct str str, const struct str *set, enum str_side sides);
struct str str_replace(struct vm *vm, struct str str, struct str from, struct str to, int64_t most);
struct str str_concat(struct vm *vm, struct str a, struct str b);
struct str str_escape_html(struct vm *vm, struct str str);

/* To `width` characters, with `fill` on the given sides. */
struct str str_pad(struct vm *vm, struct str str, int64_t width, struct str fill,
                   enum str_side sides);

void writer_add(struct vm *vm, struct writer *writer, struct str str);
void writer_repeat(struct vm *vm, struct writer *writer, struct str str, int64_t count);
void writer_put(struct vm *vm, struct writer *writer, const char *text, bool foreign);
void writer_put_code(struct vm *vm, struct writer *writer, int32_t code, bool foreign);
struct str writer_str(const struct writer *writer);

#endif
