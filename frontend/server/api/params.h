/* The parameters of a request that say how to sample, when to stop and what to report. */
#ifndef NTX_FRONTEND_SERVER_API_PARAMS_H
#define NTX_FRONTEND_SERVER_API_PARAMS_H

#include "frontend/server/api/service.h"

struct params {
    struct sampler_params sampling;
    struct sampler_bias *biases;
    uint32_t max_tokens, n;
    char *stops[STREAM_MAX_STOPS];
    size_t n_stops;
    bool want_logprobs;
    uint32_t n_top_logprobs;
    bool is_streamed, include_usage;
};

/* Each comes from the body, else the options, else the model, else the default. `params` starts as
 * {0}, keeps nothing of the body, and needs params_fini even after a failure. */
int params_read(struct params *params, const struct openai *openai, enum openai_route route,
                const json_t *body, struct openai_error *error);
void params_fini(struct params *params);

#endif
