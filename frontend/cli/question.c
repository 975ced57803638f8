#include "frontend/cli/question.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"
#include "frontend/text/input.h"
#include "shared/util.h"

char *question_read(const struct options *options, size_t *size, struct err *err) {
    const char *typed = options->prompt.text;
    if (!typed) return prompt_read(options->file.text, size, err);
    if (prompt_check_utf8(typed, strlen(typed), err) < 0) {
        err_format(err, OUTCOME_USAGE, "-p: %s", err->text);
        return NULL;
    }
    *size = 0;
    char *file = is_given(options->file) ? prompt_read(options->file.text, size, err) : xstrdup("");
    if (!file) return NULL;
    const char *gap = *size == 0 || !*typed ? "" : file[*size - 1] == '\n' ? "\n" : "\n\n";
    char *text = xasprintf("%s%s%s", file, gap, typed);
    free(file);
    *size = strlen(text);
    return text;
}

/* A slow program, as in `make | ntx chat -p ...`, may not have written anything yet. */
static bool may_hold_text(int fd) {
    int n_waiting = 0;
    if (!isatty(fd) && ioctl(fd, FIONREAD, &n_waiting) == 0 && n_waiting > 0) return true;
    struct stat file;
    bool is_pipe = fstat(fd, &file) == 0 && S_ISFIFO(file.st_mode);
    return is_pipe && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 0;
}

void question_note_unread(const struct options *options) {
    const char *file = options->file.text;
    bool is_elsewhere = file ? strcmp(file, "/dev/stdin") != 0 : is_given(options->prompt);
    if (is_elsewhere && may_hold_text(STDIN_FILENO))
        log_note("standard input was not read; %s",
                 file ? "-f - reads it in place of the file"
                      : "add -f - to put its text before that of -p");
}
