#include "frontend/cli/chat/editor.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/cli/chat/history.h"
#include "frontend/cli/terminal.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { NO_KEY = -1, DELETE = 0x7f };

struct editor {
    uv_loop_t *loop;
    EditLine *libedit;
    FILE *screen;
    struct history_log history;
    const char *prompt;

    char input[4096];
    size_t start, end; /* of what is unread */
    bool is_pasting, is_after_return;
    bool has_keys, began_with_paste; /* of the line */
    enum editor_ending ending;       /* EDITOR_ENTER until something else ends the line */
};

/* Keys */

static struct span unread(const struct editor *editor) {
    return (struct span){editor->input + editor->start, editor->end - editor->start};
}

static void read_input(struct editor *editor) {
    struct span rest = unread(editor);
    memmove(editor->input, rest.data, rest.size);
    editor->start = 0;
    editor->end = rest.size;
    ssize_t size = read(STDIN_FILENO, editor->input + rest.size, sizeof editor->input - rest.size);
    if (size > 0)
        editor->end += (size_t)size;
    else if (size == 0 || (errno != EINTR && errno != EAGAIN))
        editor->ending = EDITOR_END_OF_INPUT;
}

static void follow_terminal(struct editor *editor) {
    bool was_resumed = terminal_was_resumed();
    if (terminal_was_resized() || was_resumed) el_resize(editor->libedit);
    if (was_resumed) el_set(editor->libedit, EL_REFRESH);
}

/* The loop itself cannot watch the terminal: libuv would make it non-blocking, for the shell too.
 */
static void await_input(struct editor *editor) {
    uv_run(editor->loop, UV_RUN_NOWAIT);
    if (editor->ending != EDITOR_ENTER) return;
    follow_terminal(editor);
    struct pollfd fds[] = {{STDIN_FILENO, POLLIN, 0}, {uv_backend_fd(editor->loop), POLLIN, 0}};
    /* The loop goes first, so that Ctrl-C cannot discard what was typed after it. */
    if (poll(fds, ARRAY_SIZE(fds), -1) > 0 && !fds[1].revents) read_input(editor);
}

static bool skip(struct editor *editor, const char *mark) {
    if (!span_starts_with(unread(editor), span_of(mark))) return false;
    editor->start += strlen(mark);
    return true;
}

static void skip_paste_marks(struct editor *editor) {
    for (;;) {
        if (skip(editor, TERMINAL_PASTE_START))
            editor->is_pasting = true;
        else if (skip(editor, TERMINAL_PASTE_END))
            editor->is_pasting = false;
        else
            return;
    }
}

/* NO_KEY if what is unread is empty, or may be the first part of something. */
static int32_t take_character(struct editor *editor) {
    skip_paste_marks(editor);
    struct span rest = unread(editor);
    if (span_starts_with(span_of(TERMINAL_PASTE_START), rest) ||
        span_starts_with(span_of(TERMINAL_PASTE_END), rest))
        return NO_KEY;
    struct utf8_char next = utf8_decode(rest, 0);
    if (next.code == UTF8_CUT) return NO_KEY;
    editor->start += next.size;
    return next.code < 0 ? UTF8_REPLACEMENT : next.code;
}

/* CR, LF and CRLF are each one newline, and pasted text presses no editing keys. */
static int32_t key_of(struct editor *editor, int32_t code) {
    bool is_end_of_crlf = editor->is_after_return && code == '\n';
    editor->is_after_return = code == '\r';
    if (is_end_of_crlf) return NO_KEY;
    if (code == '\r' || code == '\n') {
        if (editor->is_pasting) editor->ending = EDITOR_PASTED_NEWLINE;
        return '\n';
    }
    if (!editor->has_keys) editor->began_with_paste = editor->is_pasting;
    editor->has_keys = true;
    bool is_control = (code < ' ' && code != '\t') || code == DELETE;
    return editor->is_pasting && is_control ? NO_KEY : code;
}

static struct editor *editor_of(EditLine *libedit) {
    void *editor;
    el_get(libedit, EL_CLIENTDATA, &editor);
    return editor;
}

static int get_key(EditLine *libedit, wchar_t *key) {
    struct editor *editor = editor_of(libedit);
    while (editor->ending == EDITOR_ENTER) {
        int32_t code = take_character(editor);
        if (code == NO_KEY)
            await_input(editor);
        else if ((*key = key_of(editor, code)) != NO_KEY)
            return 1;
    }
    /* However the line ends, libedit then leaves the cursor below it. */
    *key = '\n';
    return 1;
}

/* Lines */

enum editor_ending editor_read(struct editor *editor, const char *prompt, struct buffer *text) {
    editor->prompt = prompt;
    editor->has_keys = editor->began_with_paste = false;
    editor->ending = EDITOR_ENTER;
    if (terminal_was_resumed()) el_resize(editor->libedit);
    int length;
    const wchar_t *line = el_wgets(editor->libedit, &length);
    if (!line || length <= 0) {
        fputs("\n", editor->screen);
        fflush(editor->screen);
        return EDITOR_END_OF_INPUT;
    }
    if (line[length - 1] == '\n') length--;
    for (int i = 0; i < length; i++) utf8_append(text, line[i]);
    return editor->ending;
}

bool editor_began_with_paste(const struct editor *editor) {
    return editor->began_with_paste;
}

void editor_abort(struct editor *editor) {
    editor->start = editor->end = 0;
    editor->is_pasting = false;
    editor->ending = EDITOR_ABORTED;
}

void editor_remember(struct editor *editor, const char *entry) {
    history_log_add(&editor->history, entry);
}

/* Setting up */

/* libedit takes characters' widths and bytes from the locale, and a model takes only UTF-8. */
static void choose_locale(void) {
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

static const char *get_prompt(EditLine *libedit) {
    return editor_of(libedit)->prompt;
}

static void bind_keys(EditLine *libedit) {
    static const char *const bindings[][2] = {
        {"^I", "ed-insert"},           {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"}, {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1~", "ed-move-to-beg"},  {"\\e[4~", "ed-move-to-end"},
        {"\\e[1;5D", "ed-prev-word"},  {"\\e[1;5C", "em-next-word"},
    };
    el_set(libedit, EL_EDITOR, "emacs");
    for (size_t i = 0; i < ARRAY_SIZE(bindings); i++)
        el_set(libedit, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    el_source(libedit, NULL); /* ~/.editrc */
}

static void configure(struct editor *editor) {
    EditLine *libedit = editor->libedit;
    el_set(libedit, EL_CLIENTDATA, editor);
    el_set(libedit, EL_PROMPT, get_prompt);
    el_set(libedit, EL_HIST, history, editor->history.entries);
    el_wset(libedit, EL_GETCFN, get_key);
    /* -d is while a line is edited, and -x between lines. */
    el_set(libedit, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    el_set(libedit, EL_SETTY, "-x", "-icrnl", "-icanon", "-echo", NULL);
    bind_keys(libedit);
}

struct editor *editor_new(uv_loop_t *loop, struct err *err) {
    struct editor *editor = xcalloc(1, sizeof *editor);
    editor->loop = loop;
    choose_locale();
    history_log_init(&editor->history);
    editor->screen = fdopen(dup(terminal_save()), "w");
    if (editor->screen) {
        terminal_take();
        editor->libedit = el_init("ntx", stdin, editor->screen, stderr);
    }
    if (!editor->libedit) {
        err_format_errno(err, "cannot edit lines on this terminal");
        editor_free(editor);
        return NULL;
    }
    configure(editor);
    return editor;
}

void editor_free(struct editor *editor) {
    if (!editor) return;
    if (editor->libedit) el_end(editor->libedit);
    if (editor->screen) fclose(editor->screen);
    terminal_restore();
    history_log_fini(&editor->history);
    free(editor);
}
