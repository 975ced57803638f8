#include "frontend/cli/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/terminal.h"
#include "frontend/text/buffer.h"
#include "frontend/text/field.h"
#include "frontend/text/utf8.h"
#include "shared/ipc/daemon.h"
#include "shared/log.h"

static bool is_terminal;
static bool is_mid_line;
static bool is_mid_reasoning;
static bool has_json;
static int launcher_fd = -1;

void output_init(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Opened the wrong way round, so that using it fails as it would have. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0) open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    is_terminal = isatty(STDOUT_FILENO);
}

static int cannot_write(struct err *err) {
    err_format_errno(err, "cannot write to standard output");
    if (err->code == EPIPE) err->code = OUTCOME_NO_READER;
    return -1;
}

int output_flush(struct err *err) {
    return fflush(stdout) == 0 && !ferror(stdout) ? 0 : cannot_write(err);
}

static int write_all(const char *data, size_t size, struct err *err) {
    while (size > 0) {
        ssize_t written = write(STDOUT_FILENO, data, size);
        if (written >= 0) {
            data += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) { /* whoever shares the descriptor has made it non-blocking */
            poll(&(struct pollfd){STDOUT_FILENO, POLLOUT, 0}, 1, -1);
        } else if (errno != EINTR) {
            return cannot_write(err);
        }
    }
    return 0;
}

static int32_t reveal(int32_t code) {
    enum { CONTROL_PICTURES = 0x2400 }; /* Unicode's symbols for the codes below a space */
    if (code < ' ') return CONTROL_PICTURES + code;
    return code >= 0x7f && code < 0xa0 ? UTF8_REPLACEMENT : code;
}

static int32_t reveal_in_prose(int32_t code) {
    if (code == '\r') return -1;
    return code == '\n' || code == '\t' ? code : reveal(code);
}

/* Appends `text` as valid UTF-8, passing each character through `map`, which drops it with -1. */
static void transcribe(struct buffer *out, struct span text, int32_t (*map)(int32_t code)) {
    for (size_t at = 0; at < text.size;) {
        struct utf8_char next = utf8_decode(text, at);
        int32_t code = next.code < 0 ? UTF8_REPLACEMENT : map(next.code);
        if (code >= 0) utf8_append(out, code);
        at += next.size;
    }
}

static bool can_dim(void) {
    const char *no_color = getenv("NO_COLOR");
    return isatty(STDERR_FILENO) && terminal_has_escapes() && !(no_color && *no_color);
}

/* Each piece ends its own dimming, so that no way out can leave the terminal dim. */
void output_reasoning(struct span text) {
    if (log_level() == LOG_QUIET) return;
    struct buffer safe = {0};
    if (!is_mid_reasoning) buffer_append(&safe, span_of("[reasoning]\n"));
    is_mid_reasoning = true;
    transcribe(&safe, text, reveal_in_prose);
    buffer_push(&safe, '\0');
    dprintf(STDERR_FILENO, can_dim() ? "\033[2m%s\033[22m" : "%s", safe.data);
    buffer_fini(&safe);
}

static void end_reasoning(void) {
    if (is_mid_reasoning) output_reasoning(span_of("\n[end of reasoning]\n"));
    is_mid_reasoning = false;
}

int output_text(struct span text, struct err *err) {
    if (text.size == 0) return 0;
    end_reasoning();
    is_mid_line = text.data[text.size - 1] != '\n';
    if (!is_terminal) return write_all(text.data, text.size, err);
    struct buffer safe = {0};
    transcribe(&safe, text, reveal_in_prose);
    int status = write_all(safe.data, safe.size, err);
    buffer_fini(&safe);
    return status;
}

/* Through `| tee` or `2>&1`, the text and the lines that follow it meet again. */
static bool lines_may_follow_text(void) {
    struct stat out, error;
    if (log_level() == LOG_QUIET) return false;
    if (fstat(STDOUT_FILENO, &out) < 0 || fstat(STDERR_FILENO, &error) < 0) return false;
    if (out.st_dev == error.st_dev && out.st_ino == error.st_ino) return true;
    return S_ISFIFO(out.st_mode) && isatty(STDERR_FILENO);
}

void output_end_text(void) {
    end_reasoning();
    if (is_mid_line && is_terminal)
        dprintf(STDOUT_FILENO, "\n");
    else if (is_mid_line && lines_may_follow_text())
        dprintf(STDERR_FILENO, "\n");
    is_mid_line = false;
}

bool output_relay_notes(int fd) {
    char notes[4096];
    ssize_t size;
    for (bool is_first = true; (size = read(fd, notes, sizeof notes)) > 0; is_first = false) {
        if (is_first) output_end_text();
        const char *erase_bar = is_first && isatty(STDERR_FILENO) ? "\r\033[K" : "";
        dprintf(STDERR_FILENO, "%s%.*s", erase_bar, (int)size, notes);
    }
    return size < 0 && errno == EAGAIN;
}

void output_name(const char *name) {
    struct buffer safe = {0};
    transcribe(&safe, span_of(name), reveal);
    fwrite(buffer_span(&safe).data, 1, safe.size, stdout);
    buffer_fini(&safe);
}

int output_json(json_t *value, struct err *err) {
    /* Seventeen digits bring any double back unchanged. */
    char *line = json_dumps(value, JSON_REAL_PRECISION(17));
    json_decref(value);
    if (!line) return err_set(err, ENOMEM, "out of memory for the JSON output");
    size_t size = strlen(line);
    line[size] = '\n';
    /* The launcher hears first: whoever reads the line may kill us the moment it is out. */
    if (!has_json && launcher_fd >= 0) daemon_report(launcher_fd, NULL);
    has_json = true;
    int status = write_all(line, size + 1, err);
    free(line);
    return status;
}

void output_report_json_to(int fd) {
    launcher_fd = fd;
}

bool output_has_json(void) {
    return has_json;
}

json_t *output_json_text(const char *text) {
    return field_of_bytes(span_of(text));
}

json_t *output_json_number(double number) {
    return field_of_number(number);
}

json_t *output_json_tokens(const struct tokens *tokens) {
    json_t *array = json_array();
    for (size_t i = 0; i < tokens->count; i++)
        json_array_append_new(array, json_integer(tokens->ids[i]));
    return array;
}
