#include "frontend/text/grammar/regex.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>

#include "frontend/text/grammar/property.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { MAX_STEPS = 32768, NO_LIMIT = -1 };
enum { NOT_A_CHARACTER = -1 };

/* Jumps are relative, so a piece of the program is repeated by copying it. */
struct regex_parser {
    struct span source;
    size_t at;
    struct buffer steps, ranges;
    bool is_negated; /* within (?!...) */
    struct arena *arena;
    struct err *err;
};

static const struct code_range DIGITS[] = {{'0', '9'}};
static const struct code_range WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const struct code_range SPACES[] = {{'\t', '\r'}, {' ', ' '}};
static const struct code_range NOT_ASCII[] = {{0x80, UTF8_LAST_CODE}};
static const struct code_range DISPUTED_LINE_ENDS[] = {{'\r', '\r'}, {0x2028, 0x2029}};
static const struct code_range DISPUTED_SPACES[] = {
    {0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
    {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};

#define ADD_TABLE(p, table)                                                                        \
    buffer_append(&(p)->ranges, (struct span){(char *)(table), sizeof(table)})

static int refuse(struct regex_parser *p, const char *what) {
    return err_set(p->err, EINVAL, "%s, near byte %zu", what, p->at);
}

static bool at_end(const struct regex_parser *p) {
    return p->at == p->source.size;
}

static bool sees(const struct regex_parser *p, const char *text) {
    return span_starts_with(span_slice(p->source, p->at, p->source.size), span_of(text));
}

static bool take(struct regex_parser *p, const char *text) {
    if (!sees(p, text)) return false;
    p->at += strlen(text);
    return true;
}

static uint32_t n_steps(const struct regex_parser *p) {
    return LIST_COUNT(&p->steps, struct regex_step);
}

static uint32_t n_ranges(const struct regex_parser *p) {
    return LIST_COUNT(&p->ranges, struct code_range);
}

static uint32_t emit(struct regex_parser *p, enum regex_op op, int32_t offset) {
    struct regex_step step = {.op = op, .offset = offset};
    LIST_PUSH(&p->steps, step);
    return n_steps(p) - 1;
}

/* Points an earlier fork or jump at the step that comes next. */
static void land(struct regex_parser *p, uint32_t from) {
    LIST_ITEMS(&p->steps, struct regex_step)[from].offset = n_steps(p) - from;
}

static void emit_set(struct regex_parser *p, uint32_t first_range) {
    struct regex_step step = {REGEX_SET, 0, first_range, n_ranges(p) - first_range};
    LIST_PUSH(&p->steps, step);
}

static void add_range(struct regex_parser *p, int32_t first, int32_t last) {
    struct code_range range = {first, last};
    LIST_PUSH(&p->ranges, range);
}

static int compare_ranges(const void *a, const void *b) {
    return ((const struct code_range *)a)->first - ((const struct code_range *)b)->first;
}

/* Replaces the ranges from `first` on by their complement. */
static void invert(struct regex_parser *p, uint32_t first) {
    uint32_t count = n_ranges(p) - first;
    struct code_range *old = arena_copy(
        p->arena, span_slice(buffer_span(&p->ranges), first * sizeof *old, p->ranges.size));
    qsort(old, count, sizeof *old, compare_ranges);
    p->ranges.size = first * sizeof *old;
    int32_t next = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (old[i].first > next) add_range(p, next, old[i].first - 1);
        if (old[i].last >= next) next = old[i].last + 1;
    }
    if (next <= UTF8_LAST_CODE) add_range(p, next, UTF8_LAST_CODE);
}

/* \d, \s, \w or a capital. What is going to be inverted must take in the disputed characters. */
static void add_class(struct regex_parser *p, char letter, bool to_be_inverted) {
    uint32_t first = n_ranges(p);
    bool capital = letter < 'a', wide = (to_be_inverted != capital) != p->is_negated;
    if (letter == 's' || letter == 'S') {
        ADD_TABLE(p, SPACES);
        if (wide) ADD_TABLE(p, DISPUTED_SPACES);
    } else {
        ADD_TABLE(p, DIGITS);
        if (letter == 'w' || letter == 'W') ADD_TABLE(p, WORD);
        if (wide) ADD_TABLE(p, NOT_ASCII);
    }
    if (capital) invert(p, first);
}

/* \p{NAME} or \P{NAME}, after the letter. */
static int parse_property(struct regex_parser *p, bool is_inverted) {
    size_t start = p->at + 1;
    if (!take(p, "{")) return refuse(p, "a property has no name");
    while (!at_end(p) && (isalnum((uint8_t)p->source.data[p->at]) || sees(p, "_") || sees(p, "=")))
        p->at++;
    struct span name = span_slice(p->source, start, p->at);
    uint32_t first = n_ranges(p);
    if (arena_spend(p->arena, PROPERTY_STEPS, p->err) < 0) return -1;
    if (!take(p, "}") || !property_add_ranges(name, &p->ranges))
        return refuse(p, "a property is unknown");
    if (is_inverted) invert(p, first);
    return 0;
}

static int parse_hex(struct regex_parser *p, size_t n_digits, int32_t *code) {
    char digits[5] = {0};
    for (size_t i = 0; i < n_digits; i++) {
        if (at_end(p) || !isxdigit((uint8_t)p->source.data[p->at]))
            return refuse(p, "an escape lacks its hexadecimal digits");
        digits[i] = p->source.data[p->at++];
    }
    *code = strtol(digits, NULL, 16);
    return *code >= 0xD800 && *code <= 0xDFFF ? refuse(p, "surrogates are not supported") : 0;
}

/* Yields a character, or adds the ranges of a class and yields NOT_A_CHARACTER. */
static int parse_character(struct regex_parser *p, bool to_be_inverted, int32_t *code) {
    static const char letters[] = "tnvfr";
    bool escaped = take(p, "\\");
    if (at_end(p)) return refuse(p, "the expression ends too soon");
    struct utf8_char next = utf8_decode(p->source, p->at);
    if (next.code < 0) return refuse(p, "the expression is not UTF-8");
    p->at += next.size;
    *code = next.code;
    if (!escaped || next.code >= 0x80 || !isalnum(next.code)) return 0;

    if (next.code == 'x' || next.code == 'u') return parse_hex(p, next.code == 'x' ? 2 : 4, code);
    if (next.code == 'p' || next.code == 'P') {
        *code = NOT_A_CHARACTER;
        return parse_property(p, next.code == 'P');
    }
    if (strchr(letters, next.code)) {
        *code = '\t' + (strchr(letters, next.code) - letters);
    } else if (strchr("dDsSwW", next.code)) {
        add_class(p, next.code, to_be_inverted);
        *code = NOT_A_CHARACTER;
    } else {
        return err_set(p->err, EINVAL, "\\%c is not supported", next.code);
    }
    return 0;
}

static int parse_brackets(struct regex_parser *p) {
    uint32_t first_range = n_ranges(p);
    bool inverted = take(p, "^");
    if (sees(p, "]")) return refuse(p, "dialects differ on a class that begins with ]");
    while (!take(p, "]")) {
        if (sees(p, "[:")) return refuse(p, "POSIX classes are not supported");
        int32_t first;
        if (parse_character(p, inverted, &first) < 0) return -1;
        if (first == NOT_A_CHARACTER) continue;
        int32_t last = first;
        if (!sees(p, "-]") && take(p, "-") && parse_character(p, inverted, &last) < 0) return -1;
        if (last < first) return refuse(p, "a range is out of order");
        add_range(p, first, last);
    }
    if (inverted) invert(p, first_range);
    emit_set(p, first_range);
    return 0;
}

static void emit_anything(struct regex_parser *p) {
    emit(p, REGEX_FORK, 3);
    add_range(p, 0, UTF8_LAST_CODE);
    emit_set(p, n_ranges(p) - 1);
    emit(p, REGEX_JUMP, -2);
}

static int parse_choice(struct regex_parser *p, int depth);

static int parse_lookahead(struct regex_parser *p, enum regex_op op, int depth) {
    uint32_t start = emit(p, op, 0);
    p->is_negated ^= op == REGEX_NOT_AHEAD;
    int status = parse_choice(p, depth + 1);
    p->is_negated ^= op == REGEX_NOT_AHEAD;
    emit_anything(p);
    land(p, start);
    return status < 0 || take(p, ")") ? status : refuse(p, "a group is not closed");
}

static int parse_group(struct regex_parser *p, int depth) {
    if (depth == REGEX_MAX_DEPTH) return refuse(p, "groups nest too deeply");
    if (sees(p, "?<=") || sees(p, "?<!")) return refuse(p, "lookbehind is not supported");
    if (take(p, "?=")) return parse_lookahead(p, REGEX_AHEAD, depth);
    if (take(p, "?!")) return parse_lookahead(p, REGEX_NOT_AHEAD, depth);
    if (take(p, "?<") || take(p, "?P<")) {
        while (!at_end(p) && !take(p, ">")) p->at++;
    } else if (!take(p, "?:") && sees(p, "?")) {
        return refuse(p, "flags are not supported");
    }
    if (parse_choice(p, depth + 1) < 0) return -1;
    return take(p, ")") ? 0 : refuse(p, "a group is not closed");
}

static int parse_atom(struct regex_parser *p, int depth) {
    if (take(p, "(")) return parse_group(p, depth);
    if (take(p, "[")) return parse_brackets(p);
    if (sees(p, "*") || sees(p, "+") || sees(p, "?") || sees(p, "{"))
        return refuse(p, "there is nothing to repeat");

    uint32_t first_range = n_ranges(p);
    if (take(p, "^")) {
        emit(p, REGEX_BEGIN, 0);
    } else if (take(p, "$")) {
        emit(p, REGEX_END, 0);
    } else if (take(p, ".")) {
        add_range(p, '\n', '\n');
        if (!p->is_negated) ADD_TABLE(p, DISPUTED_LINE_ENDS);
        invert(p, first_range);
        emit_set(p, first_range);
    } else {
        int32_t code;
        if (parse_character(p, false, &code) < 0) return -1;
        if (code != NOT_A_CHARACTER) add_range(p, code, code);
        emit_set(p, first_range);
    }
    return 0;
}

/* NO_LIMIT if there are no digits. A count past MAX_STEPS stays past it. */
static int parse_count(struct regex_parser *p) {
    int count = NO_LIMIT;
    for (; !at_end(p) && isdigit((uint8_t)p->source.data[p->at]); p->at++)
        count = min_u64((count < 0 ? 0 : count * 10) + p->source.data[p->at] - '0', MAX_STEPS + 1);
    return count;
}

/* Takes the steps from `first` on out of the program. */
static struct span cut(struct regex_parser *p, uint32_t first) {
    struct span steps =
        span_slice(buffer_span(&p->steps), first * sizeof(struct regex_step), p->steps.size);
    p->steps.size -= steps.size;
    return (struct span){arena_copy(p->arena, steps), steps.size};
}

static int repeat(struct regex_parser *p, uint32_t first, int least, int most) {
    struct span body = cut(p, first);
    int32_t size = body.size / sizeof(struct regex_step);
    if (first + (int64_t)(size + 1) * (most == NO_LIMIT ? least + 1 : most) > MAX_STEPS)
        return refuse(p, "the expression is too large with its repetitions written out");
    for (int i = 0; i < least; i++) buffer_append(&p->steps, body);
    if (most == NO_LIMIT) {
        emit(p, REGEX_FORK, size + 2);
        buffer_append(&p->steps, body);
        emit(p, REGEX_JUMP, -size - 1);
    }
    for (int left = most - least; left > 0; left--) {
        emit(p, REGEX_FORK, left * (size + 1));
        buffer_append(&p->steps, body);
    }
    return arena_spend(p->arena, n_steps(p) - first, p->err);
}

static int parse_repetition(struct regex_parser *p, int depth) {
    uint32_t first = n_steps(p);
    if (parse_atom(p, depth) < 0) return -1;
    int least = 0, most = NO_LIMIT;
    if (take(p, "+")) {
        least = 1;
    } else if (take(p, "?")) {
        most = 1;
    } else if (take(p, "{")) {
        least = parse_count(p);
        most = take(p, ",") ? parse_count(p) : least;
        if (least == NO_LIMIT || !take(p, "}") || (most != NO_LIMIT && most < least))
            return refuse(p, "a count is malformed");
    } else if (!take(p, "*")) {
        return 0;
    }
    take(p, "?"); /* laziness does not change which texts match */
    return repeat(p, first, least, most);
}

static int parse_choice(struct regex_parser *p, int depth) {
    struct buffer exits = {0};
    int status = 0;
    for (bool more = true; more && status == 0;) {
        uint32_t fork = emit(p, REGEX_JUMP, 1); /* becomes a fork if another branch follows */
        while (status == 0 && !at_end(p) && !sees(p, "|") && !sees(p, ")"))
            status = parse_repetition(p, depth);
        more = status == 0 && take(p, "|");
        if (more) {
            uint32_t exit = emit(p, REGEX_JUMP, 0);
            LIST_PUSH(&exits, exit);
            LIST_ITEMS(&p->steps, struct regex_step)[fork].op = REGEX_FORK;
            land(p, fork);
        }
    }
    for (size_t i = 0; i < LIST_COUNT(&exits, uint32_t); i++)
        land(p, LIST_ITEMS(&exits, uint32_t)[i]);
    buffer_fini(&exits);
    return status;
}

int regex_parse(struct regex *regex, struct span source, struct arena *arena, struct err *err) {
    if (source.size > REGEX_MAX_BYTES)
        return err_set(err, EINVAL, "longer than %d bytes", REGEX_MAX_BYTES);
    struct regex_parser p = {.source = source, .arena = arena, .err = err};
    emit_anything(&p);
    int status = parse_choice(&p, 0);
    if (status == 0 && !at_end(&p)) status = refuse(&p, "a ) has no (");
    emit_anything(&p);
    *regex = (struct regex){arena_copy(arena, buffer_span(&p.steps)),
                            arena_copy(arena, buffer_span(&p.ranges)), n_steps(&p), n_ranges(&p)};
    buffer_fini(&p.steps);
    buffer_fini(&p.ranges);
    return status;
}
