#include "frontend/cli/chat/entry.h"

static const struct span quotes = {"\"\"\"", 3};

static bool is_space(char c) {
    return c == ' ' || c == '\t' || c == '\n';
}

static struct span trim(struct span text) {
    while (text.size && is_space(text.data[0])) text = span_slice(text, 1, text.size);
    while (text.size && is_space(text.data[text.size - 1])) text.size--;
    return text;
}

static bool ends_with(struct span text, struct span end) {
    return text.size >= end.size &&
           span_equals(span_slice(text, text.size - end.size, text.size), end);
}

/* Only a system message takes several lines, so any other such text, be it a C comment or a list of
 * paths, is a message. */
static void split(struct entry *entry) {
    struct span typed = buffer_span(&entry->typed), word = {typed.data, 0};
    while (word.size < typed.size && !is_space(typed.data[word.size])) word.size++;
    bool is_one_line = !memchr(typed.data, '\n', trim(typed).size);
    entry->command = span_of("");
    entry->text = typed;
    if (is_one_line && span_starts_with(word, span_of("//"))) {
        entry->text = span_slice(typed, 1, typed.size);
    } else if (is_one_line ? span_starts_with(word, span_of("/"))
                           : span_equals(word, span_of("/system"))) {
        entry->command = word;
        entry->text = trim(span_slice(typed, word.size, typed.size));
    }
}

static bool is_closed(struct span block) {
    block = trim(block);
    return block.size >= 2 * quotes.size && ends_with(block, quotes);
}

/* Quotes on a line of their own take that line with them. */
static struct span unquote(struct span block) {
    struct span text = span_slice(block, quotes.size, trim(block).size - quotes.size);
    if (span_starts_with(text, span_of("\n"))) text = span_slice(text, 1, text.size);
    if (ends_with(text, span_of("\n"))) text.size--;
    return text;
}

/* Reads up to a line that the user ends with Enter, unless something else ends the entry. */
static enum editor_ending read_lines(struct entry *entry, struct editor *editor) {
    for (;;) {
        bool is_first = entry->typed.size == 0;
        enum editor_ending ending = editor_read(editor, is_first ? "> " : "... ", &entry->typed);
        if (is_first) entry->is_pasted = editor_began_with_paste(editor);
        if (ending != EDITOR_PASTED_NEWLINE) return ending;
        buffer_push(&entry->typed, '\n');
    }
}

static bool goes_on(struct entry *entry) {
    split(entry);
    entry->is_quoted = !entry->is_pasted && span_starts_with(entry->text, quotes);
    if (entry->is_quoted) return !is_closed(entry->text);
    bool has_backslash = ends_with(buffer_span(&entry->typed), span_of("\\"));
    entry->typed.size -= has_backslash;
    return has_backslash;
}

enum entry_kind entry_read(struct entry *entry, struct editor *editor) {
    for (entry->typed.size = 0;; buffer_push(&entry->typed, '\n')) {
        enum editor_ending ending = read_lines(entry, editor);
        if (ending == EDITOR_ABORTED) return ENTRY_ABORTED;
        if (ending == EDITOR_END_OF_INPUT) return ENTRY_END_OF_INPUT;
        /* Room for the history's NUL, made before any span points into the buffer. */
        *buffer_reserve(&entry->typed, 1) = '\0';
        if (!goes_on(entry)) break;
    }
    if (entry->is_quoted) entry->text = unquote(entry->text);
    if (!entry->command.size && !trim(entry->text).size) return ENTRY_BLANK;
    editor_remember(editor, entry->typed.data);
    return entry->command.size ? ENTRY_COMMAND : ENTRY_MESSAGE;
}

void entry_fini(struct entry *entry) {
    buffer_fini(&entry->typed);
}
