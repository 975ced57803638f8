/* /health, which is the worker's too: each check asks it for its statistics, which it gives even
 * during a pass. A check does not wait for them. It fails if either daemon is stopped, or the
 * worker has owed a reply for HEALTH_SILENCE_MS. */
#ifndef NTX_FRONTEND_SERVER_HTTP_HEALTH_H
#define NTX_FRONTEND_SERVER_HTTP_HEALTH_H

#include "frontend/engine/client.h"
#include "frontend/server/http/exchange.h"

enum { HEALTH_SILENCE_MS = 10000 };

struct health;

struct health *health_open(struct client *client);
void health_close(struct health *health);

int health_check(struct health *health, struct api_error *error);

/* Asks without a check, for the sake of the statistics, which are those of the latest reply. */
void health_refresh(struct health *health);
const struct work_stats *health_stats(const struct health *health);

#endif
