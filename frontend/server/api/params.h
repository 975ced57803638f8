/* The parameters of a request that say how to sample, when to stop and what to report. The APIs and
 * other servers have several names for some of them, and every route takes them all. */
#ifndef NTX_FRONTEND_SERVER_API_PARAMS_H
#define NTX_FRONTEND_SERVER_API_PARAMS_H

#include "frontend/server/api/api.h"
#include "frontend/text/stream.h"

/* It points into itself, so it must not move. */
struct params {
    struct turn_params turn;
    uint32_t n;
    bool is_streamed, include_usage, echoes, adds_bos;

    /* /infill: a line that is indented less, or any line after so long, ends the answer. */
    uint32_t n_indent;
    uint64_t max_predict_ns;

    struct sampler_bias *biases;
    char *stops[STREAM_MAX_STOPS];
    struct tokens stop_tokens;
};

/* Each comes from the body, else the model's defaults. `params` starts as {0}, keeps nothing of the
 * body, and needs params_fini even after a failure. */
int params_read(struct params *params, const struct model *model, enum api_route route,
                const json_t *body, struct api_error *error);
void params_fini(struct params *params);

/* Whether and how much to think. It may point `effort` into the body, and adds to the template's
 * `variables`, where chat_template_kwargs comes last. */
int params_read_thinking(const json_t *body, const char **effort, json_t *variables,
                         struct api_error *error);

#endif
