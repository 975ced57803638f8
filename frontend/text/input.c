#include "frontend/text/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#include "frontend/text/buffer.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { READ_BYTES = 64 << 10, BYTE_ORDER_MARK = 0xFEFF };

enum byte_order { LITTLE, BIG, N_BYTE_ORDERS };

static const char *const order_names[] = {"LE", "BE"};

/* What people pass by mistake. A PDF file may begin as ASCII, so it takes a name to catch it. */
static const struct {
    const char *magic, *name;
} formats[] = {
    {"GGUF\x03", "a GGUF model"},
    {"GGUF\x02", "a GGUF model"},
    {"%PDF-1.", "a PDF document"},
    {"%PDF-2.", "a PDF document"},
    {"PK\x03\x04", "a ZIP archive or an office document"},
    {"\x1F\x8B", "compressed with gzip"},
    {"\x89PNG", "a PNG image"},
    {"\xFF\xD8\xFF", "a JPEG image"},
};

static bool is_standard_input(const char *path) {
    return !path || strcmp(path, "-") == 0;
}

static int read_all(int fd, struct buffer *out, struct err *err) {
    while (out->size <= PROMPT_MAX_BYTES) {
        ssize_t size = read(fd, buffer_reserve(out, READ_BYTES), READ_BYTES);
        if (size == 0) return 0;
        if (size > 0)
            out->size += (size_t)size;
        else if (errno == EISDIR)
            return err_set(err, EISDIR, "it is a folder, not a text file");
        else if (errno != EAGAIN || poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) < 0)
            return err_sys(err, "cannot read it");
    }
    return err_set(err, EFBIG, "it is larger than the limit of %s",
                   format_size(PROMPT_MAX_BYTES).text);
}

static int read_input(const char *path, struct buffer *out, struct err *err) {
    if (is_standard_input(path)) return read_all(STDIN_FILENO, out, err);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0) return err_sys(err, "cannot open it");
    int status = read_all(fd, out, err);
    close(fd);
    return status;
}

static uint32_t unit_at(struct span bytes, size_t offset, size_t width, enum byte_order order) {
    uint32_t unit = 0;
    for (size_t i = 0; i < width; i++)
        unit = unit << 8 | (uint8_t)bytes.data[offset + (order == BIG ? i : width - 1 - i)];
    return unit;
}

static bool starts_with_mark(struct span bytes, size_t width, enum byte_order order) {
    return bytes.size >= width && unit_at(bytes, 0, width, order) == BYTE_ORDER_MARK;
}

static bool is_text_character(uint32_t code) {
    return code >= ' ' ? code <= UTF8_LAST_CODE : code >= '\t' && code <= '\r';
}

/* Whether a character could hardly be text in a narrower encoding or the other byte order, because
 * its high half would be a control character there. In UTF-16, those from Latin to Arabic. */
static bool is_telling(uint32_t unit, size_t width) {
    return width == 4 ? unit >> 16 == 0 : unit >> 8 < '\t' && (unit & 0xFF) >= '\t';
}

/* UTF-16 or UTF-32: marked, or free of control characters and mostly telling. */
static bool is_wide_text(struct span bytes, size_t width, enum byte_order order) {
    if (starts_with_mark(bytes, width, order)) return true;
    if (bytes.size % width != 0) return false;
    size_t n_units = 0, n_telling = 0;
    for (size_t at = 0; at < bytes.size; at += width, n_units++) {
        uint32_t unit = unit_at(bytes, at, width, order);
        if (!is_text_character(unit)) return false;
        n_telling += is_telling(unit, width);
    }
    return 2 * n_telling > n_units;
}

static int convert_utf16(struct span bytes, enum byte_order order, struct buffer *out,
                         struct err *err) {
    const char *name = order_names[order];
    if (bytes.size % 2 != 0)
        return err_set(err, EILSEQ, "it is UTF-16%s, but ends inside a character, at offset %zu",
                       name, bytes.size - 1);
    for (size_t at = 0; at < bytes.size; at += 2) {
        uint32_t code = unit_at(bytes, at, 2, order);
        if (code >= 0xD800 && code <= 0xDFFF) {
            uint32_t low = at + 2 < bytes.size ? unit_at(bytes, at + 2, 2, order) : 0;
            if (code >= 0xDC00 || low < 0xDC00 || low > 0xDFFF)
                return err_set(err, EILSEQ,
                               "it is UTF-16%s, but has half a surrogate pair at offset %zu", name,
                               at);
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            at += 2;
        }
        if (code == 0) return err_set(err, EILSEQ, "it is binary, not text: NUL at offset %zu", at);
        utf8_append(out, (int32_t)code);
    }
    return 0;
}

int prompt_check_utf8(const char *text, size_t size, struct err *err) {
    struct span bytes = {text, size};
    size_t at = utf8_valid_size(bytes);
    if (at == size) return 0;
    /* One accented letter of Latin-1 at the very end looks like a cut character too. */
    struct utf8_char fault = utf8_decode(bytes, at);
    if (fault.code == UTF8_CUT && fault.size > 1)
        return err_set(err, EILSEQ, "it ends inside a UTF-8 character, at offset %zu", at);
    return err_set(err, EILSEQ,
                   "it is not UTF-8 (byte 0x%02X at offset %zu); if it is Latin-1 or Windows-1252, "
                   "convert it with `iconv -f WINDOWS-1252 -t UTF-8`",
                   (uint8_t)text[at], at);
}

static int convert_to_utf8(struct span bytes, struct buffer *out, struct err *err) {
    for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
        if (span_starts_with(bytes, span_of(formats[i].magic)))
            return err_set(err, EILSEQ, "it is %s, not text", formats[i].name);
    /* UTF-32 first, since its little-endian mark starts with that of UTF-16. */
    for (enum byte_order order = LITTLE; order < N_BYTE_ORDERS; order++)
        if (is_wide_text(bytes, 4, order))
            return err_set(err, EILSEQ,
                           "it is UTF-32%s; convert it with `iconv -f UTF-32%s -t UTF-8`",
                           order_names[order], order_names[order]);
    for (enum byte_order order = LITTLE; order < N_BYTE_ORDERS; order++)
        if (starts_with_mark(bytes, 2, order)) return convert_utf16(bytes, order, out, err);
    for (enum byte_order order = LITTLE; order < N_BYTE_ORDERS; order++)
        if (is_wide_text(bytes, 2, order)) return convert_utf16(bytes, order, out, err);

    const char *nul = memchr(bytes.data, '\0', bytes.size);
    if (nul)
        return err_set(err, EILSEQ,
                       "it is binary, or UTF-16 without a byte order mark: NUL at offset %td; save "
                       "text as UTF-8",
                       nul - bytes.data);
    if (prompt_check_utf8(bytes.data, bytes.size, err) < 0) return -1;
    buffer_append(out, bytes);
    return 0;
}

static void drop_mark_and_carriage_returns(struct buffer *text) {
    const struct span mark = span_of("\xEF\xBB\xBF");
    size_t size = 0;
    for (size_t at = span_starts_with(buffer_span(text), mark) ? mark.size : 0; at < text->size;
         at++) {
        bool is_crlf = text->data[at] == '\r' && at + 1 < text->size && text->data[at + 1] == '\n';
        if (!is_crlf) text->data[size++] = text->data[at];
    }
    text->size = size;
}

/* Gives the caller the text, or an error that names the input. */
static char *hand_over(int status, struct buffer *text, const char *path, size_t *size,
                       struct err *err) {
    if (status < 0) {
        err_prefix(err, "%s", is_standard_input(path) ? "standard input" : path);
        buffer_fini(text);
        return NULL;
    }
    *size = text->size;
    buffer_push(text, '\0');
    return text->data;
}

char *prompt_read_raw(const char *path, size_t *size, struct err *err) {
    struct buffer bytes = {0};
    return hand_over(read_input(path, &bytes, err), &bytes, path, size, err);
}

char *prompt_read(const char *path, size_t *size, struct err *err) {
    struct buffer bytes = {0}, text = {0};
    int status = read_input(path, &bytes, err);
    if (status == 0) status = convert_to_utf8(buffer_span(&bytes), &text, err);
    if (status == 0) drop_mark_and_carriage_returns(&text);
    buffer_fini(&bytes);
    return hand_over(status, &text, path, size, err);
}
