/* How a command ends: one line on standard error if it failed, and an exit status. */
#ifndef NTX_FRONTEND_CLI_OUTCOME_H
#define NTX_FRONTEND_CLI_OUTCOME_H

#include "frontend/cli/options.h"
#include "shared/err.h"

/* Codes in a struct err, beyond errno's, that change how it is reported. */
enum {
    OUTCOME_USAGE = 1000, /* exit status 2 */
    OUTCOME_INTERRUPTED,  /* by a signal, so the user needs no line */
    OUTCOME_NO_READER,    /* standard output's pipe was closed: ends silently, as by SIGPIPE */
    OUTCOME_FAILED_LINES, /* a batch finished, but not every line succeeded: exit status 3 */
    OUTCOME_FINDINGS,     /* the command's own output says what is wrong */
};

enum { OUTCOME_SIGNALLED = 128 }; /* plus the signal's number is the exit status, as in a shell */

/* Fails with OUTCOME_INTERRUPTED. */
int outcome_interrupted(struct err *err);

/* `failure` may be NULL; `signal_number` is that of a signal which asked us to stop, or 0. */
int outcome_status(const struct err *failure, int signal_number);

/* Prints the line, and with --json the object, unless the result is already out. */
void outcome_report(const struct options *options, const struct err *failure);

#endif
