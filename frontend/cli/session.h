/* A command's connection to the worker, on the frontend's one event loop. The client's waiting
 * calls run that loop, so a signal ends any of them at once, with OUTCOME_INTERRUPTED. */
#ifndef NTX_FRONTEND_CLI_SESSION_H
#define NTX_FRONTEND_CLI_SESSION_H

#include <stdint.h>
#include <uv.h>

#include "frontend/cli/options.h"
#include "frontend/cli/progress.h"
#include "frontend/engine/client.h"
#include "shared/err.h"

struct session;

struct session *session_new(struct err *err);
void session_free(struct session *session);

/* Connects to the worker that the launcher named, or else to that of `ntx up`. The session keeps
 * the client. Until this call signals have their usual effect, which is what ends a read from a
 * terminal: so read any input first. */
struct client *session_connect(struct session *session, const struct options *options,
                               struct err *err);

/* Connecting does this. It is for a command that connects to its workers by itself. */
int session_watch_signals(struct session *session, struct err *err);

/* Completes the file of --trace, if connecting began one. Call it once, before session_free. */
int session_end_trace(struct session *session, struct err *err);

/* The first signal that asked us to stop, or 0. */
int session_signal(const struct session *session);

/* From now on SIGINT and SIGTERM go to `handler`, on the loop, and neither end a wait nor count for
 * session_signal. NULL brings back the usual. */
void session_take_signals(struct session *session, void (*handler)(void *context, int number),
                          void *context);

/* `handler` runs once if the worker is lost, after the calls in flight have failed. */
void session_on_lost(struct session *session, void (*handler)(void *context, const struct err *why),
                     void *context);

/* For a command's own handles, which it closes before it returns. The loop's `data` is taken. */
uv_loop_t *session_loop(struct session *session);

/* Shows a bar until session_end_progress. The result feeds it, from a client's call or by hand. */
const struct client_progress *session_begin_progress(struct session *session, const char *label,
                                                     enum progress_unit unit, uint64_t total);
void session_end_progress(struct session *session);

/* Waits, with a bar, until the weights are loaded. Call it when the input has been accepted: the
 * daemons' notes are held back until then, so that a refusal is the only line. A later call
 * does nothing. */
int session_await(struct session *session, struct err *err);

#endif
