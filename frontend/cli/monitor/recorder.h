/* --trace: a thread that moves the spans of the two daemons and of this process from their trace
 * rings into one file, as they come. It keeps none, so its memory does not grow. */
#ifndef NTX_FRONTEND_CLI_MONITOR_RECORDER_H
#define NTX_FRONTEND_CLI_MONITOR_RECORDER_H

#include "frontend/engine/client.h"

struct recorder;

/* Once in a process. It replaces an earlier trace at `path`, and no other file that has content. */
struct recorder *recorder_start(struct client *client, const char *path, struct err *err);

/* Completes the file and frees the recorder. Accepts NULL. */
int recorder_finish(struct recorder *recorder, struct err *err);

#endif
