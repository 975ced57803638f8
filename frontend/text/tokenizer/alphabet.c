#include "frontend/text/tokenizer/alphabet.h"

#include <stdint.h>

#include "frontend/text/utf8.h"

enum { SPACE_MARK = 0x2581, NOT_A_BYTE = -1 };

/* A byte that is visible in Latin-1 stands for itself. The other 68 are numbered from U+0100: the
 * controls and the space, then DEL up to the no-break space, then the soft hyphen. */
enum { LOW_CODES = 0x100, HIGH_CODES = 0x121, SOFT_HYPHEN_CODE = 0x143 };

static int32_t code_of_byte(uint8_t byte) {
    if (byte <= ' ') return LOW_CODES + byte;
    if (byte >= 0x7F && byte <= 0xA0) return HIGH_CODES + byte - 0x7F;
    return byte == 0xAD ? SOFT_HYPHEN_CODE : byte;
}

static int byte_of_code(enum alphabet alphabet, int32_t code) {
    if (alphabet == ALPHABET_SENTENCEPIECE) return code == SPACE_MARK ? ' ' : NOT_A_BYTE;
    if (code < 0 || code > SOFT_HYPHEN_CODE) return NOT_A_BYTE;
    if (code < LOW_CODES) return code;
    if (code < HIGH_CODES) return code - LOW_CODES;
    return code == SOFT_HYPHEN_CODE ? 0xAD : code - HIGH_CODES + 0x7F;
}

void alphabet_spell(enum alphabet alphabet, struct span text, struct buffer *out) {
    for (size_t i = 0; i < text.size; i++) {
        if (alphabet == ALPHABET_BYTE_LEVEL)
            utf8_append(out, code_of_byte((uint8_t)text.data[i]));
        else if (text.data[i] == ' ')
            utf8_append(out, SPACE_MARK);
        else
            buffer_push(out, text.data[i]);
    }
}

void alphabet_read(enum alphabet alphabet, struct span spelling, struct buffer *out) {
    for (size_t at = 0; at < spelling.size;) {
        struct utf8_char next = utf8_decode(spelling, at);
        int byte = byte_of_code(alphabet, next.code);
        if (byte == NOT_A_BYTE)
            buffer_append(out, span_slice(spelling, at, at + next.size));
        else
            buffer_push(out, (char)byte);
        at += next.size;
    }
}
