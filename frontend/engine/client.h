/* The frontend's end of the worker's protocol (shared/ipc/work_proto.h).
 *
 * The core is asynchronous: submit calls, watch client_poll_fd, and client_dispatch finishes them.
 * The waiting forms at the end of this file are thin wrappers around it. Whatever the worker sends
 * is copied and checked first. A worker that dies or breaks the protocol fails every call, at once
 * and from then on. One thread at a time may use a client. */
#ifndef NTX_FRONTEND_ENGINE_CLIENT_H
#define NTX_FRONTEND_ENGINE_CLIENT_H

#include <stdbool.h>
#include <stdint.h>

#include "shared/err.h"
#include "shared/ipc/work_proto.h"
#include "shared/model/gguf.h"

struct client;

/* A struct work_step with pointers in place of offsets. Inputs are copied on submitting; outputs
 * must stay valid until the call is done, and then hold only finite numbers and real tokens. */
struct client_step {
    uint32_t sequence;
    int32_t commit;

    const struct work_node *nodes;
    uint32_t n_nodes, n_guesses, n_keep;
    bool is_for_mtp;

    const int32_t *rows;
    uint32_t n_rows;            /* at most client_max_rows */
    uint32_t n_top;             /* 0 fills `logits`; anything else fills `top` and `log_sums` */
    float *logits;              /* [n_rows][n_vocab] */
    struct work_candidate *top; /* [n_rows][n_top] */
    double *log_sums;           /* [n_rows], or NULL if they are not wanted */
};

/* What WORK_OPEN is told besides the tokens. Start from {0}. */
struct client_opening {
    enum work_role model;
    bool is_background;
    uint64_t salt, ticket;
    uint32_t n_marks;
    uint32_t marks[WORK_MAX_MARKS];
};

/* Counts bytes while loading and nodes in a step. */
struct client_progress {
    void (*report)(void *context, uint64_t done, uint64_t total);
    void *context;
};

/* One request. The caller owns it, and keeps it in place until it is done or abandoned. */
struct client_call {
    /* Optional, and set before submitting. on_done may submit calls, this one too, but not wait. */
    void (*on_done)(struct client_call *call);
    struct client_progress progress;

    bool is_waiting; /* for room, as the worker last said */
    bool is_done;
    struct work_reply reply; /* once done: WORK_DONE with its result, or WORK_FAILED with `err` */
};

/* Connects and asks what the model is. ECONNREFUSED or ENOENT: no worker listens there. */
struct client *client_connect(const char *address, struct err *err);

/* The worker closes this client's sequences. Calls in flight are dropped without their on_done. */
void client_free(struct client *client);

/* As of connecting, or of this client's last WORK_DESCRIBE, WORK_AWAIT or WORK_REPLAN. Any
 * client_dispatch may change the size of the context, after another's replan. */
const struct work_model *client_model(const struct client *client);

/* Has `on_model` called whenever that is set; NULL ends it. There is one watcher. */
void client_watch_model(struct client *client,
                        void (*on_model)(void *context, const struct work_model *model),
                        void *context);

/* Fails if the worker overrules a mixture's router, so that its logits are not the model's. */
int client_check_routing(const struct client *client, struct err *err);

/* The GGUF header of the model's first shard. The caller frees it. */
struct gguf *client_read_header(const struct client *client, struct err *err);

/* How many rows of logits one step may ask for, beside `n_nodes` nodes. */
uint32_t client_max_rows(const struct client *client, uint32_t n_nodes, uint32_t n_top);

/* Submitting never blocks. If it fails the call has not started, and on_done does not run. EAGAIN
 * means that the calls in flight fill the channel or its arena: try again when one is done. */

/* Any request that has no bulk data, such as WORK_UNLOAD. The client picks its id. */
int client_submit(struct client *client, struct client_call *call, struct work_request request,
                  struct err *err);
int client_submit_open(struct client *client, struct client_call *call, const int32_t *tokens,
                       uint32_t n_tokens, const struct client_opening *opening, struct err *err);
int client_submit_step(struct client *client, struct client_call *call,
                       const struct client_step *step, struct err *err);

/* Asks the worker to end `call` early. It still finishes in the usual way, likely as ECANCELED. */
void client_cancel(struct client *client, struct client_call *call);

/* Cancels `call` and forgets it, so that it and its outputs may be freed at once. Its sequence
 * stays busy for an unknown time, so this suits a caller that is about to disconnect. */
void client_abandon(struct client *client, struct client_call *call);

/* In on_done: the descriptor that came with the reply, which is the caller's; -1 if none came. */
int client_take_fd(struct client *client);

/* Readable when client_dispatch may have work. */
int client_poll_fd(const struct client *client);

/* Runs the callbacks of all that has arrived. Never blocks. Fails once the worker is lost (EPIPE)
 * or has broken the protocol (EPROTO), after failing the calls that were in flight. */
int client_dispatch(struct client *client, struct err *err);

/* Why the worker is lost, or NULL while it is not. */
const struct err *client_failure(const struct client *client);

/* Has client_dispatch call `ring` once, when now_ns() has reached `time_ns`. There is one alarm,
 * which keeps the earliest time that it was set to. Until it is cleared it also rings when the
 * worker is lost, and it still works afterwards. */
void client_set_alarm(struct client *client, uint64_t time_ns, void (*ring)(void *context),
                      void *context);
void client_clear_alarm(struct client *client);

/* How the waiting forms pass the time. `wait` blocks until something has happened, having called
 * client_dispatch if that was due; its failure abandons the call and becomes the result. This lets
 * an event loop go on serving signals. The default waits on the channel alone. */
void client_set_waiter(struct client *client, int (*wait)(void *context, struct err *err),
                       void *context);

/* Runs the waiter once. */
int client_wait_once(struct client *client, struct err *err);

/* Waits for a submitted call, and fails if it does. */
int client_wait(struct client *client, struct client_call *call, struct err *err);

/* Each submits the request of its name and waits for it. `progress` may be NULL. */
int client_await(struct client *client, const struct client_progress *progress, struct err *err);
int client_open(struct client *client, const int32_t *tokens, uint32_t n_tokens, uint32_t *sequence,
                uint32_t *n_cached, struct err *err);
int client_close(struct client *client, uint32_t sequence, struct err *err);
int client_step(struct client *client, const struct client_step *step,
                const struct client_progress *progress, struct err *err);
int client_stats(struct client *client, struct work_stats *stats, struct err *err);
int client_replan(struct client *client, uint64_t vram_bytes, uint64_t ram_bytes,
                  const struct client_progress *progress, struct err *err);
int client_measure(struct client *client, struct work_ceilings *ceilings, struct err *err);

/* Waits for a request whose reply brings a descriptor, which is the caller's; -1 if none came. */
int client_fetch_fd(struct client *client, struct work_request request, int *fd, struct err *err);

/* Makes `tokens` a chain of nodes, for a sequence that has no pending nodes or is committing. */
void client_chain(struct work_node *nodes, const int32_t *tokens, uint32_t n_tokens);

#endif
