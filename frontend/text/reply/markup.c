#include "frontend/text/reply/markup.h"

#include "frontend/text/field.h"
#include "frontend/text/grammar/grammar.h"
#include "shared/util.h"

/* Some vocabularies have special tokens for runs of white space, which mark nothing. */
static bool may_be_marker(struct span spelling) {
    return spelling.size > 2 && !memchr(spelling.data, '\n', spelling.size) &&
           !memchr(spelling.data, ' ', spelling.size);
}

static void find_markers(struct markup *markup, struct span tag) {
    struct tokens tokens = {0};
    struct err ignored; /* a tag that the vocabulary cannot spell is never said */
    tokenizer_encode(markup->tokenizer, tag.data, tag.size, TOKENIZE_PARSE_SPECIAL, &tokens,
                     &ignored);
    for (size_t i = 0; i < tokens.count; i++) {
        int32_t token = tokens.ids[i];
        struct span spelling = tokenizer_spelling(markup->tokenizer, token);
        if (tokenizer_is_special(markup->tokenizer, token) && may_be_marker(spelling) &&
            memmem(tag.data, tag.size, spelling.data, spelling.size) &&
            !tokens_contain(&markup->markers, token))
            tokens_push(&markup->markers, token);
    }
    tokens_fini(&tokens);
}

static void bind_tags(struct markup *markup) {
    size_t ends[N_TAGS];
    for (enum tag tag = 0; tag < N_TAGS; tag++) {
        struct span text = span_of(style_tag(markup->style, tag));
        if (text.size) find_markers(markup, text);
        markup_mark(markup, text, NULL, &markup->storage);
        ends[tag] = markup->storage.size;
    }
    for (enum tag tag = 0; tag < N_TAGS; tag++)
        markup->tags[tag] =
            span_slice(buffer_span(&markup->storage), tag ? ends[tag - 1] : 0, ends[tag]);
}

static void find_functions(struct markup *markup, json_t *tools, const json_t *allowed) {
    json_t *offered = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = json_object_get(json_array_get(tools, i), "function");
        const char *name = field_span(json_object_get(function, "name")).data;
        if (*name && !json_object_get(offered, name)) json_object_set(offered, name, function);
    }
    markup->functions = allowed ? json_object() : json_incref(offered);
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        const char *name = field_span(json_array_get(allowed, i)).data;
        json_t *function = json_object_get(offered, name);
        if (function) json_object_set(markup->functions, name, function);
    }
    json_decref(offered);
}

void markup_init(struct markup *markup, const struct style *style,
                 const struct tokenizer *tokenizer, json_t *tools, const json_t *allowed) {
    *markup = (struct markup){.style = style, .tokenizer = tokenizer};
    bind_tags(markup);
    find_functions(markup, tools, allowed);
}

void markup_fini(struct markup *markup) {
    tokens_fini(&markup->markers);
    buffer_fini(&markup->storage);
    json_decref(markup->functions);
}

static struct span marker_name(const struct markup *markup, size_t index) {
    return tokenizer_spelling(markup->tokenizer, markup->markers.ids[index]);
}

void markup_mark(const struct markup *markup, struct span text, const char *foreign,
                 struct buffer *out) {
    bool begins_marker[256] = {false};
    for (size_t i = 0; i < markup->markers.count; i++)
        begins_marker[(uint8_t)marker_name(markup, i).data[0]] = true;
    size_t done = 0;
    for (size_t at = 0; at < text.size; at++) {
        if (!begins_marker[(uint8_t)text.data[at]] || (foreign && foreign[at])) continue;
        for (size_t i = 0; i < markup->markers.count; i++) {
            if (!span_starts_with(span_slice(text, at, text.size), marker_name(markup, i)))
                continue;
            buffer_append(out, span_slice(text, done, at));
            buffer_push(out, (char)GRAMMAR_MARKER);
            done = at;
            break;
        }
    }
    buffer_append(out, span_slice(text, done, text.size));
}

void markup_unmark(struct span text, struct buffer *out) {
    for (const char *mark; (mark = memchr(text.data, GRAMMAR_MARKER, text.size));) {
        buffer_append(out, span_slice(text, 0, mark - text.data));
        text = span_slice(text, mark + 1 - text.data, text.size);
    }
    buffer_append(out, text);
}
