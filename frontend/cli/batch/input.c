#include "frontend/cli/batch/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/text/buffer.h"
#include "frontend/text/input.h"
#include "shared/util.h"

enum { BLOCK_BYTES = 64 << 10, END = -1, DOS_END_OF_FILE = 0x1A };

struct input {
    const char *name;
    int fd;
    struct stat named, opened; /* what the user gave, and that or its copy */
    struct err failure;        /* code 0 while reading goes well */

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

/* Returns false at the end of the file. */
static bool read_line(struct input *input) {
    struct buffer *text = &input->text;
    int32_t byte = next_byte(input);
    if (input->is_after_cr && byte == '\n') byte = next_byte(input);
    if (byte == END) return false;
    for (text->size = 0; byte != END && byte != '\n' && byte != '\r'; byte = next_byte(input))
        if (text->size <= INPUT_MAX_LINE_BYTES) buffer_push(text, (char)byte);
    input->is_after_cr = byte == '\r';
    return !input->failure.code;
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == DOS_END_OF_FILE;
}

/* Any line may have a byte order mark: files are joined with cat. */
struct span input_trim(struct span text) {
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
        struct span text = is_too_long ? whole : input_trim(whole);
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

static int copy_utf16(struct input *input, int fd, struct err *err) {
    FILE *from = fdopen(fcntl(fd, F_DUPFD_CLOEXEC, 0), "r");
    FILE *to = fdopen(fcntl(input->fd, F_DUPFD_CLOEXEC, 0), "w");
    int status = from && to && fseek(from, 0, SEEK_SET) == 0 ? prompt_convert_utf16(from, to, err)
                                                             : err_sys(err, "cannot read it");
    if (to) fclose(to);
    if (from) fclose(from);
    return status < 0 ? err_wrap(err, "%s", input->name) : 0;
}

/* Goes on with a temporary file, which `copy` fills: the input is read more than once. */
static int spool(struct input *input, int (*copy)(struct input *, int from, struct err *),
                 struct err *err) {
    const char *folder = getenv("TMPDIR");
    char *path = xasprintf("%s/ntx-batch-XXXXXX", folder && *folder ? folder : "/tmp");
    int stream = input->fd;
    input->fd = mkostemp(path, O_CLOEXEC);
    int status = input->fd < 0 || unlink(path) < 0
                     ? err_sys(err, "cannot make %s to hold %s", path, input->name)
                     : copy(input, stream, err);
    if (status == 0 && fstat(input->fd, &input->opened) < 0)
        status = err_sys(err, "cannot examine %s", path);
    close(stream);
    free(path);
    return status;
}

static int check_format(struct input *input, struct err *err) {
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
    if (prompt_is_utf16((struct span){(const char *)input->block, input->block_size})) {
        if (spool(input, copy_utf16, err) < 0) return -1;
        input_rewind(input);
        read_block(input);
    }
    if (input->failure.code) return err_adopt(err, &input->failure);
    struct span start = {(const char *)input->block, input->block_size};
    for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
        if (span_starts_with(start, span_of(formats[i].magic)))
            return err_set(err, EILSEQ, "%s is %s", input->name, formats[i].name);
    if (memchr(start.data, '\0', min_u64(start.size, sizeof(uint32_t))))
        return err_set(err, EILSEQ, "%s " PROMPT_HAS_NUL, input->name);
    return 0;
}

static int open_file(struct input *input, const char *path, struct err *err) {
    bool is_standard = strcmp(path, "-") == 0;
    input->name = is_standard ? "standard input" : path;
    input->fd = is_standard ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                            : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (input->fd < 0 || fstat(input->fd, &input->opened) < 0)
        return err_sys(err, "cannot open %s", input->name);
    input->named = input->opened;
    mode_t mode = input->opened.st_mode;
    if (S_ISDIR(mode)) return err_set(err, EISDIR, "%s is a folder, not a file", input->name);
    if (S_ISREG(mode)) return 0;
    if (S_ISFIFO(mode) || S_ISSOCK(mode) || isatty(input->fd))
        return spool(input, copy_stream, err);
    return err_set(err, EINVAL, "%s is a device, not a file or a pipe", input->name);
}

struct input *input_open(const char *path, struct err *err) {
    struct input *input = xcalloc(1, sizeof *input);
    if (open_file(input, path, err) < 0 || check_format(input, err) < 0) {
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
    return input->named.st_dev == file->st_dev && input->named.st_ino == file->st_ino;
}
