#include "frontend/text/reply/cursor.h"

struct span space_trim(struct span text) {
    while (text.size && is_space(text.data[text.size - 1])) text.size--;
    while (text.size && is_space(text.data[0])) text = span_slice(text, 1, text.size);
    return text;
}

void cursor_skip_space(struct cursor *cursor) {
    while (is_space(cursor_peek(cursor))) cursor->at++;
}

void cursor_skip_to(struct cursor *cursor, const char *bytes) {
    while (cursor->at < cursor->text.size && !strchr(bytes, cursor->text.data[cursor->at]))
        cursor->at++;
}

static bool stay(struct cursor *cursor, size_t start) {
    cursor->at = start;
    return false;
}

bool cursor_take(struct cursor *cursor, struct span bytes) {
    size_t start = cursor->at;
    for (size_t i = 0; i < bytes.size; i++, cursor->at++)
        if (cursor_peek(cursor) != (unsigned char)bytes.data[i]) return stay(cursor, start);
    return bytes.size > 0;
}

bool cursor_take_tag(struct cursor *cursor, struct span tag) {
    size_t start = cursor->at;
    tag = space_trim(tag);
    for (size_t i = 0; i < tag.size; i++) {
        if (is_space(tag.data[i]))
            cursor_skip_space(cursor);
        else if (cursor_peek(cursor) == (unsigned char)tag.data[i])
            cursor->at++;
        else
            return stay(cursor, start);
    }
    return tag.size > 0;
}

bool cursor_take_next(struct cursor *cursor, struct span tag) {
    size_t start = cursor->at;
    if (tag.size) cursor_skip_space(cursor);
    return cursor_take_tag(cursor, tag) || stay(cursor, start);
}

bool cursor_sees(struct cursor *cursor, struct span tag) {
    size_t start = cursor->at;
    bool is_there = cursor_take_next(cursor, tag);
    cursor->at = start;
    return is_there;
}

bool cursor_sees_end(struct cursor *cursor) {
    size_t start = cursor->at;
    cursor_skip_space(cursor);
    bool is_end = cursor_peek(cursor) == CURSOR_END;
    cursor->at = start;
    return is_end;
}
