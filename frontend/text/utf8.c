#include "frontend/text/utf8.h"

/* The ranges are those of "Well-Formed UTF-8 Byte Sequences" in the Unicode Standard, 3.9. */
struct utf8_char utf8_decode(struct span text, size_t offset) {
    const uint8_t *bytes = (const uint8_t *)text.data + offset;
    uint8_t lead = bytes[0];
    if (lead < 0x80) return (struct utf8_char){lead, 1};
    if (lead < 0xC2 || lead > 0xF4) return (struct utf8_char){UTF8_INVALID, 1};

    uint32_t size = 2 + (lead >= 0xE0) + (lead >= 0xF0);
    uint8_t least = 0x80, most = 0xBF;
    if (lead == 0xE0) least = 0xA0; /* overlong */
    if (lead == 0xED) most = 0x9F;  /* surrogates */
    if (lead == 0xF0) least = 0x90; /* overlong */
    if (lead == 0xF4) most = 0x8F;  /* beyond the last code point */

    int32_t code = lead & (0x7F >> size);
    for (uint32_t i = 1; i < size; i++) {
        if (offset + i == text.size) return (struct utf8_char){UTF8_CUT, i};
        if (bytes[i] < least || bytes[i] > most) return (struct utf8_char){UTF8_INVALID, i};
        code = code << 6 | (bytes[i] & 0x3F);
        least = 0x80;
        most = 0xBF;
    }
    return (struct utf8_char){code, size};
}

size_t utf8_valid_size(struct span text) {
    size_t offset = 0;
    while (offset < text.size) {
        struct utf8_char next = utf8_decode(text, offset);
        if (next.code < 0) break;
        offset += next.size;
    }
    return offset;
}

void utf8_append(struct buffer *buffer, int32_t code) {
    static const uint8_t lead_marks[] = {0x00, 0xC0, 0xE0, 0xF0};
    int n_trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    buffer_push(buffer, (char)(lead_marks[n_trailing] | code >> 6 * n_trailing));
    while (n_trailing--) buffer_push(buffer, (char)(0x80 | (code >> 6 * n_trailing & 0x3F)));
}

void utf8_append_valid(struct buffer *buffer, struct span bytes) {
    for (size_t at = 0; at < bytes.size;) {
        struct utf8_char next = utf8_decode(bytes, at);
        utf8_append(buffer, next.code < 0 ? UTF8_REPLACEMENT : next.code);
        at += next.size;
    }
}
