#include "frontend/text/reply/ambiguity.h"

#include <ctype.h>

#include "frontend/text/reply/types.h"
#include "shared/util.h"

enum {
    MAX_EDITS = 2,       /* two letters that have changed places */
    MAX_TAG_BYTES = 128, /* how far into a tag a key is looked for */
};

#define TAG_STARTS "<\xFF"

static bool is_among(char byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static bool has_any(struct span text, const char *bytes) {
    for (size_t i = 0; i < text.size; i++)
        if (is_among(text.data[i], bytes)) return true;
    return false;
}

static struct span skip(struct span text, size_t size) {
    return span_slice(text, min_u64(size, text.size), text.size);
}

static struct span tag_of(const struct written_parameter *parameter, enum tag tag) {
    return space_trim(parameter->markup->tags[tag]);
}

bool ambiguity_in_key(const json_t *schema, struct span key) {
    return has_any(key, TAG_STARTS ">=\"") && !types_of_parameter(schema, key).is_listed;
}

/* Misspelt tags */

/* If the text begins with the tag but for `n_edits` bytes, returns true and moves past that. */
static bool take_roughly(struct span *text, struct span tag, int n_edits) {
    struct span rest = *text;
    while (tag.size && rest.size && tag.data[0] == rest.data[0]) {
        tag = skip(tag, 1);
        rest = skip(rest, 1);
    }
    static const struct { size_t of_text, of_tag; } edits[] = {{1, 1}, {0, 1}, {1, 0}};
    for (size_t i = 0; i < ARRAY_SIZE(edits) && tag.size && n_edits > 0; i++) {
        struct span after = skip(rest, edits[i].of_text);
        if (!take_roughly(&after, skip(tag, edits[i].of_tag), n_edits - 1)) continue;
        rest = after;
        tag.size = 0;
    }
    if (tag.size == 0) *text = rest;
    return tag.size == 0;
}

/* A marker's name in ordinary tokens is text, and no misspelling of it. */
static bool spells_out(struct span text, struct span tag) {
    size_t at = 0, n_markers = 0;
    for (size_t i = 0; i < tag.size; i++) {
        if (tag.data[i] == '\xFF')
            n_markers++;
        else if (at == text.size || text.data[at++] != tag.data[i])
            return false;
    }
    return n_markers > 0;
}

static bool take_like(struct span *text, struct span tag) {
    if (tag.size == 0 || spells_out(*text, tag)) return false;
    if (span_starts_with(*text, tag)) {
        *text = skip(*text, tag.size);
        return true;
    }
    return take_roughly(text, skip(tag, tag.data[0] == '\xFF'), MAX_EDITS);
}

static bool is_like(struct span text, struct span tag) {
    return take_like(&text, tag);
}

/* An opening tag is within two edits of its closing one, so this tells them apart. */
static bool has_slash(struct span text) {
    return has_any(span_slice(text, 0, min_u64(text.size, 3)), "/\\");
}

/* <path> or </path>, for the key "path". */
static bool take_element(struct span *text, const char *start, struct span key) {
    struct span name = skip(*text, strlen(start)), rest = skip(name, key.size);
    if (!span_starts_with(*text, span_of(start)) || !span_starts_with(name, key) || !rest.size ||
        !is_among(rest.data[0], "> \n"))
        return false;
    *text = skip(rest, 1);
    return true;
}

static bool take_closer(const struct written_parameter *parameter, struct span *text) {
    return has_slash(*text) && (take_like(text, tag_of(parameter, TAG_VALUE_CLOSE)) ||
                                take_element(text, "</", parameter->key.text));
}

static bool is_opener(const struct written_parameter *parameter, struct span text) {
    return !has_slash(text) && is_like(text, tag_of(parameter, TAG_KEY_OPEN));
}

/* Whether the text's first line has a part of a tag, and one of the tool's keys as tags have it. */
static bool names_key(const json_t *schema, struct span text) {
    size_t size = 0;
    while (size < min_u64(text.size, MAX_TAG_BYTES) && text.data[size] != '\n') size++;
    if (!has_any(span_slice(text, 0, size), "<>=")) return false;
    for (size_t start = 0, end = 0; end <= size; end++) {
        if (end < size && !is_among(text.data[end], TAG_STARTS ">=\"' :")) continue;
        if (end > start && types_of_parameter(schema, span_slice(text, start, end)).is_listed)
            return true;
        start = end + 1;
    }
    return false;
}

/* Values */

/* Without its closing tag, anything in it that looks like one may be that tag, and an empty line at
 * its end may be where the tag belonged. */
static bool may_hold_lost_closer(const struct written_parameter *parameter) {
    struct span value = parameter->value, call = tag_of(parameter, TAG_CALL_OPEN);
    if (value.size && is_among(value.data[value.size - 1], "<> \n")) return true;
    for (struct span rest = value; rest.size; rest = skip(rest, 1))
        if (rest.data[0] == '\xFF' || span_starts_with(rest, span_of("</")) ||
            span_starts_with(rest, call) || is_like(rest, tag_of(parameter, TAG_VALUE_CLOSE)))
            return true;
    return false;
}

/* GLM's <arg_value> once more, or misspelt, or the tag before it once more. */
static bool repeats_opening(const struct written_parameter *parameter) {
    struct span value = space_trim(parameter->value), open = key_value_open(parameter->markup);
    if (parameter->key.is_mended)
        return has_any(span_slice(value, 0, value.size > 0), TAG_STARTS) || is_like(value, open) ||
               is_like(skip(value, 1), open);
    return open.size && value.size > open.size && span_starts_with(value, open);
}

/* For a closing tag from `start` to `end` that nothing in the value has opened. The value may have
 * ended there if a misspelt key follows, or only the same tag again. */
static bool may_end_value(const struct written_parameter *parameter, size_t start, size_t end) {
    struct span value = parameter->value, next = space_trim(skip(value, end));
    if (next.size) return is_opener(parameter, next) || names_key(parameter->schema, next);
    if (!span_equals(span_slice(value, start, end), tag_of(parameter, TAG_VALUE_CLOSE)))
        return start > 0;
    /* The value of a model that pads it would have ended with a line break. */
    return start > 0 && (!parameter->is_padded || value.data[start - 1] == '\n');
}

/* For an opening tag: whether it may be meant for this call, or begin the next, if the value does
 * not close it. Any other key that is spelled rightly has been judged by parameters.c. */
static bool may_begin_parameter(const struct written_parameter *parameter, struct span text) {
    struct cursor cursor = {.text = text, .is_final = true};
    struct key_tag key;
    if (!key_take(parameter->markup, &cursor, &key)) return names_key(parameter->schema, text);
    if (key.is_mended) return types_of_parameter(parameter->schema, key.text).is_listed;
    return span_equals(key.text, parameter->key.text);
}

/* <parameter name="a"/> needs no closing tag. */
static bool closes_itself(struct span text) {
    const char *end = memchr(text.data, '>', min_u64(text.size, MAX_TAG_BYTES));
    return end && end > text.data && end[-1] == '/';
}

/* Tags that come in pairs are the value's own, as in a file of XML or an example of a call. */
static bool has_stray_tag(const struct written_parameter *parameter) {
    struct cursor cursor = {.text = parameter->value, .is_final = true};
    size_t n_open = 0;
    bool is_stray = false; /* the outermost of those, unless it is closed */
    for (cursor_skip_to(&cursor, TAG_STARTS); cursor.at < cursor.text.size;
         cursor_skip_to(&cursor, TAG_STARTS)) {
        size_t start = cursor.at;
        struct span rest = skip(cursor.text, start), after = rest;
        is_stray |= n_open == 0 && key_begins_call(parameter->markup, &cursor);
        if (take_closer(parameter, &after)) {
            cursor.at = cursor.text.size - after.size;
            if (n_open == 0 && may_end_value(parameter, start, cursor.at)) return true;
            n_open -= n_open > 0;
            is_stray &= n_open > 0;
            continue;
        }
        bool is_key = is_opener(parameter, rest);
        if ((is_key || take_element(&after, "<", parameter->key.text)) && !closes_itself(rest)) {
            is_stray |= n_open == 0 && is_key && may_begin_parameter(parameter, rest);
            n_open++;
        }
        cursor.at += rest.data[0] == '\xFF' && rest.size > 1 ? 2 : 1;
    }
    return is_stray;
}

/* Line breaks of Windows around a value may be its padding, or its own. */
static bool may_be_padded(const struct written_parameter *parameter) {
    return parameter->markup->style->pads_values && !parameter->is_padded &&
           span_starts_with(parameter->value, span_of("\r\n"));
}

bool ambiguity_in_value(const struct written_parameter *parameter) {
    return (!parameter->is_closed && may_hold_lost_closer(parameter)) || may_be_padded(parameter) ||
           repeats_opening(parameter) || has_stray_tag(parameter);
}
