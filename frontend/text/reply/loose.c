#include "frontend/text/reply/loose.h"

#include <ctype.h>

#include "frontend/text/grammar/grammar.h"
#include "frontend/text/json.h"
#include "shared/util.h"

enum { MAX_DEPTH = 64 };

enum phase { AT_VALUE, AFTER_OPENING, AT_KEY, AT_COLON, AFTER_VALUE, IN_STRING };

void loose_escape(struct span text, struct buffer *out) {
    for (size_t i = 0; i < text.size; i++) {
        if ((uint8_t)text.data[i] == GRAMMAR_MARKER) continue;
        size_t size = json_escape(text.data[i], buffer_reserve(out, JSON_MAX_ESCAPE_BYTES));
        out->size += size;
    }
}

static void copy_space(struct cursor *cursor, struct buffer *out) {
    size_t start = cursor->at;
    cursor_skip_space(cursor);
    buffer_append(out, cursor_since(cursor, start));
}

static bool copy(struct cursor *cursor, const char *word, struct buffer *out) {
    if (!cursor_take(cursor, span_of(word))) return false;
    buffer_append(out, span_of(word));
    return true;
}

static enum progress end_value(struct loose *loose) {
    loose->phase = AFTER_VALUE;
    return loose->depth ? PROGRESS_MORE : PROGRESS_DONE;
}

/* Strings */

static bool begin_string(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    int byte = cursor_peek(cursor);
    bool has_escapes = byte == '"' || byte == '\'';
    if (!has_escapes && !cursor_take(cursor, loose->raw_quote)) return false;
    cursor->at += has_escapes;
    loose->quote = has_escapes ? (char)byte : '\0';
    loose->is_key = loose->phase == AT_KEY;
    loose->has_escape = loose->has_lone_backslash = false;
    loose->phase = IN_STRING;
    buffer_push(out, '"');
    return true;
}

static bool take_code(struct cursor *cursor) {
    size_t start = cursor->at;
    if (!cursor_take(cursor, span_of("u"))) return false;
    while (cursor->at < start + 5 && isxdigit(cursor_peek(cursor))) cursor->at++;
    if (cursor->at == start + 5) return true;
    cursor->at = start;
    return false;
}

/* A backslash that begins no escape stands for itself, as in "\d+". But a model that writes
 * "C:\dir\new" may mean the second one so too, and then nothing can be said for sure. */
static enum progress read_escape(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    size_t start = cursor->at++;
    int byte = cursor_peek(cursor);
    if (byte == '\'' || byte == '"') {
        buffer_append(out, span_of(byte == '"' ? "\\\"" : "'"));
        cursor->at++;
    } else if (take_code(cursor) || (byte > 0 && strchr("\\/bfnrt", byte) && ++cursor->at)) {
        buffer_append(out, cursor_since(cursor, start));
        loose->has_escape = true;
    } else {
        buffer_append(out, span_of("\\\\"));
        loose->has_lone_backslash = true;
    }
    return loose->has_escape && loose->has_lone_backslash ? PROGRESS_FAILED : PROGRESS_MORE;
}

static enum progress read_string(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    int byte = cursor_peek(cursor);
    if (byte == CURSOR_END) return PROGRESS_FAILED;
    if (cursor_take(cursor, loose->quote ? (struct span){&loose->quote, 1} : loose->raw_quote)) {
        buffer_push(out, '"');
        if (!loose->is_key) return end_value(loose);
        loose->phase = AT_COLON;
        return PROGRESS_MORE;
    }
    if (loose->quote && byte == '\\') return read_escape(loose, cursor, out);
    size_t start = cursor->at++;
    cursor_skip_to(cursor, "\"'\\<\xFF");
    loose_escape(cursor_since(cursor, start), out);
    return PROGRESS_MORE;
}

/* Scalars */

static bool take_digits(struct cursor *cursor) {
    size_t start = cursor->at;
    while (isdigit(cursor_peek(cursor))) cursor->at++;
    return cursor->at > start;
}

static bool take_one_of(struct cursor *cursor, const char *bytes) {
    int byte = cursor_peek(cursor);
    return byte > 0 && strchr(bytes, byte) && ++cursor->at;
}

static bool read_number(struct cursor *cursor, struct buffer *out) {
    size_t start = cursor->at;
    take_one_of(cursor, "-");
    if (!take_one_of(cursor, "0") && !take_digits(cursor)) return false;
    if (take_one_of(cursor, ".") && !take_digits(cursor)) return false;
    if (take_one_of(cursor, "eE")) {
        take_one_of(cursor, "+-");
        if (!take_digits(cursor)) return false;
    }
    buffer_append(out, cursor_since(cursor, start));
    return true;
}

static bool read_word(struct cursor *cursor, struct buffer *out) {
    static const char *const words[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        if (!cursor_take(cursor, span_of(words[i][0])) &&
            !cursor_take(cursor, span_of(words[i][1])))
            continue;
        buffer_append(out, span_of(words[i][0]));
        return true;
    }
    return false;
}

/* Arrays and objects */

static enum progress read_value(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    bool is_object = copy(cursor, "{", out);
    if (is_object || copy(cursor, "[", out)) {
        loose->objects = loose->objects << 1 | is_object;
        loose->phase = AFTER_OPENING;
        return loose->depth++ < MAX_DEPTH ? PROGRESS_MORE : PROGRESS_FAILED;
    }
    if (begin_string(loose, cursor, out)) return PROGRESS_MORE;
    return read_word(cursor, out) || read_number(cursor, out) ? end_value(loose) : PROGRESS_FAILED;
}

static enum progress read_key(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    if (begin_string(loose, cursor, out)) return PROGRESS_MORE;
    size_t start = cursor->at;
    cursor_skip_to(cursor, ":,{}[]\"\n\xFF");
    struct span key = space_trim(cursor_since(cursor, start));
    if (cursor_peek(cursor) != ':') return PROGRESS_FAILED;
    buffer_push(out, '"');
    loose_escape(key, out);
    buffer_push(out, '"');
    loose->phase = AT_COLON;
    return PROGRESS_MORE;
}

static enum progress read_separator(struct loose *loose, struct cursor *cursor,
                                    struct buffer *out) {
    bool in_object = loose->objects & 1;
    const char *closing = in_object ? "}" : "]";
    bool has_comma = loose->phase == AFTER_VALUE && cursor_take(cursor, span_of(","));
    if (cursor_take_word(cursor, closing)) {
        buffer_append(out, span_of(closing));
        loose->objects >>= 1;
        loose->depth--;
        return end_value(loose);
    }
    if (loose->phase == AFTER_VALUE && !has_comma) return PROGRESS_FAILED;
    if (has_comma) buffer_push(out, ',');
    loose->phase = in_object ? AT_KEY : AT_VALUE;
    return PROGRESS_MORE;
}

enum progress loose_step(struct loose *loose, struct cursor *cursor, struct buffer *out) {
    if (loose->phase == IN_STRING) return read_string(loose, cursor, out);
    if (loose->depth)
        copy_space(cursor, out);
    else
        cursor_skip_space(cursor);
    if (loose->phase == AT_VALUE) return read_value(loose, cursor, out);
    if (loose->phase == AT_KEY) return read_key(loose, cursor, out);
    if (loose->phase != AT_COLON) return read_separator(loose, cursor, out);
    loose->phase = AT_VALUE;
    return copy(cursor, ":", out) ? PROGRESS_MORE : PROGRESS_FAILED;
}

bool loose_read(struct span raw_quote, struct cursor *cursor, struct buffer *out) {
    struct loose loose = {.raw_quote = raw_quote};
    enum progress progress = PROGRESS_MORE;
    while (progress == PROGRESS_MORE && !cursor->is_starved)
        progress = loose_step(&loose, cursor, out);
    return progress == PROGRESS_DONE && !cursor->is_starved;
}
