/* A process that the launcher starts. It gets one end of a socket, on which it may send reports
 * (see daemon_report), and whose closing tells it that the launcher is done, or dead. */
#ifndef NTX_FRONTEND_LAUNCHER_CHILD_H
#define NTX_FRONTEND_LAUNCHER_CHILD_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "shared/err.h"

/* Start from CHILD(name). Every call accepts a child that was never started. */
struct child {
    const char *name; /* of its program, which lies beside the running one */
    char **arguments;
    size_t n_arguments, n_reserved;

    pid_t pid; /* 0 unless it runs, or has ended and is still to be reaped */
    int link;
    int shared_fd; /* if not 0, a descriptor of ours that it inherits */
    int notes_fd;  /* if not 0, where its notes wait */
    int wait_status;
    bool was_killed;   /* by us */
    bool has_answered; /* a frontend has begun its JSON, whatever came of it afterwards */
};

#define CHILD(program) ((struct child){.name = (program), .link = -1})

/* Once, before any child is made and before root is given up. */
int child_find_programs(struct err *err);

/* These copy. An option whose `value` is NULL is left out. */
void child_add(struct child *child, const char *argument);
void child_add_option(struct child *child, const char *name, const char *value);
void child_add_number(struct child *child, const char *name, int value);

/* The child shares our terminal, its signals and the standard descriptors. */
int child_start(struct child *child, struct err *err);

/* The child is out of reach of the terminal's signals, and has only `error_fd` to write to. */
int child_start_daemon(struct child *child, int error_fd, struct err *err);

/* Makes a daemon's process now, with the credentials that we have now and the arguments so far, of
 * which there must be one. All that child_start_daemon can then do is to add to them. */
int child_reserve(struct child *child, struct err *err);

/* Waits for the report that a daemon has started. Fails with the daemon's own error if it has not,
 * or with OUTCOME_INTERRUPTED. */
int child_await_report(struct child *child, struct err *err);

/* Fails with the error that an ended child has reported, if any. Sets has_answered. */
int child_check_report(struct child *child, struct err *err);

/* Never blocks. */
bool child_is_running(struct child *child);

/* Waits until the child ends. Kills it after `grace_ms`, or `hurried_grace_ms` after a signal.
 * One that we may not kill is left after `grace_ms`. */
void child_finish(struct child *child, unsigned grace_ms, unsigned hurried_grace_ms);

/* Closes the socket, which asks a daemon to exit, and waits as child_finish does. */
void child_dismiss(struct child *child);

/* For an ended child. The first fails if it was killed, other than by us or by SIGTERM; the second
 * also if it exited with a status other than 0. Both fail with ECHILD. */
int child_check_crash(const struct child *child, struct err *err);
int child_check_exit(const struct child *child, struct err *err);

/* May be repeated. */
void child_fini(struct child *child);

#endif
