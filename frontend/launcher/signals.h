/* The launcher's signals. They are blocked and read like data, so it runs as straight-line code. */
#ifndef NTX_FRONTEND_LAUNCHER_SIGNALS_H
#define NTX_FRONTEND_LAUNCHER_SIGNALS_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/err.h"

#define SIGNALS_NO_DEADLINE UINT64_MAX

int signals_init(struct err *err);

/* Sleeps until a signal comes, a child ends, `fd` (unless -1) is readable, or now_ns() reaches the
 * deadline. Returns whether `fd` is readable. */
bool signals_wait(int fd, uint64_t deadline_ns);

/* The first of SIGINT, SIGTERM and SIGHUP that signals_wait has seen, or 0. */
int signals_stop(void);

/* If signals_stop is `number`, forgets it and returns true. */
bool signals_take(int number);

/* Counts a signal that stopped a child as one that came to us. */
void signals_adopt(int number);

uint64_t signals_deadline(unsigned after_ms);

#endif
