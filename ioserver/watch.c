#include "ioserver/watch.h"

#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

static bool is_number(int number) {
    return number > 0 && number <= IO_MAX_SOURCES; /* inotify counts from 1 */
}

void watch_init(struct watch *watch) {
    *watch = (struct watch){.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
}

void watch_fini(struct watch *watch) {
    if (watch->fd >= 0) close(watch->fd);
}

int watch_add(struct watch *watch, int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int number = inotify_add_watch(watch->fd, path, IN_MODIFY);
    return is_number(number) ? number : 0;
}

bool watch_has_heard(struct watch *watch, int number) {
    if (number == 0) return false;
    struct inotify_event event; /* a file's events carry no name */
    while (read(watch->fd, &event, sizeof event) == sizeof event) {
        if (event.mask & IN_Q_OVERFLOW) memset(watch->was_written, true, sizeof watch->was_written);
        if (event.mask & IN_MODIFY && is_number(event.wd)) watch->was_written[event.wd] = true;
    }
    return watch->was_written[number];
}
