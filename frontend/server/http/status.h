/* /status: the report of `ntx status --json`, less the machine's processes and paths, and with the
 * server's own load. It holds only sizes, counts and times. A request waits while the daemons are
 * watched for STATUS_INTERVAL_MS, and all that come meanwhile get the same report. That involves
 * the worker's loop alone, so it holds up no pass and loads no weights. */
#ifndef NTX_FRONTEND_SERVER_HTTP_STATUS_H
#define NTX_FRONTEND_SERVER_HTTP_STATUS_H

#include <uv.h>

#include "frontend/engine/model.h"
#include "frontend/server/http/exchange.h"

enum { STATUS_INTERVAL_MS = 500 };

struct status;

/* Asks nothing of the worker until the first request. The model must outlive it. */
struct status *status_open(uv_loop_t *loop, const struct model *model);

/* Gives the requests that wait `last_report`, which it releases, or if that is NULL, an error. The
 * memory is freed when the loop next runs. */
void status_close(struct status *status, json_t *last_report);

/* Answers the exchange, which must be able to wait. */
void status_report(struct status *status, struct exchange *exchange);

#endif
