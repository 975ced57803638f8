#include "frontend/cli/batch/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/text/buffer.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { BLOCK_BYTES = 64 << 10, END = -1, NOT_UTF8 = 0xFF, DOS_END_OF_FILE = 0x1A };

enum encoding { ENCODING_UTF8, ENCODING_UTF16LE, ENCODING_UTF16BE };

struct input {
    const char *name;
    int fd;
    struct stat opened;
    enum encoding encoding;
    struct err failure; /* code 0 while reading goes well */

    uint8_t block[BLOCK_BYTES];
    size_t block_size, at;
    off_t next_offset;

    struct buffer text;
    uint32_t n_lines, n_given;
    bool is_after_cr;
    /* Whether the first line could begin, and the latest end, one JSON value that fills the file.
     */
    bool may_be_document, ends_document;
};

/* Reading */

static bool has_changed(const struct input *input) {
    struct stat now;
    return fstat(input->fd, &now) < 0 || now.st_size != input->opened.st_size ||
           now.st_mtim.tv_sec != input->opened.st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != input->opened.st_mtim.tv_nsec;
}

static bool read_block(struct input *input) {
    ssize_t size = pread(input->fd, input->block, sizeof input->block, input->next_offset);
    if (size < 0)
        err_format_errno(&input->failure, "cannot read %s", input->name);
    else if (has_changed(input))
        err_format(&input->failure, ESTALE, "%s was changed while it was being read", input->name);
    input->at = 0;
    input->block_size = input->failure.code ? 0 : (size_t)size;
    input->next_offset += (off_t)input->block_size;
    return input->block_size > 0;
}

static int32_t next_byte(struct input *input) {
    if (input->at == input->block_size && !read_block(input)) return END;
    return input->block[input->at++];
}

static int32_t next_unit(struct input *input) {
    int32_t first = next_byte(input);
    if (input->encoding == ENCODING_UTF8 || first == END) return first;
    int32_t second = next_byte(input);
    if (second == END) return 0xDC00; /* half a unit is as faulty as half a pair */
    return input->encoding == ENCODING_UTF16LE ? second << 8 | first : first << 8 | second;
}

/* `*high` carries the first half of a surrogate pair to the next call. A half that is left alone
 * becomes a byte that UTF-8 never has, so that it costs only its own line. */
static void append_utf16(struct buffer *text, int32_t unit, int32_t *high) {
    bool is_high = unit >= 0xD800 && unit < 0xDC00, is_low = unit >= 0xDC00 && unit < 0xE000;
    if ((*high != 0) != is_low) buffer_push(text, (char)NOT_UTF8);
    if (is_low && *high)
        utf8_append(text, 0x10000 + ((*high - 0xD800) << 10) + (unit - 0xDC00));
    else if (!is_low && !is_high)
        utf8_append(text, unit);
    *high = is_high ? unit : 0;
}

/* Returns false at the end of the file. */
static bool read_line(struct input *input) {
    struct buffer *text = &input->text;
    int32_t unit = next_unit(input), high = 0;
    if (input->is_after_cr && unit == '\n') unit = next_unit(input);
    if (unit == END) return false;
    for (text->size = 0; unit != END && unit != '\n' && unit != '\r'; unit = next_unit(input)) {
        if (text->size > INPUT_MAX_LINE_BYTES) continue;
        if (input->encoding == ENCODING_UTF8)
            buffer_push(text, (char)unit);
        else
            append_utf16(text, unit, &high);
    }
    if (high) buffer_push(text, (char)NOT_UTF8);
    input->is_after_cr = unit == '\r';
    return !input->failure.code;
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t' || byte == DOS_END_OF_FILE;
}

/* Any line may have a byte order mark: files are joined with cat. */
static struct span trim(struct span text) {
    const struct span mark = span_of("\xEF\xBB\xBF");
    while (span_starts_with(text, mark)) text = span_slice(text, mark.size, text.size);
    while (text.size && is_blank(text.data[0])) text = span_slice(text, 1, text.size);
    while (text.size && is_blank(text.data[text.size - 1])) text.size--;
    return text;
}

static void note_shape(struct input *input, struct span text) {
    if (input->n_given == 0)
        input->may_be_document = span_equals(text, span_of("[")) ||
                                 span_equals(text, span_of("{")) ||
                                 span_starts_with(text, span_of("[{"));
    bool is_alone = text.size == 1;
    char last = text.data[text.size - 1];
    input->ends_document = last == ']' || (last == '}' && is_alone);
}

int input_next(struct input *input, struct input_line *line, struct err *err) {
    while (read_line(input)) {
        if (++input->n_lines > INPUT_MAX_LINES)
            return err_set(err, EFBIG, "%s has more than the limit of %d lines; split it",
                           input->name, INPUT_MAX_LINES);
        struct span whole = buffer_span(&input->text);
        bool is_too_long = whole.size > INPUT_MAX_LINE_BYTES;
        struct span text = is_too_long ? whole : trim(whole);
        if (text.size == 0) continue;
        note_shape(input, text);
        *line = (struct input_line){input->n_lines, input->n_given++, text, is_too_long};
        return 1;
    }
    if (input->failure.code) return err_adopt(err, &input->failure);
    if (!input->may_be_document || !input->ends_document) return 0;
    return err_set(err, EINVAL,
                   "%s is one JSON document, not a request on each line; convert it with "
                   "`jq -c '[.] | flatten[]'`",
                   input->name);
}

void input_rewind(struct input *input) {
    input->next_offset = 0;
    input->at = input->block_size = 0;
    input->n_lines = input->n_given = 0;
    input->is_after_cr = false;
}

/* Opening */

static int find_encoding(struct input *input, struct err *err) {
    static const struct {
        const char *magic, *name;
    } formats[] = {
        {"\x1F\x8B", "compressed with gzip; pipe it through zcat, with -i -"},
        {"\x28\xB5\x2F\xFD", "compressed with zstd; pipe it through zstdcat, with -i -"},
        {"\xFD\x37zXZ", "compressed with xz; pipe it through xzcat, with -i -"},
        {"PK\x03\x04", "a ZIP archive or a spreadsheet, not JSON Lines"},
        {"PAR1", "a Parquet file, not JSON Lines"},
        {"GGUF", "a GGUF model, not JSON Lines"},
    };
    read_block(input);
    if (input->failure.code) return err_adopt(err, &input->failure);
    struct span start = {(const char *)input->block, input->block_size};
    for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
        if (span_starts_with(start, span_of(formats[i].magic)))
            return err_set(err, EILSEQ, "%s is %s", input->name, formats[i].name);
    if (start.size < 2) return 0;

    /* Without a mark, the first character tells: in JSON it is ASCII. */
    const uint8_t *b = input->block;
    if ((!b[0] && !b[1]) || (start.size >= 4 && !b[2] && !b[3]))
        return err_set(err, EILSEQ, "%s is binary or UTF-32; save it as UTF-8", input->name);
    if ((b[0] == 0xFF && b[1] == 0xFE) || !b[1]) input->encoding = ENCODING_UTF16LE;
    if ((b[0] == 0xFE && b[1] == 0xFF) || !b[0]) input->encoding = ENCODING_UTF16BE;
    return 0;
}

static int copy_stream(struct input *input, int from, struct err *err) {
    for (;;) {
        ssize_t size = read(from, input->block, sizeof input->block);
        if (size == 0) return 0;
        if (size < 0 && (errno != EAGAIN || poll(&(struct pollfd){from, POLLIN, 0}, 1, -1) < 0))
            return err_sys(err, "cannot read %s", input->name);
        for (ssize_t done = 0, n; done < size; done += n)
            if ((n = write(input->fd, input->block + done, (size_t)(size - done))) < 0)
                return err_sys(err, "cannot copy %s to a temporary file", input->name);
    }
}

/* The input is read twice: to know the job by it, and to do it. */
static int spool(struct input *input, struct err *err) {
    const char *folder = getenv("TMPDIR");
    char *path = xasprintf("%s/ntx-batch-XXXXXX", folder && *folder ? folder : "/tmp");
    int stream = input->fd;
    input->fd = mkostemp(path, O_CLOEXEC);
    int status = input->fd < 0 || unlink(path) < 0
                     ? err_sys(err, "cannot make %s to hold %s", path, input->name)
                     : copy_stream(input, stream, err);
    if (status == 0 && fstat(input->fd, &input->opened) < 0)
        status = err_sys(err, "cannot examine %s", path);
    close(stream);
    free(path);
    return status;
}

static int open_file(struct input *input, const char *path, struct err *err) {
    bool is_standard = strcmp(path, "-") == 0;
    input->name = is_standard ? "standard input" : path;
    input->fd = is_standard ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                            : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (input->fd < 0 || fstat(input->fd, &input->opened) < 0)
        return err_sys(err, "cannot open %s", input->name);
    mode_t mode = input->opened.st_mode;
    if (S_ISDIR(mode)) return err_set(err, EISDIR, "%s is a folder, not a file", input->name);
    if (S_ISREG(mode)) return 0;
    if (S_ISFIFO(mode) || S_ISSOCK(mode) || isatty(input->fd)) return spool(input, err);
    return err_set(err, EINVAL, "%s is a device, not a file or a pipe", input->name);
}

struct input *input_open(const char *path, struct err *err) {
    struct input *input = xcalloc(1, sizeof *input);
    if (open_file(input, path, err) < 0 || find_encoding(input, err) < 0) {
        input_close(input);
        return NULL;
    }
    return input;
}

void input_close(struct input *input) {
    if (!input) return;
    if (input->fd >= 0) close(input->fd);
    buffer_fini(&input->text);
    free(input);
}

bool input_is_file(const struct input *input, const struct stat *file) {
    return input->opened.st_dev == file->st_dev && input->opened.st_ino == file->st_ino;
}
