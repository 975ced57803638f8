/* One request to the launcher (shared/ipc/launch_proto.h), whose answers come on the loop. */
#ifndef NTX_FRONTEND_SERVER_MODELS_LAUNCH_H
#define NTX_FRONTEND_SERVER_MODELS_LAUNCH_H

#include <uv.h>

#include "shared/ipc/launch_proto.h"

union launch_answer {
    struct launch_model model;
    struct launch_report report;
};

/* `answer` is NULL in the last call, when the launcher's process has ended. It may close it. */
typedef void launch_fn(void *context, const union launch_answer *answer);

struct launch;

struct launch *launch_open(uv_loop_t *loop, int launcher_fd, const struct launch_request *request,
                           launch_fn *on_answer, void *context, struct err *err);

/* Asks the process to end. Its answers still come. */
void launch_stop(struct launch *launch);

/* The same, but none comes. Accepts NULL. The memory is freed when the loop next runs. */
void launch_close(struct launch *launch);

#endif
