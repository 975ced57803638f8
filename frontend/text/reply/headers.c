#include "frontend/text/reply/headers.h"

#include "shared/util.h"

enum { MAX_NAME_BYTES = 256 };

static bool sees_here(struct cursor *cursor, struct span tag) {
    return !is_space(cursor_peek(cursor)) && cursor_sees(cursor, tag);
}

/* Harmony */

/* Moves to the next tag, which it returns, or to the end: N_TAGS. */
static enum tag find_tag(const struct markup *markup, struct cursor *cursor) {
    static const enum tag tags[] = {TAG_MESSAGE_OPEN, TAG_CHANNEL, TAG_CONSTRAIN, TAG_BODY_OPEN,
                                    TAG_MESSAGE_CLOSE};
    for (;; cursor->at++) {
        cursor_skip_to(cursor, "<\xFF");
        if (cursor_peek(cursor) == CURSOR_END) return N_TAGS;
        for (size_t i = 0; i < ARRAY_SIZE(tags); i++)
            if (sees_here(cursor, markup->tags[tags[i]])) return tags[i];
    }
}

/* A content type may follow the name, and a name may have spaces. */
static json_t *find_recipient(const struct markup *markup, struct span part) {
    const struct span key = span_of("to=functions.");
    const char *found = memmem(part.data, part.size, key.data, key.size);
    if (!found) return NULL;
    part = span_slice(part, found + key.size - part.data, part.size);
    json_t *function, *best = NULL;
    const char *name;
    size_t longest = 0;
    json_object_foreach(markup->functions, name, function) {
        size_t size = strlen(name);
        if (size <= longest || !span_starts_with(part, span_of(name))) continue;
        if (size < part.size && !is_space(part.data[size])) continue;
        best = function;
        longest = size;
    }
    return best;
}

/* In a header that ends without BODY_OPEN, what follows the usual word is the body. */
static void skip_usual_word(struct cursor *cursor) {
    static const char *const words[] = {"assistant", "analysis", "commentary", "final", "json"};
    for (size_t i = 0; i < ARRAY_SIZE(words); i++)
        if (cursor_take_word(cursor, words[i])) break;
    cursor_skip_space(cursor);
}

/* The recipient may follow the role or the channel. Of two channels, the later counts. */
static enum reply_kind read_harmony(struct call *call, struct cursor *cursor) {
    const struct markup *markup = call->markup;
    enum reply_kind kind = REPLY_CONTENT;
    json_t *function = NULL;
    bool has_header = cursor_sees(cursor, span_of("to="));
    for (enum tag tag = TAG_MESSAGE_OPEN; tag <= TAG_BODY_OPEN; tag++)
        has_header = has_header || cursor_sees(cursor, markup->tags[tag]);
    if (!has_header) return REPLY_CONTENT;

    cursor_take_next(cursor, markup->tags[TAG_MESSAGE_OPEN]);
    for (enum tag tag = TAG_MESSAGE_OPEN; tag != TAG_BODY_OPEN;) {
        size_t start = cursor->at;
        if (tag == TAG_CHANNEL)
            kind = cursor_sees(cursor, span_of("analysis")) ? REPLY_REASONING : REPLY_CONTENT;
        tag = find_tag(markup, cursor);
        if (!function) function = find_recipient(markup, cursor_since(cursor, start));
        if (tag == N_TAGS && cursor->is_cut) return REPLY_CONTENT;
        if (tag == N_TAGS || tag == TAG_MESSAGE_OPEN || tag == TAG_MESSAGE_CLOSE) {
            cursor->at = start;
            skip_usual_word(cursor);
            break;
        }
        cursor_take_tag(cursor, markup->tags[tag]);
    }
    return function && call_begin_arguments(call, function, cursor) ? REPLY_CALL : kind;
}

/* Inkling */

static enum reply_kind read_inkling(struct call *call, struct cursor *cursor) {
    const struct markup *markup = call->markup;
    cursor_take_next(cursor, markup->tags[TAG_MESSAGE_OPEN]);
    size_t start = cursor->at;
    for (int byte; cursor->at - start < MAX_NAME_BYTES && (byte = cursor_peek(cursor)) > ' ' &&
                   byte != '<' && byte != 0xFF;)
        cursor->at++;
    if (cursor_take_next(cursor, markup->tags[TAG_THINK_OPEN])) return REPLY_REASONING;
    if (cursor_take_next(cursor, markup->tags[TAG_CONTENT_OPEN])) return REPLY_CONTENT;
    if (call_begin(call, cursor)) return REPLY_CALL;
    if (!cursor_take_next(cursor, markup->tags[TAG_CALLS_OPEN])) cursor->at = start;
    return REPLY_CONTENT;
}

enum reply_kind header_read(struct call *call, struct cursor *cursor) {
    bool is_harmony = call->markup->style->framing == FRAMING_HARMONY;
    return (is_harmony ? read_harmony : read_inkling)(call, cursor);
}

bool header_is_next(const struct markup *markup, struct cursor *cursor) {
    while (cursor_take_tag(cursor, markup->tags[TAG_BODY_OPEN]) ||
           cursor_take_tag(cursor, markup->tags[TAG_CONSTRAIN]))
        if (cursor->at == cursor->text.size) return false;
    return cursor_take_tag(cursor, markup->tags[TAG_MESSAGE_CLOSE]) ||
           sees_here(cursor, markup->tags[TAG_MESSAGE_OPEN]) ||
           sees_here(cursor, markup->tags[TAG_CHANNEL]) ||
           sees_here(cursor, markup->tags[TAG_CALLS_OPEN]);
}
