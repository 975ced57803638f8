#include "frontend/text/input.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/text/buffer.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { READ_BYTES = 64 << 10 };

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

bool prompt_is_utf16(struct span start) {
    return span_starts_with(start, span_of("\xFF\xFE")) ||
           span_starts_with(start, span_of("\xFE\xFF"));
}

int prompt_convert_utf16(FILE *from, FILE *to, struct err *err) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1) return err_sys(err, "cannot convert it from UTF-16");
    char in[4096], out[2 * sizeof in];
    size_t n_left = 0, n_done = 0;
    for (size_t n_read; (n_read = fread(in + n_left, 1, sizeof in - n_left, from)) > 0;) {
        char *rest = in, *end = out;
        n_left += n_read;
        size_t status = iconv(converter, &rest, &n_left, &end, &(size_t){sizeof out});
        n_done += (size_t)(rest - in);
        if (status == (size_t)-1 && errno == EILSEQ) break;
        fwrite(out, 1, (size_t)(end - out), to);
        memmove(in, rest, n_left);
    }
    iconv_close(converter);
    if (ferror(from) || fflush(to) != 0 || ferror(to))
        return err_sys(err, "cannot convert it from UTF-16");
    return n_left ? err_set(err, EILSEQ, "it is UTF-16, but damaged at offset %zu", n_done) : 0;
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

static int convert_in_place(struct buffer *text, struct err *err) {
    struct buffer converted = {0};
    FILE *from = fmemopen(text->data, text->size, "r");
    FILE *to = open_memstream(&converted.data, &converted.size);
    int status = from && to ? prompt_convert_utf16(from, to, err) : err_sys(err, "cannot read it");
    if (to) fclose(to);
    if (from) fclose(from);
    text->size = 0;
    buffer_append(text, buffer_span(&converted));
    free(converted.data);
    return status;
}

static int make_utf8(struct buffer *text, struct err *err) {
    for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
        if (span_starts_with(buffer_span(text), span_of(formats[i].magic)))
            return err_set(err, EILSEQ, "it is %s, not text", formats[i].name);
    if (prompt_is_utf16(buffer_span(text)) && convert_in_place(text, err) < 0) return -1;
    struct span bytes = buffer_span(text);
    if (memchr(bytes.data, '\0', bytes.size)) return err_set(err, EILSEQ, "it " PROMPT_HAS_NUL);
    return prompt_check_utf8(bytes.data, bytes.size, err);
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
    struct buffer text = {0};
    int status = read_input(path, &text, err);
    if (status == 0) status = make_utf8(&text, err);
    if (status == 0) drop_mark_and_carriage_returns(&text);
    return hand_over(status, &text, path, size, err);
}
