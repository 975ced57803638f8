#include "frontend/text/grammar/quoted.h"

#include <ctype.h>

#include "shared/util.h"

enum phase {
    BEFORE,
    BETWEEN, /* characters */
    IN_TWO,  /* bytes of UTF-8 */
    IN_THREE,
    IN_FOUR,
    IN_COUNTED, /* a character whose remaining bytes make no difference */
    AFTER_BACKSLASH,
    IN_HEX,
    BEFORE_LOW_BACKSLASH,
    BEFORE_LOW_U,
};

enum { HIGH_FIRST = 0xD800, HIGH_LAST = 0xDBFF, LOW_FIRST = 0xDC00, LOW_LAST = 0xDFFF };

const struct quoted QUOTED_ANY = {.pattern = &PATTERN_ANY, .most = LENGTH_UNBOUNDED};

static bool is_viable(const struct quoted *quoted, uint32_t state, uint32_t length) {
    if (length < quoted->least && quoted->viable)
        return quoted->viable[(size_t)length * quoted->pattern->n_states + state];
    uint32_t distance = quoted->pattern->states[state].distance;
    return distance != PATTERN_NEVER && (uint64_t)length + distance <= quoted->most;
}

/* A way on by some character from `first` to `last`, or NULL. */
static const struct pattern_edge *find_edge(const struct quoted *quoted,
                                            const struct quoted_scan *scan, int32_t first,
                                            int32_t last) {
    const struct pattern_state *state = &quoted->pattern->states[scan->state];
    for (uint32_t i = 0; i < state->n_edges && first <= last; i++) {
        const struct pattern_edge *edge = &quoted->pattern->edges[state->first_edge + i];
        if (edge->first <= last && edge->last >= first &&
            is_viable(quoted, edge->to, scan->length + 1))
            return edge;
    }
    return NULL;
}

/* As find_edge, among the characters that \u may spell. Printable ASCII is left out, or a model
 * that is kept from its own words would write a date at six tokens a digit. */
static const struct pattern_edge *find_hex_edge(const struct quoted *quoted,
                                                const struct quoted_scan *scan, int32_t first,
                                                int32_t last) {
    const struct pattern_edge *control = find_edge(quoted, scan, first, min_u64(last, ' ' - 1));
    return control ? control : find_edge(quoted, scan, max_u64(first, '~' + 1), last);
}

int quoted_prepare(struct quoted *quoted, struct arena *arena, struct err *err) {
    const struct pattern *pattern = quoted->pattern;
    if (pattern == &PATTERN_ANY || quoted->least == 0) return 0;
    if (arena_spend(arena, (uint64_t)quoted->least * pattern->n_edges, err) < 0) return -1;
    bool *viable = arena_alloc(arena, quoted->least, pattern->n_states * sizeof *viable);
    quoted->viable = viable;
    for (uint32_t length = quoted->least; length-- > 0;) {
        for (uint32_t state = 0; state < pattern->n_states; state++) {
            struct quoted_scan scan = {.state = state, .length = length};
            viable[(size_t)length * pattern->n_states + state] =
                find_edge(quoted, &scan, 0, INT32_MAX) != NULL;
        }
    }
    return 0;
}

bool quoted_is_possible(const struct quoted *quoted) {
    return quoted->least <= quoted->most && is_viable(quoted, 0, 0);
}

static bool follow(const struct quoted *quoted, struct quoted_scan *scan,
                   const struct pattern_edge *edge) {
    if (!edge) return false;
    /* Counting stops once it cannot matter, so that a long string stays in a few states. */
    bool counts = quoted->most != LENGTH_UNBOUNDED || scan->length < quoted->least;
    *scan = (struct quoted_scan){edge->to, scan->length + counts, .phase = BETWEEN};
    return true;
}

static bool take(const struct quoted *quoted, struct quoted_scan *scan, int32_t code) {
    return follow(quoted, scan, find_edge(quoted, scan, code, code));
}

/* After any byte of a character that has several. */
static bool narrow_utf8(const struct quoted *quoted, struct quoted_scan *scan) {
    static const int32_t shortest[] = {[IN_TWO] = 0x80, [IN_THREE] = 0x800, [IN_FOUR] = 0x10000};
    uint8_t n_left = scan->n_left;
    int32_t first = scan->code << 6 * n_left, last = first + (1 << 6 * n_left) - 1;
    int32_t least = shortest[scan->phase];
    const struct pattern_edge *edge = find_edge(quoted, scan, max_u64(first, least), last);
    if (!edge) return false;
    if (first >= least && edge->first <= first && edge->last >= last) {
        follow(quoted, scan, edge);
        scan->phase = n_left ? IN_COUNTED : BETWEEN;
        scan->n_left = n_left;
    }
    return true;
}

static bool begin_utf8(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    if (byte < 0xC0 || byte >= 0xF8) return false;
    scan->n_left = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
    scan->phase = IN_TWO + scan->n_left - 1;
    scan->code = byte & (0x3F >> scan->n_left);
    return narrow_utf8(quoted, scan);
}

static bool continue_utf8(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    if ((byte & 0xC0) != 0x80) return false;
    scan->n_left--;
    if (scan->phase == IN_COUNTED) {
        if (scan->n_left == 0) scan->phase = BETWEEN;
        return true;
    }
    scan->code = scan->code << 6 | (byte & 0x3F);
    return narrow_utf8(quoted, scan);
}

static int32_t join(int32_t high, int32_t low) {
    return 0x10000 + (high - HIGH_FIRST) * 0x400 + (low - LOW_FIRST);
}

static bool continue_hex(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    if (!isxdigit(byte)) return false;
    scan->code = scan->code << 4 | (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10);
    scan->n_left--;
    int32_t first = scan->code << 4 * scan->n_left, last = first + (1 << 4 * scan->n_left) - 1;

    const struct pattern_edge *edge;
    if (scan->high) {
        edge = find_edge(quoted, scan, join(scan->high, max_u64(first, LOW_FIRST)),
                         join(scan->high, min_u64(last, LOW_LAST)));
    } else {
        edge = find_hex_edge(quoted, scan, first, last);
    }
    if (edge) return scan->n_left > 0 || follow(quoted, scan, edge);

    /* What is left is the first half of a pair. */
    if (scan->high || !find_edge(quoted, scan, join(max_u64(first, HIGH_FIRST), LOW_FIRST),
                                 join(min_u64(last, HIGH_LAST), LOW_LAST)))
        return false;
    if (scan->n_left == 0) {
        scan->high = scan->code;
        scan->code = 0;
        scan->phase = BEFORE_LOW_BACKSLASH;
    }
    return true;
}

static bool begin_hex(struct quoted_scan *scan, uint8_t byte) {
    scan->phase = IN_HEX;
    scan->n_left = 4;
    return byte == 'u';
}

static bool continue_escape(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, byte, sizeof letters - 1);
    if (letter) return take(quoted, scan, meanings[letter - letters]);
    return find_hex_edge(quoted, scan, 0, INT32_MAX) && begin_hex(scan, byte);
}

static bool begin_character(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    if (byte >= 0x80) return begin_utf8(quoted, scan, byte);
    if (byte != '\\') return byte >= ' ' && take(quoted, scan, byte);
    scan->phase = AFTER_BACKSLASH;
    return find_hex_edge(quoted, scan, 0, INT32_MAX) || find_edge(quoted, scan, '"', '"') ||
           find_edge(quoted, scan, '\\', '\\');
}

static bool advance(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    switch (scan->phase) {
    case BEFORE: scan->phase = BETWEEN; return byte == '"';
    case BETWEEN: return begin_character(quoted, scan, byte);
    case AFTER_BACKSLASH: return continue_escape(quoted, scan, byte);
    case IN_HEX: return continue_hex(quoted, scan, byte);
    case BEFORE_LOW_BACKSLASH: scan->phase = BEFORE_LOW_U; return byte == '\\';
    case BEFORE_LOW_U: return begin_hex(scan, byte);
    default: return continue_utf8(quoted, scan, byte);
    }
}

enum scan_result quoted_step(const struct quoted *quoted, struct quoted_scan *scan, uint8_t byte) {
    if (scan->phase == BETWEEN && byte == '"') {
        bool matches = quoted->pattern->states[scan->state].distance == 0;
        return matches && scan->length >= quoted->least ? SCAN_DONE : SCAN_REFUSED;
    }
    return advance(quoted, scan, byte) ? SCAN_MORE : SCAN_REFUSED;
}

bool quoted_matches(const struct quoted *quoted, struct span text) {
    struct quoted_scan scan = {0};
    enum scan_result result = quoted_is_possible(quoted) ? SCAN_MORE : SCAN_REFUSED;
    for (size_t i = 0; i < text.size && result == SCAN_MORE; i++)
        result = quoted_step(quoted, &scan, text.data[i]);
    return result == SCAN_DONE;
}
