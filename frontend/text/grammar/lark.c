#include "frontend/text/grammar/lark.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>

#include "frontend/text/grammar/regex.h"
#include "shared/util.h"

/* Any other word is one mark, which is its kind. */
enum { WORD_END = '\n', WORD_NAME = 'a', WORD_NUMBER = '0', WORD_STRING = '"', WORD_REGEX = '/' };

struct lark_word {
    char kind;
    struct span text; /* without quotes or slashes */
    bool has_flag;    /* i after a string, s after an expression */
    uint32_t line;
};

struct lark {
    struct buffer words; /* each statement lies between two of WORD_END */
    json_t *definitions; /* by name: the index of its first word, or an imported expression */
    struct buffer ignored;
    struct buffer *out;
    struct err *err;
};

/* Where a definition is being written out. */
struct lark_place {
    const struct lark_word *word;
    const struct lark_place *outer; /* where its name was used */
    struct span name;
    int depth;
    bool is_terminal; /* nothing is ignored within one */
};

#define UNSIGNED_FLOAT "[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\\.[0-9]*|\\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

static const struct {
    const char *name, *expression;
} COMMON[] = {
    {"DIGIT", "[0-9]"},
    {"HEXDIGIT", "[0-9a-fA-F]"},
    {"INT", "[0-9]+"},
    {"SIGNED_INT", "[+-]?[0-9]+"},
    {"DECIMAL", "[0-9]+\\.[0-9]*|\\.[0-9]+"},
    {"FLOAT", UNSIGNED_FLOAT},
    {"SIGNED_FLOAT", "[+-]?(?:" UNSIGNED_FLOAT ")"},
    {"NUMBER", "[0-9]+|" UNSIGNED_FLOAT},
    {"SIGNED_NUMBER", "[+-]?(?:[0-9]+|" UNSIGNED_FLOAT ")"},
    {"ESCAPED_STRING", "\"(?:[^\"\\\\\\n]|\\\\[^\\n])*\""},
    {"LCASE_LETTER", "[a-z]"},
    {"UCASE_LETTER", "[A-Z]"},
    {"LETTER", "[a-zA-Z]"},
    {"WORD", "[a-zA-Z]+"},
    {"CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"},
    {"WS_INLINE", "[ \\t]+"},
    {"WS", "[ \\t\\f\\r\\n]+"},
    {"CR", "\\r"},
    {"LF", "\\n"},
    {"NEWLINE", "(?:\\r?\\n)+"},
};

static int refuse(const struct lark *lark, const struct lark_word *word, const char *what) {
    return err_set(lark->err, EINVAL, "line %u, at \"%.*s\": %s", word->line,
                   (int)min_u64(word->kind == WORD_END ? 0 : word->text.size, 40), word->text.data,
                   what);
}

/* Words */

static bool is_in(const char *set, char byte) {
    return byte && strchr(set, byte);
}

static size_t count_alike(struct span text, bool takes_letters) {
    size_t size = 0;
    while (size < text.size &&
           (isdigit((uint8_t)text.data[size]) ||
            (takes_letters && (isalpha((uint8_t)text.data[size]) || text.data[size] == '_'))))
        size++;
    return size;
}

/* Returns how much of `rest` it takes, or -1. */
static int64_t read_quoted(const struct lark *lark, struct span rest, struct lark_word *word) {
    size_t end = 1;
    while (end < rest.size && rest.data[end] != word->kind) end += rest.data[end] == '\\' ? 2 : 1;
    if (end >= rest.size) return refuse(lark, word, "it is not closed");
    word->text = span_slice(rest, 1, end);
    size_t n_flags = count_alike(span_slice(rest, ++end, rest.size), true);
    word->has_flag = n_flags == 1 && rest.data[end] == (word->kind == WORD_STRING ? 'i' : 's');
    if (n_flags && !word->has_flag && word->kind == WORD_REGEX)
        return refuse(lark, word, "only the flag s is supported");
    return (int64_t)(end + word->has_flag);
}

static int64_t read_word(const struct lark *lark, struct span rest, struct lark_word *word) {
    char first = word->kind = rest.data[0];
    word->text = span_slice(rest, 0, 1);
    if (first == WORD_STRING || first == WORD_REGEX) return read_quoted(lark, rest, word);
    if (count_alike(word->text, true)) {
        word->kind = isdigit((uint8_t)first) ? WORD_NUMBER : WORD_NAME;
        word->text.size = count_alike(rest, word->kind == WORD_NAME);
    } else if (span_starts_with(rest, span_of("->"))) {
        *word = (struct lark_word){'>', span_slice(rest, 0, 2), .line = word->line};
    }
    return (int64_t)word->text.size;
}

/* A line that begins with | goes on from the last. */
static void add_word(struct lark *lark, struct lark_word word) {
    size_t count = LIST_COUNT(&lark->words, struct lark_word);
    bool is_first = LIST_ITEMS(&lark->words, struct lark_word)[count - 1].kind == WORD_END;
    if (is_first && word.kind == WORD_END) return;
    if (is_first && count > 1 && word.kind == '|') lark->words.size -= sizeof word;
    LIST_PUSH(&lark->words, word);
}

static int read_words(struct lark *lark, struct span text) {
    uint32_t line = 1;
    struct lark_word start = {.kind = WORD_END, .text = span_of("")};
    LIST_PUSH(&lark->words, start);
    for (size_t at = 0; at < text.size;) {
        struct span rest = span_slice(text, at, text.size);
        if (rest.data[0] == '#' || span_starts_with(rest, span_of("//"))) {
            while (at < text.size && text.data[at] != '\n') at++;
        } else if (is_in(" \t\r", rest.data[0])) {
            at++;
        } else {
            struct lark_word word = {.line = line};
            int64_t size = read_word(lark, rest, &word);
            if (size < 0) return -1;
            add_word(lark, word);
            line += word.kind == WORD_END;
            at += (size_t)size;
        }
    }
    add_word(lark, (struct lark_word){WORD_END, span_of(""), .line = line});
    return 0;
}

static bool take(const struct lark_word **word, char kind) {
    bool is_there = (*word)->kind == kind;
    *word += is_there;
    return is_there;
}

static bool take_name(const struct lark_word **word, const char *name) {
    return span_equals((*word)->text, span_of(name)) && take(word, WORD_NAME);
}

/* Writing */

static void put(struct buffer *out, const char *text) {
    buffer_append(out, span_of(text));
}

/* Here a dot takes all but a line feed, and [\s\S] takes everything. To regex.h neither would take
 * the characters on which dialects differ. */
static void put_expression(struct buffer *out, struct span text, bool dot_takes_all) {
    const struct span anything = span_of("[\\s\\S]");
    bool is_in_class = false;
    for (size_t at = 0, size; at < text.size; at += size) {
        struct span rest = span_slice(text, at, text.size);
        bool is_anything = span_starts_with(rest, anything), is_dot = rest.data[0] == '.';
        size = rest.data[0] == '\\' && rest.size > 1 ? 2 : 1;
        if (is_in_class || (!is_anything && !is_dot)) {
            buffer_append(out, span_slice(rest, 0, size));
            is_in_class = is_in_class ? rest.data[0] != ']' : rest.data[0] == '[';
        } else {
            put(out, is_anything || dot_takes_all ? "[^\\x00]" : "[^\\n]");
            if (is_anything) size = anything.size;
        }
    }
}

/* The escapes that mean something in a string mean the same in an expression. */
static void put_string(struct buffer *out, struct span text, bool ignores_case) {
    for (size_t at = 0; at < text.size; at++) {
        char byte = text.data[at];
        if (byte == '\\' && is_in("\\\"nrtfxu", text.data[at + 1])) {
            size_t size = text.data[at + 1] == 'x' ? 4 : text.data[at + 1] == 'u' ? 6 : 2;
            buffer_append(out, span_slice(text, at, min_u64(at + size, text.size)));
            at += size - 1;
        } else if (ignores_case && isalpha((uint8_t)byte)) {
            put(out, (char[]){'[', (char)tolower(byte), (char)toupper(byte), ']', '\0'});
        } else {
            if (ispunct((uint8_t)byte)) buffer_push(out, '\\');
            buffer_push(out, byte);
        }
    }
}

static int write_choice(struct lark *lark, struct lark_place *place);

static bool is_terminal(struct span name) {
    return isupper((uint8_t)name.data[name.size > 1 && name.data[0] == '_']);
}

static json_t *find_definition(const struct lark *lark, struct span name) {
    char *key = xasprintf("%.*s", (int)name.size, name.data);
    json_t *definition = json_object_get(lark->definitions, key);
    free(key);
    return definition;
}

static int write_name(struct lark *lark, const struct lark_place *place,
                      const struct lark_word *name) {
    const json_t *definition = find_definition(lark, name->text);
    if (!definition) return refuse(lark, name, "it is not defined");
    if (json_is_string(definition)) {
        put(lark->out, json_string_value(definition));
        return 0;
    }
    for (const struct lark_place *outer = place; outer; outer = outer->outer)
        if (span_equals(outer->name, name->text))
            return refuse(lark, name, "recursion is not supported; repeat with * or +");
    struct lark_place inner = {
        &LIST_ITEMS(&lark->words, struct lark_word)[json_integer_value(definition)], place,
        name->text, place->depth, place->is_terminal || is_terminal(name->text)};
    if (write_choice(lark, &inner) < 0) return -1;
    return inner.word->kind == WORD_END ? 0 : refuse(lark, inner.word, "it is out of place");
}

static int write_string(struct lark *lark, struct lark_place *place, const struct lark_word *word) {
    if (!take(&place->word, '.')) {
        put_string(lark->out, word->text, word->has_flag);
        return 0;
    }
    if (!take(&place->word, '.') || !take(&place->word, WORD_STRING))
        return refuse(lark, word, "a range is two strings with .. between them");
    put(lark->out, "[");
    put_string(lark->out, word->text, false);
    put(lark->out, "-");
    put_string(lark->out, place->word[-1].text, false);
    put(lark->out, "]");
    return 0;
}

static int write_group(struct lark *lark, struct lark_place *place,
                       const struct lark_word *opener) {
    if (write_choice(lark, place) < 0) return -1;
    if (opener->kind == '[') put(lark->out, "|");
    if (take(&place->word, opener->kind == '[' ? ']' : ')')) return 0;
    return refuse(lark, opener, "it is not closed");
}

static int write_atom(struct lark *lark, struct lark_place *place) {
    const struct lark_word *word = place->word++;
    switch (word->kind) {
    case WORD_NAME: return write_name(lark, place, word);
    case WORD_STRING: return write_string(lark, place, word);
    case WORD_REGEX: put_expression(lark->out, word->text, word->has_flag); return 0;
    case '(':
    case '[': return write_group(lark, place, word);
    default: return refuse(lark, word, "it is out of place");
    }
}

/* ?, * and +; ~ N and ~ N..M; and llguidance's {N,M}. */
static int write_repetition(struct lark *lark, struct lark_place *place) {
    const struct lark_word *first = place->word, **word = &place->word;
    if (take(word, '?') || take(word, '*') || take(word, '+'))
        buffer_append(lark->out, first->text);
    if (!take(word, '~') && !take(word, '{')) return 0;
    put(lark->out, "{");
    buffer_append(lark->out, take(word, WORD_NUMBER) ? (*word)[-1].text : span_of("0"));
    bool has_dots = (*word)[0].kind == '.' && (*word)[1].kind == '.';
    *word += has_dots;
    if (take(word, has_dots ? '.' : ',')) {
        put(lark->out, ",");
        if (take(word, WORD_NUMBER)) buffer_append(lark->out, (*word)[-1].text);
    }
    put(lark->out, "}");
    return first->kind != '{' || take(word, '}') ? 0 : refuse(lark, first, "it is not closed");
}

static int write_item(struct lark *lark, struct lark_place *place) {
    const struct lark_word *word = place->word;
    bool is_token = word->kind == WORD_NAME ? is_terminal(word->text) : !is_in("([", word->kind);
    bool may_ignore = is_token && !place->is_terminal && lark->ignored.size;
    if (++place->depth >= REGEX_MAX_DEPTH) return refuse(lark, word, "rules nest too deeply");
    put(lark->out, may_ignore ? "(?:(?:" : "(?:");
    if (write_atom(lark, place) < 0) return -1;
    put(lark->out, ")");
    if (may_ignore) {
        buffer_append(lark->out, buffer_span(&lark->ignored));
        put(lark->out, ")");
    }
    place->depth--;
    if (lark->out->size > REGEX_MAX_BYTES)
        return refuse(lark, word, "the grammar is too large with its rules written out");
    return write_repetition(lark, place);
}

/* An alias names a node of Lark's tree, and changes no text. */
static int write_choice(struct lark *lark, struct lark_place *place) {
    for (;;) {
        while (!is_in("|)]>\n", place->word->kind))
            if (write_item(lark, place) < 0) return -1;
        if (take(&place->word, '>')) take(&place->word, WORD_NAME);
        if (!take(&place->word, '|')) return 0;
        put(lark->out, "|");
    }
}

/* Statements */

/* Takes over `definition`. */
static int define(struct lark *lark, const struct lark_word *name, json_t *definition) {
    bool is_new = !find_definition(lark, name->text);
    char *key = xasprintf("%.*s", (int)name->text.size, name->text.data);
    json_object_set_new(lark->definitions, key, definition);
    free(key);
    return is_new ? 0 : refuse(lark, name, "it is defined twice");
}

/* After %import: common.A, common.A -> B, or common (A, B). */
static int read_import(struct lark *lark, const struct lark_word *word) {
    if (!take_name(&word, "common")) return refuse(lark, word, "only common can be imported");
    while (take(&word, '.') || take(&word, '(') || take(&word, ',')) {
        size_t i = 0;
        while (i < ARRAY_SIZE(COMMON) && !take_name(&word, COMMON[i].name)) i++;
        if (i == ARRAY_SIZE(COMMON)) return refuse(lark, word, "it cannot be imported");
        if (take(&word, '>')) take(&word, WORD_NAME);
        if (define(lark, word - 1, json_string(COMMON[i].expression)) < 0) return -1;
    }
    return 0;
}

/* The marks before a name and the priority after it only shape Lark's tree. */
static int read_definition(struct lark *lark, const struct lark_word *word) {
    while (take(&word, '?') || take(&word, '!')) continue;
    const struct lark_word *name = word;
    if (take(&word, WORD_NAME) && take(&word, '.')) {
        take(&word, '-');
        take(&word, WORD_NUMBER);
    }
    if (name->kind != WORD_NAME || !take(&word, ':'))
        return refuse(lark, name, "a name and a colon were expected");
    return define(lark, name, json_integer(word - LIST_ITEMS(&lark->words, struct lark_word)));
}

/* It takes two rounds, since an %ignore may name what is defined after it. */
static int read_statements(struct lark *lark, bool wants_ignored) {
    const struct lark_word *word = LIST_ITEMS(&lark->words, struct lark_word);
    for (size_t i = 1; i < LIST_COUNT(&lark->words, struct lark_word); i++) {
        if (word[i - 1].kind != WORD_END) continue;
        struct lark_place place = {&word[i], .name = span_of(""), .is_terminal = true};
        int status = 0;
        if (!take(&place.word, '%')) {
            if (!wants_ignored) status = read_definition(lark, place.word);
        } else if (take_name(&place.word, "import")) {
            if (!wants_ignored) status = read_import(lark, place.word);
        } else if (!take_name(&place.word, "ignore")) {
            status = refuse(lark, place.word, "only %import and %ignore are supported");
        } else if (wants_ignored) {
            put(lark->out, lark->out->size ? "|" : "(?:");
            status = write_choice(lark, &place);
        }
        if (status < 0) return -1;
    }
    return 0;
}

static int translate(struct lark *lark, struct span grammar, struct buffer *out) {
    lark->out = &lark->ignored;
    if (read_words(lark, grammar) < 0 || read_statements(lark, false) < 0 ||
        read_statements(lark, true) < 0)
        return -1;
    if (lark->ignored.size) put(&lark->ignored, ")*");
    lark->out = out;
    put(out, "^");
    buffer_append(out, buffer_span(&lark->ignored));
    put(out, "(?:");
    struct lark_word start = {WORD_NAME, span_of("start"), .line = 1};
    if (write_name(lark, &(struct lark_place){.name = span_of("")}, &start) < 0) return -1;
    put(out, ")$");
    return 0;
}

int lark_to_regex(struct span grammar, struct buffer *out, struct err *err) {
    if (grammar.size > REGEX_MAX_BYTES)
        return err_set(err, EINVAL, "it is longer than %d bytes", REGEX_MAX_BYTES);
    struct lark lark = {.definitions = json_object(), .err = err};
    int status = translate(&lark, grammar, out);
    buffer_fini(&lark.words);
    buffer_fini(&lark.ignored);
    json_decref(lark.definitions);
    return status;
}

void lark_whole_regex(struct span expression, struct buffer *out) {
    put(out, "^(?:");
    put_expression(out, expression, false);
    put(out, ")$");
}
