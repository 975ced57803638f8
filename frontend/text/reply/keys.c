#include "frontend/text/reply/keys.h"

#include "frontend/text/grammar/rules.h"

enum { MAX_KEY_BYTES = 256 };

struct span key_value_open(const struct markup *markup) {
    struct span tags = markup->tags[TAG_KEY_CLOSE];
    const char *middle = memchr(tags.data, '\n', tags.size);
    return span_slice(tags, middle ? (size_t)(middle + 1 - tags.data) : tags.size, tags.size);
}

static bool take_half(const struct markup *markup, struct cursor *cursor) {
    struct span both = markup->tags[TAG_KEY_CLOSE], second = key_value_open(markup);
    return second.size && (cursor_take_tag(cursor, span_slice(both, 0, both.size - second.size)) ||
                           cursor_take_tag(cursor, second));
}

static bool take_key_close(const struct markup *markup, struct cursor *cursor,
                           struct key_tag *key) {
    bool says_type = markup->tags[TAG_STRING_KEY_CLOSE].size > 0;
    key->types = TYPE_STRING;
    if (cursor_take_tag(cursor, markup->tags[TAG_STRING_KEY_CLOSE])) return true;
    key->types = says_type ? TYPE_ANY & ~TYPE_STRING : 0;
    if (cursor_take_tag(cursor, markup->tags[TAG_KEY_CLOSE])) return true;
    key->types = 0;
    if (says_type) return cursor_take(cursor, span_of("\">"));
    key->is_mended = take_half(markup, cursor);
    return key->is_mended;
}

static struct span unquoted(struct span key) {
    bool has_quotes = key.size > 2 && (key.data[0] == '"' || key.data[0] == '\'') &&
                      key.data[key.size - 1] == key.data[0];
    return has_quotes ? span_slice(key, 1, key.size - 1) : key;
}

bool key_take(const struct markup *markup, struct cursor *cursor, struct key_tag *key) {
    size_t before = cursor->at;
    if (!cursor_take_next(cursor, markup->tags[TAG_KEY_OPEN])) return false;
    for (size_t start = cursor->at; cursor->at - start <= MAX_KEY_BYTES; cursor->at++) {
        *key = (struct key_tag){.text = unquoted(space_trim(cursor_since(cursor, start)))};
        if (take_key_close(markup, cursor, key)) return true;
        if (cursor_peek(cursor) < ' ') break;
    }
    cursor->at = before;
    return false;
}

bool key_is_next(const struct markup *markup, struct cursor *cursor) {
    size_t start = cursor->at;
    bool is_there = key_take(markup, cursor, &(struct key_tag){0});
    cursor->at = start;
    return is_there;
}

bool key_begins_call(const struct markup *markup, struct cursor *cursor) {
    size_t start = cursor->at;
    bool is_there = false;
    cursor_take_next(cursor, markup->tags[TAG_CALLS_OPEN]);
    if (cursor_take_next(cursor, markup->tags[TAG_CALL_OPEN])) {
        size_t name_at = cursor->at;
        const char *name;
        json_t *function;
        json_object_foreach(markup->functions, name, function) {
            cursor->at = name_at;
            if (is_there || !cursor_take(cursor, span_of(name))) continue;
            cursor_take_tag(cursor, markup->tags[TAG_NAME_CLOSE]);
            is_there = key_is_next(markup, cursor);
        }
    }
    cursor->at = start;
    return is_there;
}
