/* The launcher's signals. They are blocked and read like data, so it runs as straight-line code. */
#ifndef NTX_FRONTEND_LAUNCHER_SIGNALS_H
#define NTX_FRONTEND_LAUNCHER_SIGNALS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "shared/err.h"

#define SIGNALS_NO_DEADLINE UINT64_MAX

int signals_init(struct err *err);

/* The end of `fd`, to which nobody writes, counts as SIGHUP. -1 follows none. */
void signals_follow(int fd);

/* Until this is called with zeros, that signal is for the child to act on, and does not stop us. */
void signals_leave_to(pid_t child, int number);

/* Sleeps until a signal comes, a child ends, `fd` (unless -1) is readable, or now_ns() reaches the
 * deadline. Returns whether `fd` is readable. */
bool signals_wait(int fd, uint64_t deadline_ns);

/* The first of SIGINT, SIGTERM and SIGHUP that signals_wait has seen, or 0. */
int signals_stop(void);

/* Counts a signal that stopped a child as one that came to us. */
void signals_adopt(int number);

uint64_t signals_deadline(unsigned after_ms);

#endif
