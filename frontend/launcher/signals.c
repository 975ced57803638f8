#include "frontend/launcher/signals.h"

#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "shared/util.h"

enum { NS_PER_MS = 1000000 };

static int signal_fd = -1;
static int lifeline_fd = -1;
static int stop_number;
static pid_t taker;
static int takers_number;

int signals_init(struct err *err) {
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, children would leave no status */
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    struct sigaction hang_up;
    bool is_under_nohup = sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler == SIG_IGN;
    if (!is_under_nohup) sigaddset(&signals, SIGHUP);

    signal_fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    if (signal_fd < 0) return err_sys(err, "cannot watch signals");
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return 0;
}

void signals_follow(int fd) {
    lifeline_fd = fd;
}

void signals_leave_to(pid_t child, int number) {
    taker = child;
    takers_number = number;
}

static void take(const struct signalfd_siginfo *info) {
    int number = (int)info->ssi_signo;
    if (number == takers_number) {
        bool is_from_terminal = info->ssi_code == SI_KERNEL; /* so the child has it too */
        if (!is_from_terminal) kill(taker, number);
    } else if (number != SIGCHLD) {
        signals_adopt(number);
    }
}

bool signals_wait(int fd, uint64_t deadline_ns) {
    uint64_t left_ms = div_up(min_u64(sub_or_zero(deadline_ns, now_ns()), INT64_MAX), NS_PER_MS);
    struct pollfd fds[] = {{fd, POLLIN, 0}, {signal_fd, POLLIN, 0}, {lifeline_fd, POLLIN, 0}};
    poll(fds, ARRAY_SIZE(fds), left_ms > INT32_MAX ? -1 : (int)left_ms);
    struct signalfd_siginfo info;
    while (read(signal_fd, &info, sizeof info) == sizeof info) take(&info);
    if (fds[2].revents) {
        lifeline_fd = -1;
        signals_adopt(SIGHUP);
    }
    return fds[0].revents != 0;
}

int signals_stop(void) {
    return stop_number;
}

void signals_adopt(int number) {
    if (!stop_number) stop_number = number;
}

uint64_t signals_deadline(unsigned after_ms) {
    return now_ns() + (uint64_t)after_ms * NS_PER_MS;
}
