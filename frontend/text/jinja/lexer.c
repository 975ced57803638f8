#include "frontend/text/jinja/lexer.h"

#include <ctype.h>
#include <stdlib.h>

#include "frontend/text/jinja/unicode.h"
#include "frontend/text/utf8.h"

struct lexer {
    struct vm *vm;     /* its line is that of `at` */
    struct str source; /* followed by a NUL, so that looking ahead needs no bounds */
    size_t at;
    struct lexeme *lexemes;
    size_t count, capacity;
};

/* Jinja reads every kind of line ending as "\n", and drops the last one. */
static struct str normalize(struct vm *vm, struct span source) {
    char *data = vm_alloc(vm, source.size + 1);
    size_t size = 0;
    for (size_t at = 0; at < source.size; at++) {
        bool is_return = source.data[at] == '\r';
        data[size++] = is_return ? '\n' : source.data[at];
        if (is_return && at + 1 < source.size && source.data[at + 1] == '\n') at++;
    }
    if (size > 0 && data[size - 1] == '\n') data[--size] = '\0';
    return (struct str){.data = data, .size = size};
}

static const char *here(const struct lexer *lexer) {
    return lexer->source.data + lexer->at;
}

static bool is_at(const struct lexer *lexer, size_t at, const char *text) {
    return strncmp(lexer->source.data + at, text, strlen(text)) == 0;
}

static void move_to(struct lexer *lexer, size_t end) {
    for (; lexer->at < end; lexer->at++) lexer->vm->line += *here(lexer) == '\n';
}

static size_t after_space(const struct lexer *lexer, size_t at) {
    struct str rest = str_strip(lexer->vm, str_from(lexer->source, at), NULL, STR_LEFT);
    return lexer->source.size - rest.size;
}

static struct lexeme *add(struct lexer *lexer, enum lexeme_kind kind, struct str text) {
    lexer->lexemes =
        vm_grow(lexer->vm, lexer->lexemes, lexer->count, &lexer->capacity, sizeof *lexer->lexemes);
    lexer->lexemes[lexer->count] = (struct lexeme){kind, lexer->vm->line, text, {0}};
    return &lexer->lexemes[lexer->count++];
}

static struct lexeme *add_until(struct lexer *lexer, enum lexeme_kind kind, size_t end) {
    struct lexeme *lexeme = add(lexer, kind, str_slice(lexer->source, lexer->at, end));
    move_to(lexer, end);
    return lexeme;
}

/* Where the tag that opens at `at` has its content. */
static size_t after_opening(const struct lexer *lexer, size_t at) {
    return at + 2 + (is_at(lexer, at + 2, "-") || is_at(lexer, at + 2, "+"));
}

/* Where text resumes if `closing` is at `at`, with or without a sign; otherwise 0. */
static size_t after_closing(const struct lexer *lexer, size_t at, const char *closing) {
    bool is_block = closing[0] != '}';
    if (is_at(lexer, at, "-") && is_at(lexer, at + 1, closing)) return after_space(lexer, at + 3);
    if (is_block && is_at(lexer, at, "+") && is_at(lexer, at + 1, closing)) return at + 3;
    if (!is_at(lexer, at, closing)) return 0;
    return at + 2 + (is_block && is_at(lexer, at + 2, "\n")); /* trim_blocks */
}

/* The text up to the tag at `end`, or up to the end of the source. */
static void lex_text(struct lexer *lexer, size_t end) {
    const char *data = lexer->source.data;
    struct str text = str_slice(lexer->source, lexer->at, end);
    bool has_tag = end < lexer->source.size;
    if (has_tag && data[end + 2] == '-') {
        text = str_strip(lexer->vm, text, NULL, STR_RIGHT);
    } else if (has_tag && data[end + 1] != '{' && data[end + 2] != '+') { /* lstrip_blocks */
        size_t line = end;
        while (line > lexer->at && data[line - 1] != '\n') line--;
        if ((line == 0 || data[line - 1] == '\n') && after_space(lexer, line) == end)
            text.size = line - lexer->at;
    }
    if (text.size > 0) add(lexer, LEXEME_TEXT, text);
    move_to(lexer, end);
}

static int digit_value(char digit) {
    if (!isxdigit((uint8_t)digit)) return 16;
    return digit <= '9' ? digit - '0' : tolower((uint8_t)digit) - 'a' + 10;
}

static void lex_code_escape(struct lexer *lexer, struct writer *out, int base, int least,
                            int most) {
    int64_t code = 0;
    int n_digits = 0;
    for (; n_digits < most && digit_value(*here(lexer)) < base; n_digits++, lexer->at++)
        code = code * base + digit_value(*here(lexer));
    if (n_digits < least || code > UTF8_LAST_CODE) vm_fail(lexer->vm, "a string has a bad escape");
    if (code >= 0xD800 && code <= 0xDFFF) vm_fail(lexer->vm, "surrogates are not supported");
    writer_put_code(lexer->vm, out, (int32_t)code, false);
}

/* From just after the backslash. */
static void lex_escape(struct lexer *lexer, struct writer *out) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = *here(lexer);
    const char *known = letter ? strchr(letters, letter) : NULL;
    if (letter == 'N' || letter & 0x80)
        vm_fail(lexer->vm, "the escape '\\%.*s' is not supported",
                (int)(str_next(lexer->source, lexer->at) - lexer->at), here(lexer));
    if (known || letter == '\n') {
        if (known) writer_put_code(lexer->vm, out, meanings[known - letters], false);
        move_to(lexer, lexer->at + 1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
        int n_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        lexer->at++;
        lex_code_escape(lexer, out, 16, n_digits, n_digits);
    } else if (digit_value(letter) < 8) {
        lex_code_escape(lexer, out, 8, 1, 3);
    } else {
        writer_put(lexer->vm, out, "\\", false);
    }
}

static void lex_string(struct lexer *lexer) {
    struct lexeme *lexeme = add_until(lexer, LEXEME_LITERAL, lexer->at + 1);
    struct writer out = {0};
    while (*here(lexer) != lexeme->text.data[0]) {
        if (lexer->at == lexer->source.size) {
            lexer->vm->line = lexeme->line;
            vm_fail(lexer->vm, "a string is not closed");
        }
        struct str byte = str_slice(lexer->source, lexer->at, lexer->at + 1);
        move_to(lexer, lexer->at + 1);
        if (str_is(byte, "\\"))
            lex_escape(lexer, &out);
        else
            writer_add(lexer->vm, &out, byte);
    }
    lexer->at++;
    lexeme->text.size = (size_t)(here(lexer) - lexeme->text.data);
    lexeme->literal = value_string(writer_str(&out));
}

static const char *after_digits(const char *text, int base) {
    while (digit_value(text[text[0] == '_']) < base) text++;
    return text;
}

static const char *after_fraction(const char *text) {
    if (text[0] == '.' && digit_value(text[1]) < 10) text = after_digits(text + 1, 10);
    if (text[0] != 'e' && text[0] != 'E') return text;
    const char *exponent = text + 1 + (text[1] == '+' || text[1] == '-');
    return digit_value(*exponent) < 10 ? after_digits(exponent, 10) : text;
}

static void lex_number(struct lexer *lexer) {
    const char *start = here(lexer);
    int prefix = start[0] == '0' ? tolower((uint8_t)start[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    const char *digits = base == 10 ? start : start + 2;
    const char *whole_end = after_digits(digits, base);
    if (whole_end == digits) vm_fail(lexer->vm, "a number has no digits");
    /* In "rows.0.1" the numbers are indices. */
    const char *end = base == 10 && start[-1] != '.' ? after_fraction(whole_end) : whole_end;

    char *plain = vm_alloc(lexer->vm, (size_t)(end - digits) + 1);
    for (char *out = plain; digits < end; digits++)
        if (*digits != '_') *out++ = *digits;
    errno = 0;
    struct value number =
        end == whole_end ? value_int(strtoll(plain, NULL, base)) : value_float(strtod(plain, NULL));
    if (number.kind == VALUE_INT && errno)
        vm_fail(lexer->vm, "integers of more than 64 bits are not supported");
    if (number.kind == VALUE_INT && base == 10 && start[0] == '0' && number.integer != 0)
        vm_fail(lexer->vm, "an integer cannot begin with 0");
    add_until(lexer, LEXEME_LITERAL, lexer->at + (size_t)(end - start))->literal = number;
}

static size_t after_name(const struct lexer *lexer, size_t at) {
    while (is_at(lexer, at, "_") ||
           (at < lexer->source.size && unicode_is(lexer->vm, str_code(lexer->source, at), "alnum")))
        at = str_next(lexer->source, at);
    return at;
}

/* Returns the change in the depth of brackets. */
static int lex_word(struct lexer *lexer) {
    char first = *here(lexer);
    size_t name_end = after_name(lexer, lexer->at);
    struct str pair = {.data = here(lexer), .size = 2};
    if (first == '"' || first == '\'')
        lex_string(lexer);
    else if (digit_value(first) < 10)
        lex_number(lexer);
    else if (name_end > lexer->at)
        add_until(lexer, LEXEME_NAME, name_end);
    else if (first && strchr("+-*/%~=<>.,:|()[]{}", first))
        add_until(lexer, LEXEME_SYMBOL, lexer->at + 1 + str_is_among(pair, "// ** == != <= >="));
    else if (is_at(lexer, lexer->at, "!="))
        add_until(lexer, LEXEME_SYMBOL, lexer->at + 2);
    else
        vm_fail(lexer->vm, "unexpected '%.*s'",
                (int)(str_next(lexer->source, lexer->at) - lexer->at), here(lexer));
    return strchr("([{", first) ? 1 : strchr(")]}", first) ? -1 : 0;
}

static void lex_tag(struct lexer *lexer, const char *opening, const char *closing) {
    int line = add(lexer, LEXEME_SYMBOL, str_of(opening))->line;
    move_to(lexer, after_opening(lexer, lexer->at));
    for (int depth = 0;; depth += lex_word(lexer)) {
        move_to(lexer, after_space(lexer, lexer->at));
        if (lexer->at == lexer->source.size) {
            lexer->vm->line = line;
            vm_fail(lexer->vm, "'%s' or a bracket in it is not closed", opening);
        }
        size_t end = depth > 0 ? 0 : after_closing(lexer, lexer->at, closing);
        if (!end) continue;
        add(lexer, LEXEME_SYMBOL, str_of(closing));
        move_to(lexer, end);
        return;
    }
}

static void skip_comment(struct lexer *lexer) {
    for (size_t at = after_opening(lexer, lexer->at); at < lexer->source.size; at++) {
        size_t end = after_closing(lexer, at, "#}");
        if (!end) continue;
        move_to(lexer, end);
        return;
    }
    vm_fail(lexer->vm, "a comment is not closed");
}

/* Where text resumes if the tag at `at` is {% name %}; otherwise 0. */
static size_t after_bare_tag(const struct lexer *lexer, size_t at, const char *name) {
    if (!is_at(lexer, at, "{%")) return 0;
    at = after_space(lexer, after_opening(lexer, at));
    if (!is_at(lexer, at, name)) return 0;
    return after_closing(lexer, after_space(lexer, at + strlen(name)), "%}");
}

static void lex_raw(struct lexer *lexer, size_t start) {
    /* trim_blocks does not apply to the opening tag. */
    if (is_at(lexer, start - 3, "%}\n") && !is_at(lexer, start - 4, "-")) start--;
    move_to(lexer, start);
    for (size_t at = start; at < lexer->source.size; at++) {
        size_t end = after_bare_tag(lexer, at, "endraw");
        if (!end) continue;
        lex_text(lexer, at);
        move_to(lexer, end);
        return;
    }
    vm_fail(lexer->vm, "'raw' is not closed");
}

static size_t next_tag(const struct lexer *lexer) {
    size_t at = lexer->at;
    for (const char *data = lexer->source.data; at < lexer->source.size; at++)
        if (data[at] == '{' && data[at + 1] && strchr("{%#", data[at + 1])) break;
    return at;
}

const struct lexeme *lexer_run(struct vm *vm, struct span source) {
    struct lexer lexer = {.vm = vm, .source = normalize(vm, source)};
    vm->line = 1;
    size_t valid = utf8_valid_size(str_span(lexer.source));
    if (valid < lexer.source.size) {
        move_to(&lexer, valid);
        vm_fail(vm, "the template is not UTF-8");
    }
    for (lex_text(&lexer, next_tag(&lexer)); lexer.at < lexer.source.size;
         lex_text(&lexer, next_tag(&lexer))) {
        size_t raw_start = after_bare_tag(&lexer, lexer.at, "raw");
        if (raw_start)
            lex_raw(&lexer, raw_start);
        else if (is_at(&lexer, lexer.at, "{#"))
            skip_comment(&lexer);
        else if (is_at(&lexer, lexer.at, "{%"))
            lex_tag(&lexer, "{%", "%}");
        else
            lex_tag(&lexer, "{{", "}}");
    }
    add(&lexer, LEXEME_END, str_of(""));
    return lexer.lexemes;
}
