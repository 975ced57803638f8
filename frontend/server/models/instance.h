/* One model's daemons and our connection to them, from their start to their end. Nothing here
 * blocks the loop. It only changes its state and says so; its owner looks, and decides. */
#ifndef NTX_FRONTEND_SERVER_MODELS_INSTANCE_H
#define NTX_FRONTEND_SERVER_MODELS_INSTANCE_H

#include "frontend/engine/model.h"
#include "frontend/server/models/launch.h"
#include "shared/ipc/busy_poll.h"

/* Makes a listed model with the server's defaults: a worker's, or without a client one that only
 * makes prompts. It runs on the thread pool. */
typedef struct model *instance_open_fn(const void *context, const struct launch_model *listed,
                                       struct client *client, struct err *err);

/* What all instances share. */
struct instance_host {
    uv_loop_t *loop;
    int launcher_fd;
    instance_open_fn *open;
    const void *open_context;
    struct busy_poll busy_poll;
    void (*on_change)(struct instance_host *host); /* may not call back into an instance */
};

enum instance_state {
    INSTANCE_STARTING,   /* the launcher starts the daemons */
    INSTANCE_CONNECTING, /* the thread pool connects, and builds the tokenizer */
    INSTANCE_LOADING,
    INSTANCE_READY,
    INSTANCE_FAILED,   /* it is of no more use, and waits for instance_stop */
    INSTANCE_STOPPING, /* it has no model any more */
    INSTANCE_ENDED,    /* its memory is free */
};

struct instance {
    enum instance_state state;
    struct model *model;
    struct work_memory budgets, need; /* as the worker says, from INSTANCE_LOADING on */
    bool is_shrinking;
    struct err failure; /* code 0 if there is none; once it has ended, the deepest cause */
    struct launch_report started;

    /* Its own. */
    struct instance_host *host;
    struct launch_model listed;
    struct launch *launch; /* NULL once the daemons are gone */
    struct client *client;
    struct client_call call;
    uv_poll_t channel;
    bool is_watching;
    uv_work_t work;
    struct err work_failure;
};

/* Budgets of 0 are those of the command line. */
struct instance *instance_start(struct instance_host *host, const struct launch_model *listed,
                                struct work_memory budgets);

/* Cuts the budgets of a ready one to its need. If that fails, its need becomes its budgets. */
void instance_shrink(struct instance *instance);

/* In any state but INSTANCE_CONNECTING, once nothing uses the model. */
void instance_stop(struct instance *instance);

/* Likewise, but also while it connects, which it then runs the loop for. Accepts NULL. */
void instance_free(struct instance *instance);

#endif
