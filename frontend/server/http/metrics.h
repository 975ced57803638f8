/* The text of /metrics, in Prometheus's exposition format. */
#ifndef NTX_FRONTEND_SERVER_HTTP_METRICS_H
#define NTX_FRONTEND_SERVER_HTTP_METRICS_H

#include "frontend/server/api/api.h"
#include "frontend/server/http/exchange.h"

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct metrics {
    const uint64_t *n_requests; /* [HTTP_STATUS_END], by status */
    unsigned n_connections;
    uint64_t n_unloads;
    struct generator_load load;
    struct model_totals totals;
    const struct work_expert_stats *experts; /* NULL if the model is dense */
};

/* Adds its load and its totals. */
void metrics_add_model(struct metrics *metrics, const struct model *model);

void metrics_write(const struct metrics *metrics, struct buffer *text);

#endif
