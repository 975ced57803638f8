/* --idle-unload: asks the worker to give its memory back once no answer has run for a while. The
 * worker loads the weights again by itself. */
#ifndef NTX_FRONTEND_SERVER_HTTP_UNLOADER_H
#define NTX_FRONTEND_SERVER_HTTP_UNLOADER_H

#include <uv.h>

#include "frontend/engine/client.h"

struct unloader;

/* With `idle_s` of 0 it never unloads. It starts out held once, for the first loading. */
struct unloader *unloader_open(uv_loop_t *loop, struct client *client, uint64_t idle_s);

/* The memory is freed when the loop next runs. */
void unloader_close(struct unloader *unloader);

/* These nest. The idle time counts from the last release. */
void unloader_hold(struct unloader *unloader);
void unloader_release(struct unloader *unloader);

uint64_t unloader_n_unloads(const struct unloader *unloader);
bool unloader_is_unloaded(const struct unloader *unloader); /* by it, and not used since */

#endif
