/* /health, which is the worker's too: each check asks it for its statistics, which it gives even
 * during a pass. A check does not wait long for them. It fails if the worker's process is stopped,
 * or has not replied for HEALTH_SILENCE_MS. */
#ifndef NTX_FRONTEND_SERVER_HTTP_HEALTH_H
#define NTX_FRONTEND_SERVER_HTTP_HEALTH_H

#include <uv.h>

#include "frontend/engine/client.h"
#include "frontend/server/http/exchange.h"

enum { HEALTH_PATIENCE_MS = 20, HEALTH_SILENCE_MS = 10000 };

struct health;

struct health *health_open(uv_loop_t *loop, struct client *client);

/* Fails the checks that wait. The memory is freed when the loop next runs. */
void health_close(struct health *health);

/* Answers the exchange, now or within HEALTH_PATIENCE_MS. */
void health_check(struct health *health, struct exchange *exchange);

/* Asks without a check, for the sake of the statistics, which are those of the latest reply. */
void health_refresh(struct health *health);
const struct work_stats *health_stats(const struct health *health);

#endif
