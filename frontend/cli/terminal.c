#include "frontend/cli/terminal.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <termios.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"

static struct termios saved_modes;
static int screen_fd = -1;
static bool can_mark_paste;
static atomic_bool was_resized, was_resumed;

bool terminal_has_escapes(void) {
    const char *name = getenv("TERM");
    return !name || strcmp(name, "dumb") != 0;
}

int terminal_save(void) {
    if (tcgetattr(STDIN_FILENO, &saved_modes) < 0) return STDERR_FILENO;
    can_mark_paste = terminal_has_escapes();
    screen_fd = STDIN_FILENO;
    if (isatty(STDERR_FILENO)) screen_fd = STDERR_FILENO;
    if (isatty(STDOUT_FILENO)) screen_fd = STDOUT_FILENO;
    return screen_fd;
}

static void mark_paste(bool is_on) {
    const char *request = is_on ? "\033[?2004h" : "\033[?2004l";
    if (can_mark_paste && write(screen_fd, request, strlen(request)) < 0) can_mark_paste = false;
}

bool terminal_is_anothers(void) {
    pid_t foreground = tcgetpgrp(STDIN_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

void terminal_restore(void) {
    if (screen_fd < 0 || terminal_is_anothers()) return;
    tcsetattr(STDIN_FILENO, TCSANOW, &saved_modes);
    mark_paste(false);
}

/* Lets a signal do what it would without a handler, even from within that handler. */
static void take_default_action(int number) {
    struct sigaction action;
    sigset_t just_this, blocked;
    sigemptyset(&just_this);
    sigaddset(&just_this, number);
    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, &action);
    sigprocmask(SIG_UNBLOCK, &just_this, &blocked);
    raise(number);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    sigaction(number, &action, NULL);
}

void terminal_restore_and_die(int signal_number) {
    terminal_restore();
    take_default_action(signal_number);
    _exit(OUTCOME_SIGNALLED + signal_number); /* a container's first process survives that */
}

static bool is_told_to_end(void) {
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SIGTERM);
}

/* In the background, setting the modes stops us again until `fg`. `kill %1` must get past that. */
static void on_suspend(int number) {
    int code = errno;
    struct termios modes;
    bool has_modes = tcgetattr(STDIN_FILENO, &modes) == 0;
    terminal_restore();
    take_default_action(number);
    if (!is_told_to_end()) {
        if (has_modes) tcsetattr(STDIN_FILENO, TCSANOW, &modes);
        mark_paste(true);
        was_resumed = true;
    }
    errno = code;
}

static void on_resize(int number) {
    (void)number;
    was_resized = true;
}

static bool handle_unless_ignored(int number, void (*handler)(int)) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) < 0 || action.sa_handler == SIG_IGN) return false;
    action = (struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaddset(&action.sa_mask, SIGTERM); /* so that a handler finds it pending */
    return sigaction(number, &action, NULL) == 0;
}

void terminal_take(void) {
    handle_unless_ignored(SIGWINCH, on_resize);
    handle_unless_ignored(SIGTSTP, on_suspend);
    handle_unless_ignored(SIGQUIT, terminal_restore_and_die);
    int at_parents_death = 0;
    prctl(PR_GET_PDEATHSIG, &at_parents_death);
    if (handle_unless_ignored(SIGHUP, terminal_restore_and_die) && at_parents_death)
        prctl(PR_SET_PDEATHSIG, SIGHUP);
    mark_paste(true);
}

void terminal_take_keys(void) {
    terminal_save();
    can_mark_paste = false;
    terminal_take();
    struct termios modes = saved_modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_cc[VMIN] = modes.c_cc[VTIME] = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

bool terminal_was_resized(void) {
    return atomic_exchange(&was_resized, false);
}

bool terminal_was_resumed(void) {
    return atomic_exchange(&was_resumed, false);
}
