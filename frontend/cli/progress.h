/* A progress bar on the last line of standard error. It shows only on a terminal, without -q, and
 * for work that lasts long enough to be noticed. Start from {0}. */
#ifndef NTX_FRONTEND_CLI_PROGRESS_H
#define NTX_FRONTEND_CLI_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

enum { PROGRESS_INTERVAL_MS = 100 };

enum progress_unit { PROGRESS_BYTES, PROGRESS_TOKENS, PROGRESS_LINES };

struct progress {
    char label[48];
    enum progress_unit unit;
    uint64_t done, total;     /* a total of 0 is not known yet */
    uint64_t start_ns;        /* 0 while there is nothing to show */
    uint64_t first, first_ns; /* the first count reported, for the time left: work may resume */
    uint64_t done_ns, drawn_ns;
};

/* Ends any earlier bar. The label may hold any bytes. */
void progress_begin(struct progress *progress, const char *label, enum progress_unit unit);
void progress_update(struct progress *progress, uint64_t done, uint64_t total);

/* Draws the bar if that is due, for when updates are rare. */
void progress_tick(struct progress *progress);

/* Erases the bar. */
void progress_end(struct progress *progress);

#endif
